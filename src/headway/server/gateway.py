"""An HTTP server in an actor, for `serve.run(port=...)`."""

import asyncio
from contextvars import Context

from headway.server.app import create_app
from headway.server.listener import Listener
from headway.server.runner import HttpServer


class Gateway:
    def __init__(self) -> None:
        self._app, self._directory = create_app()
        self._servers: dict[tuple[str, int], tuple[HttpServer, asyncio.Task[None], str]] = {}

    async def open(self, host: str, port: int) -> str:
        """Returns the port's URL. It offers all apps that are running by then."""
        if (host, port) not in self._servers:
            listener, ready = Listener(host, port), asyncio.Event()
            server = HttpServer(self._app, listener, ready.set, handles_signals=False)
            task = asyncio.create_task(server.serve([listener.socket]), context=Context())
            self._servers[host, port] = server, task, listener.url
            await ready.wait()
        return self._servers[host, port][2]

    async def catch_up(self) -> None:
        await asyncio.to_thread(self._directory.fetch)

    async def close(self) -> None:
        for server, _, _ in self._servers.values():
            server.stop()
        await asyncio.gather(*(task for _, task, _ in self._servers.values()))
