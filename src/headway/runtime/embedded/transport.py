"""Links over Unix sockets, and the files in which actors report their load.

The sockets are in a folder that only their user can enter, so what arrives is trusted.
"""

import logging
import mmap
import os
import pickle
import socket
import struct
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from headway.runtime.loop import WRITE, Loop
from headway.runtime.rpc.descriptors import RETRY_SECONDS
from headway.runtime.rpc.links import Accept, Handlers, LinkMessage, LoadReporter, MessageLink
from headway.runtime.rpc.messages import Handshake
from headway.runtime.rpc.protocols import CoordinatorMessages
from headway.scheduling.slots import CONTROL, class_index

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


class SocketTransport:
    """Implements `Transport`. An actor listens at the path `own_address`."""

    def __init__(self, loop: Loop, coordinator: CoordinatorMessages, own_address: str) -> None:
        self._loop = loop
        self._coordinator = coordinator
        self._address = own_address

    def connect(
        self, actor_id: int, address: str, handlers: Handlers, lost: Callable[[], None]
    ) -> tuple[MessageLink, Sequence[int]]:
        load = map_load(address) or (0, 0, 0)  # first, so that its failure leaves nothing open
        return SocketLink(self._loop, connect(address, 0), handlers, lost), load

    def listen(self, called: Callable[[Accept], object], *, is_routed: bool) -> LoadReporter | None:
        loop, load_file = self._loop, ActorLoadFile(self._address) if is_routed else None
        listen(loop, self._address, lambda sock: called(partial(SocketLink, loop, sock)))
        self._coordinator.actor_listening(self._address)
        return load_file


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


_LOAD_BYTES = 12  # a count for each class
_ID_BYTES = 12
_MAPPED_BYTES = 1024 * _ID_BYTES


def _load_path(address: str) -> Path:
    return Path(f"{address}.load")


class ActorLoadFile:
    """Implements `LoadReporter` with a shared file. Unlike a message, the file outlives the actor,
    and writing to it wakes no other process.

    If shared memory is full, there is no file. Callers then see only their own load, and must
    assume that every call that they sent has started.
    """

    def __init__(self, address: str) -> None:
        try:
            _load_path(address).write_bytes(bytes(_MAPPED_BYTES))
            self._file = os.open(_load_path(address), os.O_RDWR)
        except OSError:
            _load_path(address).unlink(missing_ok=True)
            self._file = -1  # which maps private memory
        self._mapped = mmap.mmap(self._file, _MAPPED_BYTES)
        self._load = memoryview(self._mapped).cast("i")
        self._end = _LOAD_BYTES
        self._answered = deque[tuple[int, Callable[[], bool]]]()

    def count(self, priority: float, change: int) -> None:
        if priority != CONTROL:
            self._load[class_index(priority)] += change

    def started(self, call_id: int) -> int:
        if self._answered and self._answered[0][1]():
            offset = self._answered.popleft()[0]
        else:
            offset, self._end = self._end, self._end + _ID_BYTES
        if offset < _MAPPED_BYTES:
            self._mapped[offset : offset + _ID_BYTES] = call_id.to_bytes(_ID_BYTES)
        else:
            with suppress(OSError):  # with shared memory full, serving matters more
                os.pwrite(self._file, call_id.to_bytes(_ID_BYTES), offset)
        return offset

    def answered(self, offset: int, has_left: Callable[[], bool]) -> None:
        self._answered.append((offset, has_left))

    def has_delivered(self) -> bool:
        return all(has_left() for _, has_left in list(self._answered))


def map_load(address: str) -> Sequence[int] | None:
    """A live view of the counts, if the actor has a load file."""
    try:
        with _load_path(address).open("rb") as file:
            counts = mmap.mmap(file.fileno(), _LOAD_BYTES, access=mmap.ACCESS_READ)
    except FileNotFoundError:
        return None
    return memoryview(counts).cast("i")


def remove_actor_files(address: str) -> frozenset[int] | None:
    """Removes a dead actor's socket and load file. Returns a set with every unanswered call that
    had started, or None if the file cannot be read."""
    Path(address).unlink(missing_ok=True)
    try:
        data = _load_path(address).read_bytes()
    except OSError:
        return None
    finally:
        _load_path(address).unlink(missing_ok=True)
    offsets = range(_LOAD_BYTES, len(data), _ID_BYTES)
    return frozenset(int.from_bytes(data[offset : offset + _ID_BYTES]) for offset in offsets)
