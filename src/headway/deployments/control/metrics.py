"""The controller's totals for each deployment, which outlast its replicas and its versions."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from headway.deployments.control.protocol import DeploymentTotals
from headway.deployments.control.system_actors import call_control
from headway.deployments.replica.replica import Replica
from headway.deployments.routing.router import BACKLOG_REPORT_SECONDS
from headway.deployments.specs import DeploymentKey
from headway.exceptions import RayError
from headway.runtime.refs import ObjectRef
from headway.telemetry.stats import StatsSnapshot, StatsTable

ANSWER_SECONDS = 1.0
"""How long a collection waits for a replica. A later answer still counts, in the next one."""
ROUTER_SECONDS = 6 * BACKLOG_REPORT_SECONDS
"""A router that holds calls and is silent for this long is taken for dead."""


@dataclass(eq=False)
class PolledReplica:
    key: DeploymentKey
    actor: ObjectRef
    latest: StatsSnapshot = field(default_factory=StatsSnapshot)
    poll: asyncio.Task[None] | None = None
    is_late: bool = False


class _RouterReport(NamedTuple):
    key: DeploymentKey
    stats: StatsSnapshot
    received_at: float


class MetricsAggregator:
    """Adds up reported increments, so no total falls. A dead replica's last ones are lost."""

    def __init__(self) -> None:
        self.deaths = Counter[DeploymentKey]()
        self._tables = defaultdict[DeploymentKey, StatsTable](StatsTable)
        self._backlogs: dict[str, _RouterReport] = {}  # of the routers that hold calls

    def keep_only(self, keys: set[DeploymentKey]) -> None:
        for totals in self._tables, self.deaths:
            for key in totals.keys() - keys:
                del totals[key]

    def record_backlog(self, key: DeploymentKey, router: str, stats: StatsSnapshot) -> None:
        self._add_increments(key, stats)
        self._backlogs.pop(router, None)
        self._forget_silent_routers()
        if stats.queued:
            self._backlogs[router] = _RouterReport(key, stats, time.monotonic())

    async def poll_replicas(self, replicas: Iterable[PolledReplica]) -> None:
        """A replica that is late is neither polled nor waited for again until it has answered."""
        replicas = [each for each in replicas if not each.is_late]
        for replica in replicas:
            replica.poll = replica.poll or asyncio.create_task(self._poll(replica))
        if polls := {replica.poll: replica for replica in replicas if replica.poll}:
            for poll in (await asyncio.wait(polls, timeout=ANSWER_SECONDS))[1]:
                polls[poll].is_late = True

    def totals(self, replicas: Iterable[PolledReplica]) -> dict[DeploymentKey, DeploymentTotals]:
        self._forget_silent_routers()
        totals = defaultdict[DeploymentKey, DeploymentTotals](DeploymentTotals)
        for replica in replicas:
            totals[replica.key].unresponsive += replica.is_late
            totals[replica.key].add_gauges(replica.latest, self._tables[replica.key])
        for key, stats, _ in self._backlogs.values():
            totals[key].add_gauges(stats, self._tables[key])
        for key in {*self._tables, *self.deaths}:
            totals[key].rows, totals[key].deaths = dict(self._tables[key].rows), self.deaths[key]
        return dict(totals)

    async def _poll(self, replica: PolledReplica) -> None:
        with suppress(RayError):  # the replica has died, and will be removed
            replica.latest = await call_control(replica.actor, Replica.stats)
            self._add_increments(replica.key, replica.latest)
        replica.poll, replica.is_late = None, False

    def _add_increments(self, key: DeploymentKey, stats: StatsSnapshot) -> None:
        table = self._tables[key]
        for labels, increment in stats.increments:
            table.rows[table.labels(*labels)] += increment

    def _forget_silent_routers(self) -> None:
        since = time.monotonic() - ROUTER_SECONDS
        self._backlogs = {k: each for k, each in self._backlogs.items() if each.received_at > since}
