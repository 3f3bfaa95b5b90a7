"""Runs an application under uvicorn until a signal stops it."""

import asyncio
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from headway.server.connection import Connection
from headway.server.listener import BACKLOG, Listener

DRAIN_SECONDS = 20.0
"""How long requests get to finish after SIGTERM. Kubernetes kills a process after 30."""
KEEP_ALIVE_SECONDS = 75
"""Longer than clients and proxies keep an idle connection, so that they close it first."""


def run(app: ASGIApp, listener: Listener, *, on_ready: Callable[[], None]) -> None:
    """Serves until SIGTERM, which lets requests finish, or SIGINT, which does not."""
    config = uvicorn.Config(
        app,
        loop="uvloop",
        http=Connection,
        ws="none",
        lifespan="off",
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        proxy_headers=False,
        access_log=False,
        log_level="warning",
    )
    listener.listen()
    _Server(config, on_ready).run([listener.socket])


class _Server(uvicorn.Server):
    """uvicorn wakes ten times a second to look for a signal. This sleeps until there is one."""

    def __init__(self, config: uvicorn.Config, on_ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._on_ready = on_ready
        self._stopping = asyncio.Event()

    async def main_loop(self) -> None:
        self._on_ready()
        await self._stopping.wait()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self._stop, 0.0)
        loop.add_signal_handler(signal.SIGTERM, self._stop, DRAIN_SECONDS)
        yield  # closing the loop removes the handlers

    def _stop(self, drain_seconds: float) -> None:
        self._stopping.set()
        asyncio.get_running_loop().call_later(drain_seconds, self._drop_connections)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
