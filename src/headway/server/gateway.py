"""An HTTP server in an actor, for `serve.run(port=...)`."""

import asyncio
import logging
from contextlib import ExitStack, closing
from contextvars import Context
from dataclasses import dataclass
from itertools import count

from headway.deployments.control.supervision import watch_controller
from headway.deployments.control.system_actors import SavedState
from headway.deployments.routing.table_cache import RoutingTableCache
from headway.exceptions import HeadwayError, InvalidRequest
from headway.jobs.store import store_for
from headway.runtime.session import current_backend
from headway.server.app import MAX_QUEUED, create_app
from headway.server.keys import ApiKeys
from headway.server.middleware.origins import CheckSites
from headway.server.middleware.timeout import with_timeout
from headway.server.routes.apps import warn_of_hidden_apps
from headway.server.sites import AllowedSites
from headway.server.transport.capacity import CapacityUsage
from headway.server.transport.listener import Listener
from headway.server.transport.server import HttpServer

logger = logging.getLogger("headway.serve")

RETRY_SECONDS = 1.0
"""The pause between attempts to reopen a port."""

_PortGuards = dict[tuple[str, int], tuple[ApiKeys | None, AllowedSites, float | None]]
"""What guards each open host and port, and its default timeout."""


@dataclass
class _Port:
    listener: Listener
    app: CheckSites
    keys: ApiKeys | None
    timeout: float | None
    running: tuple[HttpServer, asyncio.Task[None]] | None = None


class Gateway:
    """The actor behind `serve.run`'s ports. After a restart it reopens them, with the same keys."""

    def __init__(self, saved: SavedState[_PortGuards]) -> None:
        self._saved = saved
        self._table_cache = RoutingTableCache(current_backend(), MAX_QUEUED)
        self._usage = CapacityUsage()
        self._bound: dict[tuple[str, int], _Port] = {}
        self._watch: asyncio.Task[str] | None = None
        self._to_reopen = saved.load() or {}  # open before the restart, and not yet since
        if self._to_reopen:
            logger.warning("The process behind serve.run's ports died, and is being replaced")
        self._reopening = [asyncio.create_task(self._retry_open(*at)) for at in self._to_reopen]

    async def open(
        self,
        host: str,
        port: int,
        keys: ApiKeys | None,
        sites: AllowedSites,
        timeout: float | None = None,
    ) -> None:
        """Binds a port, which refuses connections until `sync` so that it cannot pass for ready.

        A port that is open keeps its keys, origins and hosts, unless it is given others. It always
        keeps its `timeout`, in seconds, which is for requests without `X-Timeout`.
        """
        self._reopen(host, port)
        self._open(host, port, keys, sites, timeout)
        bound = {at: (each.keys, each.app.sites, each.timeout) for at, each in self._bound.items()}
        self._saved.save(self._to_reopen | bound)

    async def _retry_open(self, host: str, port: int) -> None:
        """Another program may have taken the port or its data folder since the restart."""
        for attempt in count():
            try:
                self._reopen(host, port)
                break
            except HeadwayError as error:
                if attempt == 0:
                    logger.error("Port %d will be opened again once it can be: %s", port, error)
            await asyncio.sleep(RETRY_SECONDS)
        await self.sync()

    def _reopen(self, host: str, port: int) -> None:
        if guards := self._to_reopen.get((host, port)):
            self._open(host, port, *guards)
            del self._to_reopen[host, port]

    def _open(
        self, host: str, port: int, keys: ApiKeys | None, sites: AllowedSites, timeout: float | None
    ) -> None:
        if (bound := self._bound.get((host, port))) is None:
            with ExitStack() as undo:
                listener = undo.enter_context(closing(Listener(host, port)))
                routes = create_app(self._table_cache, store_for(None, port), keys=keys)
                undo.pop_all()
            app = CheckSites(routes, listener, sites, has_keys=keys is not None)
            self._bound[host, port] = _Port(listener, app, keys, timeout)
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

    async def sync(self) -> None:
        """Fetches the current routing table, and starts serving on any new ports."""
        warn_of_hidden_apps(await asyncio.to_thread(self._table_cache.fetch))
        if self._watch is None or self._watch.done():
            watching = watch_controller(self._table_cache)
            self._watch = asyncio.create_task(watching, context=Context())
        for port in self._bound.values():
            if not port.running:
                app = with_timeout(port.app, port.timeout)
                server = HttpServer(app, port.listener, usage=self._usage)
                port.running = server, asyncio.create_task(server.serve(), context=Context())

    async def close(self) -> None:
        self._saved.save({})  # or a restart while it drains would open the ports again
        for task in self._reopening:
            task.cancel()
        running = [port.running for port in self._bound.values() if port.running]
        for server, _ in running:
            server.stop()
        await asyncio.gather(*(task for _, task in running))
