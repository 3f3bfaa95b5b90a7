"""The controller's totals for each deployment, which outlast its replicas and its versions."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from headway.deployments.control.system_actors import control
from headway.deployments.routing.router import BACKLOG_REPORT_SECONDS
from headway.deployments.specs import DeploymentKey
from headway.exceptions import RayError
from headway.runtime.refs import ObjectRef
from headway.telemetry.stats import (
    KVCacheUsage,
    MetricLabels,
    RequestStats,
    StatsSnapshot,
    StatsTable,
)

ANSWER_SECONDS = 1.0
"""How long a replica is waited for. A later answer still counts, from the next census on."""
ROUTER_SECONDS = 6 * BACKLOG_REPORT_SECONDS
"""A router that holds calls and is silent for this long is taken for dead."""


@dataclass
class DeploymentTotals:
    rows: dict[MetricLabels, RequestStats] = field(default_factory=dict)
    """It has every labels that `queued` and `running` have."""
    queued: Counter[MetricLabels] = field(default_factory=Counter)
    running: Counter[MetricLabels] = field(default_factory=Counter)
    kv: KVCacheUsage | None = None
    """Summed over the replicas, if they report it."""
    deaths: int = 0
    """Replicas that died or were unwell."""
    unresponsive: int = 0
    """Replicas whose part is from an earlier census."""


@dataclass(eq=False)
class _Replica:
    key: DeploymentKey
    actor: ObjectRef
    latest: StatsSnapshot = field(default_factory=StatsSnapshot)
    asking: asyncio.Task[None] | None = None
    is_late: bool = False


class _Backlog(NamedTuple):
    key: DeploymentKey
    latest: StatsSnapshot
    heard_at: float


class MetricsAggregator:
    """Each process tells what is new since it last told, so no total can fall. What a replica had
    not told when it died is never counted."""

    def __init__(self) -> None:
        self._sheets = defaultdict[DeploymentKey, StatsTable](StatsTable)
        self._deaths = Counter[DeploymentKey]()
        self._replicas: dict[int, _Replica] = {}
        self._backlogs: dict[str, _Backlog] = {}

    def enrol(self, serial: int, key: DeploymentKey, actor: ObjectRef) -> None:
        self._replicas[serial] = _Replica(key, actor)

    def rename(self, serials: Iterable[int], key: DeploymentKey) -> None:
        for serial in self._replicas.keys() & serials:
            self._replicas[serial].key = key

    def strike_off(self, serial: int) -> None:
        self._replicas.pop(serial, None)

    def note_death(self, key: DeploymentKey) -> None:
        self._deaths[key] += 1

    def keep_only(self, keys: set[DeploymentKey]) -> None:
        for key in self._sheets.keys() - keys:
            del self._sheets[key]
        for key in self._deaths.keys() - keys:
            del self._deaths[key]

    def hear_router(self, key: DeploymentKey, router: str, reading: StatsSnapshot) -> None:
        self._add(key, reading)
        self._backlogs.pop(router, None)
        self._forget_silent_routers()
        if reading.queued:
            self._backlogs[router] = _Backlog(key, reading, time.monotonic())

    async def hear_replicas(self, serials: Iterable[int]) -> None:
        """One that is late is neither asked nor waited for again until it has answered."""
        replicas = [each for n in serials if (each := self._replicas.get(n)) and not each.is_late]
        for replica in replicas:
            replica.asking = replica.asking or asyncio.create_task(self._ask(replica))
        if asks := {replica.asking: replica for replica in replicas if replica.asking}:
            for ask in (await asyncio.wait(asks, timeout=ANSWER_SECONDS))[1]:
                asks[ask].is_late = True

    async def take(self) -> dict[DeploymentKey, DeploymentTotals]:
        await self.hear_replicas(list(self._replicas))
        self._forget_silent_routers()
        totals = defaultdict[DeploymentKey, DeploymentTotals](DeploymentTotals)
        for replica in self._replicas.values():
            totals[replica.key].unresponsive += replica.is_late
            self._add_state(replica.key, replica.latest, totals[replica.key])
        for key, latest, _ in self._backlogs.values():
            self._add_state(key, latest, totals[key])
        for key, sheet in self._sheets.items():
            totals[key].rows = dict(sheet.rows)
        for key, deaths in self._deaths.items():
            totals[key].deaths = deaths
        return dict(totals)

    async def _ask(self, replica: _Replica) -> None:
        with suppress(RayError):  # it has died, and will be struck off
            replica.latest = await control(replica.actor, "stats")
            self._add(replica.key, replica.latest)
        replica.asking, replica.is_late = None, False

    def _add(self, key: DeploymentKey, reading: StatsSnapshot) -> None:
        sheet = self._sheets[key]
        for labels, increments in reading.increments:
            sheet.rows[sheet.labels(*labels)] += increments

    def _add_state(
        self, key: DeploymentKey, reading: StatsSnapshot, totals: DeploymentTotals
    ) -> None:
        for theirs, ours in (reading.queued, totals.queued), (reading.running, totals.running):
            for labels, count in theirs.items():
                ours[self._sheets[key].labels(*labels)] += count
        if kv := reading.kv:
            totals.kv = (
                KVCacheUsage(*map(sum, zip(kv, totals.kv, strict=True))) if totals.kv else kv
            )

    def _forget_silent_routers(self) -> None:
        since = time.monotonic() - ROUTER_SECONDS
        self._backlogs = {id: each for id, each in self._backlogs.items() if each.heard_at > since}
