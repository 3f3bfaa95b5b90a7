"""A `RoutedActor`'s shared file, which tells callers its load and the calls that it has started.

Unlike a message, the file outlives the actor, and writing to it wakes no other process.
"""

import mmap
import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from headway.scheduling.slots import CONTROL, class_index

_LOAD_BYTES = 12  # a count for each class
_ID_BYTES = 12
_MAPPED_BYTES = 1024 * _ID_BYTES


def _path(address: str) -> Path:
    return Path(f"{address}.load")


class ActorLoadFile:
    """Implements `LoadReporter`.

    If shared memory is full, there is no file. Callers then see only their own load, and must
    assume that every call that they sent has started.
    """

    def __init__(self, address: str) -> None:
        try:
            _path(address).write_bytes(bytes(_MAPPED_BYTES))
            self._file = os.open(_path(address), os.O_RDWR)
        except OSError:
            _path(address).unlink(missing_ok=True)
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
            place = self._answered.popleft()[0]
        else:
            place, self._end = self._end, self._end + _ID_BYTES
        if place < _MAPPED_BYTES:
            self._mapped[place : place + _ID_BYTES] = call_id.to_bytes(_ID_BYTES)
        else:
            with suppress(OSError):  # with shared memory full, serving matters more
                os.pwrite(self._file, call_id.to_bytes(_ID_BYTES), place)
        return place

    def answered(self, place: int, has_left: Callable[[], bool]) -> None:
        self._answered.append((place, has_left))

    def has_delivered(self) -> bool:
        return all(has_left() for _, has_left in list(self._answered))


def map_load(address: str) -> Sequence[int] | None:
    """A live view of the counts, if the actor has a load file."""
    try:
        with _path(address).open("rb") as file:
            counts = mmap.mmap(file.fileno(), _LOAD_BYTES, access=mmap.ACCESS_READ)
    except FileNotFoundError:
        return None
    return memoryview(counts).cast("i")


def close_load_file(address: str) -> frozenset[int] | None:
    """Removes a dead actor's file. Returns a set with every unanswered call that had started, or
    None if the file cannot be read."""
    try:
        data = _path(address).read_bytes()
    except OSError:
        return None
    finally:
        _path(address).unlink(missing_ok=True)
    places = range(_LOAD_BYTES, len(data), _ID_BYTES)
    return frozenset(int.from_bytes(data[place : place + _ID_BYTES]) for place in places)
