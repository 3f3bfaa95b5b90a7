"""How callers reach embedded actors, and the files in which those report their load.

The sockets are in a folder that only their user can enter, so what arrives is trusted.
"""

import mmap
import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from headway.runtime.loop import Loop
from headway.runtime.rpc.links import Accept, Handlers, LoadReporter, MessageLink
from headway.runtime.rpc.protocols import CoordinatorMessages
from headway.runtime.rpc.sockets import SocketLink, connect, listen
from headway.scheduling.slots import CONTROL, class_index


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
