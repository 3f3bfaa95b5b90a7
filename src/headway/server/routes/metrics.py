"""Collects the metrics of a server's deployments and jobs, for `/metrics` and the dashboard."""

import asyncio
from collections import Counter
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field

from headway.deployments.control.metrics import ANSWER_SECONDS
from headway.deployments.control.protocol import DeploymentTotals
from headway.deployments.routing.table_cache import RoutingTableCache
from headway.deployments.specs import DeploymentKey
from headway.exceptions import RayError
from headway.jobs.job import JobStats
from headway.jobs.service import JobService

CONTROLLER_SECONDS = ANSWER_SECONDS + 2


@dataclass
class DeploymentMetrics:
    """The metrics of all versions of a deployment together."""

    app: str
    name: str
    totals: DeploymentTotals
    replicas: Counter[str] = field(default_factory=Counter)
    """By state."""
    wanted_replicas: int = 0


@dataclass(frozen=True)
class MetricsSnapshot:
    deployments: list[DeploymentMetrics]
    jobs: JobStats
    is_fresh: bool
    """False if the controller did not answer. The totals are then the last that it gave."""


class MetricsCollector:
    """Asks the controller for its totals. Concurrent scrapes share one call."""

    def __init__(self, table_cache: RoutingTableCache, jobs: JobService) -> None:
        self._table_cache = table_cache
        self._jobs = jobs
        self._totals: dict[DeploymentKey, DeploymentTotals] = {}
        self._fetching: asyncio.Task[bool] | None = None

    async def snapshot(self) -> MetricsSnapshot:
        """Costs a message to each replica, and returns within `CONTROLLER_SECONDS`."""
        if self._fetching is None or self._fetching.done():
            self._fetching = asyncio.create_task(self._fetch(), context=Context())
        answered, _ = await asyncio.wait([self._fetching], timeout=CONTROLLER_SECONDS)
        is_fresh = any(fetch.result() for fetch in answered)
        return MetricsSnapshot(self._deployments(), self._jobs.stats(), is_fresh)

    async def _fetch(self) -> bool:
        with suppress(RayError):
            if answer := self._table_cache.request_metrics():
                self._totals = await answer
                return True
        return False

    def _deployments(self) -> list[DeploymentMetrics]:
        found: dict[DeploymentKey, DeploymentMetrics] = {}
        for version in self._table_cache.table.status["deployments"]:
            key = DeploymentKey(version["app"], version["name"])
            totals = self._totals.get(key) or DeploymentTotals()
            metrics = found.setdefault(key, DeploymentMetrics(key.app, key.deployment, totals))
            metrics.replicas.update(replica["state"] for replica in version["replicas"])
            metrics.wanted_replicas = version["wanted_replicas"]  # the newest comes last
        return list(found.values())
