"""Lays weights out as the kernels read them. `csrc/kernels.h` defines the layouts."""

import math
import mmap
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from headway.backends.cpu._kernels import GROUP, I16_LENGTH, PANEL, STRIP
from headway.backends.cpu.planes import QUADS, to_planes, to_quads
from headway.checkpoints.architecture import LayerWeights, Matrix, ModelConfig, Vector
from headway.checkpoints.quantised import BLOCK, Quantised, Stored, floats, form

HUGE_PAGE = 2 << 20
ARENA = 256 << 20
PLANES = PANEL // STRIP * GROUP // 2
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


class Packed(NamedTuple):
    """A matrix, padded with zeros to whole panels."""

    dtype: str
    data: NDArray[Any]  # (planes, panels, run)
    scales: NDArray[Any] | None = None  # or in int16, the units
    steps: NDArray[np.int8] | None = None

    def rows(self, ids: NDArray[np.int32]) -> NDArray[np.float32]:
        """Reads rows back, so that tied embeddings are stored once."""
        panels, columns = np.divmod(ids, PANEL)
        if self.scales is None:
            rows = _by_row(self.data, self.dtype)[panels, columns // STRIP, columns % STRIP]
            return floats(np.ascontiguousarray(rows).reshape(len(ids), -1).view(self.dtype))
        planes = self.data.reshape(*self.data.shape[:2], -1, PANEL)[:, panels, :, columns]
        quads = to_quads(planes.swapaxes(0, 1)).transpose(1, 2, 0).copy()
        values = quads.view(np.uint8).reshape(len(ids), -1)
        scales = self.scales[panels, ..., columns].view(np.float16)
        steps = None if self.steps is None else self.steps[panels, ..., columns]
        return Quantised(len(self.data), values, scales, steps).floats()


class Packer:
    """Packs a model's matrices one after another into huge pages."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def matrix(self, inputs: int, *parts: Stored) -> Packed:
        """Two parts get a strip of each panel."""
        outputs = round_up(len(parts[0]), PANEL // len(parts))
        if len(set(map(form, parts))) > 1:
            parts = tuple(map(floats, parts))
        padded: list[Any] = [_padded(part, outputs, inputs) for part in parts]
        pack = self._quantised if isinstance(parts[0], Quantised) else self._plain
        return pack(padded, outputs * len(parts) // PANEL, inputs)

    def int16(self, matrix: NDArray[np.float32]) -> Packed:
        units = np.linalg.norm(matrix, axis=1).clip(min=1e-15) / I16_LENGTH
        with np.errstate(invalid="ignore"):  # a row with NaN keeps it in its unit
            whole = np.rint(matrix / units[:, None]).astype(np.int16)
        return self.matrix(matrix.shape[1], whole)._replace(scales=units)

    def _plain(self, parts: list[Matrix], panels: int, inputs: int) -> Packed:
        dtype = parts[0].dtype.name
        shape = PLANES, panels, inputs * PANEL // PLANES
        data = self._take(shape, np.float32 if dtype == "float32" else np.uint16)
        targets = np.split(_by_row(data, dtype), len(parts), axis=1)
        for target, part in zip(targets, parts, strict=True):
            source = part.view(target.dtype).reshape(target.shape)
            for start in range(0, panels, PANELS_AT_ONCE):
                target[start : start + PANELS_AT_ONCE] = source[start : start + PANELS_AT_ONCE]
        return Packed(dtype, data)

    def _quantised(self, parts: list[Quantised], panels: int, inputs: int) -> Packed:
        bits, blocks = parts[0].bits, inputs // BLOCK
        planes = self._take((bits, panels, blocks, PANEL), np.uint32)
        count = max(1, QUANTISED_AT_ONCE // (inputs * PANEL))
        for target, part in zip(np.split(planes, len(parts), axis=3), parts, strict=True):
            quads = part.values.view(np.uint32).reshape(panels, -1, blocks, QUADS)
            for some in (slice(start, start + count) for start in range(0, panels, count)):
                to_planes(target[:, some], quads[some].transpose(3, 0, 2, 1))
        scales = self._by_column([part.scales.view(np.uint16) for part in parts], panels)
        given = [part.steps for part in parts if part.steps is not None]
        steps = self._by_column(given, panels) if given else None
        return Packed("quantised", planes.reshape(bits, panels, -1), scales, steps)

    def _by_column(self, parts: list[NDArray[Any]], panels: int) -> NDArray[Any]:
        shape = parts[0].shape[1:]
        moved = [part.reshape(panels, -1, *shape).transpose(0, 2, 3, 1) for part in parts]
        return np.concatenate(moved, 3, self._take((panels, *shape, PANEL), parts[0].dtype))

    def _take(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Zeros. Every size is a whole number of cache lines."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            arena = reserve(max(size, ARENA) + HUGE_PAGE, huge_pages=True)
            self._free = arena[-arena.ctypes.data % HUGE_PAGE :]
        block, self._free = self._free[:size], self._free[size:]
        return block.view(dtype).reshape(shape)


def _padded(matrix: Stored, outputs: int, inputs: int) -> Stored:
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


class DecoderPacker(Packer):
    """Also pads a decoder's parts to the sizes that the kernels take."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.width = round_up(config.hidden_size, PANEL)
        self._intermediate = round_up(config.intermediate_size, STRIP)

    def layer(self, weights: LayerWeights) -> dict[str, Any]:
        return {
            "qkv": tuple(self.matrix(self.width, part) for part in weights.qkv),
            "o": self.matrix(weights.o.shape[1], weights.o),
            "gate_up": self.matrix(self.width, weights.gate, weights.up),
            "down": self.matrix(self._intermediate, weights.down),
            "attention_norm": self.gain(weights.attention_norm),
            "mlp_norm": self.gain(weights.mlp_norm),
            "post_attention_norm": self._optional_gain(weights.post_attention_norm),
            "post_mlp_norm": self._optional_gain(weights.post_mlp_norm),
            "qkv_bias": weights.qkv_bias,
            "q_norm": weights.q_norm,
            "k_norm": weights.k_norm,
        }

    def gain(self, gain: Vector) -> Vector:
        return np.pad(gain, (0, self.width - len(gain)))

    def _optional_gain(self, gain: Vector | None) -> Vector | None:
        return None if gain is None else self.gain(gain)
