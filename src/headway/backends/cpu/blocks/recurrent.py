"""Packs the recurrent mixers. `state` is a layer's slots: (slots, `RecurrentState.values`)."""

import numpy as np
from numpy.typing import NDArray

from headway.backends.cpu.blocks.basic import BlockPacker, Packed
from headway.models.blocks.recurrent import DeltaRule, ShortConv


def pack_delta_rule(rule: DeltaRule, packer: BlockPacker, state: NDArray[np.float32]) -> Packed:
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


def pack_short_conv(conv: ShortConv, packer: BlockPacker, state: NDArray[np.float32]) -> Packed:
    return {
        "kind": "short_conv",
        "channels": conv.channels,
        "bcu": packer.linear(packer.width, "bcu"),
        "conv": pack_convolution(packer.get("conv"), state),
        "o": packer.linear(conv.channels, "o"),
    }


def pack_convolution(
    weights: NDArray[np.float32], state: NDArray[np.float32], dilation: int = 1
) -> Packed:
    """`weights` is (channels, taps). A slot starts with `(taps - 1) * dilation` past inputs."""
    taps = weights.shape[1]
    return {"taps": taps, "dilation": dilation, "weights": weights.T.copy(), "state": state}
