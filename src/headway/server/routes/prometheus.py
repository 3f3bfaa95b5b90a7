"""Renders a `MetricsSnapshot` in Prometheus's exposition formats."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, get_args

from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from headway.jobs.job import JobStats
from headway.server.routes.metrics import DeploymentMetrics, MetricsSnapshot
from headway.telemetry.custom import Definition, Series
from headway.telemetry.stats import BUCKET_BOUNDS, Histogram, RequestOutcome

_DEPLOYMENT = ("app", "deployment")
_REQUEST = (*_DEPLOYMENT, "tenant", "priority")
_BUCKETS = (*map(str, BUCKET_BOUNDS), "+Inf")
_STATES = ("starting", "ready", "unresponsive", "stopping")

# Each name is that of a field of `RequestStats`.
_COUNTERS = {
    "device_wait_seconds": "Time for which requests could have run, and the device was another's.",
    "prompt_tokens": "Tokens of prompts and of encoders' inputs, cached or not.",
    "cached_tokens": "Tokens of prompts that came from the prefix cache.",
    "output_tokens": "Tokens generated.",
    "encoded_inputs": "Texts embedded, and pairs reranked.",
    "preemptions": "Times that a request lost its slot, or was withdrawn from an upstream.",
    "pauses": "Times that a request's step or batch was paused for better work.",
    "spec_decode_num_drafts": "Times that a step verified a request's draft.",
    "spec_decode_num_draft_tokens": "Tokens of drafts that steps verified.",
    "spec_decode_num_accepted_tokens": "Tokens of drafts that were right.",
}
_HISTOGRAMS = {
    "duration": ("request_duration", "Of completed requests, from the call to the answer's end."),
    "queue_wait": ("queue_wait", "A request's time in all of the deployment's queues."),
    "first_token": ("time_to_first_token", "From the call to the first token."),
    "between_tokens": ("time_between_tokens", "From one token of a reply to the next."),
}
_KV = {
    "held": "Room in the KV cache that requests hold.",
    "cached": "Room in the KV cache that only cached prefixes hold.",
    "capacity": "All the room in the KV cache.",
}

_CUSTOM_PREFIX = "ray_"
"""Users' metrics keep the names that Ray gives them, so none can clash with Headway's."""
_SUFFIXES = {
    "counter": ("", "_total", "_created"),
    "gauge": ("",),
    "histogram": ("", "_bucket", "_count", "_sum", "_created"),
}

Labels = tuple[str, ...]


def render(snapshot: MetricsSnapshot, accept: str) -> tuple[bytes, str]:
    """The body and its content type, in the format that an `Accept` header asks for."""
    encode, content_type = choose_encoder(accept)
    return encode(_Families(snapshot)), content_type


@dataclass(frozen=True, eq=False)
class _Families(Collector):
    snapshot: MetricsSnapshot

    def collect(self) -> Iterator[Metric]:
        deployments = {_labels(each.app, each.name): each for each in self.snapshot.deployments}
        yield from _requests(deployments)
        yield from _replicas(deployments)
        yield from _custom(deployments)
        yield from _jobs(self.snapshot.jobs)
        text = "0 if the figures are an earlier scrape's."
        yield Gauge("headway_controller_up", text, self.snapshot.is_fresh)


def _requests(deployments: Mapping[Labels, DeploymentMetrics]) -> Iterator[Metric]:
    rows, queued, running = {}, {}, {}
    for names, each in deployments.items():
        for labels, row in each.totals.rows.items():
            key = (*names, labels.tenant, labels.priority.name.lower())
            rows[key] = row
            queued[key], running[key] = each.totals.queued[labels], each.totals.running[labels]
    ended = {
        (*key, outcome): row.outcomes[outcome]
        for key, row in rows.items()
        for outcome in get_args(RequestOutcome)
    }
    yield _family(Gauge, "requests_queued", "Requests in a queue.", _REQUEST, queued)
    yield _family(Gauge, "requests_running", "Requests that have a slot.", _REQUEST, running)
    yield _family(Counter, "requests", "Requests that have ended.", (*_REQUEST, "outcome"), ended)
    for name, text in _COUNTERS.items():
        yield _family(Counter, name, text, _REQUEST, {k: getattr(r, name) for k, r in rows.items()})
    for field, (name, text) in _HISTOGRAMS.items():
        yield _histograms(name, text, {k: getattr(row, field) for k, row in rows.items()})


def _replicas(deployments: Mapping[Labels, DeploymentMetrics]) -> Iterator[Metric]:
    def family(kind: Any, name: str, text: str, pick: Callable[[DeploymentMetrics], Any]) -> Metric:
        values = {labels: pick(each) for labels, each in deployments.items()}
        return _family(kind, name, text, _DEPLOYMENT, values)

    states = {(*k, s): each.replicas[s] for k, each in deployments.items() for s in _STATES}
    yield _family(Gauge, "replicas", "Replicas in each state.", (*_DEPLOYMENT, "state"), states)
    yield family(Gauge, "replicas_wanted", "Replicas asked for.", lambda d: d.wanted_replicas)
    late = "Replicas that did not answer in time, whose part of the figures is old."
    yield family(Gauge, "replicas_unresponsive", late, lambda d: d.totals.unresponsive)
    lost = "Replicas that died, froze or failed their health checks."
    yield family(Counter, "replica_deaths", lost, lambda d: d.totals.deaths)
    caches = {labels: each.totals.kv for labels, each in deployments.items() if each.totals.kv}
    for part, text in _KV.items():
        values = {labels: getattr(kv, part) for labels, kv in caches.items()}
        yield _family(Gauge, f"kv_{part}_tokens", text, _DEPLOYMENT, values)


def _custom(deployments: Mapping[Labels, DeploymentMetrics]) -> Iterator[Metric]:
    """Prometheus refuses a whole scrape that has a name of two types, or a series twice. So the
    first to use a name keeps it, and the rest count as dropped."""
    families: dict[tuple[str, str], Metric] = {}
    taken: set[str] = set()
    seen: set[object] = set()
    dropped = {labels: each.totals.custom_dropped for labels, each in deployments.items()}
    for labels, deployment in deployments.items():
        for series in deployment.totals.custom:
            name, kind = key = _custom_name(series.definition), series.definition.kind
            names = [name + suffix for suffix in _SUFFIXES[kind]]
            if taken.isdisjoint(names):
                taken.update(names)
                families[key] = Metric(name, series.definition.description, kind)
            if key in families and (name, series.labels) not in seen:
                seen.add((name, series.labels))
                _add_samples(families[key], series)
            else:
                dropped[labels] += 1
    yield from families.values()
    text = "Users' values that were left out: past a replica's limit, or under a taken name."
    yield _family(Gauge, "custom_metrics_dropped", text, _DEPLOYMENT, dropped)


def _custom_name(definition: Definition) -> str:
    name = _CUSTOM_PREFIX + definition.name
    return name.removesuffix("_total") if definition.kind == "counter" else name


def _add_samples(family: Metric, series: Series) -> None:
    name, labels = family.name, dict(series.labels)
    if family.type != "histogram":
        family.add_sample(name + "_total" * (family.type == "counter"), labels, series.value)
        return
    bounds = (*map(str, series.definition.boundaries), "+Inf")
    for bound, count in zip(bounds, accumulate(series.counts), strict=True):
        family.add_sample(f"{name}_bucket", {**labels, "le": bound}, count)
    family.add_sample(f"{name}_count", labels, sum(series.counts))
    family.add_sample(f"{name}_sum", labels, series.value)


def _jobs(jobs: JobStats) -> Iterator[Metric]:
    tenant, status, outcome = ("tenant",), ("tenant", "status"), ("tenant", "outcome")
    paused = {(name,): count for name, count in jobs.paused.items()}
    left = {(name,): count for name, count in jobs.lines_left.items()}
    yield _family(Gauge, "jobs_unfinished", "Jobs that have not ended.", status, jobs.unended)
    yield _family(Gauge, "jobs_paused", "Jobs that wait for a model or disk.", tenant, paused)
    yield _family(Gauge, "job_lines_left", "Lines that have no answer yet.", tenant, left)
    yield _family(Counter, "jobs_ended", "Jobs that have ended.", status, jobs.ended)
    yield _family(Counter, "job_lines", "Lines whose answers are stored.", outcome, jobs.lines)


def _family(
    kind: type[Counter | Gauge], name: str, text: str, labels: Labels, values: Mapping[Any, float]
) -> Metric:
    family = kind(f"headway_{name}", text, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family


def _histograms(name: str, text: str, histograms: Mapping[Labels, Histogram]) -> Metric:
    family = HistogramMetricFamily(f"headway_{name}_seconds", text, labels=_REQUEST)
    for labels, histogram in histograms.items():
        if any(histogram.counts):
            buckets = list(zip(_BUCKETS, accumulate(histogram.counts), strict=True))
            family.add_metric(labels, buckets, histogram.seconds)
    return family


def _labels(*names: str) -> Labels:
    """Escapes the names, since one that is a file's path may not be valid UTF-8."""
    return tuple(name.encode(errors="backslashreplace").decode() for name in names)
