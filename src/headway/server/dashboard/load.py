"""Queues and latencies, read from the metrics no more often than is cheap."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterator

from headway.device.timeline import tag_of
from headway.protocols.parsing import Json
from headway.server.metrics import DeploymentFigures, Metrics
from headway.telemetry.stats import BOUNDS, Histogram

FRESH_SECONDS = 0.9
"""All open pages share a reading for this long."""
SECONDS_PER_REPLICA = 0.1
"""A reading asks every replica, so it is kept longer where there are many."""

_MEASURES = ("queue_wait", "first_token", "between_tokens", "duration")


class Load:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._reading: Json = {}
        self._stale_at = 0.0
        self._lock = asyncio.Lock()

    async def read(self) -> Json:
        async with self._lock:
            if time.monotonic() >= self._stale_at:
                snapshot = await self._metrics.snapshot()
                deployments, now = snapshot.deployments, time.monotonic()
                replicas = sum(each.replicas.total() for each in deployments)
                self._stale_at = now + max(FRESH_SECONDS, SECONDS_PER_REPLICA * replicas)
                self._reading = {
                    "at": now,
                    "is_whole": snapshot.is_fresh
                    and not any(each.totals.unresponsive for each in deployments),
                    "bounds": BOUNDS,
                    "queues": [row for each in deployments for row in _queues(each)],
                    "latencies": [row for each in deployments for row in _latencies(each)],
                }
        return self._reading


def _queues(deployment: DeploymentFigures) -> Iterator[Json]:
    """Only those of the tenants and classes that have a request there now."""
    totals = deployment.totals
    for lane in totals.queued + totals.running:
        yield {
            "tag": tag_of(deployment.app, deployment.name),
            "tenant": lane.tenant,
            "priority": lane.priority.name.lower(),
            "waiting": totals.queued[lane],
            "running": totals.running[lane],
        }


def _latencies(deployment: DeploymentFigures) -> Iterator[Json]:
    """The buckets' counts since the start, of all tenants together."""
    sums = defaultdict[tuple[str, str], Histogram](Histogram)
    for lane, figures in deployment.totals.lanes.items():
        for measure in _MEASURES:
            sums[lane.priority.name.lower(), measure] += getattr(figures, measure)
    tag = tag_of(deployment.app, deployment.name)
    for (priority, measure), histogram in sums.items():
        if any(histogram.counts):
            yield {"tag": tag, "priority": priority, "measure": measure, "counts": histogram.counts}
