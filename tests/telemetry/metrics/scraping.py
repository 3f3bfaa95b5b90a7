"""Reads `/metrics` and `Server-Timing` as their clients do."""


class Scrape:
    def __init__(self, http):
        # Here, since replicas import this module, and a test looks at what they have imported.
        from prometheus_client.parser import text_string_to_metric_families

        response = http.get("/metrics").raise_for_status()
        self.families = list(text_string_to_metric_families(response.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series that have these labels."""
        return sum(sample.value for sample in self.series(name, **labels))

    def series(self, name, **labels):
        name = f"headway_{name}"
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]


def timing(response):
    """In seconds."""
    parts = [part.split(";dur=") for part in response.headers["server-timing"].split(", ")]
    assert [name for name, _ in parts] == ["queue", "device", "compute"]
    return {name: float(milliseconds) / 1000 for name, milliseconds in parts}
