"""An HTTP server in an actor, for `serve.run(port=...)`."""

import asyncio
import logging
from contextlib import ExitStack, closing
from contextvars import Context
from dataclasses import dataclass
from itertools import count

from headway.deployments.control.controller_watch import watch_controller
from headway.deployments.control.system_actors import SavedState
from headway.deployments.routing.table_cache import RoutingTableCache
from headway.exceptions import HeadwayError, InvalidRequest
from headway.jobs.store import store_for
from headway.runtime.session import current_backend
from headway.server.app import MAX_QUEUED, create_app
from headway.server.keys import ApiKeys
from headway.server.middleware.origins import CheckSites
from headway.server.routes.apps import warn_of_hidden_apps
from headway.server.sites import AllowedSites
from headway.server.transport.capacity import CapacityUsage
from headway.server.transport.listener import Listener
from headway.server.transport.server import HttpServer

logger = logging.getLogger("headway.serve")

RETRY_SECONDS = 1.0
"""Between tries to open a port again."""


@dataclass
class _Port:
    listener: Listener
    app: CheckSites
    keys: ApiKeys | None


class Gateway:
    """After a restart it opens the same ports, behind the same keys."""

    def __init__(
        self, saved: SavedState[dict[tuple[str, int], tuple[ApiKeys | None, AllowedSites]]]
    ) -> None:
        self._saved = saved
        self._directory = RoutingTableCache(current_backend(), MAX_QUEUED)
        self._usage = CapacityUsage()
        self._bound: dict[tuple[str, int], _Port] = {}
        self._servers: dict[Listener, tuple[HttpServer, asyncio.Task[None]]] = {}
        self._watch: asyncio.Task[str] | None = None
        self._lost = saved.load() or {}  # open before the restart, and not yet since
        if self._lost:
            logger.warning("The process behind serve.run's ports died, and is being replaced")
        self._reopening = [asyncio.create_task(self._keep_trying(*at)) for at in self._lost]

    async def open(self, host: str, port: int, keys: ApiKeys | None, sites: AllowedSites) -> None:
        """It refuses connections until the next `catch_up`, so no probe takes it for ready.

        A port that is open keeps its keys, origins and hosts, unless it is given others.
        """
        self._reopen(host, port)
        self._open(host, port, keys, sites)
        bound = {at: (each.keys, each.app.sites) for at, each in self._bound.items()}
        self._saved.save(self._lost | bound)

    async def _keep_trying(self, host: str, port: int) -> None:
        """Another program may have taken the port or its data folder since the restart."""
        for attempt in count():
            try:
                self._reopen(host, port)
                break
            except HeadwayError as error:
                if attempt == 0:
                    logger.error("Port %d will be opened again once it can be: %s", port, error)
            await asyncio.sleep(RETRY_SECONDS)
        await self.catch_up()

    def _reopen(self, host: str, port: int) -> None:
        if guards := self._lost.get((host, port)):
            self._open(host, port, *guards)
            del self._lost[host, port]

    def _open(self, host: str, port: int, keys: ApiKeys | None, sites: AllowedSites) -> None:
        if (bound := self._bound.get((host, port))) is None:
            with ExitStack() as undo:
                listener = undo.enter_context(closing(Listener(host, port)))
                routes = create_app(self._directory, store_for(None, port), keys=keys)
                undo.pop_all()
            app = CheckSites(routes, listener, sites, has_keys=keys is not None)
            self._bound[host, port] = _Port(listener, app, keys)
            if keys is None:
                listener.warn_if_exposed("give serve.run an api_key or keys")
            return
        if keys:
            if bound.keys is None:
                raise InvalidRequest(
                    f"port {port} is open without keys; call serve.shutdown() first, or use another"
                )
            bound.keys.replace(keys)
        bound.app.allow(sites)

    async def catch_up(self) -> None:
        """Returns once the ports offer all apps that are running."""
        warn_of_hidden_apps(await asyncio.to_thread(self._directory.fetch))
        if self._watch is None or self._watch.done():
            self._watch = asyncio.create_task(watch_controller(self._directory), context=Context())
        for port in self._bound.values():
            if (listener := port.listener) in self._servers:
                continue
            server = HttpServer(
                port.app, listener, lambda: None, handles_signals=False, usage=self._usage
            )
            task = asyncio.create_task(server.serve([listener.socket]), context=Context())
            self._servers[listener] = server, task

    async def close(self) -> None:
        self._saved.save({})  # or a restart while it drains would open the ports again
        for task in self._reopening:
            task.cancel()
        for server, _ in self._servers.values():
            server.stop()
        await asyncio.gather(*(task for _, task in self._servers.values()))
