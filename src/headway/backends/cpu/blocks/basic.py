"""Packs the parts that every block is built from: linear layers and norms."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from headway.backends.cpu.packing import BF16_AS_INT16, Packer, pack_by_output
from headway.checkpoints.weights import Tensors
from headway.models.blocks.basic import LayerNorm, Norm

Packed = dict[str, Any]
"""A block's sizes and packed weights."""

PLAIN_BRANCH: Packed = {"before": None, "after": None, "after_sum": None, "residual_scale": 1.0}
"""The fields of a residual branch without norms or a scale."""


class BlockPacker:
    """Reads the tensors whose names start with `prefix`, and packs them.

    `width` is the residual stream's. `dtype` is a type to convert matrices to.
    """

    def __init__(
        self, packer: Packer, tensors: Tensors, prefix: str, width: int, dtype: str | None = None
    ) -> None:
        self.width = width
        self._packer, self._tensors, self._prefix, self._dtype = packer, tensors, prefix, dtype

    def part(self, name: str) -> "BlockPacker":
        prefix = f"{self._prefix}{name}."
        return BlockPacker(self._packer, self._tensors, prefix, self.width, self._dtype)

    def with_tensors(self, tensors: Tensors, *, convert: bool = True) -> "BlockPacker":
        """A packer of other tensors. Without `convert`, its matrices keep their type."""
        return BlockPacker(self._packer, tensors, "", self.width, self._dtype if convert else None)

    def pack_alike(
        self, pack: Callable[["BlockPacker"], Packed], blocks: Iterable[Tensors], *names: str
    ) -> tuple[Packed, ...]:
        """Packs blocks that share a converted input, so that their linear layers of each of the
        `names` all get one type."""
        rounds = self._dtype == BF16_AS_INT16
        packed = tuple(pack(self.with_tensors(tensors, convert=not rounds)) for tensors in blocks)
        for name in names if rounds else ():
            linears = [block[name] for block in packed if block[name]]
            weights = self._packer.rounded([linear["weight"] for linear in linears])
            for linear, weight in zip(linears, weights, strict=True):
                linear["weight"] = weight
        return packed

    def get(self, name: str) -> Any:
        """A tensor as the loader gives it, or None if the block has none."""
        return self._tensors.get(self._prefix + name)

    def linear(self, inputs: int, *names: str) -> Packed:
        """A matrix and its bias, if it has one. Two matrices are interleaved."""
        matrices = [self.get(f"{name}.weight") for name in names]
        biases = [self.get(f"{name}.bias") for name in names]
        weight = self._packer.matrix(inputs, *matrices, dtype=self._dtype)
        return {"weight": weight, "bias": None if biases[0] is None else pack_by_output(*biases)}

    def projection(self, *names: str) -> tuple[Packed, ...]:
        """Matrices that all take the block's input."""
        return tuple(self.linear(self.width, name) for name in names)

    def norm(self, norm: Norm | None, name: str, width: int | None = None) -> Packed | None:
        if norm is None:
            return None
        width = width or self.width
        vectors = {key: self.get(f"{name}.{key}".lstrip(".")) for key in norm.tensors(width)}
        fields = {key: np.pad(vector, (0, width - len(vector))) for key, vector in vectors.items()}
        kind = "layer" if isinstance(norm, LayerNorm) else "rms"
        return {"kind": kind, "eps": norm.eps, **fields}
