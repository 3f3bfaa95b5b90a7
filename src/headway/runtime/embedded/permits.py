"""Lets the hub take back tasks that it has sent ahead, with no help from their worker.

The worker may be stuck in a call that holds the GIL. So each such task has a permit, one byte in a
pipe that both can read: whoever reads the permit has the task.
"""

import os
from io import FileIO

_CAPACITY = 4096  # the least that a pipe holds


class Permits:
    """The hub's end."""

    def __init__(self) -> None:
        self.reader, writer = os.pipe()
        os.set_blocking(self.reader, False)
        self._reader, self._writer = FileIO(self.reader), FileIO(writer, "w")

    def grant(self, count: int) -> None:
        self._writer.write(bytes(count))

    def revoke(self) -> int:
        """Returns how many the worker had not claimed. They are the last ones granted."""
        return len(self._reader.read(_CAPACITY) or b"")

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


def claim(reader: int) -> bool:
    """Whether the worker may run the next task in its line, and now must."""
    try:
        return bool(os.read(reader, 1))
    except BlockingIOError:
        return False
