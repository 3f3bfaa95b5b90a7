"""Links over Unix sockets. What arrives is unpickled, so only the same user may reach one."""

import logging
import pickle
import socket
import struct
import time
from collections.abc import Callable
from typing import Any

from headway.runtime.loop import WRITE, Loop
from headway.runtime.rpc.descriptors import RETRY_SECONDS
from headway.runtime.rpc.links import Handlers, LinkMessage
from headway.runtime.rpc.messages import Handshake

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 16

logger = logging.getLogger("headway.runtime.embedded.wire")


class SocketLink:
    """Implements `MessageLink`. All that is sent under one hold of the loop's lock goes out as one
    pickle, in one write."""

    def __init__(
        self, loop: Loop, sock: socket.socket, handlers: Handlers, lost: Callable[[], None]
    ) -> None:
        self._loop = loop
        self._socket = sock
        self._handlers = handlers
        self._lost = lost
        self._incoming = bytearray()
        self._messages: list[LinkMessage] = []
        self._outgoing = bytearray()  # what the socket had no room for
        self._backed_up = False
        self._closed = False
        sock.setblocking(False)
        loop.watch(sock, self._ready)

    def is_drained(self) -> bool:
        return not (self._messages or self._outgoing)

    def send(self, name: str, /, *arguments: Any) -> None:
        if not self._messages:
            self._loop.writes.append(self._flush)
        self._loop.traffic += 1
        self._messages.append((name, arguments))

    def send_handshake(self, handshake: Handshake) -> None:
        """Call it before any `send`. The other end blocks in `read_handshake`."""
        data = pickle.dumps(handshake, pickle.HIGHEST_PROTOCOL)
        self._outgoing += _LENGTH.pack(len(data)) + data
        self._write()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._outgoing.clear()
            self._loop.forget(self._socket)

    def _ready(self, events: int) -> None:
        if events & WRITE:
            self._write()
        if events != WRITE and not self._closed:
            self._read()

    def _flush(self) -> None:
        data = pickle.dumps(self._messages, pickle.HIGHEST_PROTOCOL)
        self._messages.clear()
        if not self._closed:
            self._outgoing += _LENGTH.pack(len(data))
            self._outgoing += data
            if not self._backed_up:
                self._write()

    def _write(self) -> None:
        if self._closed:
            return
        try:
            del self._outgoing[: self._socket.send(self._outgoing)]
        except BlockingIOError:
            pass
        except OSError:
            self._outgoing.clear()  # reading goes on, until the peer's last message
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
            messages = pickle.loads(incoming[_LENGTH.size : end])
            del incoming[:end]
            self._loop.traffic += len(messages)
            for name, arguments in messages:
                self._handlers[name](*arguments)


def listen(loop: Loop, path: str, accepted: Callable[[socket.socket], object]) -> None:
    """While this process has no descriptor to spare, callers wait in the backlog."""
    listener, warned = socket.socket(socket.AF_UNIX), False
    listener.bind(path)
    listener.listen(socket.SOMAXCONN)
    listener.setblocking(False)

    def accept(events: int) -> None:
        nonlocal warned
        try:
            sock, _ = listener.accept()
        except BlockingIOError:
            return
        except OSError as error:
            if not warned:
                logger.warning("New connections to %s have to wait: %s", path, error.strerror)
            warned = True
            loop.pause(listener, time.monotonic() + RETRY_SECONDS)
            return
        accepted(sock)

    loop.watch(listener, accept)


def connect(path: str, timeout: float) -> socket.socket:
    """Raises `BlockingIOError` if the listener's backlog is full."""
    sock = socket.socket(socket.AF_UNIX)
    try:
        sock.settimeout(timeout)
        sock.connect(path)
    except OSError:
        sock.close()
        raise
    return sock


def read_handshake(sock: socket.socket) -> Handshake:
    def read(size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := sock.recv(size - len(data))):
                raise EOFError("the connection closed")
            data += more
        return data

    handshake: Handshake = pickle.loads(read(*_LENGTH.unpack(read(_LENGTH.size))))
    return handshake
