"""Lays weights out as the kernels read them. `csrc/matrix.h` defines the layouts."""

import math
import mmap
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from headway.backends.cpu._kernels import (
    GROUP,
    I16_LENGTH,
    PANEL,
    SLICE,
    STRIP,
    interleave,
    round_to_int16,
)
from headway.checkpoints.quantised import (
    ENCODINGS,
    SUPERBLOCK,
    Bytes,
    Matrix,
    Quantised,
    Stored,
    Vector,
    floats,
    to_int8,
)
from headway.device.topology import nodes_to_interleave

CACHE_LINE = 64
HUGE_PAGE = 2 << 20
ARENA = 256 << 20
STRIPS = PANEL // STRIP
PLANES = STRIPS * GROUP // 2
PANELS_AT_ONCE = 4
"""Each plane takes a little from every row, so rows are packed while they are in the cache."""
BYTES_AT_ONCE = 1 << 18
"""Few enough that they stay in the cache while their bits are regrouped."""
BF16_AS_INT16 = "bfloat16 as int16"
"""Converts only the weights that `Packer.rounded` accepts."""
SAMPLED_OUTPUTS = 32
SHORTEST_COLUMN = 1 / 16
"""Of a matrix that suits int16, against the root mean square of its columns' lengths."""
SHARED_WORDS = {
    "Q2_K": [(16, 2)],
    "Q3_K": [(0, 1), (32, 2)],
    "Q4_K": [(16, 4)],
    "Q5_K": [(16, 1), (48, 4)],
    "Q6_K": [(0, 4), (128, 2)],
}
"""Where a super-block's blocks share words: the first byte, and the bits of each weight there."""


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def reserve(size: int, *, huge_pages: bool) -> NDArray[np.uint8]:
    """Zeroed bytes that take memory only once they are written."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # only Linux takes this advice
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    array = np.frombuffer(memory, np.uint8)
    # Or the loading thread's node would get every page, and all cores would wait for its memory.
    if nodes := nodes_to_interleave():
        interleave(array, np.array(nodes, np.int32))
    return array


def aligned_rows(rows: int, columns: int) -> NDArray[np.float32]:
    """Zeros from the start of a cache line. NumPy's own start in the middle of one, so each panel
    of outputs would share a line with the next, which another thread may be writing."""
    memory = np.zeros(rows * columns + CACHE_LINE // 4, np.float32)
    start = -memory.ctypes.data % CACHE_LINE // 4
    return memory[start : start + rows * columns].reshape(rows, columns)


class PackedMatrix(NamedTuple):
    """A matrix, padded with zeros to whole panels."""

    dtype: str
    """NumPy's name of a plain type, or GGUF's of a quantised one."""
    data: NDArray[Any]  # (planes, panels, run)
    scales: Vector | None = None  # of each output, in int16
    grid: NDArray[np.uint32] | None = None  # of IQ3_XXS or IQ3_S
    terms: NDArray[np.uint32] | None = None  # of each slice, in int16 that was bfloat16

    def rows(self, ids: NDArray[np.int32]) -> NDArray[np.float32]:
        """Unpacks rows, so that a tied embedding and head can share one matrix."""
        panels, columns = np.divmod(ids, PANEL)
        strips, columns = np.divmod(columns, STRIP)
        if self.dtype not in ENCODINGS:
            rows = _by_row(self.data, self.dtype)[panels, strips, columns]
            return floats(np.ascontiguousarray(rows).reshape(len(ids), -1).view(self.dtype))
        fields = _fields(self.data, self.dtype, STRIP)
        parts = [field[strips, panels, ..., columns].view(np.uint8) for field in fields]
        blocks = np.ascontiguousarray(np.dstack(parts))
        _regroup_bits(blocks, self.dtype, 1)
        return Quantised(self.dtype, blocks.reshape(len(ids), -1)).floats()


class Packer:
    """Packs a model's matrices one after another into huge pages."""

    def __init__(self, variant: str = "portable") -> None:
        self._variant = variant
        self._free = np.empty(0, np.uint8)

    def matrix(self, inputs: int, *parts: Stored, dtype: str | None = None) -> PackedMatrix:
        """Two parts of one type, a gate and an up matrix, get a strip of each panel.

        `dtype` converts float weights to "int8", "int16" or another type of floats. It may also be
        `BF16_AS_INT16`.
        """
        if dtype == BF16_AS_INT16:
            return self.rounded([self.matrix(inputs, *parts)])[0]
        if dtype == "int8":
            parts = tuple(map(to_int8, parts))
        elif dtype == "int16":
            return self._int16(inputs, [np.asarray(part, np.float32) for part in parts])
        elif dtype:
            parts = tuple(np.asarray(part, np.float32).astype(dtype) for part in parts)
        outputs = round_up(len(parts[0]), PANEL // len(parts))
        whole: list[Any] = [padded(part, outputs, inputs) for part in parts]
        pack = self._quantised if isinstance(parts[0], Quantised) else self._plain
        return pack(whole, outputs * len(parts) // PANEL, inputs)

    def rounded(self, matrices: Sequence[PackedMatrix]) -> Sequence[PackedMatrix]:
        """Rounds `matrices` to int16 in place, if all are bfloat16 and suit int16, and the build
        multiplies that faster."""
        if all(packed.dtype == "bfloat16" and _suits_int16(packed) for packed in matrices):
            return [self._rounded(packed) for packed in matrices]
        return matrices

    def _int16(self, inputs: int, parts: list[NDArray[np.float32]]) -> PackedMatrix:
        scales = [np.linalg.norm(part, axis=1).clip(min=1e-15) / I16_LENGTH for part in parts]
        with np.errstate(invalid="ignore"):  # a row with NaN keeps it in its scale
            values = [
                np.rint(part / scale[:, None]).astype(np.int16)
                for part, scale in zip(parts, scales, strict=True)
            ]
        return self.matrix(inputs, *values)._replace(scales=pack_by_output(*scales))

    def _rounded(self, packed: PackedMatrix) -> PackedMatrix:
        _, panels, run = packed.data.shape
        slices = math.ceil(run * PLANES // PANEL / SLICE)
        scales = np.empty(panels * PANEL, np.float32)
        terms = np.empty(panels * slices * PANEL, np.uint32)
        if not round_to_int16(self._variant, packed.data, scales, terms):
            return packed
        return PackedMatrix("int16", packed.data, scales, terms=terms)

    def _plain(self, parts: list[Matrix], panels: int, inputs: int) -> PackedMatrix:
        dtype = parts[0].dtype.name
        shape = PLANES, panels, inputs * PANEL // PLANES
        data = self._allocate(shape, np.float32 if dtype == "float32" else np.uint16)
        targets = np.split(_by_row(data, dtype), len(parts), axis=1)
        for target, part in zip(targets, parts, strict=True):
            source = part.view(target.dtype).reshape(target.shape)
            for start in range(0, panels, PANELS_AT_ONCE):
                target[start : start + PANELS_AT_ONCE] = source[start : start + PANELS_AT_ONCE]
        return PackedMatrix(dtype, data)

    def _quantised(self, parts: list[Quantised], panels: int, inputs: int) -> PackedMatrix:
        name, row_bytes = parts[0].type, parts[0].data.shape[1]
        data = self._allocate((STRIPS, panels, row_bytes * STRIP), np.uint8)
        for planes, part in zip(data.reshape(len(parts), -1, *data.shape[1:]), parts, strict=True):
            sources = _fields(part.data.reshape(panels, -1, STRIP, row_bytes), name, 1)
            for target, source in zip(_fields(planes, name, STRIP), sources, strict=True):
                target[:] = source[..., 0].transpose(1, 0, 3, 4, 2)
        _regroup_bits(data, name, STRIP)
        return PackedMatrix(name, data, grid=_grid(name))

    def _allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Allocates zeros, from the start of a cache line."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            arena = reserve(max(size, ARENA) + HUGE_PAGE, huge_pages=True)
            self._free = arena[-arena.ctypes.data % HUGE_PAGE :]
        block, self._free = self._free[:size], self._free[round_up(size, CACHE_LINE) :]
        return block.view(dtype).reshape(shape)


def pack_by_output(*parts: Vector) -> Vector:
    """Pads and interleaves a value for each output, such as a bias, as `Packer.matrix` does."""
    columns = PANEL // len(parts)
    strips = [np.pad(part, (0, -len(part) % columns)).reshape(-1, columns) for part in parts]
    return np.hstack(strips).ravel()


def padded(matrix: Stored, outputs: int, inputs: int) -> Any:
    """Adds zeros. A quantised matrix gains only rows, since its inputs are whole blocks."""
    if matrix.shape == (outputs, inputs):
        return matrix
    more = (0, outputs - len(matrix))
    if isinstance(matrix, Quantised):
        return Quantised(matrix.type, np.pad(matrix.data, [more, (0, 0)]))
    return np.pad(matrix, [more, (0, inputs - matrix.shape[1])])


def _suits_int16(packed: PackedMatrix) -> bool:
    """Whether a matrix is about as accurate in int16 as in bfloat16, by a sample of its rows.

    A slice of int16 inputs has one scale, so a huge input coarsens the others. That is harmless if
    its products outweigh theirs, but a model can meet a huge input with a column of tiny weights.
    A long column coarsens the other weights in the same way, and makes their columns look short.
    """
    outputs = packed.data.shape[1] * PANEL
    step = outputs // SAMPLED_OUTPUTS | 1  # odd, to meet both of two interleaved matrices
    with np.errstate(all="ignore"):
        squares = np.square(packed.rows(np.arange(0, outputs, step, dtype=np.int32)))
        # Each output has a scale of its own, so each counts alike. A row of zeros gives NaN.
        columns = np.nansum(squares / squares.sum(axis=1, keepdims=True), axis=0)
    unpadded = np.trim_zeros(columns, "b")
    return bool(np.all(unpadded >= SHORTEST_COLUMN**2 * columns.mean()))


def _by_row(data: NDArray[Any], dtype: str) -> NDArray[Any]:
    """A view in a plain matrix's order: (panel, strip, column, group, pair, input)."""
    inputs_apart = 2
    if dtype in ("bfloat16", "int16"):
        data, inputs_apart = data.view(np.uint32), 1
    shape = (STRIPS, GROUP // 2, data.shape[1], -1, inputs_apart, STRIP)
    return data.reshape(shape).transpose(2, 0, 5, 3, 1, 4)


def _fields(data: Bytes, name: str, columns: int) -> Iterator[NDArray[Any]]:
    """Views of the runs of like fields in blocks of a quantised type, each as (..., block, field,
    column). In `data`, each field is stored for `columns` outputs side by side."""
    encoding, start = ENCODINGS[name], 0
    blocks = data.reshape(*data.shape[:-1], -1, encoding.nbytes * columns)
    for run in encoding.fields.split():
        stop = start + struct.calcsize(run) * columns
        yield blocks[..., start:stop].view(run[-1]).reshape(*blocks.shape[:-1], -1, columns)
        start = stop


def _regroup_bits(data: Bytes, name: str, columns: int) -> None:
    """Gives each block of a K type words of its own, or undoes that, in place.

    In a file, eight words are for the eight quads of weights, and each place in their bytes is for
    another block. Exchanging the two lets the kernels decode every block with the same shifts.
    """
    superblocks = data.reshape(-1, ENCODINGS[name].nbytes * columns)
    for start in range(0, len(superblocks), count := BYTES_AT_ONCE // superblocks.shape[1]):
        for first, bits in SHARED_WORDS.get(name, ()):
            part = superblocks[start : start + count, first * columns :]
            words = part[:, : SUPERBLOCK * bits // 8 * columns].view(np.uint32)
            for distance, mask in [(4, 0x0F0F0F0F), (2, 0x33333333), (1, 0x55555555)]:
                if distance >= bits:
                    pairs = words.reshape(len(words), -1, 2, distance * columns)
                    differences = (pairs[:, :, 0] >> distance ^ pairs[:, :, 1]) & mask
                    pairs[:, :, 1] ^= differences
                    pairs[:, :, 0] ^= differences << distance


@cache
def _grid(name: str) -> NDArray[np.uint32] | None:
    """For each index that an IQ3 type can store, the ranks of four weights' magnitudes."""
    if not name.startswith("IQ3"):
        return None
    from gguf import quants  # here, since models that are not quantised can start without it

    kind = getattr(quants, name)
    kind.init_grid()
    ranks = np.searchsorted(np.unique(kind.grid), kind.grid.ravel())
    words = ranks.astype(np.uint8).view(np.uint32)
    return np.append(words, (words | words >> 12).astype(np.uint16).view(np.uint32))
