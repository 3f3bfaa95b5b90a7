"""Presents MXFP4 in safetensors, which is a tensor of blocks and one of scales, as GGUF has it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from headway.checkpoints.quantised import BLOCK, Bytes
from headway.checkpoints.tensors import StoredTensor

_BLOCKS, _SCALES = "_blocks", "_scales"
_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)


@dataclass(frozen=True, slots=True)
class Mxfp4Tensor(StoredTensor):
    blocks: StoredTensor
    """(..., outputs, blocks * 16). Byte j of a block holds the values 2j and 2j + 1."""
    scales: StoredTensor
    """(..., outputs, blocks)"""

    def read_bytes(self, rows: range | None = None) -> Bytes:
        """Each block is its scale and then 16 bytes, of which byte j holds values j and j + 16."""
        scales = self.scales.read_bytes(rows)
        first, last = self.blocks.read_bytes(rows).view(np.uint64).reshape(-1, 2).T
        even = (first & _LOW_NIBBLES | (last & _LOW_NIBBLES) << 4).view(np.uint8)
        odd = (first >> 4 & _LOW_NIBBLES | last & ~_LOW_NIBBLES).view(np.uint8)
        blocks = np.empty(scales.size, [("scale", np.uint8), ("values", "V16")])
        blocks["scale"] = scales.ravel()
        blocks["values"] = (even | odd.astype(np.uint16) << 8).view("V16")
        return blocks.view(np.uint8).reshape(len(scales), -1)


def owner(name: str) -> str:
    """The name under which `join` lists a tensor."""
    return name.removesuffix(_SCALES) + _BLOCKS if name.endswith(_SCALES) else name


def join(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Puts an `Mxfp4Tensor` in place of each tensor of blocks that has matching scales."""
    joined = dict(tensors)
    for name, scales in tensors.items():
        blocks = tensors.get(owner(name), scales)
        if blocks.dtype == scales.dtype == "U8" and blocks.shape == (*scales.shape, BLOCK // 2):
            *rows, count = scales.shape or (1,)
            joined[owner(name)] = Mxfp4Tensor(
                blocks.path,
                blocks.offset,
                blocks.nbytes + scales.nbytes,
                "MXFP4",
                (*rows, count * BLOCK),
                replace(blocks, shape=(*rows, count * BLOCK // 2)),
                scales,
            )
    return joined
