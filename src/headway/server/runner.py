"""Runs an application under uvicorn until a signal stops it."""

import asyncio
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from headway.server.acceptor import Acceptor
from headway.server.capacity import ClaimCapacity, Usage
from headway.server.connection import Connection
from headway.server.listener import Listener
from headway.server.tracking import TrackRequests

DRAIN_SECONDS = 20.0
"""How long requests get to finish after SIGTERM. Kubernetes kills a process after 30."""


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
        usage: Usage | None = None,
    ) -> None:
        """Servers in one process share a `usage`."""
        self._usage = usage or Usage()
        config = uvicorn.Config(
            TrackRequests(ClaimCapacity(app, self._usage)),
            loop="uvloop",
            http=Connection,
            ws="none",
            lifespan="on",
            forwarded_allow_ips=["127.0.0.1", "::1"],  # so redirects keep a proxy's https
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
        self._listener = listener
        self._usage.ports.append(self.server_state.connections)
        listener.listen()

    def stop(self, drain_seconds: float = DRAIN_SECONDS) -> None:
        self.drained &= drain_seconds > 0
        self._stopping.set()
        asyncio.get_running_loop().call_later(drain_seconds, self._drop_connections)

    def stop_from_outside(self) -> None:
        """At once, and from any thread."""
        if self._events:
            self._events.call_soon_threadsafe(self.stop, 0.0)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])  # uvicorn accepts on none of them

    async def main_loop(self) -> None:
        self._events = asyncio.get_running_loop()
        acceptor = Acceptor(self._listener.socket, self._usage, self._connect)
        self._on_ready()
        await self._stopping.wait()
        await acceptor.close()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        if self._handles_signals:
            loop = asyncio.get_running_loop()
            loop.add_signal_handler(signal.SIGINT, self.stop, 0.0)
            loop.add_signal_handler(signal.SIGTERM, self.stop)
        yield  # closing the loop removes the handlers

    def _connect(self) -> Connection:
        return Connection(self.config, self.server_state, self.lifespan.state)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
