"""Sizes and allocates the KV pages."""

import torch
from torch import Tensor
from triton import cdiv

from headway.backends.interface import BackendOptions
from headway.backends.torch.device import Device
from headway.backends.torch.kernels.step import PAGE_SIZE
from headway.checkpoints.architecture import ModelConfig
from headway.exceptions import OutOfMemoryError

_SHARE_OF_FREE_MEMORY = 0.85


def count_pages(page_bytes: int, free_bytes: int, options: BackendOptions) -> int:
    if options.kv_cache_memory is None:
        # The running sequences can fill half of this. The rest holds prefixes for later ones.
        useful = 2 * options.max_num_seqs * cdiv(options.max_model_len, PAGE_SIZE)
        pages = min(useful, int(free_bytes * _SHARE_OF_FREE_MEMORY) // page_bytes)
        if pages < 1:
            raise OutOfMemoryError(
                "the model leaves no device memory for the KV cache; lower max_num_seqs, stop "
                "other programs that use the device, or use a smaller model"
            )
        return pages
    if not page_bytes <= options.kv_cache_memory <= free_bytes:
        raise OutOfMemoryError(
            f"kv_cache_memory must be from {page_bytes:,} bytes, which is one page, to the "
            f"{max(free_bytes, 0):,} free beside the model; got {options.kv_cache_memory:,}"
        )
    return options.kv_cache_memory // page_bytes


def allocate_cache(
    config: ModelConfig, dtype: torch.dtype, options: BackendOptions, reserve: int, device: Device
) -> Tensor:
    """(layers, 2, pages, KV heads, PAGE_SIZE, head_dim), leaving at least `reserve` bytes free."""
    page_bytes = config.kv_values_per_token * PAGE_SIZE * dtype.itemsize
    pages = count_pages(page_bytes, device.free_memory() - reserve, options)
    shape = (len(config.layers), 2, pages, config.num_kv_heads, PAGE_SIZE, config.head_dim)
    return torch.empty(shape, dtype=dtype, device=device.place)
