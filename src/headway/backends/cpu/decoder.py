"""A decoder's layers and KV pages, handed to the C kernels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from headway.backends.cpu import _kernels
from headway.backends.cpu.memory import PAGE_SIZE
from headway.backends.cpu.packing import DecoderPacker, Packed, reserve
from headway.checkpoints.architecture import ModelConfig, Weights


def reserve_cache(config: ModelConfig, layers: int, pages: int) -> NDArray[np.uint16]:
    """(layers, KV heads, pages, 2, a page's keys or values)"""
    shape = layers, config.num_kv_heads, pages, 2, PAGE_SIZE * config.head_dim
    # Small pages, so that the cache takes memory only for the tokens that it has held.
    return reserve(int(np.prod(shape)) * 2, huge_pages=False).view(np.uint16).reshape(shape)


def load_decoder(
    config: ModelConfig,
    weights: Weights,
    packer: DecoderPacker,
    caches: Sequence[NDArray[np.uint16]],
    head: Packed | None,
    *,
    variant: str,
    threads: int,
    max_rows: int,
    max_context: int,
) -> _kernels.Decoder:
    """`caches` has each layer's part of what `reserve_cache` gives."""
    layers = tuple(
        packer.layer(weights.layer(index))
        | {
            "frequencies": np.array(layer.rope_frequencies, np.float32),
            "window": layer.window or 0,
            "cache": caches[index],
        }
        for index, layer in enumerate(config.layers)
    )
    return _kernels.Decoder(
        variant=variant,
        activation=config.activation,
        threads=threads,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=config.num_heads,
        kv_heads=config.num_kv_heads,
        head_dim=config.head_dim,
        pages=caches[0].shape[1],
        max_rows=max_rows,
        max_context=max_context,
        norm_eps=config.norm_eps,
        attention_scale=config.attention_scale,
        layers=layers,
        final_norm=None if head is None else packer.gain(weights.final_norm()),
        head=head,
    )
