"""Packs attention."""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from headway.backends.cpu.blocks.basic import BlockPacker, Packed
from headway.models.blocks.attention import Attention, Rope, SlidingAttention


def pack_attention(attention: Attention, packer: BlockPacker, cache: NDArray[np.uint16]) -> Packed:
    return {
        "kind": "attention",
        "heads": attention.heads,
        "kv_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "scale": _score_scale(attention),
        "causal": attention.causal,
        "window": attention.window if isinstance(attention, SlidingAttention) else 0,
        "frequencies": attention.rope and _frequencies(attention.rope),
        "qkv": packer.projection("q", "k", "v"),
        "q_norm": packer.norm(attention.qk_norm, "q_norm", attention.head_dim),
        "k_norm": packer.norm(attention.qk_norm, "k_norm", attention.head_dim),
        "o": packer.linear(attention.heads * attention.head_dim, "o"),
        "cache": cache,
    }


@cache
def _frequencies(rope: Rope) -> NDArray[np.float32]:
    """One array for each RoPE lets layers share their sines and cosines."""
    return np.array(rope.frequencies, np.float32)


def _score_scale(attention: Attention) -> float:
    """BERT's 1 / sqrt(head_dim) takes its root in float32. A float64 root changes the last bit at
    head sizes 96 and 112, and new vectors would no longer equal those that users have stored."""
    if attention.causal or not math.isclose(attention.scale, attention.head_dim**-0.5):
        return attention.scale
    return 1 / float(np.sqrt(np.float32(attention.head_dim)))
