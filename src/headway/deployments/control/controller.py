"""The actor that knows every app. It is not on any request's path."""

import asyncio
import logging
import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from headway.deployments.control.metrics import DeploymentTotals, MetricsAggregator
from headway.deployments.control.ports import Ports
from headway.deployments.control.replica_set import ReplicaSet, SavedReplicaSet
from headway.deployments.control.supervision import DIED
from headway.deployments.control.system_actors import CONTROLLER, SavedState
from headway.deployments.options import MAX_REPLICAS
from headway.deployments.replica.replica import ReplicaInfo
from headway.deployments.specs import AppSpec, DeploymentKey, DeploymentSpec, RoutingTable
from headway.exceptions import DeploymentFailedError, InvalidRequest
from headway.runtime.session import current_backend
from headway.telemetry.stats import StatsSnapshot

logger = logging.getLogger("headway.serve")

UNDO_SECONDS = 10
"""How long a failed update waits for the replicas that it kept to take their old options again."""
FOLLOW_SECONDS = 600
"""The longest wait for a new table. Whoever asked may have ended, and nothing else cancels it."""
DEATHS_KEPT = 20
SAVE_AGAIN_SECONDS = 1


class _State(NamedTuple):
    pid: int
    apps: dict[str, AppSpec]
    groups: list[SavedReplicaSet]
    deaths: list[dict[str, Any]]


