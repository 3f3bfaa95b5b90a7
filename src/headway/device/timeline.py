"""The latest turns on each device, in a ring buffer that the processes of one machine share.

Only the holder of a device's turn writes to its ring, so there is no lock. A reader may catch the
newest turn half written, which its next read corrects.
"""

import ctypes
import mmap
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from headway.urgency import PriorityClass

CAPACITY = 8192
MAX_TAGS = 256
JOIN_SECONDS = 0.002
"""Turns of one deployment and class count as one if no more than this lies between them."""


class _Entry(ctypes.Structure):
    _fields_ = (
        ("tag", ctypes.c_uint32),
        ("priority_class", ctypes.c_int32),
        ("start", ctypes.c_double),
        ("end", ctypes.c_double),
    )


class _Ring(ctypes.Structure):
    _fields_ = (
        ("device", ctypes.c_char * 64),
        ("count", ctypes.c_int64),  # how many entries have ever been written
        ("holder", ctypes.c_int64),  # a pid while the newest turn goes on, and else 0
        ("num_tags", ctypes.c_int64),  # how many have ever been added
        ("tags", ctypes.c_uint32 * MAX_TAGS),
        ("entries", _Entry * CAPACITY),
    )


class PastTurn(NamedTuple):
    tag: int
    """The `tag_of` its deployment."""
    priority_class: int
    start: float
    end: float


class Timeline(NamedTuple):
    """One device's recent turns. The instants are on its host's monotonic clock."""

    host: str
    path: str
    device: str
    now: float
    known_from: float | None
    """Set once the ring has dropped turns: it has none from before this."""
    tags: list[int]
    """The deployments that have opened the device's lock, whether or not they have run."""
    turns: list[PastTurn]
    """The oldest first. One that is still going on ends `now`."""


def tag_of(app: str, deployment: str) -> int:
    """Stands for a deployment in a ring, whose entries have one size."""
    return crc32(ascii((app, deployment)).encode())


class TimelineWriter:
    """Records one `DeviceLock`'s turns in its device's ring."""

    def __init__(self, folder: Path, identity: str, device: str, tag: int) -> None:
        """Hold the device's file lock while this runs. `device` is the name that readers show."""
        path = folder / f"timeline-{identity}"
        path.touch(0o600)
        with path.open("ab+") as file:
            if file.tell() < ctypes.sizeof(_Ring):  # it is new, or a full disk cut it short
                file.write(bytes(_Ring(device.encode()[:64]))[file.tell() :])
                file.flush()
            ring = self._ring = _Ring.from_buffer(mmap.mmap(file.fileno(), 0))
        self._tag = tag
        if self._tag not in ring.tags[: ring.num_tags]:
            ring.tags[ring.num_tags % MAX_TAGS] = self._tag
            ring.num_tags += 1
        self._pid = os.getpid()
        self._entries = self._ring.entries
        self._entry = self._entries[0]

    def begin(self, priority: float, now: float) -> None:
        ring, own_class = self._ring, PriorityClass.of(priority)
        entry = self._entries[(ring.count - 1) % CAPACITY]
        is_alike = entry.tag == self._tag and entry.priority_class == own_class
        if not (is_alike and now - entry.end <= JOIN_SECONDS):
            entry = self._entries[ring.count % CAPACITY]
            entry.tag, entry.priority_class, entry.start, entry.end = self._tag, own_class, now, now
            ring.count += 1
        self._entry, ring.holder = entry, self._pid

    def end(self, now: float) -> None:
        self._entry.end, self._ring.holder = now, 0


def read_timelines(folder: Path, seconds: float) -> list[Timeline]:
    """For each device of this machine, the turns that reach into the last `seconds`."""
    timelines = []
    for path in sorted(folder.glob("timeline-*")):
        with suppress(ValueError):  # the file is still being created
            timelines.append(_read(path, _Ring.from_buffer_copy(path.read_bytes()), seconds))
    return timelines


def _read(path: Path, ring: _Ring, seconds: float) -> Timeline:
    import psutil  # every replica would load it otherwise

    now, entries = time.monotonic(), ring.entries
    oldest = max(0, ring.count - CAPACITY + 1)  # the entry before may be half overwritten
    is_held = ring.holder and psutil.pid_exists(ring.holder)
    turns: list[PastTurn] = []
    for index in reversed(range(oldest, ring.count)):
        entry = entries[index % CAPACITY]
        end = now if is_held and not turns else entry.end
        if end < now - seconds:
            break
        turns.append(PastTurn(entry.tag, entry.priority_class, entry.start, end))
    known_from = entries[oldest % CAPACITY].start if oldest else None
    device = ring.device.decode(errors="replace")
    tags = ring.tags[: ring.num_tags]
    return Timeline(socket.gethostname(), str(path), device, now, known_from, tags, turns[::-1])
