"""The actor that knows every app. It is not on any request's path."""

import asyncio
import time
from collections import Counter
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from headway.deployments.census import Census, Totals
from headway.deployments.group import Group
from headway.deployments.options import MAX_REPLICAS
from headway.deployments.specs import AppSpec, DeploymentSpec, Entrance, Key, Table
from headway.exceptions import DeploymentFailedError, InvalidRequest
from headway.figures import Reading
from headway.runtime.session import current_backend

UNDO_SECONDS = 10
"""How long a failed update waits for the replicas that it kept to take their old options again."""
FOLLOW_SECONDS = 600
"""The longest wait for a new table. Whoever asked may have ended, and nothing else cancels it."""


class Controller:
    def __init__(self) -> None:
        self._entrances: dict[str, Entrance] = {}
        self._prefixes: dict[str, str | None] = {}  # also of the apps that are starting
        self._serving: dict[Key, Group] = {}  # each by its name, and by its pinned key
        self._groups: list[Group] = []  # also those that are draining
        self._locks = WeakValueDictionary[str, asyncio.Lock]()  # of the apps being changed
        self._starting: dict[str, asyncio.Future[object]] = {}
        # From the clock, so that both go on rising under a later controller.
        self._serials = count(time.time_ns() // 10**6)
        self._table = Table(time.time_ns())
        self._census = Census()
        self._stale = False
        self._changed = asyncio.Event()

    async def table(self, known: int) -> Table:
        """Waits a while for one that is newer than `known`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(FOLLOW_SECONDS):
                while self._current().version <= known:
                    await self._changed.wait()
        return self._table

    async def report(self, key: Key, router: str, load: float) -> None:
        if group := self._serving.get(key):
            group.report(router, load)

    async def report_backlog(self, key: Key, router: str, reading: Reading) -> None:
        if group := self._serving.get(key):
            self._census.hear_router(group.spec.key, router, reading)

    async def census(self) -> dict[Key, Totals]:
        return await self._census.take()

    async def deploy(self, app: AppSpec) -> Table:
        """Starts what has changed beside what is running, and switches over once all is ready."""
        self._interrupt(app.name)
        async with self._lock(app.name):
            before = self._prefixes.get(app.name)
            prefix = self._prefixes[app.name] = self._prefix(app)
            try:
                replaced = await self._switch(app)
            except Exception:
                self._prefixes[app.name] = before
                if app.name not in self._entrances:
                    del self._prefixes[app.name]
                raise
            self._entrances[app.name] = replace(app.entrance, route_prefix=prefix)
            await self._retire(replaced)
            return self._current()

    async def delete(self, name: str) -> Table:
        self._interrupt(name)
        async with self._lock(name):
            self._entrances.pop(name, None)
            self._prefixes.pop(name, None)
            await self._retire(list(self._of(name).values()))
            return self._current()

    async def delete_all(self) -> Table:
        await asyncio.gather(*map(self.delete, {*self._entrances, *self._locks}))
        return self._current()

    def _lock(self, app: str) -> asyncio.Lock:
        return self._locks.setdefault(app, asyncio.Lock())

    def _of(self, app: str) -> dict[Key, Group]:
        """By their pinned keys."""
        return {key: each for key, each in self._serving.items() if key.app == app and key.identity}

    async def _switch(self, app: AppSpec) -> list[Group]:
        """Returns the groups that have been replaced. If it raises, nothing has changed."""
        old = self._of(app.name)
        kept = {old[spec.pinned]: spec for spec in app.deployments if spec.pinned in old}
        fresh = [spec for spec in app.deployments if spec.pinned not in old]
        self._check_room(fresh)
        new = [
            Group(spec, app.environment, self._serials, self._census, self._note_change)
            for spec in fresh
        ]
        earlier = {group: group.spec for group in kept}
        starts = [self._start(group, self._serving.get(group.spec.key)) for group in new]
        self._groups += new
        for group in new:  # a name that is new serves at once, since a constructor may call it
            self._serving[group.spec.pinned] = group
            self._serving.setdefault(group.spec.key, group)
        try:
            await self._all(app.name, starts)
            await self._all(app.name, [group.reconfigure(spec) for group, spec in kept.items()])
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

    def _start(self, group: Group, predecessor: Group | None) -> Coroutine[Any, Any, None]:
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

    async def _retire(self, groups: list[Group]) -> None:
        """Callers drain before the deployments that they use."""
        while groups:
            used = {name for group in groups for name in group.spec.uses}
            tier = [group for group in groups if group.spec.key.deployment not in used]
            await asyncio.gather(*(group.close() for group in tier))
            self._serving = {key: each for key, each in self._serving.items() if each not in tier}
            await asyncio.gather(*(group.drain() for group in tier))
            groups = [group for group in groups if group not in tier]
            self._groups = [group for group in self._groups if group not in tier]
        self._census.keep_only({group.spec.key for group in self._groups})
        self._note_change()

    def _prefix(self, app: AppSpec) -> str | None:
        others = {prefix: name for name, prefix in self._prefixes.items() if name != app.name}
        prefix = app.entrance.route_prefix
        if not app.insists_on_prefix:
            own = self._prefixes.get(app.name) == f"/{app.name}"
            if app.entrance.style is None:
                prefix = None
            elif own or prefix in others:
                prefix = f"/{app.name}"
        if prefix is not None and prefix in others:
            raise InvalidRequest(
                f"the app {others[prefix]!r} has the route_prefix {prefix}; choose another",
                "route_prefix",
            )
        return prefix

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
        self._stale = True
        self._changed.set()
        self._changed = asyncio.Event()

    def _current(self) -> Table:
        if self._stale:
            self._stale = False
            status = {
                "deployments": [group.status() for group in self._groups],
                "apps": [
                    {"name": n, "route_prefix": e.route_prefix} for n, e in self._entrances.items()
                ],
            }
            targets = {key: group.target() for key, group in self._serving.items()}
            living = frozenset(serial for group in self._groups for serial in group.serials())
            version = self._table.version + 1
            self._table = Table(version, targets, dict(self._entrances), status, living)
        return self._table


def _needs(spec: DeploymentSpec) -> dict[str, float]:
    return spec.options.actor_options().demand.amounts()
