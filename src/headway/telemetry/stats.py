"""Plain counters, histograms and timers, kept where the work happens and read only on demand."""

import time
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Literal, NamedTuple

from headway.telemetry.custom import Series
from headway.urgency import PriorityClass

BUCKET_BOUNDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 30.0, 120.0),
)
"""The upper ends of the buckets, in seconds. One more bucket holds the rest."""
MAX_TENANTS = 64
MAX_TENANT_LENGTH = 64
OTHER_TENANTS = "(other)"

RequestOutcome = Literal["completed", "invalid", "failed", "cancelled", "expired", "shed"]


class MetricLabels(NamedTuple):
    tenant: str
    priority: PriorityClass


@dataclass(slots=True)
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_BOUNDS) + 1))
    """One count for each bucket. They are not cumulative."""
    seconds: float = 0.0
    """The sum of the observations."""

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKET_BOUNDS, seconds)] += 1
        self.seconds += seconds

    def __add__(self, other: "Histogram") -> "Histogram":
        counts = [a + b for a, b in zip(self.counts, other.counts, strict=True)]
        return Histogram(counts, self.seconds + other.seconds)

    def __sub__(self, other: "Histogram") -> "Histogram":
        counts = [a - b for a, b in zip(self.counts, other.counts, strict=True)]
        return Histogram(counts, self.seconds - other.seconds)


@dataclass(slots=True)
class RequestStats:
    """The counters and histograms of one tenant and priority class. They only ever rise."""

    outcomes: Counter[RequestOutcome] = field(default_factory=Counter)
    duration: Histogram = field(default_factory=Histogram)
    """Covers only the requests that completed, and includes their waits."""
    queue_wait: Histogram = field(default_factory=Histogram)
    first_token: Histogram = field(default_factory=Histogram)
    between_tokens: Histogram = field(default_factory=Histogram)
    device_wait_seconds: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """The part of `prompt_tokens` that came from the prefix cache."""
    output_tokens: int = 0
    encoded_inputs: int = 0
    preemptions: int = 0
    pauses: int = 0
    spec_decode_num_drafts: int = 0
    spec_decode_num_draft_tokens: int = 0
    spec_decode_num_accepted_tokens: int = 0

    def __add__(self, other: "RequestStats") -> "RequestStats":
        return RequestStats(*[getattr(self, name) + getattr(other, name) for name in _FIELDS])

    def __sub__(self, other: "RequestStats") -> "RequestStats":
        return RequestStats(*[getattr(self, name) - getattr(other, name) for name in _FIELDS])


_FIELDS = [each.name for each in fields(RequestStats)]
_ZERO = RequestStats()


class KVCacheUsage(NamedTuple):
    """The room in a KV cache, in tokens."""

    held: int
    cached: int
    """In pages that no request holds, kept for their prefixes."""
    capacity: int


@dataclass(slots=True)
class StatsSnapshot:
    """One process's report: the counters' increments since its last report, and its gauges."""

    increments: list[tuple[MetricLabels, RequestStats]] = field(default_factory=list)
    queued: Counter[MetricLabels] = field(default_factory=Counter)
    running: Counter[MetricLabels] = field(default_factory=Counter)
    kv: KVCacheUsage | None = None
    custom: list[Series] = field(default_factory=list)
    """Users' metrics. They are labelled by replica and end with it, so these are totals."""
    custom_dropped: int = 0

    def add_gauges(self, other: "StatsSnapshot", table: "StatsTable") -> None:
        """Adds another process's gauges, under the labels that `table` gives its tenants."""
        for gauge, total in (other.queued, self.queued), (other.running, self.running):
            for labels, count in gauge.items():
                total[table.labels(*labels)] += count
        self.custom += other.custom
        self.custom_dropped += other.custom_dropped
        if kv := other.kv:
            self.kv = KVCacheUsage(*map(sum, zip(kv, self.kv, strict=True))) if self.kv else kv


class TenantLabels:
    """Bounds a label's cardinality: the first tenants keep their names, and the rest share one."""

    def __init__(self) -> None:
        self._known: set[str] = set()

    def label(self, tenant: str) -> str:
        label = tenant[:MAX_TENANT_LENGTH].encode(errors="replace").decode()
        if len(self._known) < MAX_TENANTS:
            self._known.add(label)
        return label if label in self._known else OTHER_TENANTS


class StatsTable:
    """`RequestStats` by tenant and priority class.

    One thread at a time writes. Another may call `increments` meanwhile, as long as the writer
    counts no `outcomes`.
    """

    def __init__(self) -> None:
        self.rows: dict[MetricLabels, RequestStats] = {}
        self._tenants = TenantLabels()
        self._reported: dict[MetricLabels, RequestStats] = {}

    def labels(self, tenant: str, priority: float) -> MetricLabels:
        """Also creates the row, if it is new."""
        labels = MetricLabels(self._tenants.label(tenant), PriorityClass.of(priority))
        if labels not in self.rows:
            self.rows[labels] = RequestStats()
        return labels

    def row(self, tenant: str, priority: float) -> RequestStats:
        # A plain tuple finds the same row as `MetricLabels`, and is much quicker to make.
        row = self.rows.get((tenant, (priority > 0) - (priority < 0)))  # type: ignore[call-overload]
        return row or self.rows[self.labels(tenant, priority)]

    def increments(self) -> list[tuple[MetricLabels, RequestStats]]:
        """What has been added since the last call."""
        increments = []
        for labels, row in self.rows.copy().items():
            if row != (reported := self._reported.get(labels, _ZERO)):
                copy = self._reported[labels] = row + _ZERO
                increments.append((labels, copy - reported))
        return increments


class Stopwatch:
    """Times one piece of work's waits: in a queue, where it starts, and for its device.

    The thread that runs the work writes to it, and any thread may read it.
    """

    __slots__ = ("_queue", "_queued_since", "asked_at", "began", "device", "ended")

    def __init__(self) -> None:
        self.began = self.asked_at = time.monotonic()
        """`asked_at` is moved back to when the caller asked, if that is known."""
        self.ended: float | None = None
        self.device = 0.0
        """Seconds for which the work could have run, but other work had the device."""
        self._queue = 0.0
        self._queued_since: float | None = self.began

    @property
    def is_queued(self) -> bool:
        return self._queued_since is not None

    def queue(self, now: float) -> float:
        """Seconds in the queue so far."""
        seconds, since = self._queue, self._queued_since
        return seconds if since is None else seconds + max(0, now - since)

    def admit(self, now: float, for_device: float = 0.0) -> None:
        """Ends the wait in the queue. Up to `for_device` seconds of it count as device wait."""
        since, self._queued_since = self._queued_since, None
        if since is not None:
            for_device = min(for_device, now - since)
            self._queue += now - since - for_device
            self.device += for_device

    def requeue(self, now: float) -> None:
        if self._queued_since is None:
            self._queued_since, self.ended = now, None

    def stop(self, now: float) -> None:
        self.admit(now)
        self.ended = now
