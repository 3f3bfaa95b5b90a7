"""Messages between the processes of one runtime.

A message is a tuple: a name, then arguments. The receiver's method `on_<name>` handles it. Sockets
live in a folder that only their user can enter, so what arrives is trusted.
"""

import pickle
import selectors
import socket
import struct
from collections.abc import Callable
from typing import Any, Protocol

from headway.runtime.embedded.loop import Loop

Message = tuple[Any, ...]
_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 16


class Link(Protocol):
    def send(self, *message: Any) -> None:
        """Never blocks or raises. Call it with the loop's lock held."""


def handlers(*receivers: object) -> dict[str, Callable[..., None]]:
    return {
        name.removeprefix("on_"): getattr(receiver, name)
        for receiver in receivers
        for name in dir(type(receiver))
        if name.startswith("on_")
    }


class LocalLink:
    """Between the hub and the client in its own process. Nothing is copied."""

    def __init__(self, loop: Loop, receive: Callable[[Message], None]) -> None:
        self._soon = loop.soon
        self._receive = receive

    def send(self, *message: Any) -> None:
        self._soon(self._receive, message)


class Connection:
    """What is sent under one hold of the lock goes out in one write."""

    def __init__(
        self,
        loop: Loop,
        sock: socket.socket,
        receive: Callable[[Message], None],
        lost: Callable[[], None],
    ) -> None:
        self._loop = loop
        self._socket = sock
        self._receive = receive
        self._lost = lost
        self._incoming = bytearray()
        self._outgoing = bytearray()
        self._backed_up = False
        self._closed = False
        sock.setblocking(False)
        loop.watch(sock, self._ready)

    @property
    def is_drained(self) -> bool:
        return not self._outgoing

    def send(self, *message: Any) -> None:
        if self._closed:
            return
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        if not self._outgoing:
            self._loop.soon(self._write)
        self._outgoing += _LENGTH.pack(len(data))
        self._outgoing += data

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._outgoing.clear()
            self._loop.forget(self._socket)

    def _ready(self, events: int) -> None:
        if events & selectors.EVENT_WRITE:
            self._write()
        if events & selectors.EVENT_READ and not self._closed:
            self._read()

    def _write(self) -> None:
        if self._closed:
            return
        try:
            del self._outgoing[: self._socket.send(self._outgoing)]
        except BlockingIOError:
            pass
        except OSError:
            self._outgoing.clear()  # reading goes on, to the peer's last words and then its end
        if self._backed_up != bool(self._outgoing):
            self._backed_up = not self._backed_up
            self._loop.watch_writes(self._socket, self._backed_up)
            self._loop.notify()

    def _read(self) -> None:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
            self._lost()
            return
        incoming = self._incoming
        incoming += data
        while len(incoming) >= _LENGTH.size and not self._closed:
            end = _LENGTH.size + _LENGTH.unpack_from(incoming)[0]
            if len(incoming) < end:
                return
            message = pickle.loads(incoming[_LENGTH.size : end])
            del incoming[:end]
            self._receive(message)


def listen(loop: Loop, path: str, accepted: Callable[[socket.socket], None]) -> None:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)

    def accept(events: int) -> None:
        try:
            sock, _ = listener.accept()
        except BlockingIOError:
            return
        accepted(sock)

    loop.watch(listener, accept)


def connect(path: str) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.connect(path)
    except OSError:
        sock.close()
        raise
    return sock


def read_first(sock: socket.socket) -> Message:
    """Blocks for one message, before a socket is handed to a `Connection`."""

    def read(size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := sock.recv(size - len(data))):
                raise EOFError("the connection closed")
            data += more
        return data

    message: Message = pickle.loads(read(*_LENGTH.unpack(read(_LENGTH.size))))
    return message
