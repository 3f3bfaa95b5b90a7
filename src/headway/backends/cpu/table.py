"""Reads the rows of a table that stays in the checkpoint's files."""

import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headway.backends.cpu._kernels import read_rows
from headway.checkpoints.quantised import floats, unpack
from headway.checkpoints.source import damaged
from headway.checkpoints.tensors import StoredTensor
from headway.exceptions import CheckpointError
from headway.models.parsing import unsupported


class _OpenFile:
    """An open file keeps its contents when its name is deleted or given to another file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self.descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise damaged(path, error.strerror) from error
        weakref.finalize(self, os.close, self.descriptor)
        self._opened_version = self._version()

    def require_unchanged(self) -> None:
        if self._version() != self._opened_version:
            raise CheckpointError(
                f"{self._path} was overwritten while the model was reading it; load the model again"
            )

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns


class Table:
    """The rows of `parts`, one part after another. Only the system's page cache holds any of them.

    The files are read rather than mapped, because a mapped file that shrinks kills the process.
    """

    def __init__(self, parts: Sequence[StoredTensor]) -> None:
        first = parts[0]
        if any(part.dtype != first.dtype for part in parts):
            raise unsupported("a table whose parts differ in type", "save the model in one type")
        self._dtype, self._row_bytes = first.dtype, first.nbytes // first.shape[0]
        self._files = {path: _OpenFile(path) for path in {part.path for part in parts}}
        self._descriptors = np.array([self._files[p.path].descriptor for p in parts], np.int32)
        self._offsets = np.array([part.offset for part in parts], np.int64)
        self._first_rows = np.cumsum([0, *(part.shape[0] for part in parts)])

    def rows(self, ids: NDArray[np.integer[Any]]) -> NDArray[np.float32]:
        """Raises `CheckpointError` if a file cannot be read, or has been written to."""
        parts = self._first_rows.searchsorted(ids, "right") - 1
        offsets = self._offsets[parts] + (ids - self._first_rows[parts]) * self._row_bytes
        data = np.empty((len(ids), self._row_bytes), np.uint8)
        try:
            read_rows(data, self._descriptors[parts], offsets)
        except OSError as error:
            raise CheckpointError(
                f"a table cannot be read from {min(self._files).parent} ({error.strerror}); "
                "check the disk, and load the model again"
            ) from error
        finally:
            for file in self._files.values():
                file.require_unchanged()
        return floats(unpack(data, self._dtype))
