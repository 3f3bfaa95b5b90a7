"""Lets the hub take back tasks that it has sent ahead, with no help from their worker.

The worker may be stuck in a call that holds the GIL. So each such task has a permit in a pipe that
both can read: whoever reads the permit has the task.
"""

import os
import sys
from array import array
from io import FileIO

_BYTES = 8
_CAPACITY = 4096  # the least that a pipe holds


class Permits:
    """The hub's end."""

    def __init__(self) -> None:
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        self._reader, self._writer = FileIO(reader), FileIO(writer, "w")
        self.reader = reader
        self._next = 1

    def grant(self, count: int) -> int:
        """Returns the number of the first. A task that is sent again gets a new one."""
        first, self._next = self._next, self._next + count
        self._writer.write(array("Q", range(first, self._next)))
        return first

    def revoke(self) -> int:
        """Returns how many the worker had not claimed. They are the last ones granted."""
        return len(self._reader.read(_CAPACITY) or b"") // _BYTES

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


def claim(reader: int) -> int | None:
    """The number of the next permit. The worker must now run its task."""
    try:
        return int.from_bytes(os.read(reader, _BYTES), sys.byteorder) or None
    except BlockingIOError:
        return None
