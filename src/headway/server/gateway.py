"""An HTTP server in an actor, for `serve.run(port=...)`."""

import asyncio
from contextvars import Context

from headway.server.app import create_app
from headway.server.listener import Listener
from headway.server.runner import HttpServer


class Gateway:
    def __init__(self) -> None:
        self._app, self._directory = create_app()
        self._bound: dict[tuple[str, int], Listener] = {}
        self._servers: dict[Listener, tuple[HttpServer, asyncio.Task[None]]] = {}

    async def open(self, host: str, port: int) -> None:
        """It refuses connections until the next `catch_up`, so no probe takes it for ready."""
        if (host, port) not in self._bound:
            self._bound[host, port] = Listener(host, port)

    async def catch_up(self) -> None:
        """Returns once the ports offer all apps that are running."""
        await asyncio.to_thread(self._directory.fetch)
        for listener in set(self._bound.values()).difference(self._servers):
            server = HttpServer(self._app, listener, lambda: None, handles_signals=False)
            task = asyncio.create_task(server.serve([listener.socket]), context=Context())
            self._servers[listener] = server, task

    async def close(self) -> None:
        for server, _ in self._servers.values():
            server.stop()
        await asyncio.gather(*(task for _, task in self._servers.values()))
