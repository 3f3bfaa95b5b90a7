"""Accepts connections while descriptors are to spare, and else makes room by dropping idle ones."""

import asyncio
import heapq
import socket
from collections.abc import Callable
from operator import itemgetter

from headway.server.capacity import Usage, max_connections
from headway.server.connection import Connection

GRACE_SECONDS = 0.5
"""How long any client has to send its request, however many others want its connection."""
RETRY_SECONDS = 0.02
_ACCEPTS_AT_ONCE = 64


class Acceptor:
    """It stands in for the event loop's own server, which accepts until no descriptor is left."""

    def __init__(
        self, listening: socket.socket, usage: Usage, connect: Callable[[], Connection]
    ) -> None:
        self._socket, self._usage, self._connect = listening, usage, connect
        self._loop = asyncio.get_running_loop()
        self._opening: set[asyncio.Task[None]] = set()
        self._retry: asyncio.TimerHandle | None = None
        listening.setblocking(False)
        self._listen()

    async def close(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        await asyncio.gather(*self._opening)

    def _listen(self) -> None:
        self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        free = max_connections() - self._usage.opening - sum(map(len, self._usage.ports))
        if free <= 0:
            self._make_room()
        for _ in range(min(free, _ACCEPTS_AT_ONCE)):
            try:
                accepted, _ = self._socket.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # the process's own needs have taken the rest
                self._make_room()
                return
            self._usage.opening += 1
            self._opening.add(task := self._loop.create_task(self._open(accepted)))
            task.add_done_callback(self._opening.discard)

    async def _open(self, accepted: socket.socket) -> None:
        try:
            await self._loop.connect_accepted_socket(self._connect, accepted)
        except OSError:
            accepted.close()
        finally:
            self._usage.opening -= 1

    def _make_room(self) -> None:
        """Drops the clients that have been silent longest. A body that flows goes last."""
        if self._usage.opening:  # they have no timer to compare until the loop's next turn
            return
        now = self._loop.time()
        connections: list[Connection] = [each for port in self._usage.ports for each in port]
        waits = [(*wait, each) for each in connections if (wait := each.timer.wait())]
        worst = heapq.nsmallest(max_connections() // 16, waits, key=itemgetter(0))
        dropped = [
            each
            for rank, (earned_until, since, each) in enumerate(worst)
            if since < now - GRACE_SECONDS and (rank == 0 or earned_until < now)
        ]
        for connection in dropped:
            connection.transport.abort()
        if not dropped:  # new clients wait in the kernel's backlog meanwhile
            self._loop.remove_reader(self._socket.fileno())
            self._retry = self._loop.call_later(RETRY_SECONDS, self._listen)
