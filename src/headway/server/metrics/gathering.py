"""Asks for all the figures, and never waits long."""

import asyncio
from collections import Counter
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field

from headway.deployments.control.metrics import ANSWER_SECONDS, DeploymentTotals
from headway.deployments.routing.table_cache import RoutingTableCache
from headway.deployments.specs import DeploymentKey
from headway.exceptions import RayError
from headway.jobs.job import JobStats
from headway.jobs.service import JobService

CONTROLLER_SECONDS = ANSWER_SECONDS + 2


@dataclass
class DeploymentMetrics:
    """Of all versions of a deployment together."""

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
    """If not, the controller did not answer, and the totals are the last that it gave."""


class MetricsCollector:
    """Use it on the server's event loop."""

    def __init__(self, directory: RoutingTableCache, jobs: JobService) -> None:
        self._directory = directory
        self._jobs = jobs
        self._totals: dict[DeploymentKey, DeploymentTotals] = {}
        self._asking: asyncio.Task[bool] | None = None

    async def snapshot(self) -> MetricsSnapshot:
        """Costs a message to each replica, and returns within `CONTROLLER_SECONDS`."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask(), context=Context())
        answered, _ = await asyncio.wait([self._asking], timeout=CONTROLLER_SECONDS)
        is_fresh = any(ask.result() for ask in answered)
        return MetricsSnapshot(self._deployments(), self._jobs.figures(), is_fresh)

    async def _ask(self) -> bool:
        with suppress(RayError):
            if answer := self._directory.request_metrics():
                self._totals = await answer
                return True
        return False

    def _deployments(self) -> list[DeploymentMetrics]:
        found: dict[DeploymentKey, DeploymentMetrics] = {}
        for version in self._directory.table.status["deployments"]:
            key = DeploymentKey(version["app"], version["name"])
            if key not in found:
                found[key] = DeploymentMetrics(
                    *key[:2], self._totals.get(key) or DeploymentTotals()
                )
            found[key].replicas.update(replica["state"] for replica in version["replicas"])
            found[key].wanted_replicas = version["wanted_replicas"]  # the newest comes last
        return list(found.values())
