"""A process's copy of the routing table, and the routers that it feeds."""

from dataclasses import replace
from weakref import WeakValueDictionary

from headway.deployments.control.protocol import ControllerProtocol
from headway.deployments.control.system_actors import (
    CONTROLLER,
    call_control,
    find_actor,
    when_answered,
)
from headway.deployments.routing.router import Router
from headway.deployments.specs import DeploymentKey, RoutingTable
from headway.exceptions import ActorUnavailableError, RayError
from headway.runtime.backend import RuntimeBackend
from headway.runtime.refs import ObjectRef
from headway.runtime.session import current_backend


class RoutingTableCache:
    """Follows the controller's table by long polling, and keeps each deployment's router.

    While the controller is down, calls still go to the replicas that it last listed.
    """

    def __init__(self, backend: RuntimeBackend, queue_limit: int | None = None) -> None:
        """`queue_limit` bounds the calls that wait for a deployment with no limit of its own."""
        self.backend = backend
        self.table = RoutingTable()
        self.server_name: str | None = None
        """An HTTP server sets this before `connect`, so that changes to apps wait for it."""
        self._queue_limit = queue_limit
        # Each version of a graph has keys of its own. Once the table drops a key, only the calls
        # that are unfinished, or being made, keep its router alive.
        self._routers = WeakValueDictionary[DeploymentKey, Router]()
        self._listed_routers: dict[DeploymentKey, Router] = {}
        self.controller: ObjectRef | None = None
        self._refreshing = False
        self._refresh_again = False

    def ensure_connected(self, key: DeploymentKey) -> None:
        """Connects if the deployment is unknown. Call it before `router`, without the lock."""
        if self.controller is None and key not in self.table.targets:
            self.connect()

    def router(self, key: DeploymentKey) -> Router:
        if router := self._listed_routers.get(key):
            return router
        with self.backend.loop:
            if (router := self._routers.get(key)) is None:
                router = Router(
                    self.backend, key, lambda: self.controller, self._refresh, self._queue_limit
                )
                router.update(self.table.targets.get(key), is_fresh=False)
            self._routers[key] = self._listed_routers[key] = router
            return router

    def connect(self) -> ObjectRef | None:
        """Finds the controller, if there is one, and follows its table."""
        controller = find_actor(CONTROLLER)
        with self.backend.loop:
            if controller and controller != self.controller:
                self.controller = controller
                self._follow(controller)
        return controller

    def fetch(self) -> RoutingTable:
        """The table as it is now. Blocks."""
        table = None
        if controller := self.connect():
            poll = call_control(controller, ControllerProtocol.poll_table, 0)
            (table,) = self.backend.get([poll], None)
        self.apply(table or RoutingTable(self.table.version + 1))
        return self.table

    def apply(self, table: RoutingTable, *, is_fresh: bool = False) -> None:
        with self.backend.loop:
            if table.version > self.table.version:
                self.table = table
            self._listed_routers = {
                k: each for k, each in self._listed_routers.items() if k in self.table.targets
            }
            for key, router in list(self._routers.items()):
                router.update(self.table.targets.get(key), is_fresh=is_fresh)

    def set_problem(self, problem: str | None) -> None:
        """Shows in the status why the table may be out of date, until the next table comes."""
        with self.backend.loop:
            if problem != self.table.status["problem"]:
                self.table = replace(self.table, status={**self.table.status, "problem": problem})

    def has_urgent_calls(self) -> bool:
        with self.backend.loop:
            return any(router.has_urgent_calls for router in self._routers.values())

    def request_metrics(self) -> ObjectRef | None:
        """Asks the controller for its metrics, after reporting the calls held in this process."""
        with self.backend.loop:
            for router in self._routers.values():
                router.report_backlog()
            controller = self.controller
            return controller and call_control(controller, ControllerProtocol.collect_metrics)

    def _follow(self, controller: ObjectRef) -> None:
        def received(answer: ObjectRef) -> None:
            if self.controller == controller and (table := self._read(answer, controller)):
                self.apply(table)
            if self.controller == controller:
                self._follow(controller)

        version, name = self.table.version, self.server_name
        poll = call_control(controller, ControllerProtocol.poll_table, version, name)
        when_answered(poll, received)

    def _refresh(self) -> None:
        """Fetches the table at once, for a call to a deployment that may be newer than it."""

        def received(answer: ObjectRef) -> None:
            again, self._refreshing, self._refresh_again = self._refresh_again, False, False
            self.apply(self._read(answer, controller) or self.table, is_fresh=not again)
            if again:
                self._refresh()

        if (controller := self.controller) is None:
            self.backend.loop.soon(lambda: self.apply(self.table, is_fresh=True))
        elif self._refreshing:
            self._refresh_again = True
        else:
            self._refreshing = True
            when_answered(call_control(controller, ControllerProtocol.poll_table, 0), received)

    def _read(self, answer: ObjectRef, controller: ObjectRef | None) -> RoutingTable | None:
        try:
            table: RoutingTable = answer._result()
        except ActorUnavailableError:  # the controller has been restarted
            return None
        except RayError:
            if self.controller == controller:
                self.controller = None
            return None
        return table


class _Current:
    cache: RoutingTableCache | None = None


def current_table_cache() -> RoutingTableCache:
    backend = current_backend()
    if _Current.cache is None or _Current.cache.backend is not backend:
        with backend.loop:
            if _Current.cache is None or _Current.cache.backend is not backend:
                _Current.cache = RoutingTableCache(backend)
    return _Current.cache
