"""Sizes and allocates the KV pages."""

import torch
from torch import Tensor

from headway.backends.interface import BackendOptions
from headway.backends.memory import asked_pages, useful_pages
from headway.backends.torch.device import Device
from headway.backends.torch.kernels.step import PAGE_SIZE
from headway.checkpoints.architecture import ModelConfig
from headway.exceptions import OutOfMemoryError

_SHARE_OF_FREE_MEMORY = 0.85


def count_pages(page_bytes: int, free_bytes: int, options: BackendOptions) -> int:
    if options.kv_cache_memory is not None:
        return asked_pages(options.kv_cache_memory, page_bytes, free_bytes)
    pages = int(free_bytes * _SHARE_OF_FREE_MEMORY) // page_bytes
    if pages < 1:
        raise OutOfMemoryError(
            "the model leaves no device memory for the KV cache; lower max_num_seqs, stop "
            "other programs that use the device, or use a smaller model"
        )
    return min(pages, useful_pages(options, PAGE_SIZE))


def allocate_cache(
    config: ModelConfig, dtype: torch.dtype, options: BackendOptions, reserve: int, device: Device
) -> Tensor:
    """(layers, 2, pages, KV heads, PAGE_SIZE, head_dim), leaving at least `reserve` bytes free."""
    page_bytes = config.kv_values_per_token * PAGE_SIZE * dtype.itemsize
    pages = count_pages(page_bytes, device.free_memory() - reserve, options)
    shape = (len(config.layers), 2, pages, config.num_kv_heads, PAGE_SIZE, config.head_dim)
    return torch.empty(shape, dtype=dtype, device=device.place)
