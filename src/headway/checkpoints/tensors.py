"""Tensors that lie in files, and are read whole or a few rows at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headway.checkpoints.quantised import (
    BLOCK,
    DTYPES,
    INT8_BYTES,
    Bytes,
    Quantised,
    Stored,
    Vector,
    floats,
    to_int8,
    unpack,
)
from headway.checkpoints.source import damaged

Rows = NDArray[np.intp]

_ROWS_AT_ONCE = 256


@dataclass(frozen=True, slots=True)
class StoredTensor:
    path: Path
    offset: int
    """In bytes, from the start of the file."""
    nbytes: int
    dtype: str
    """As the file formats spell it: "BF16", or "Q4_K"."""
    shape: tuple[int, ...]
    """In NumPy's order, which is the reverse of a GGUF file's."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read_bytes(self, rows: range | None = None) -> Bytes:
        """(rows, the bytes of a row), by default all of them. A row runs along the last axis.

        The file is read rather than mapped. Its mapped pages would count toward the process's
        memory, beside the copy that a backend packs.
        """
        count = math.prod(self.shape[:-1])
        rows, row_bytes = rows or range(count), self.nbytes // count
        data = np.empty((len(rows), row_bytes), np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + rows.start * row_bytes)
                if file.readinto(data.data) != data.nbytes:
                    raise damaged(self.path, "it shrank while it was being loaded")
        except OSError as error:
            raise damaged(self.path, error.strerror) from error
        return data

    def read(self, rows: range | None = None) -> Stored:
        return unpack(self.read_bytes(rows), self.dtype)

    def read_floats(self) -> Vector:
        return floats(self.read()).reshape(self.shape)


@dataclass(frozen=True)
class MatrixReader:
    """Reads one of a block's matrices out of a stored tensor, which may hold several."""

    tensor: StoredTensor
    span: range
    """The rows of `tensor` that hold this matrix, and any that are joined with it."""
    rows: Rows
    """Which rows of the span are this matrix's, in its own order."""
    transpose_span: bool = False
    """If true, `rows` counts the columns of the span."""
    transpose_rows: bool = False
    """If true, `rows` are this matrix's columns."""
    as_int8: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        rows, size = len(self.rows), self.tensor.shape[-1]
        if self.transpose_span:
            return rows, len(self.span)
        return (size, rows) if self.transpose_rows else (rows, size)

    def read(self) -> Stored:
        dtype = self.tensor.dtype
        if self.transpose_span or self.transpose_rows:
            span = self.tensor.read_bytes(self.span).view(DTYPES[dtype])
            moved = span.T[self.rows] if self.transpose_span else span[self.rows].T
            matrix = np.ascontiguousarray(moved)
            return to_int8(matrix) if self.as_int8 else matrix
        if self.as_int8 and self.shape[1] % BLOCK == 0:
            return self._read_as_int8()
        return unpack(self._read_rows(self.rows), dtype)

    def _read_as_int8(self) -> Quantised:
        """A few rows at a time, because a vocabulary's matrix in floats can take gigabytes."""
        outputs, inputs = self.shape
        data = np.empty((outputs, round(inputs * INT8_BYTES)), np.uint8)
        for start in range(0, outputs, _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            rounded = to_int8(unpack(self._read_rows(self.rows[part]), self.tensor.dtype))
            assert isinstance(rounded, Quantised)
            data[part] = rounded.data
        return Quantised("Q8_0", data)

    def _read_rows(self, rows: Rows) -> Bytes:
        first, last = int(rows.min()), int(rows.max())
        data = self.tensor.read_bytes(self.span[first : last + 1])
        return data if (np.diff(rows) == 1).all() else data[rows - first]


@dataclass(frozen=True)
class MatrixStack(Sequence[Stored]):
    """Matrices of one shape, such as a layer's experts. Each is read when it is indexed."""

    readers: tuple[MatrixReader, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.readers[0].shape

    def __len__(self) -> int:
        return len(self.readers)

    def __getitem__(self, index: Any) -> Any:
        return self.readers[index].read()
