"""The actor that deploys and deletes apps, and publishes the routing table."""

import asyncio
import logging
import os
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from headway.deployments.control.defaults import with_default_logging
from headway.deployments.control.history import DeployHistory
from headway.deployments.control.metrics import MetricsAggregator
from headway.deployments.control.protocol import (
    ControllerProtocol,
    DeploymentTotals,
    Overview,
    server_node,
)
from headway.deployments.control.replica_set import ReplicaSet, SavedReplicaSet, resources_of
from headway.deployments.control.supervision import DIED
from headway.deployments.control.system_actors import CONTROLLER, SavedState
from headway.deployments.logging_config import LoggingConfig
from headway.deployments.options import MAX_REPLICAS
from headway.deployments.replica.replica import ReplicaInfo
from headway.deployments.specs import AppSpec, DeploymentKey, DeploymentSpec, RoutingTable
from headway.exceptions import DeploymentFailedError, InvalidRequest
from headway.runtime.session import current_backend
from headway.telemetry.stats import StatsSnapshot

logger = logging.getLogger("headway.serve")

ROLLBACK_SECONDS = 10
"""How long a failed update waits for the replicas that it kept to take their old options again."""
LONG_POLL_SECONDS = 600
"""The longest wait for a new table. The poller may have exited, and nothing else ends its call."""
SERVER_SYNC_SECONDS = 10
"""A server that is killed cannot unregister, and holds up one change for this long."""
DEATHS_KEPT = 20
SAVE_AGAIN_SECONDS = 1


class _SavedApps(NamedTuple):
    pid: int
    apps: dict[str, AppSpec]
    sets: list[SavedReplicaSet]
    deaths: list[dict[str, Any]]
    history: DeployHistory
    ports: dict[tuple[str, int], str]
    logging_config: LoggingConfig | None


