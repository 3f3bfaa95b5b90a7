"""Reaches actors over Unix sockets."""

import logging
import pickle
import socket
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any

from headway.runtime.embedded.load_file import ActorLoadFile, map_load
from headway.runtime.loop import WRITE, Loop
from headway.runtime.rpc.descriptors import RETRY_SECONDS
from headway.runtime.rpc.links import Accept, Handlers, Message, MessageLink

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 16

logger = logging.getLogger("headway.runtime.embedded.wire")


class Connection:
    """What is sent under one hold of the lock goes out as one pickle, in one write.

    If a `sender` is given, each handler gets it as its first argument.
    """

    def __init__(
        self,
        loop: Loop,
        sock: socket.socket,
        handlers: Handlers,
        lost: Callable[[], None],
        *sender: object,
    ) -> None:
        self._loop = loop
        self._socket = sock
        self._handlers = handlers
        self._lost = lost
        self._sender = sender
        self._incoming = bytearray()
        self._messages: list[Message] = []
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

    def greet(self, *arguments: Any) -> None:
        """Sends, before any message, what the other end needs to make its own `Connection`."""
        data = pickle.dumps(arguments, pickle.HIGHEST_PROTOCOL)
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
            messages = pickle.loads(incoming[_LENGTH.size : end])
            del incoming[:end]
            self._loop.traffic += len(messages)
            for name, arguments in messages:
                self._handlers[name](*self._sender, *arguments)


def listen(loop: Loop, path: str, accepted: Callable[[socket.socket], None]) -> None:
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


def read_greeting(sock: socket.socket) -> tuple[Any, ...]:
    def read(size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := sock.recv(size - len(data))):
                raise EOFError("the connection closed")
            data += more
        return data

    message: tuple[Any, ...] = pickle.loads(read(*_LENGTH.unpack(read(_LENGTH.size))))
    return message


class Sockets:
    """Implements `Transport`."""

    def __init__(self, loop: Loop, hub: MessageLink, own_address: str) -> None:
        self._loop = loop
        self._hub = hub
        self._address = own_address

    def connect(
        self, actor_id: int, address: str, handlers: Handlers, lost: Callable[[], None]
    ) -> tuple[MessageLink, Sequence[int]]:
        load = map_load(address) or (0, 0, 0)  # first, so that its failure leaves nothing open
        return Connection(self._loop, connect(address, 0), handlers, lost), load

    def listen(self, called: Callable[[Accept], None], *, served: bool) -> ActorLoadFile | None:
        def accepted(sock: socket.socket) -> None:
            called(
                lambda handlers, lost, caller: Connection(self._loop, sock, handlers, lost, caller)
            )

        ledger = ActorLoadFile(self._address) if served else None
        listen(self._loop, self._address, accepted)
        self._hub.send("listening", self._address)
        return ledger
