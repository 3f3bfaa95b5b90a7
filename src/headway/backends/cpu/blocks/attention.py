"""Packs attention, and allocates its cache. `csrc/blocks/attention.h` defines the layouts."""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from headway.backends.cpu._kernels import STRIP
from headway.backends.cpu.blocks.basic import BlockPacker, Packed
from headway.backends.cpu.packing import reserve
from headway.models.blocks.attention import (
    Attention,
    Indexer,
    LatentAttention,
    Rope,
    SlidingAttention,
)

Cache = NDArray[Any]
"""(KV heads, pages, a page's values and scales) in one of `CACHE_DTYPES`, or in float16."""
CACHE_DTYPES: dict[str, DTypeLike] = {"auto": np.int16, "int8": np.int8}
"""For each `kv_cache_dtype`."""
SCALE_BYTES = 4
"""With integers, a token has a bfloat16 scale for its key and one for its value, in each head."""


def allocate_pages(attention: Attention | LatentAttention, pages: int, dtype: DTypeLike) -> Cache:
    if isinstance(attention, LatentAttention):
        return _reserve_pages(1, pages, attention.kv_rank + attention.rope_dim, dtype)
    return _reserve_pages(attention.kv_heads, pages, 2 * attention.head_dim, dtype)


def _reserve_pages(heads: int, pages: int, token_size: int, dtype: DTypeLike) -> Cache:
    scale_bytes = SCALE_BYTES if np.issubdtype(dtype, np.integer) else 0
    page_bytes = STRIP * (token_size * np.dtype(dtype).itemsize + scale_bytes)
    # No huge pages, so that the cache takes memory only for the tokens that it has held.
    memory = reserve(heads * pages * page_bytes, huge_pages=False)
    return memory.reshape(heads, pages, page_bytes).view(dtype)


def pack_attention(attention: Attention, packer: BlockPacker, cache: Cache) -> Packed:
    """A layer that shares keys and values takes the cache of the layer that computes them."""
    head_dim, tensors = attention.head_dim, attention.tensors(packer.width)
    parts = [name for name in ("q", "gate", "k", "v") if f"{name}.weight" in tensors]
    indexer, v_norm = attention.indexer, None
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
        **_pack_cache(cache),
        "indexer": indexer and _pack_indexer(indexer, packer.part("indexer"), cache),
    }


def _pack_indexer(indexer: Indexer, packer: BlockPacker, cache: Cache) -> Packed:
    """Its own cache has the pages and the type of the attention's `cache`."""
    return {
        "heads": indexer.heads,
        "head_dim": indexer.head_dim,
        "block_size": indexer.block_size,
        "top_k": indexer.top_k,
        "qk": packer.projection("q", "k"),
        "q_norm": packer.norm(indexer.norm, "q_norm", indexer.head_dim),
        "k_norm": packer.norm(indexer.norm, "k_norm", indexer.head_dim),
        **_pack_cache(_reserve_pages(1, cache.shape[1], indexer.values_per_token, cache.dtype)),
    }


def pack_latent_attention(attention: LatentAttention, packer: BlockPacker, cache: Cache) -> Packed:
    def each_head(name: str, inputs: int) -> tuple[Packed, ...]:
        heads = ({f"{name}.weight": matrix} for matrix in packer.get(f"{name}.weight"))
        return tuple(packer.with_tensors(head).linear(inputs, name) for head in heads)

    return {
        "kind": "latent_attention",
        "heads": attention.heads,
        "q_rank": attention.q_rank,
        "kv_rank": attention.kv_rank,
        "plain_dim": attention.plain_dim,
        "value_dim": attention.value_dim,
        "scale": attention.scale,
        "rope": _pack_rope(attention.rope),
        "q_a_and_kv_a": packer.projection("q_a", "kv_a"),
        "q_norm": packer.norm(attention.norm, "q_norm", attention.q_rank),
        "kv_norm": packer.norm(attention.norm, "kv_norm", attention.kv_rank),
        "q_b": packer.linear(attention.q_rank, "q_b"),
        "k_b": each_head("k_b", attention.plain_dim),
        "v_b": each_head("v_b", attention.kv_rank),
        "o": packer.linear(attention.heads * attention.value_dim, "o"),
        **_pack_cache(cache),
    }


def _pack_cache(cache: Cache) -> Packed:
    return {"cache": cache, "cache_dtype": cache.dtype.name}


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