class Controller(ControllerProtocol):
    """Knows every app. It saves its state before each table, and recovers it after a restart."""

    def __init__(self, saved: SavedState[_SavedApps]) -> None:
        self._saved = saved
        self._apps: dict[str, AppSpec] = {}  # those in service, with the prefixes that they got
        self._deaths = deque[dict[str, Any]](maxlen=DEATHS_KEPT)
        self._history = DeployHistory()
        self._ports: dict[tuple[str, int], str] = {}  # the node of each host and port
        self._logging_config: LoggingConfig | None = None
        self._reserved_prefixes: dict[str, str | None] = {}  # of the apps that are starting
        self._serving: dict[DeploymentKey, ReplicaSet] = {}  # by name, and also by pinned key
        self._sets: list[ReplicaSet] = []  # also those that are draining
        self._locks = WeakValueDictionary[str, asyncio.Lock]()  # of the apps being changed
        self._starting: dict[str, asyncio.Future[object]] = {}
        # Both start from the clock, so that they go on rising after a restart.
        self._serials = count(time.time_ns() // 10**6)
        self._table = RoutingTable(time.time_ns())
        self._metrics = MetricsAggregator()
        self._servers: dict[str, int] = {}  # the version of the table that each HTTP server has
        self._stale = False
        self._changed = asyncio.Event()
        self._retry: asyncio.TimerHandle | None = None
        self._recoveries: list[asyncio.Task[None]] = []
        if state := saved.load():
            self._recover(state)

    async def poll_table(self, known_version: int, server: str | None = None) -> RoutingTable:
        if server:
            self._servers[server] = known_version
            self._wake()
        await self._until(lambda: self._current().version > known_version, LONG_POLL_SECONDS)
        return self._table

    async def unregister_server(self, server: str) -> None:
        self._servers.pop(server, None)
        self._wake()

    async def wait_for_servers(self) -> None:
        servers, version = self._servers, self._current().version
        await self._until(lambda: all(n >= version for n in servers.values()), SERVER_SYNC_SECONDS)
        for server in [name for name, known in servers.items() if known < version]:
            del servers[server]  # so that it is not waited for again until it next polls
            logger.warning("The server in %s has not taken up a change; it may have ended.", server)

    async def record_load(self, key: DeploymentKey, router: str, load: float) -> None:
        if replica_set := self._serving.get(key):
            replica_set.record_load(router, load)

    async def record_backlog(self, key: DeploymentKey, router: str, stats: StatsSnapshot) -> None:
        if replica_set := self._serving.get(key):
            self._metrics.record_backlog(replica_set.spec.key, router, stats)

    async def collect_metrics(self) -> dict[DeploymentKey, DeploymentTotals]:
        await self._metrics.poll_replicas(r for each in self._sets for r in each.polled_replicas())
        return self._metrics.totals(r for each in self._sets for r in each.polled_replicas())

    async def overview(self) -> Overview:
        versions = defaultdict[str, list[Any]](list)
        for each in self._sets:
            versions[each.spec.key.app].append((each.spec.key.deployment, each.overview()))
        apps = {name: self._history.overview(name, versions[name]) for name in self._history.apps}
        nodes = {*self._ports.values(), *map(server_node, self._servers)}
        return Overview(apps, nodes, set(self._ports))

    async def record_port(self, host: str, port: int, node: str) -> None:
        # One process has all the ports, on the node of the program that opened the first.
        self._ports[host, port] = next(iter(self._ports.values()), node)
        self._save()

    async def set_default_logging(self, config: LoggingConfig) -> None:
        self._logging_config = config
        self._save()

    async def deploy(self, app: AppSpec) -> RoutingTable:
        app = with_default_logging(app, self._logging_config)
        self._interrupt(app.name)
        async with self._lock(app.name):
            prefix = self._reserved_prefixes[app.name] = self._choose_prefix(app)
            self._history.begin(app.name)
            try:
                replaced = await self._roll_out(app)
            except Exception as error:
                running = self._sets_of(app.name)
                absent = [s.key.deployment for s in app.deployments if s.pinned not in running]
                self._history.fail(app.name, str(error) or repr(error), absent, set(self._apps))
                raise
            finally:
                del self._reserved_prefixes[app.name]
            entrypoint = replace(app.entrypoint, route_prefix=prefix)
            self._apps[app.name] = replace(app, entrypoint=entrypoint)
            self._history.succeed(app.name)
            self._notify()
            await self._retire(replaced)
            return self._current()

    async def delete(self, name: str) -> RoutingTable:
        self._interrupt(name)
        async with self._lock(name):
            self._apps.pop(name, None)
            self._history.begin_deleting(name)
            await self._retire(list(self._sets_of(name).values()))
            self._history.forget(name)
            return self._current()

    async def delete_all(self) -> RoutingTable:
        self._ports, self._logging_config = {}, None
        self._notify()
        await asyncio.gather(*map(self.delete, {*self._history.apps, *self._locks}))
        return self._current()

    def _recover(self, state: _SavedApps) -> None:
        """Keeps running replicas. Those that an unfinished change started or replaced drain."""
        self._apps = state.apps
        self._history, self._ports = state.history, state.ports
        self._history.recover(set(state.apps))
        self._logging_config = state.logging_config
        self._deaths += state.deaths
        self._record_death(None, ReplicaInfo(state.pid, current_backend().node, None), DIED)
        specs = {spec.pinned: spec for app in state.apps.values() for spec in app.deployments}
        leftovers = defaultdict[str, list[ReplicaSet]](list)
        for saved in state.sets:
            spec = specs.pop(saved.spec.pinned, None)
            replica_set = self._new_set(spec or saved.spec, saved.environment)
            replica_set.recover(saved, is_current=spec is not None)
            self._sets.append(replica_set)
            self._serving.setdefault(saved.spec.pinned, replica_set)  # for draining callers
            if spec:
                self._serving[spec.key] = replica_set
            else:
                leftovers[replica_set.spec.key.app].append(replica_set)
        for app, sets in leftovers.items():
            self._recoveries.append(asyncio.create_task(self._retire_leftovers(app, sets)))

    async def _retire_leftovers(self, app: str, leftovers: list[ReplicaSet]) -> None:
        async with self._lock(app):  # a change that is sent again must find their resources free
            await self._retire(leftovers)

    def _new_set(self, spec: DeploymentSpec, environment: Any) -> ReplicaSet:
        metrics, serials = self._metrics, self._serials
        return ReplicaSet(spec, environment, serials, metrics, self._notify, self._record_death)

    def _record_death(
        self, key: DeploymentKey | None, process: ReplicaInfo | None, cause: str
    ) -> None:
        """`key` is None for the controller itself."""
        what = f"A replica of {key.deployment}" if key else "The controller"
        logger.warning("%s is being replaced: %s", what, cause)
        if key:
            self._metrics.deaths[key] += 1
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
        self._notify()

    def _lock(self, app: str) -> asyncio.Lock:
        return self._locks.setdefault(app, asyncio.Lock())

    def _sets_of(self, app: str) -> dict[DeploymentKey, ReplicaSet]:
        """An app's replica sets, by their pinned keys."""
        return {key: each for key, each in self._serving.items() if key.app == app and key.identity}

    async def _roll_out(self, app: AppSpec) -> list[ReplicaSet]:
        """Switches to the new spec, and returns the replaced sets. On failure it rolls back."""
        old = self._sets_of(app.name)
        kept = {old[spec.pinned]: spec for spec in app.deployments if spec.pinned in old}
        fresh = [spec for spec in app.deployments if spec.pinned not in old]
        self._check_resources(fresh)
        new = [self._new_set(spec, app.environment) for spec in fresh]
        earlier = {each: each.spec for each in kept}
        starts = [each.start(self._serving.get(each.spec.key)) for each in new]
        self._sets += new
        for replica_set in new:  # a new name serves at once, since a constructor may call it
            self._serving[replica_set.spec.pinned] = replica_set
            self._serving.setdefault(replica_set.spec.key, replica_set)
        try:
            await self._run_changes(app.name, starts)
            await self._run_changes(app.name, [each.reconfigure(to) for each, to in kept.items()])
            self._check_metadata(app.name, [*kept, *new])
        except Exception:
            undo = (each.reconfigure(spec) for each, spec in earlier.items())
            rollback = asyncio.gather(*undo, return_exceptions=True)
            with suppress(TimeoutError):
                await asyncio.wait_for(rollback, ROLLBACK_SECONDS)
            await self._retire(new)
            raise
        # A kept set may have been renamed, so it keeps only its pinned key.
        self._serving = {k: s for k, s in self._serving.items() if k.identity or s not in kept}
        self._serving |= {each.spec.key: each for each in [*kept, *new]}
        for replica_set in new:
            replica_set.enter_service()
        return [each for each in old.values() if each not in kept]

    async def _run_changes(self, app: str, changes: list[Coroutine[Any, Any, None]]) -> None:
        """Awaits the changes together. A later change to the same app interrupts the wait."""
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

    async def _retire(self, sets: list[ReplicaSet]) -> None:
        """Drains the sets in dependency order: callers before the deployments that they use."""
        while sets:
            used = {name for each in sets for name in each.spec.uses}
            tier = [each for each in sets if each.spec.key.deployment not in used] or sets
            await asyncio.gather(*(each.close() for each in tier))
            self._serving = {key: each for key, each in self._serving.items() if each not in tier}
            await asyncio.gather(*(each.drain() for each in tier))
            sets = [each for each in sets if each not in tier]
            self._sets = [each for each in self._sets if each not in tier]
        self._metrics.keep_only({each.spec.key for each in self._sets})
        self._notify()

    def _choose_prefix(self, app: AppSpec) -> str | None:
        """An app that did not set a prefix gets "/", or "/NAME" if that is taken."""
        taken = {name: each.entrypoint.route_prefix for name, each in self._apps.items()}
        current = taken.pop(app.name, None)
        others = {prefix: name for name, prefix in (taken | self._reserved_prefixes).items()}
        prefix = app.entrypoint.route_prefix
        if not app.requires_prefix:
            if app.entrypoint.style is None:
                prefix = None
            elif current == f"/{app.name}" or prefix in others:
                prefix = f"/{app.name}"
        if prefix is not None and prefix in others:
            raise InvalidRequest(
                f"the app {others[prefix]!r} has the route_prefix {prefix}; choose another",
                "route_prefix",
            )
        return prefix

    def _check_metadata(self, app: str, sets: list[ReplicaSet]) -> None:
        """Lets built-in deployments refuse an app whose metadata conflicts with another's."""
        others = (s for name in self._apps if name != app for s in self._sets_of(name).values())
        running = [each.metadata for each in others if each.metadata]
        new = [each.metadata for each in sets if each.metadata]
        for check in filter(None, {each.spec.traits.check_metadata for each in sets}):
            check(running, new)

    def _check_resources(self, fresh: list[DeploymentSpec]) -> None:
        """Refuses replicas that could never be placed, since running ones keep their resources."""
        if not current_backend().is_fixed:
            return
        for spec in fresh:
            if spec.options.initial_replicas > (spec.options.max_replicas_per_node or MAX_REPLICAS):
                raise DeploymentFailedError(
                    f"{spec.key.deployment} has more replicas than its max_replicas_per_node, and "
                    "there is one node"
                )
        needed = Counter[str]()
        counts = [(each.spec, len(each.serials())) for each in self._sets]
        for spec in fresh:  # an update can begin with one replica, and go on as old ones stop
            is_update = spec.key in self._serving
            counts.append((spec, 1 if is_update else max(1, spec.options.initial_replicas)))
        for spec, number in counts:
            needed.update({name: amount * number for name, amount in resources_of(spec).items()})
        total = current_backend().resources()[0] if needed else {}
        for name, amount in needed.items():
            if round(amount, 4) > total.get(name, 0):
                raise DeploymentFailedError(
                    f"with those that are running, the replicas need {amount:g} {name}, and there "
                    f"is {total.get(name, 0):g}; lower ray_actor_options, or delete an app first"
                )

    def _notify(self) -> None:
        """All the changes of one iteration of the event loop go into one table."""
        if not self._stale:
            asyncio.get_running_loop().call_soon(self._current)
        self._stale = True
        self._wake()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._changed.wait()

    def _current(self) -> RoutingTable:
        """Saves the state and builds the next table, if anything has changed."""
        if self._stale:
            self._stale = False
            self._save()
            entrypoints = {name: app.entrypoint for name, app in self._apps.items()}
            apps = [{"name": n, "route_prefix": e.route_prefix} for n, e in entrypoints.items()]
            status = {
                "deployments": [each.status() for each in self._sets],
                "apps": apps,
                "deaths": list(self._deaths),
                "problem": None,
            }
            targets = {key: each.target() for key, each in self._serving.items()}
            living = frozenset(serial for each in self._sets for serial in each.serials())
            version = self._table.version + 1
            self._table = RoutingTable(version, targets, entrypoints, status, living)
        return self._table

    def _save(self) -> None:
        if self._retry:
            self._retry.cancel()
        sets = [each.saved() for each in self._sets]
        apps = os.getpid(), self._apps, sets, list(self._deaths), self._history
        if not self._saved.save(_SavedApps(*apps, self._ports, self._logging_config)):
            self._retry = asyncio.get_running_loop().call_later(SAVE_AGAIN_SECONDS, self._save)
