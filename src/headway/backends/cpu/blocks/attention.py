"""Packs attention, and allocates its cache. `csrc/blocks/attention.h` defines the layouts."""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from headway.backends.cpu._kernels import STRIP
from headway.backends.cpu.blocks.basic import BlockPacker, Packed
from headway.backends.cpu.packing import reserve
from headway.models.blocks.attention import Attention, Rope, SlidingAttention

Cache = NDArray[np.uint16]
"""The bits of float16 values. The first two axes are the KV head and the page."""


def allocate_pages(attention: Attention, pages: int) -> Cache:
    shape = attention.kv_heads, pages, 2, STRIP * attention.head_dim
    # No huge pages, so that the cache takes memory only for the tokens that it has held.
    return reserve(2 * math.prod(shape), huge_pages=False).view(np.uint16).reshape(shape)


def pack_attention(attention: Attention, packer: BlockPacker, cache: Cache) -> Packed:
    """A layer that shares keys and values takes the cache of the layer that computes them."""
    head_dim, tensors = attention.head_dim, attention.tensors(packer.width)
    parts = [name for name in ("q", "gate", "k", "v") if f"{name}.weight" in tensors]
    v_norm = None
    if attention.v_norm:
        v_norm = {
            "kind": "rms",
            "eps": attention.v_norm.eps,
            "weight": np.ones(head_dim, np.float32),
        }
    return {
        "kind": "attention",
        "heads": attention.heads,
        "kv_heads": attention.kv_heads,
        "head_dim": head_dim,
        "scale": _score_scale(attention),
        "causal": attention.causal,
        "window": attention.window if isinstance(attention, SlidingAttention) else 0,
        "rope": attention.rope and _pack_rope(attention.rope),
        "output_gate": attention.output_gate,
        "k_as_v": attention.k_as_v,
        "shares_kv": attention.shares_kv > 0,
        "qkv": packer.projection(*parts),
        "q_norm": packer.norm(attention.qk_norm, "q_norm", head_dim),
        "k_norm": packer.norm(attention.qk_norm, "k_norm", head_dim) if "k" in parts else None,
        "v_norm": v_norm,
        "sinks": packer.get("sinks"),
        "o": packer.linear(attention.heads * head_dim, "o"),
        "cache": cache,
    }


@cache
def _pack_rope(rope: Rope) -> Packed:
    """One array for each RoPE lets layers share their sines and cosines."""
    return {"frequencies": np.array(rope.frequencies, np.float32), "magnitude": rope.magnitude}


def _score_scale(attention: Attention) -> float:
    """BERT's 1 / sqrt(head_dim) takes its root in float32. A float64 root changes the last bit at
    head sizes 96 and 112, and new vectors would no longer equal those that users have stored."""
    if attention.causal or not math.isclose(attention.scale, attention.head_dim**-0.5):
        return attention.scale
    return 1 / float(np.sqrt(np.float32(attention.head_dim)))
