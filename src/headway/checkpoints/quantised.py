"""Matrices as checkpoints store them: floats, or small integers with scales."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float32]
Matrix = NDArray[Any]
"""(outputs, inputs), C-contiguous, in one of `DTYPES`."""

DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
}

BLOCK = 32
INT8_BYTES = 1 + 2 / BLOCK
"""The size of a weight that `to_int8` has rounded, with its share of a scale."""
_VALUES_AT_ONCE = 1 << 16
"""Few enough that they stay in the CPU's cache between passes."""


@dataclass(frozen=True)
class Quantised:
    """A weight is `scale * (value - 2 ** (bits - 1))`, or with offsets `scale * value + offset`.

    Each array has a row for each output. A scale and an offset serve a block of 32 inputs. In the
    K types they serve a super-block of 256, and each block multiplies them by its two subscales.

    | GGUF's name | bits | offsets | subscales |
    |---|---|---|---|
    | Q4_0, Q5_0, Q8_0 | 4, 5, 8 | | |
    | Q4_1, Q5_1 | 4, 5 | yes | |
    | Q4_K, Q5_K | 4, 5 | yes | of the scale, and of the offset |
    | Q6_K | 6 | | of the scale, for each half of the block |
    """

    bits: int
    values: NDArray[np.uint8]  # (outputs, inputs)
    scales: NDArray[np.float16]  # (outputs, blocks or super-blocks, 1 or 2): scale, offset
    subscales: NDArray[np.int8] | None = None  # (outputs, blocks, 2)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def map(self, change: Callable[[NDArray[Any]], NDArray[Any]]) -> "Quantised":
        """Applies a `change` of rows, such as padding, to each of the arrays."""
        subscales = None if self.subscales is None else change(self.subscales)
        return Quantised(self.bits, change(self.values), change(self.scales), subscales)

    def floats(self) -> NDArray[np.float32]:
        scales = self.scales.astype(np.float32)
        has_offsets = scales.shape[2] == 2
        if self.subscales is not None:
            scales = (
                scales.repeat(self.subscales.shape[1] // scales.shape[1], axis=1) * self.subscales
            )
        weights = self.values.astype(np.float32)
        if has_offsets:
            blocks = weights.reshape(len(self), -1, BLOCK)
            blocks *= scales[..., :1]
            blocks += scales[..., 1:]
        else:
            weights -= 1 << (self.bits - 1)
            weights.reshape(*scales.shape, -1)[:] *= scales[..., None]
        return weights


Stored = Matrix | Quantised


def form(matrix: Stored) -> object:
    """Equal for matrices that can be stacked."""
    if isinstance(matrix, Quantised):
        return matrix.bits, matrix.scales.shape[1:], matrix.subscales is None
    return matrix.dtype.name


def stack(parts: Sequence[Any]) -> tuple[Stored, ...]:
    """One matrix with the rows of all `parts`, or the parts as they are if their forms differ."""
    if len(set(map(form, parts))) > 1:
        return tuple(parts)
    if not isinstance(parts[0], Quantised):
        return (np.concatenate(parts),)
    fields = zip(*((part.values, part.scales, part.subscales) for part in parts), strict=True)
    stacked: list[Any] = [np.concatenate(arrays) for arrays in fields if arrays[0] is not None]
    return (Quantised(parts[0].bits, *stacked),)


def floats(matrix: Stored) -> NDArray[np.float32]:
    return matrix.floats() if isinstance(matrix, Quantised) else matrix.astype(np.float32)


def to_int8(matrix: Stored) -> Stored:
    """Rounds to Q8_0, unless the matrix is quantised already or its rows are not whole blocks."""
    if isinstance(matrix, Quantised) or matrix.shape[1] % BLOCK:
        return matrix
    blocks = matrix.reshape(-1, BLOCK)
    values, scales = np.empty(blocks.shape, np.uint8), np.empty(len(blocks), np.float16)
    for start in range(0, len(blocks), count := _VALUES_AT_ONCE // BLOCK):
        part = slice(start, start + count)
        across = blocks[part].astype(np.float32).T.copy()  # NumPy is slow along a short axis
        with np.errstate(all="ignore"):  # NaN or infinity in a block ends up in its scale
            scales[part] = np.abs(across).max(axis=0) / 127
            across /= scales[part].astype(np.float32).clip(min=1e-30)
            values[part] = (across.clip(-127, 127, out=across) + 128.5).astype(np.uint8).T
    return Quantised(8, values.reshape(matrix.shape), scales.reshape(len(matrix), -1, 1))
