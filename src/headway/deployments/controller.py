"""The actor that knows every app. It is not on any request's path."""

import asyncio
import time
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import count

from headway.deployments.group import Group
from headway.deployments.options import MAX_REPLICAS
from headway.deployments.specs import AppSpec, DeploymentSpec, Entrance, Key, Table
from headway.exceptions import DeploymentFailedError, InvalidRequest
from headway.runtime.session import current_backend


class Controller:
    def __init__(self) -> None:
        self._entrances: dict[str, Entrance] = {}
        self._serving: dict[Key, Group] = {}  # in the order in which they use one another
        self._groups: list[Group] = []  # also those that are starting or draining
        self._locks = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._starting: dict[str, asyncio.Future[object]] = {}
        # From the clock, so that both go on rising under a later controller.
        self._serials = count(time.time_ns() // 10**6)
        self._table = Table(time.time_ns())
        self._stale = False
        self._changed = asyncio.Event()

    async def table(self, known: int) -> Table:
        """Waits for one that is newer than `known`."""
        while self._current().version <= known:
            await self._changed.wait()
        return self._table

    async def report(self, key: Key, router: str, load: float) -> None:
        if group := self._serving.get(key):
            group.report(router, load)

    async def deploy(self, app: AppSpec) -> Table:
        """Starts what has changed beside what is running, and switches over once all is ready."""
        self._interrupt(app.name)
        async with self._locks[app.name]:
            old = self._of(app.name)
            self._entrance(app)
            kept = {
                s.key: s
                for s in app.deployments
                if s.key in old and old[s.key].spec.version == s.version
            }
            fresh = [spec for spec in app.deployments if spec.key not in kept]
            self._check_room(fresh, old)
            new = {
                s.key: Group(s, app.environment, self._serials, self._note_change) for s in fresh
            }
            earlier = {key: old[key].spec for key in kept}
            self._groups += new.values()
            # New names serve at once, since a constructor may call them.
            self._serving |= {key: group for key, group in new.items() if key not in old}
            try:
                await self._start(app.name, new, old)
                for key, spec in kept.items():
                    await old[key].reconfigure(spec)
                self._entrances[app.name] = self._entrance(app)
            except Exception:
                undo = (old[key].reconfigure(spec) for key, spec in earlier.items())
                await asyncio.gather(*undo, return_exceptions=True)
                await self._retire(list(new.values()))
                raise
            self._serving |= new
            for group in new.values():
                group.keep()
            await self._retire([group for key, group in old.items() if key not in kept])
            for spec in app.deployments:
                self._serving[spec.key] = self._serving.pop(spec.key)
            return self._current()

    async def delete(self, name: str) -> Table:
        self._interrupt(name)
        async with self._locks[name]:
            self._entrances.pop(name, None)
            await self._retire(list(self._of(name).values()))
            return self._current()

    async def delete_all(self) -> Table:
        await asyncio.gather(*map(self.delete, list(self._locks)))
        return self._current()

    def _of(self, app: str) -> dict[Key, Group]:
        return {key: group for key, group in self._serving.items() if key.app == app}

    async def _start(self, app: str, new: dict[Key, Group], old: dict[Key, Group]) -> None:
        # The old version may hold resources that the rest of the new one must wait for.
        starts = [
            asyncio.create_task(group.start(1 if key in old and _needs(group.spec) else None))
            for key, group in new.items()
        ]
        self._starting[app] = asyncio.gather(*starts)  # type: ignore[assignment]
        try:
            await self._starting[app]
        except asyncio.CancelledError:
            raise DeploymentFailedError(
                f"the app {app!r} was replaced or deleted as it started"
            ) from None
        finally:
            del self._starting[app]
            for start in starts:
                start.cancel()

    def _interrupt(self, app: str) -> None:
        if starting := self._starting.get(app):
            starting.cancel()

    async def _retire(self, groups: list[Group]) -> None:
        """Callers drain before the deployments that they use."""
        while groups:
            used = {name for group in groups for name in group.spec.uses}
            tier = [group for group in groups if group.spec.key.deployment not in used]
            self._serving = {key: each for key, each in self._serving.items() if each not in tier}
            await asyncio.gather(*(group.drain() for group in tier))
            groups = [group for group in groups if group not in tier]
            self._groups = [group for group in self._groups if group not in tier]
        self._note_change()

    def _entrance(self, app: AppSpec) -> Entrance:
        others = {e.route_prefix: name for name, e in self._entrances.items() if name != app.name}
        prefix = app.entrance.route_prefix
        if not app.insists_on_prefix:
            if app.entrance.style is None:
                prefix = None
            elif prefix in others:
                prefix = f"/{app.name}"
        if prefix is not None and prefix in others:
            raise InvalidRequest(
                f"the app {others[prefix]!r} has the route_prefix {prefix}; choose another",
                "route_prefix",
            )
        return replace(app.entrance, route_prefix=prefix)

    def _check_room(self, fresh: list[DeploymentSpec], old: dict[Key, Group]) -> None:
        """Replicas never give their resources back, so waiting for these would be for ever."""
        if current_backend().is_cluster:  # a node may join
            return
        for spec in fresh:
            if spec.options.initial_replicas > (spec.options.max_replicas_per_node or MAX_REPLICAS):
                raise DeploymentFailedError(
                    f"{spec.key.deployment} has more replicas than its max_replicas_per_node, and "
                    "there is one node"
                )
        needed = Counter[str]()
        counts = [(group.spec, len(group.status()["replicas"])) for group in self._groups]
        counts += [(s, 1 if s.key in old else max(1, s.options.initial_replicas)) for s in fresh]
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
            self._table = Table(self._table.version + 1, targets, dict(self._entrances), status)
        return self._table


def _needs(spec: DeploymentSpec) -> dict[str, float]:
    return spec.options.actor_options().demand.amounts()
