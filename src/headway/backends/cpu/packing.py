"""Lays weights out as the kernels read them. `csrc/kernels.h` defines the layouts."""

import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import DTypeLike, NDArray

from headway.backends.cpu._kernels import GROUP, I16_LENGTH, PANEL, STRIP
from headway.checkpoints.architecture import LayerWeights, Matrix, ModelConfig, Vector

HUGE_PAGE = 2 << 20
PLANES = PANEL // STRIP * GROUP // 2
PANELS_AT_ONCE = 4
"""Each plane takes a little from every row, so rows are packed while they are in the cache."""


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def reserve(size: int, *, huge_pages: bool) -> NDArray[np.uint8]:
    """Zeroed bytes that take memory only once they are written."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # only Linux takes this advice
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def quantise(matrix: NDArray[np.float32]) -> tuple[NDArray[np.int16], Vector]:
    """Returns the matrix in whole numbers, and what 1 stands for in each row."""
    units = np.linalg.norm(matrix, axis=1).clip(min=1e-15) / I16_LENGTH
    with np.errstate(invalid="ignore"):  # a row with NaN keeps it in its unit
        return np.rint(matrix / units[:, None]).astype(np.int16), units


class Packer:
    """Packs a model's matrices one after another into a single block of huge pages."""

    def __init__(self, values: int, dtype: DTypeLike) -> None:
        """`values` counts those of all the matrices, padding included."""
        self.dtype = np.dtype(dtype)
        block = reserve(values * self.dtype.itemsize + HUGE_PAGE, huge_pages=True)
        self._free = block[-block.ctypes.data % HUGE_PAGE :]

    def matrix(self, inputs: int, *parts: Matrix) -> NDArray[Any]:
        """Returns (planes, panels, run), padded with zeros. Two parts get a strip of each panel."""
        outputs = round_up(len(parts[0]), PANEL // len(parts))
        size = len(parts) * outputs * inputs * self.dtype.itemsize
        block, self._free = self._free[:size], self._free[size:]
        packed = block.view(np.float32 if self.dtype == np.float32 else np.uint16)
        packed = packed.reshape(PLANES, -1, inputs * PANEL // PLANES)
        targets = np.split(self._by_row(packed), len(parts), axis=1)
        for target, part in zip(targets, parts, strict=True):
            if part.shape != (outputs, inputs):
                part = np.pad(part, [(0, outputs - part.shape[0]), (0, inputs - part.shape[1])])
            source = part.view(target.dtype).reshape(target.shape)
            for start in range(0, len(target), PANELS_AT_ONCE):
                target[start : start + PANELS_AT_ONCE] = source[start : start + PANELS_AT_ONCE]
        return packed

    def rows(self, packed: NDArray[Any], ids: NDArray[np.int32]) -> NDArray[np.float32]:
        """Reads rows back from a packed matrix, so that tied embeddings are stored once."""
        rows = self._by_row(packed)[ids // PANEL, ids // STRIP % 2, ids % STRIP]
        return np.ascontiguousarray(rows).reshape(len(ids), -1).view(self.dtype).astype(np.float32)

    def _by_row(self, packed: NDArray[Any]) -> NDArray[Any]:
        """A view in a plain matrix's order: (panel, strip, column, group, pair, input)."""
        inputs_apart = 2
        if self.dtype in (bfloat16, np.int16):
            packed, inputs_apart = packed.view(np.uint32), 1
        shape = (PANEL // STRIP, GROUP // 2, packed.shape[1], -1, inputs_apart, STRIP)
        return packed.reshape(shape).transpose(2, 0, 5, 3, 1, 4)


class DecoderPacker(Packer):
    """Also pads a decoder's parts to the sizes that the kernels take."""

    def __init__(self, config: ModelConfig, dtype: DTypeLike, *, tables: int) -> None:
        """`tables` counts the embedding and the head, of those that will be packed."""
        self.width = round_up(config.hidden_size, PANEL)
        self._intermediate = round_up(config.intermediate_size, STRIP)
        queries = config.num_heads * config.head_dim
        qkv = round_up(queries + 2 * config.num_kv_heads * config.head_dim, PANEL)
        layer = qkv + queries + 3 * self._intermediate
        vocabulary = round_up(config.vocab_size, PANEL) * tables
        super().__init__((len(config.layers) * layer + vocabulary) * self.width, dtype)

    def layer(self, weights: LayerWeights) -> dict[str, Any]:
        return {
            "qkv": self.matrix(self.width, weights.qkv),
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
