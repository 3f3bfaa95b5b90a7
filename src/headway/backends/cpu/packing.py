"""Lays weights out as the kernels read them. `csrc/kernels.h` defines the layouts."""

import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from headway.backends.cpu._kernels import PANEL, STRIP
from headway.checkpoints.architecture import LayerWeights, Matrix, ModelConfig, Vector

HUGE_PAGE = 2 << 20


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def reserve(size: int, *, huge_pages: bool) -> NDArray[np.uint8]:
    """Zeroed bytes that take memory only once they are written."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # only Linux takes this advice
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class Packer:
    """Packs a model's matrices one after another into a single block of huge pages."""

    def __init__(self, config: ModelConfig, dtype: DTypeLike, *, tied: bool) -> None:
        self.dtype = np.dtype(dtype)
        self.width = round_up(config.hidden_size, PANEL)
        self._intermediate = round_up(config.intermediate_size, STRIP)
        queries = config.num_heads * config.head_dim
        qkv = round_up(queries + 2 * config.num_kv_heads * config.head_dim, PANEL)
        layer = qkv + queries + 3 * self._intermediate
        vocabulary = round_up(config.vocab_size, PANEL) * (1 if tied else 2)
        values = (len(config.layers) * layer + vocabulary) * self.width
        block = reserve(values * self.dtype.itemsize + HUGE_PAGE, huge_pages=True)
        self._free = block[-block.ctypes.data % HUGE_PAGE :]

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

    def matrix(self, inputs: int, *parts: Matrix) -> NDArray[Any]:
        """Returns (panels, inputs * PANEL), padded with zeros. The parts' strips alternate."""
        outputs = round_up(len(parts[0]), PANEL // len(parts))
        size = len(parts) * outputs * inputs * self.dtype.itemsize
        packed, self._free = self._free[:size], self._free[size:]
        strips = packed.view(self._unit).reshape(outputs // STRIP, len(parts), -1, STRIP)
        for index, part in enumerate(parts):
            if part.shape != (outputs, inputs):
                part = np.pad(part, [(0, outputs - part.shape[0]), (0, inputs - part.shape[1])])
            strips[:, index] = part.view(self._unit).reshape(len(strips), STRIP, -1).mT
        boundary_type = np.float32 if self.dtype == np.float32 else np.uint16
        return packed.view(boundary_type).reshape(-1, inputs * PANEL)

    def rows(self, packed: NDArray[Any], ids: NDArray[np.int32]) -> NDArray[np.float32]:
        """Reads rows back from a packed matrix, so that tied embeddings are stored once."""
        strips = packed.view(self._unit).reshape(len(packed) * PANEL // STRIP, -1, STRIP)
        rows = np.ascontiguousarray(strips[ids // STRIP, :, ids % STRIP])
        return rows.view(self.dtype).astype(np.float32)

    @property
    def _unit(self) -> type[np.unsignedinteger[Any]]:
        """What stays together in a strip: one float16 or float32, or a pair of bfloat16."""
        return np.uint16 if self.dtype == np.float16 else np.uint32

    def _optional_gain(self, gain: Vector | None) -> Vector | None:
        return None if gain is None else self.gain(gain)
