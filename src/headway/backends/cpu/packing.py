"""Lays weights out as the kernels read them. `csrc/matrix.h` defines the layouts."""

import math
import mmap
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from headway.backends.cpu._kernels import GROUP, I16_LENGTH, PANEL, STRIP
from headway.checkpoints.quantised import (
    BLOCK,
    Matrix,
    Quantised,
    Stored,
    Vector,
    floats,
    form,
    to_int8,
)

Words = NDArray[np.uint32]

HUGE_PAGE = 2 << 20
ARENA = 256 << 20
PLANES = PANEL // STRIP * GROUP // 2
QUADS = BLOCK // 4
PANELS_AT_ONCE = 4
"""Each plane takes a little from every row, so rows are packed while they are in the cache."""
QUANTISED_AT_ONCE = 1 << 19


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def reserve(size: int, *, huge_pages: bool) -> NDArray[np.uint8]:
    """Zeroed bytes that take memory only once they are written."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # only Linux takes this advice
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class PackedMatrix(NamedTuple):
    """A matrix, padded with zeros to whole panels."""

    dtype: str
    data: NDArray[Any]  # (planes, panels, run)
    scales: NDArray[Any] | None = None  # of quantised blocks, or of each output in int16
    subscales: NDArray[np.int8] | None = None

    def rows(self, ids: NDArray[np.int32]) -> NDArray[np.float32]:
        """Unpacks rows, so that a tied embedding and head can share one matrix."""
        panels, columns = np.divmod(ids, PANEL)
        if self.scales is None:
            rows = _by_row(self.data, self.dtype)[panels, columns // STRIP, columns % STRIP]
            return floats(np.ascontiguousarray(rows).reshape(len(ids), -1).view(self.dtype))
        planes = self.data.reshape(*self.data.shape[:2], -1, PANEL)[:, panels, :, columns]
        quads = _to_quads(planes.swapaxes(0, 1)).transpose(1, 2, 0).copy()
        values = quads.view(np.uint8).reshape(len(ids), -1)
        scales = self.scales[panels, ..., columns].view(np.float16)
        subscales = None if self.subscales is None else self.subscales[panels, ..., columns]
        return Quantised(len(self.data), values, scales, subscales).floats()


class Packer:
    """Packs a model's matrices one after another into huge pages."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def matrix(self, inputs: int, *parts: Stored, dtype: str | None = None) -> PackedMatrix:
        """Two parts, a gate and an up matrix, get a strip of each panel.

        `dtype` converts float weights to "int8", "int16" or another type of floats.
        """
        if dtype == "int8":
            parts = tuple(map(to_int8, parts))
        elif dtype == "int16":
            return self._int16(inputs, [np.asarray(part, np.float32) for part in parts])
        elif dtype:
            parts = tuple(np.asarray(part, np.float32).astype(dtype) for part in parts)
        if len(set(map(form, parts))) > 1:
            parts = tuple(map(floats, parts))
        outputs = round_up(len(parts[0]), PANEL // len(parts))
        whole: list[Any] = [padded(part, outputs, inputs) for part in parts]
        pack = self._quantised if isinstance(parts[0], Quantised) else self._plain
        return pack(whole, outputs * len(parts) // PANEL, inputs)

    def _int16(self, inputs: int, parts: list[NDArray[np.float32]]) -> PackedMatrix:
        scales = [np.linalg.norm(part, axis=1).clip(min=1e-15) / I16_LENGTH for part in parts]
        with np.errstate(invalid="ignore"):  # a row with NaN keeps it in its scale
            values = [
                np.rint(part / scale[:, None]).astype(np.int16)
                for part, scale in zip(parts, scales, strict=True)
            ]
        return self.matrix(inputs, *values)._replace(scales=pack_by_output(*scales))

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
        bits, blocks = parts[0].bits, inputs // BLOCK
        planes = self._allocate((bits, panels, blocks, PANEL), np.uint32)
        count = max(1, QUANTISED_AT_ONCE // (inputs * PANEL))
        for target, part in zip(np.split(planes, len(parts), axis=3), parts, strict=True):
            quads = part.values.view(np.uint32).reshape(panels, -1, blocks, QUADS)
            for some in (slice(start, start + count) for start in range(0, panels, count)):
                _to_planes(target[:, some], quads[some].transpose(3, 0, 2, 1))
        scales = self._by_column([part.scales.view(np.uint16) for part in parts], panels)
        given = [part.subscales for part in parts if part.subscales is not None]
        subscales = self._by_column(given, panels) if given else None
        return PackedMatrix("quantised", planes.reshape(bits, panels, -1), scales, subscales)

    def _by_column(self, parts: list[NDArray[Any]], panels: int) -> NDArray[Any]:
        shape = parts[0].shape[1:]
        moved = [part.reshape(panels, -1, *shape).transpose(0, 2, 3, 1) for part in parts]
        return np.concatenate(moved, 3, self._allocate((panels, *shape, PANEL), parts[0].dtype))

    def _allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Allocates zeros. They stay aligned, since every size is a whole number of cache lines."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            arena = reserve(max(size, ARENA) + HUGE_PAGE, huge_pages=True)
            self._free = arena[-arena.ctypes.data % HUGE_PAGE :]
        block, self._free = self._free[:size], self._free[size:]
        return block.view(dtype).reshape(shape)


def pack_by_output(*parts: Vector) -> Vector:
    """Pads and interleaves a value for each output, such as a bias, as `Packer.matrix` does."""
    columns = PANEL // len(parts)
    strips = [np.pad(part, (0, -len(part) % columns)).reshape(-1, columns) for part in parts]
    return np.hstack(strips).ravel()


def padded(matrix: Stored, outputs: int, inputs: int) -> Any:
    if matrix.shape == (outputs, inputs):
        return matrix
    more = (0, outputs - len(matrix))
    if isinstance(matrix, Quantised):
        return matrix.map(lambda array: np.pad(array, [more] + [(0, 0)] * (array.ndim - 1)))
    return np.pad(matrix, [more, (0, inputs - matrix.shape[1])])


def _by_row(data: NDArray[Any], dtype: str) -> NDArray[Any]:
    """A view in a plain matrix's order: (panel, strip, column, group, pair, input)."""
    inputs_apart = 2
    if dtype in ("bfloat16", "int16"):
        data, inputs_apart = data.view(np.uint32), 1
    shape = (PANEL // STRIP, GROUP // 2, data.shape[1], -1, inputs_apart, STRIP)
    return data.reshape(shape).transpose(2, 0, 5, 3, 1, 4)


def _to_planes(planes: Words, quads: Words) -> None:
    """The first axis of each is the plane or the quad. `planes` starts as zeros."""
    if len(planes) == QUADS:
        planes[:] = quads
        return
    quads = np.ascontiguousarray(quads)
    for quad, lowest, mask, plane, place in _bit_fields(len(planes)):
        planes[plane] |= (quads[quad] >> lowest & mask) << place


def _to_quads(planes: Words) -> Words:
    if len(planes) == QUADS:
        return planes
    quads = np.zeros((QUADS, *planes.shape[1:]), np.uint32)
    for quad, lowest, mask, plane, place in _bit_fields(len(planes)):
        quads[quad] |= (planes[plane] >> place & mask) << lowest
    return quads


@cache
def _bit_fields(bits: int) -> list[tuple[int, int, int, int, int]]:
    """Where some bits of a quad's four bytes go: (quad, lowest bit, mask, plane, place in it)."""
    fields = [(q, 0, 0x0F0F0F0F, q % 4, q // 4 * 4) for q in range(QUADS)]
    if high := bits - 4:
        mask = (2**high - 1) * 0x01010101
        fields += [(q, 4, mask, 4 + q * high // 8, q * high % 8) for q in range(QUADS)]
    return fields
