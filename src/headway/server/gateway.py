"""An HTTP server in an actor, for `serve.run(port=...)`."""

import asyncio
from contextlib import ExitStack, closing
from contextvars import Context

from starlette.applications import Starlette

from headway.exceptions import InvalidRequest
from headway.jobs.store import store_for
from headway.server.app import create_app, http_directory
from headway.server.forwarding import warn_of_hidden_apps
from headway.server.keys import Keys
from headway.server.listener import Listener
from headway.server.runner import HttpServer


class Gateway:
    def __init__(self) -> None:
        self._directory = http_directory()
        self._bound: dict[tuple[str, int], tuple[Listener, Starlette, Keys | None]] = {}
        self._servers: dict[Listener, tuple[HttpServer, asyncio.Task[None]]] = {}

    async def open(self, host: str, port: int, keys: Keys | None) -> None:
        """It refuses connections until the next `catch_up`, so no probe takes it for ready.

        A port that is open keeps its keys, unless it is given others.
        """
        if (host, port) not in self._bound:
            with ExitStack() as undo:
                listener = undo.enter_context(closing(Listener(host, port)))
                app = create_app(self._directory, store_for(None, port), keys=keys)
                undo.pop_all()
            self._bound[host, port] = listener, app, keys
            if keys is None:
                listener.warn_if_exposed("give serve.run an api_key or keys")
        elif keys:
            *_, in_force = self._bound[host, port]
            if in_force is None:
                raise InvalidRequest(
                    f"port {port} is open without keys; call serve.shutdown() first, or use another"
                )
            in_force.replace(keys)

    async def catch_up(self) -> None:
        """Returns once the ports offer all apps that are running."""
        warn_of_hidden_apps(await asyncio.to_thread(self._directory.fetch))
        for listener, app, _ in self._bound.values():
            if listener in self._servers:
                continue
            server = HttpServer(app, listener, lambda: None, handles_signals=False)
            task = asyncio.create_task(server.serve([listener.socket]), context=Context())
            self._servers[listener] = server, task

    async def close(self) -> None:
        for server, _ in self._servers.values():
            server.stop()
        await asyncio.gather(*(task for _, task in self._servers.values()))
