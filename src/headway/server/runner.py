"""Runs an application under uvicorn until a signal stops it."""

import asyncio
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from headway.server.connection import Connection
from headway.server.listener import BACKLOG, Listener
from headway.server.tracking import TrackRequests

DRAIN_SECONDS = 20.0
"""How long requests get to finish after SIGTERM. Kubernetes kills a process after 30."""
KEEP_ALIVE_SECONDS = 75
"""Longer than clients and proxies keep an idle connection, so that they close it first."""


class HttpServer(uvicorn.Server):
    """uvicorn wakes ten times a second to look for a signal. This sleeps until there is one.

    SIGTERM lets requests finish, and SIGINT does not.
    """

    def __init__(
        self,
        app: ASGIApp,
        listener: Listener,
        on_ready: Callable[[], None],
        *,
        handles_signals: bool,
    ) -> None:
        config = uvicorn.Config(
            TrackRequests(app),
            loop="uvloop",
            http=Connection,
            ws="none",
            lifespan="on",
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            proxy_headers=False,
            access_log=False,
            log_config=None,  # its events go where the program's own do
            log_level="warning",
        )
        super().__init__(config)
        self.drained = True
        """False if it was told not to wait."""
        self._on_ready = on_ready
        self._handles_signals = handles_signals
        self._stopping = asyncio.Event()
        self._events: asyncio.AbstractEventLoop | None = None
        listener.listen()

    def stop(self, drain_seconds: float = DRAIN_SECONDS) -> None:
        self.drained &= drain_seconds > 0
        self._stopping.set()
        asyncio.get_running_loop().call_later(drain_seconds, self._drop_connections)

    def stop_from_outside(self) -> None:
        """At once, and from any thread."""
        if self._events:
            self._events.call_soon_threadsafe(self.stop, 0.0)

    async def main_loop(self) -> None:
        self._events = asyncio.get_running_loop()
        self._on_ready()
        await self._stopping.wait()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        if self._handles_signals:
            loop = asyncio.get_running_loop()
            loop.add_signal_handler(signal.SIGINT, self.stop, 0.0)
            loop.add_signal_handler(signal.SIGTERM, self.stop)
        yield  # closing the loop removes the handlers

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
