"""Packs the recurrent mixers, and allocates their state."""

import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headway.backends.cpu.blocks.basic import BlockPacker, Packed
from headway.backends.cpu.packing import HUGE_PAGE, reserve, round_up
from headway.models.blocks.recurrent import DeltaRule, ShortConv

Slots = NDArray[np.float32]
"""(slots, `RecurrentState.values`) one layer's state."""


def allocate_slots(values: int, slots: int) -> Slots:
    """A step reads and writes a slot whole, so large ones get huge pages."""
    memory = reserve(4 * slots * values, huge_pages=4 * values >= HUGE_PAGE // 2)
    return memory.view(np.float32).reshape(slots, values)


def trim_slots(slots: Slots, indices: Sequence[int]) -> None:
    """Gives some slots' memory back to the system, until they are written again. Neighbours go
    together, so that whole huge pages are freed. A page that another slot shares is kept."""
    owner: Any = slots
    while isinstance(owner, np.ndarray):
        owner = owner.base
    for run in np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1):
        start = round_up(int(run[0]) * slots.strides[0], mmap.PAGESIZE)
        end = (int(run[-1]) + 1) * slots.strides[0] // mmap.PAGESIZE * mmap.PAGESIZE
        if start < end:
            owner.obj.madvise(mmap.MADV_DONTNEED, start, end - start)


def pack_delta_rule(rule: DeltaRule, packer: BlockPacker, state: Slots) -> Packed:
    return {
        "kind": "delta_rule",
        "key_heads": rule.key_heads,
        "value_heads": rule.value_heads,
        "key_dim": rule.key_dim,
        "value_dim": rule.value_dim,
        "tiled_heads": rule.tiled_heads,
        "gate_activation": rule.gate_activation,
        "inputs": packer.projection("qkv", "gate", "beta", "alpha"),
        "conv": pack_convolution(packer.get("conv"), state),
        "decay_rate": np.array(packer.get("decay_rate")),
        "dt_bias": np.array(packer.get("dt_bias")),
        "norm": packer.norm(rule.norm, "norm", rule.value_dim),
        "o": packer.linear(rule.value_heads * rule.value_dim, "o"),
    }


def pack_short_conv(conv: ShortConv, packer: BlockPacker, state: Slots) -> Packed:
    return {
        "kind": "short_conv",
        "channels": conv.channels,
        "bcu": packer.linear(packer.width, "bcu"),
        "conv": pack_convolution(packer.get("conv"), state),
        "o": packer.linear(conv.channels, "o"),
    }


def pack_convolution(weights: NDArray[np.float32], state: Slots, dilation: int = 1) -> Packed:
    """`weights` is (channels, taps). A slot starts with `(taps - 1) * dilation` past inputs."""
    taps = weights.shape[1]
    return {"taps": taps, "dilation": dilation, "weights": weights.T.copy(), "state": state}
