"""The files of an embedded runtime's large values: in shared memory while they fit, else on disk.

Each process writes and removes files itself, and counts their bytes in a page that all share. A
file's name is its writer's peer id, a serial number and its size.
"""

import errno
import mmap
import os
import re
import shutil
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from headway.exceptions import ObjectLostError, OutOfDiskError
from headway.runtime.rpc.descriptors import is_shortage, out_of_descriptors
from headway.urgency import PriorityClass, current_urgency

Pieces = Sequence[bytes | memoryview]

BULK_SHARE = 0.9
"""Of the store's capacity, so that bulk work's values do not send more urgent ones to disk."""
DISK_RESERVE = 0.02, 1 << 30
"""Spilling leaves free this share of the disk, or these bytes if they are fewer."""
RECOUNT_SECONDS = 0.5
_USAGE, _SPILL = "store/usage", "store/spill"  # the shared page, and a link to the folder on disk
_CAPACITY, _USED, _RECOUNT_AT = _WORDS = range(3)
_PARTIAL = ".partial"  # ends the name of a file that is being written
_SIZE_IN_NAME = re.compile(r"[0-9a-f]+-\d+-(\d+)")


def create_store(folder: Path, spill_folder: Path | None) -> None:
    """Prepares a runtime's folder."""
    (folder / _USAGE).parent.mkdir()
    if spill_folder:
        (folder / _SPILL).symlink_to(spill_folder)


def set_capacity(folder: Path, capacity: int) -> None:
    """Call it once, before any value is stored."""
    words = memoryview(bytearray(8 * len(_WORDS))).cast("q")
    words[_CAPACITY] = capacity
    with suppress(OSError):  # shared memory is full, so this runtime spills every value
        (folder / _USAGE).write_bytes(words)


def remove_spilled(folder: Path) -> None:
    """Removes the folder on disk of the runtime whose own folder this is."""
    with suppress(OSError):
        shutil.rmtree((folder / _SPILL).readlink(), ignore_errors=True)


def remove_partial(folder: Path, peer_id: int) -> None:
    """Removes what a dead process was writing."""
    for each in (folder, folder / _SPILL):
        with suppress(OSError):  # with no descriptor to list them, they go with the folder
            for file in each.glob(f"{peer_id:x}-*{_PARTIAL}"):
                file.unlink()


class ObjectFiles:
    """One process's access to the store.

    The count takes no lock, which a stopped or killed process could be holding. It may miss an
    update instead, so writers count the folder again from time to time.
    """

    def __init__(self, folder: Path, peer_id: int) -> None:
        self._folder = str(folder)
        self._names = map(f"{peer_id:x}-{{}}".format, count())
        self._words: memoryview | None = None
        _open_stores[self._folder] = self

    def usage(self) -> tuple[int, int]:
        """The bytes in shared memory, and the most that there may be."""
        return self._recount(), words[_CAPACITY] if (words := self._shared_words()) else 0

    def write_to_memory(self, pieces: Pieces, size: int) -> str | None:
        """Returns the file's path, or None if the store or its file system has no room."""
        if not self._reserve(size):
            return None
        try:
            return _write(f"{self._folder}/{next(self._names)}-{size}", pieces)
        except BaseException as error:
            self.release(size)
            if isinstance(error, OSError):
                return None
            raise

    def write_to_disk(self, pieces: Pieces, size: int) -> str:
        """Returns the file's path, or raises `OutOfDiskError`."""
        folder = "a folder on disk"
        try:
            folder = str(Path(self._folder, _SPILL).readlink())
            total, _, free = shutil.disk_usage(folder)
            if free - size < min(total * DISK_RESERVE[0], DISK_RESERVE[1]):
                raise OSError(errno.ENOSPC, f"its disk has only {free / 1e6:,.0f} MB free")
            return _write(f"{folder}/{next(self._names)}-{size}", pieces)
        except OSError as error:
            raise OutOfDiskError(
                f"a value of {size / 1e6:,.1f} MB does not fit in the object store, and cannot "
                f"spill to {folder} ({error.strerror}); drop refs that you no longer need, give "
                "headway.init another object_spilling_directory, or enlarge object_store_memory "
                "and /dev/shm, in Docker with --shm-size"
            ) from None

    def release(self, size: int) -> None:
        if words := self._shared_words():
            words[_USED] -= size

    def _reserve(self, size: int) -> bool:
        if not (words := self._shared_words()):
            return False
        if (began := time.monotonic_ns()) > words[_RECOUNT_AT]:
            words[_RECOUNT_AT] = began + int(RECOUNT_SECONDS * 1e9)
            with suppress(OSError):
                words[_USED] = self._recount()
            words[_RECOUNT_AT] += 200 * (time.monotonic_ns() - began)  # seldom, if it is slow
        is_bulk = current_urgency().priority_class is PriorityClass.BULK
        if words[_USED] + size > words[_CAPACITY] * (BULK_SHARE if is_bulk else 1):
            return False
        words[_USED] += size
        return True

    def _recount(self) -> int:
        found = map(_SIZE_IN_NAME.match, os.listdir(self._folder))  # noqa: PTH208 - it is quicker
        return sum(int(match[1]) for match in found if match)

    def _shared_words(self) -> memoryview | None:
        if self._words is None:
            path = Path(self._folder, _USAGE)
            with suppress(OSError, ValueError), path.open("r+b", buffering=0) as file:
                self._words = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        return self._words

    def close(self) -> None:
        """Gives back the shared page's descriptor."""
        self._words = None


_open_stores = weakref.WeakValueDictionary[str, ObjectFiles]()


def remove_file(path: str) -> None:
    """A process that has mapped the file keeps its mapping."""
    with suppress(FileNotFoundError):
        os.unlink(path)  # noqa: PTH108 - this is a hot path
        if store := _open_stores.get(path.rpartition("/")[0]):
            store.release(int(path.rpartition("-")[2]))


def map_file(path: str) -> mmap.mmap:
    """Writes to the mapping stay in this process."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except FileNotFoundError:
        raise ObjectLostError("the value's runtime has been shut down") from None
    except OSError as error:
        if is_shortage(error):
            raise out_of_descriptors("read a large value, each of which keeps one") from None
        raise


def _write(path: str, pieces: Pieces) -> str:
    # Written, not mapped: a full file system then gives an error, where a mapping gives SIGBUS.
    partial = path + _PARTIAL
    try:
        with open(partial, "xb", opener=_open_privately) as file:
            file.writelines(pieces)
        os.rename(partial, path)  # noqa: PTH104 - this is a hot path
    except BaseException as error:
        Path(partial).unlink(missing_ok=True)
        if isinstance(error, OSError) and is_shortage(error):
            raise out_of_descriptors("store a value") from None
        raise
    return path


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
