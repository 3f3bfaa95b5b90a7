"""An HTTP server in an actor, for `serve.run(port=...)`."""

import asyncio
from contextlib import ExitStack, closing
from contextvars import Context
from dataclasses import dataclass

from headway.exceptions import InvalidRequest
from headway.jobs.store import store_for
from headway.server.app import create_app, http_directory
from headway.server.capacity import Usage
from headway.server.forwarding import warn_of_hidden_apps
from headway.server.keys import Keys
from headway.server.listener import Listener
from headway.server.origins import GuardSites
from headway.server.runner import HttpServer
from headway.server.sites import Sites


@dataclass
class _Port:
    listener: Listener
    app: GuardSites
    keys: Keys | None


class Gateway:
    def __init__(self) -> None:
        self._directory = http_directory()
        self._usage = Usage()
        self._bound: dict[tuple[str, int], _Port] = {}
        self._servers: dict[Listener, tuple[HttpServer, asyncio.Task[None]]] = {}

    async def open(self, host: str, port: int, keys: Keys | None, sites: Sites) -> None:
        """It refuses connections until the next `catch_up`, so no probe takes it for ready.

        A port that is open keeps its keys, origins and hosts, unless it is given others.
        """
        if (bound := self._bound.get((host, port))) is None:
            with ExitStack() as undo:
                listener = undo.enter_context(closing(Listener(host, port)))
                routes = create_app(self._directory, store_for(None, port), keys=keys)
                undo.pop_all()
            app = GuardSites(routes, listener, sites, has_keys=keys is not None)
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
        for port in self._bound.values():
            if (listener := port.listener) in self._servers:
                continue
            server = HttpServer(
                port.app, listener, lambda: None, handles_signals=False, usage=self._usage
            )
            task = asyncio.create_task(server.serve([listener.socket]), context=Context())
            self._servers[listener] = server, task

    async def close(self) -> None:
        for server, _ in self._servers.values():
            server.stop()
        await asyncio.gather(*(task for _, task in self._servers.values()))
