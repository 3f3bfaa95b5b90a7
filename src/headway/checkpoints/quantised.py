"""Matrices as checkpoints store them: floats, or blocks of small integers with scales."""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Vector = NDArray[np.float32]
Matrix = NDArray[Any]
"""(outputs, inputs), C-contiguous, in one of `DTYPES`."""

DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
}

BLOCK = 32
SUPERBLOCK = 256
INT8_BYTES = 1 + 2 / BLOCK
"""The size of a weight that `to_int8` has rounded, with its share of a scale."""
_VALUES_AT_ONCE = 1 << 16
"""Few enough that they stay in the CPU's cache between passes."""


class Encoding(NamedTuple):
    """How one of GGUF's quantised types stores a block of weights."""

    weights: int
    fields: str
    """As in the `struct` module. Each H is a float16 scale. Bs and Is hold the packed integers."""

    @property
    def nbytes(self) -> int:
        return struct.calcsize(f"<{self.fields}")


ENCODINGS = {
    "Q4_0": Encoding(BLOCK, "H 4I"),
    "Q4_1": Encoding(BLOCK, "2H 4I"),
    "Q5_0": Encoding(BLOCK, "H 5I"),
    "Q5_1": Encoding(BLOCK, "2H 5I"),
    "Q8_0": Encoding(BLOCK, "H 8I"),
    "MXFP4": Encoding(BLOCK, "B 4I"),
    "IQ4_NL": Encoding(BLOCK, "H 4I"),
    "Q2_K": Encoding(SUPERBLOCK, "20I 2H"),
    "Q3_K": Encoding(SUPERBLOCK, "27I H"),
    "Q4_K": Encoding(SUPERBLOCK, "2H 35I"),
    "Q5_K": Encoding(SUPERBLOCK, "2H 43I"),
    "Q6_K": Encoding(SUPERBLOCK, "48I 16B H"),
    "IQ3_XXS": Encoding(SUPERBLOCK, "H 24I"),
    "IQ3_S": Encoding(SUPERBLOCK, "H 27I"),
    "IQ4_XS": Encoding(SUPERBLOCK, "H 2B 33I"),
}
SUPPORTED = (*DTYPES, *ENCODINGS)


@dataclass(frozen=True)
class Quantised:
    """A matrix in one of the `ENCODINGS`, as the bytes that a GGUF file holds."""

    type: str
    data: Bytes  # (outputs, the bytes of a row)

    @property
    def shape(self) -> tuple[int, ...]:
        encoding = ENCODINGS[self.type]
        return len(self), self.data.shape[1] // encoding.nbytes * encoding.weights

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: slice | NDArray[np.integer[Any]]) -> "Quantised":
        return Quantised(self.type, self.data[rows])

    def floats(self) -> NDArray[np.float32]:
        import gguf  # here, since models that are not quantised can start without it

        with np.errstate(all="ignore"):  # a scale that is not finite shows in the weights
            return gguf.dequantize(self.data, gguf.GGMLQuantizationType[self.type])


Stored = Matrix | Quantised


def unpack(rows: Bytes, name: str) -> Stored:
    """`rows` is (outputs, the bytes of a row), in the type of that `name`. Nothing is copied."""
    return rows.view(DTYPES[name]) if name in DTYPES else Quantised(name, rows)


def type_name(matrix: Stored) -> str:
    """GGUF's name of a quantised type, or NumPy's of a plain one."""
    return matrix.type if isinstance(matrix, Quantised) else str(matrix.dtype.name)


def floats(matrix: Stored) -> NDArray[np.float32]:
    return matrix.floats() if isinstance(matrix, Quantised) else matrix.astype(np.float32)


def to_int8(matrix: Stored) -> Stored:
    """Rounds to Q8_0, unless the matrix is quantised already or its rows are not whole blocks."""
    if isinstance(matrix, Quantised) or matrix.shape[1] % BLOCK:
        return matrix
    blocks = matrix.reshape(-1, BLOCK)
    rounded = np.empty(len(blocks), [("scale", np.float16), ("values", np.uint8, BLOCK)])
    for start in range(0, len(blocks), count := _VALUES_AT_ONCE // BLOCK):
        part = rounded[start : start + count]
        across = blocks[start : start + count].astype(np.float32).T.copy()  # short axes are slow
        with np.errstate(all="ignore"):  # NaN or infinity in a block ends up in its scale
            part["scale"] = np.abs(across).max(axis=0) / 127
            across /= part["scale"].astype(np.float32).clip(min=1e-30)
            unsigned = (across.clip(-127, 127, out=across) + 128.5).astype(np.uint8)
        part["values"] = (unsigned ^ 0x80).T
    return Quantised("Q8_0", rounded.view(np.uint8).reshape(len(matrix), -1))
