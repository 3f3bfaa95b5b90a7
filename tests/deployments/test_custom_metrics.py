import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from headway import serve
from headway.serve import metrics
from headway.telemetry.custom import MAX_LABEL_LENGTH, MAX_SERIES
from tests.runtime.conftest import embedded_only


@serve.deployment
class Runner:
    def run(self, function):
        function()


def scrape(http):
    """The strict parser of OpenMetrics refuses a name or a series that comes twice."""
    text = http.get("/metrics", headers={"Accept": "application/openmetrics-text"}).text
    return [each for family in text_string_to_metric_families(text) for each in family.samples]


def test_each_replicas_metrics_are_on_the_servers_page(runtime, http, port):
    orders = metrics.Counter("orders", "Orders taken.", ("model-name",))

    def record():
        orders.set_default_tags({"model-name": "small"}).inc()
        orders.inc(2.5)
        orders.inc(tags={"model-name": "large"})
        for value in 3, 7, None:
            metrics.Gauge("depth").set(value)
        for value in 1, 4, 50, float("nan"):
            metrics.Histogram("sizes", boundaries=[10, 1]).observe(value)

    handle = serve.run(Runner.options(num_replicas=2).bind(), name="shop", port=port)
    handle.broadcast("run", record).results()
    replicas = {}
    for name, labels, value, *_ in scrape(http):
        if name.startswith("ray_"):
            assert (labels.pop("application"), labels.pop("deployment")) == ("shop", "Runner")
            replicas.setdefault(labels.pop("replica"), {})[name, *labels.items()] = value
    assert list(replicas.values()) == 2 * [
        {
            ("ray_orders_total", ("model_name", "small")): 3.5,
            ("ray_orders_total", ("model_name", "large")): 1,
            ("ray_depth",): 7,
            ("ray_sizes_bucket", ("le", "1.0")): 1,
            ("ray_sizes_bucket", ("le", "10.0")): 2,
            ("ray_sizes_bucket", ("le", "+Inf")): 3,
            ("ray_sizes_count",): 3,
            ("ray_sizes_sum",): 55,
        }
    ]


@embedded_only
def test_clashing_names_and_endless_tags_spoil_no_scrape(runtime, http, port):
    def record():
        metrics.Counter("jobs").inc()
        metrics.Gauge("jobs_total").set(5)
        metrics.Counter("jobs_total").inc(5)
        metrics.Gauge("odd", tag_keys=("text",)).set(1, {"text": '"\n\ud800' * 1000})
        users = metrics.Counter("users", tag_keys=("user",))
        for user in range(MAX_SERIES):
            users.inc(tags={"user": str(user)})

    serve.run(Runner.bind(), port=port).run.remote(record).result()
    samples = scrape(http)
    named = {each.name: each for each in samples}
    assert named["ray_jobs_total"].value == 1
    assert len(named["ray_odd"].labels["text"]) == MAX_LABEL_LENGTH
    assert sum(each.name == "ray_users_total" for each in samples) == MAX_SERIES - 4
    assert named["headway_custom_metrics_dropped"].value == 2 + 4


@pytest.mark.parametrize("keys", [("le",), ("__name__",), ("1st",), ("a-b", "a.b"), ("replica",)])
def test_a_tag_that_cannot_be_a_label_is_refused(keys):
    with pytest.raises(ValueError, match=keys[-1]):
        metrics.Histogram("sizes", boundaries=[1], tag_keys=keys)