class Controller:
    """It saves its state before it publishes a table, and goes on from there after a restart."""

    def __init__(self, saved: SavedState[_State]) -> None:
        self._saved = saved
        self._apps: dict[str, AppSpec] = {}  # those in service, with the prefixes that they got
        self._deaths = deque[dict[str, Any]](maxlen=DEATHS_KEPT)
        self._prefixes: dict[str, str | None] = {}  # also of the apps that are starting
        self._serving: dict[
            DeploymentKey, ReplicaSet
        ] = {}  # each by its name, and by its pinned key
        self._groups: list[ReplicaSet] = []  # also those that are draining
        self._locks = WeakValueDictionary[str, asyncio.Lock]()  # of the apps being changed
        self._starting: dict[str, asyncio.Future[object]] = {}
        # From the clock, so that both go on rising under a later controller.
        self._serials = count(time.time_ns() // 10**6)
        self._table = RoutingTable(time.time_ns())
        self._census = MetricsAggregator()
        self._ports = Ports()
        self._stale = False
        self._changed = asyncio.Event()
        self._retry: asyncio.TimerHandle | None = None
        self._recoveries: list[asyncio.Task[None]] = []
        if state := saved.load():
            self._recover(state)

    async def table(self, known: int, port: str | None = None) -> RoutingTable:
        """Waits a while for one newer than `known`. A process that answers HTTP names itself."""
        if port:
            self._ports.hear(port, known)
        with suppress(TimeoutError):
            async with asyncio.timeout(FOLLOW_SECONDS):
                while self._current().version <= known:
                    await self._changed.wait()
        return self._table

    async def forget_port(self, port: str) -> None:
        self._ports.hear(port, None)

    async def await_ports(self) -> None:
        await self._ports.until_all_have(self._current().version)

    async def report(self, key: DeploymentKey, router: str, load: float) -> None:
        if group := self._serving.get(key):
            group.report(router, load)

    async def report_backlog(self, key: DeploymentKey, router: str, reading: StatsSnapshot) -> None:
        if group := self._serving.get(key):
            self._census.hear_router(group.spec.key, router, reading)

    async def census(self) -> dict[DeploymentKey, DeploymentTotals]:
        return await self._census.take()

    async def deploy(self, app: AppSpec) -> RoutingTable:
        """Starts what has changed beside what is running, and switches over once all is ready."""
        self._interrupt(app.name)
        async with self._lock(app.name):
            before = self._prefixes.get(app.name)
            prefix = self._prefixes[app.name] = self._prefix(app)
            try:
                replaced = await self._switch(app)
            except Exception:
                self._prefixes[app.name] = before
                if app.name not in self._apps:
                    del self._prefixes[app.name]
                raise
            self._apps[app.name] = replace(
                app, entrypoint=replace(app.entrypoint, route_prefix=prefix)
            )
            self._note_change()
            await self._retire(replaced)
            return self._current()

    async def delete(self, name: str) -> RoutingTable:
        self._interrupt(name)
        async with self._lock(name):
            self._apps.pop(name, None)
            self._prefixes.pop(name, None)
            await self._retire(list(self._of(name).values()))
            return self._current()

    async def delete_all(self) -> RoutingTable:
        await asyncio.gather(*map(self.delete, {*self._apps, *self._locks}))
        return self._current()

    def _recover(self, state: _State) -> None:
        """Running replicas are kept. What an unfinished change had started or replaced drains."""
        self._apps = state.apps
        self._prefixes = {name: app.entrypoint.route_prefix for name, app in state.apps.items()}
        self._deaths += state.deaths
        self._note_death(None, ReplicaInfo(state.pid, current_backend().node, None), DIED)
        specs = {spec.pinned: spec for app in state.apps.values() for spec in app.deployments}
        leftovers = defaultdict[str, list[ReplicaSet]](list)
        for saved in state.groups:
            spec = specs.pop(saved.spec.pinned, None)
            group = self._group(spec or saved.spec, saved.environment)
            group.recover(saved, is_current=spec is not None)
            self._groups.append(group)
            self._serving.setdefault(saved.spec.pinned, group)  # callers that drain need it too
            if spec:
                self._serving[spec.key] = group
            else:
                leftovers[group.spec.key.app].append(group)
        self._recoveries = [asyncio.create_task(self._clear(*each)) for each in leftovers.items()]

    async def _clear(self, app: str, leftovers: list[ReplicaSet]) -> None:
        async with self._lock(app):  # a change that is sent again must find their resources free
            await self._retire(leftovers)

    def _group(self, spec: DeploymentSpec, environment: Any) -> ReplicaSet:
        census, serials = self._census, self._serials
        return ReplicaSet(spec, environment, serials, census, self._note_change, self._note_death)

    def _note_death(
        self, key: DeploymentKey | None, process: ReplicaInfo | None, cause: str
    ) -> None:
        """`key` is None for the controller itself."""
        what = f"A replica of {key.deployment}" if key else "The controller"
        logger.warning("%s is being replaced: %s", what, cause)
        if key:
            self._census.note_death(key)
        self._deaths.append(
            {
                "time": time.time(),
                "app": key and key.app,
                "deployment": key.deployment if key else CONTROLLER,
                "pid": process and process.pid,
                "node": process and process.node,
                "cause": cause,
            }
        )
        self._note_change()

    def _lock(self, app: str) -> asyncio.Lock:
        return self._locks.setdefault(app, asyncio.Lock())

    def _of(self, app: str) -> dict[DeploymentKey, ReplicaSet]:
        """By their pinned keys."""
        return {key: each for key, each in self._serving.items() if key.app == app and key.identity}

    async def _switch(self, app: AppSpec) -> list[ReplicaSet]:
        """Returns the groups that have been replaced. If it raises, nothing has changed."""
        old = self._of(app.name)
        kept = {old[spec.pinned]: spec for spec in app.deployments if spec.pinned in old}
        fresh = [spec for spec in app.deployments if spec.pinned not in old]
        self._check_room(fresh)
        new = [self._group(spec, app.environment) for spec in fresh]
        earlier = {group: group.spec for group in kept}
        starts = [self._start(group, self._serving.get(group.spec.key)) for group in new]
        self._groups += new
        for group in new:  # a name that is new serves at once, since a constructor may call it
            self._serving[group.spec.pinned] = group
            self._serving.setdefault(group.spec.key, group)
        try:
            await self._all(app.name, starts)
            await self._all(app.name, [group.reconfigure(spec) for group, spec in kept.items()])
            self._check_metadata(app.name, [*kept, *new])
        except Exception:
            undo = (group.reconfigure(spec) for group, spec in earlier.items())
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.gather(*undo, return_exceptions=True), UNDO_SECONDS)
            await self._retire(new)
            raise
        names = {group.spec.key: group for group in [*kept, *new]}
        renamed = [
            key for key, group in self._serving.items() if group in kept and not key.identity
        ]
        self._serving = {key: each for key, each in self._serving.items() if key not in renamed}
        self._serving |= names
        for group in new:
            group.keep()
        return [group for group in old.values() if group not in kept]

    def _start(
        self, group: ReplicaSet, predecessor: ReplicaSet | None
    ) -> Coroutine[Any, Any, None]:
        # The old version may hold resources that the rest of the new one must wait for.
        return group.start(predecessor, patient=not (predecessor and _needs(group.spec)))

    async def _all(self, app: str, changes: list[Coroutine[Any, Any, None]]) -> None:
        """A later change to the same app interrupts it."""
        tasks = list(map(asyncio.create_task, changes))
        self._starting[app] = asyncio.gather(*tasks)  # type: ignore[assignment]
        try:
            await self._starting[app]
        except asyncio.CancelledError:
            raise DeploymentFailedError(
                f"the app {app!r} was replaced or deleted as it started"
            ) from None
        finally:
            del self._starting[app]
            for task in tasks:
                task.cancel()

    def _interrupt(self, app: str) -> None:
        if starting := self._starting.get(app):
            starting.cancel()

    async def _retire(self, groups: list[ReplicaSet]) -> None:
        """Callers drain before the deployments that they use."""
        while groups:
            used = {name for group in groups for name in group.spec.uses}
            tier = [group for group in groups if group.spec.key.deployment not in used] or groups
            await asyncio.gather(*(group.close() for group in tier))
            self._serving = {key: each for key, each in self._serving.items() if each not in tier}
            await asyncio.gather(*(group.drain() for group in tier))
            groups = [group for group in groups if group not in tier]
            self._groups = [group for group in self._groups if group not in tier]
        self._census.keep_only({group.spec.key for group in self._groups})
        self._note_change()

    def _prefix(self, app: AppSpec) -> str | None:
        others = {prefix: name for name, prefix in self._prefixes.items() if name != app.name}
        prefix = app.entrypoint.route_prefix
        if not app.requires_prefix:
            own = self._prefixes.get(app.name) == f"/{app.name}"
            if app.entrypoint.style is None:
                prefix = None
            elif own or prefix in others:
                prefix = f"/{app.name}"
        if prefix is not None and prefix in others:
            raise InvalidRequest(
                f"the app {others[prefix]!r} has the route_prefix {prefix}; choose another",
                "route_prefix",
            )
        return prefix

    def _check_metadata(self, app: str, groups: list[ReplicaSet]) -> None:
        """Lets built-in deployments refuse an app whose metadata conflicts with another's."""
        others = [group for name in self._apps if name != app for group in self._of(name).values()]
        running, new = ([each.metadata for each in of if each.metadata] for of in (others, groups))
        for check in filter(None, {group.spec.traits.check_metadata for group in groups}):
            check(running, new)

    def _check_room(self, fresh: list[DeploymentSpec]) -> None:
        """Replicas never give their resources back, so waiting for these would be for ever."""
        if not current_backend().is_fixed:
            return
        for spec in fresh:
            if spec.options.initial_replicas > (spec.options.max_replicas_per_node or MAX_REPLICAS):
                raise DeploymentFailedError(
                    f"{spec.key.deployment} has more replicas than its max_replicas_per_node, and "
                    "there is one node"
                )
        needed = Counter[str]()
        counts = [(group.spec, len(group.status()["replicas"])) for group in self._groups]
        counts += [
            (s, 1 if s.key in self._serving else max(1, s.options.initial_replicas)) for s in fresh
        ]
        for spec, replicas in counts:
            needed.update({name: amount * replicas for name, amount in _needs(spec).items()})
        total = current_backend().resources()[0] if needed else {}
        for name, amount in needed.items():
            if round(amount, 4) > total.get(name, 0):
                raise DeploymentFailedError(
                    f"with those that are running, the replicas need {amount:g} {name}, and there "
                    f"is {total.get(name, 0):g}; lower ray_actor_options, or delete an app first"
                )

    def _note_change(self) -> None:
        if not self._stale:
            asyncio.get_running_loop().call_soon(self._current)
        self._stale = True
        self._changed.set()
        self._changed = asyncio.Event()

    def _current(self) -> RoutingTable:
        if self._stale:
            self._stale = False
            self._save()
            entrypoints = {name: app.entrypoint for name, app in self._apps.items()}
            status = {
                "deployments": [group.status() for group in self._groups],
                "apps": [
                    {"name": n, "route_prefix": e.route_prefix} for n, e in entrypoints.items()
                ],
                "deaths": list(self._deaths),
                "problem": None,
            }
            targets = {key: group.target() for key, group in self._serving.items()}
            living = frozenset(serial for group in self._groups for serial in group.serials())
            version = self._table.version + 1
            self._table = RoutingTable(version, targets, entrypoints, status, living)
        return self._table

    def _save(self) -> None:
        if self._retry:
            self._retry.cancel()
        groups = [group.saved() for group in self._groups]
        if not self._saved.save(_State(os.getpid(), self._apps, groups, list(self._deaths))):
            self._retry = asyncio.get_running_loop().call_later(SAVE_AGAIN_SECONDS, self._save)


def _needs(spec: DeploymentSpec) -> dict[str, float]:
    return spec.options.actor_options().demand.amounts()
