"""Runs an ASGI application under uvicorn, and accepts its connections."""

import asyncio
import heapq
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import itemgetter

import uvicorn
from starlette.types import ASGIApp

from headway.server.middleware.tracking import TrackRequests
from headway.server.transport.capacity import CapacityUsage, ReserveCapacity, max_connections
from headway.server.transport.connection import HttpConnection
from headway.server.transport.listener import Listener
from headway.server.transport.websocket import MAX_MESSAGE_BYTES, WebSocketConnection

DRAIN_SECONDS = 20.0
"""How long requests get to finish after SIGTERM. Kubernetes kills a process after 30."""
GRACE_SECONDS = 0.5
"""How long any client has to send its request, however many others want its connection."""
RETRY_SECONDS = 0.02
_ACCEPTS_AT_ONCE = 64


class HttpServer(uvicorn.Server):
    """Serves one `Listener`. SIGTERM lets requests finish, and SIGINT does not.

    uvicorn's own main loop polls for a signal ten times a second. This one sleeps until it stops.
    It also accepts connections itself, since asyncio would accept until no descriptor is left.
    """

    def __init__(
        self,
        app: ASGIApp,
        listener: Listener,
        on_ready: Callable[[], None] = lambda: None,
        *,
        usage: CapacityUsage | None = None,
    ) -> None:
        """Servers in one process share a `usage`."""
        self._usage = usage or CapacityUsage()
        config = uvicorn.Config(
            TrackRequests(ReserveCapacity(app, self._usage)),
            loop="uvloop",
            http=HttpConnection,
            ws=WebSocketConnection,
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,  # it would stall the loop that every request shares
            lifespan="on",
            forwarded_allow_ips=["127.0.0.1", "::1"],  # so redirects keep a proxy's https
            access_log=False,
            log_config=None,  # uvicorn's records go to the program's own handlers
            log_level="warning",
        )
        super().__init__(config)
        self.handles_signals = False
        """Set it before `run`, if the server is to own its process's SIGINT and SIGTERM."""
        self.drained = True
        """False if the server was stopped without waiting for its requests."""
        self._on_ready = on_ready
        self._stopping = asyncio.Event()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._socket = listener.socket
        self._opening: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None
        self._usage.ports.append(self.server_state.connections)
        listener.listen()

    def stop(self, drain_seconds: float = DRAIN_SECONDS) -> None:
        self.drained &= drain_seconds > 0
        self._stopping.set()
        asyncio.get_running_loop().call_later(drain_seconds, self._drop_connections)

    def stop_threadsafe(self) -> None:
        """Stops without draining. Any thread may call it."""
        if self._loop:
            self._loop.call_soon_threadsafe(self.stop, 0.0)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])  # no sockets, since `_accept` takes uvicorn's place

    async def main_loop(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._socket.setblocking(False)
        self._listen()
        self._on_ready()
        await self._stopping.wait()
        if self._retry:
            self._retry.cancel()
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        await asyncio.gather(*self._opening)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        if self.handles_signals:
            loop = asyncio.get_running_loop()
            loop.add_signal_handler(signal.SIGINT, self.stop, 0.0)
            loop.add_signal_handler(signal.SIGTERM, self.stop)
        yield  # closing the loop removes the handlers

    def _connect(self) -> HttpConnection:
        return HttpConnection(self.config, self.server_state, self.lifespan.state)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    def _listen(self) -> None:
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        free = max_connections() - self._usage.opening - sum(map(len, self._usage.ports))
        if free <= 0:
            self._make_room()
        for _ in range(min(free, _ACCEPTS_AT_ONCE)):
            try:
                accepted, _ = self._socket.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # the rest of the process has used up the descriptors
                self._make_room()
                return
            self._usage.opening += 1
            self._opening.add(task := asyncio.create_task(self._open(accepted)))
            task.add_done_callback(self._opening.discard)

    async def _open(self, accepted: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(self._connect, accepted)
        except OSError:
            accepted.close()
        finally:
            self._usage.opening -= 1

    def _make_room(self) -> None:
        """Drops the clients that have been silent longest. Active uploads are dropped last."""
        if self._usage.opening:  # new connections have no timer until the loop's next iteration
            return
        loop = asyncio.get_running_loop()
        now = loop.time()
        everyone = (each for port in self._usage.ports for each in port)
        connections = [each for each in everyone if not isinstance(each, WebSocketConnection)]
        waits = [(*wait, each) for each in connections if (wait := each.timer.waiting())]
        worst = heapq.nsmallest(max_connections() // 16, waits, key=itemgetter(0))
        dropped = [
            each
            for rank, (credit_until, since, each) in enumerate(worst)
            if since < now - GRACE_SECONDS and (rank == 0 or credit_until < now)
        ]
        for connection in dropped:
            connection.transport.abort()
        if not dropped:  # new clients wait in the kernel's backlog meanwhile
            loop.remove_reader(self._socket.fileno())
            self._retry = loop.call_later(RETRY_SECONDS, self._listen)
