"""Decides the type of the weights and the size of the cache, or that the model does not fit."""

import torch

from headway.backends.interface import BackendOptions
from headway.backends.memory import asked_pages, require_memory, useful_pages
from headway.backends.transformers.store import Footprint
from headway.checkpoints.transformers import TransformersCheckpoint
from headway.device.machine import available_memory
from headway.exceptions import OutOfMemoryError

SMALLEST_PAGE = 16
WORKING_MEMORY = 512 << 20
DEFAULT_SHARES = {"cpu": 0.25, "cuda": 0.6}
"""Of the memory left after the weights. A pass also copies one layer's keys and values."""


def free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return available_memory()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def fit_weights(
    checkpoint: TransformersCheckpoint, device: torch.device, free: int
) -> tuple[torch.dtype, int]:
    """Their type, and the bytes that they leave for the cache.

    Most CPUs are far slower in 16 bits, so they get float32 unless that takes half of the memory.
    """
    widens = device.type == "cpu" and checkpoint.num_parameters * 4 < free / 2
    dtype = torch.float32 if widens else checkpoint.dtype
    needed = checkpoint.num_parameters * dtype.itemsize + WORKING_MEMORY
    require_memory(needed, free, f"or choose a model that fits on {device}")
    return dtype, free - needed


def plan_pages(
    footprint: Footprint, options: BackendOptions, device: torch.device, left: int
) -> tuple[int, int]:
    """The number of pages, and the tokens in each.

    Any page may be a sequence's only one, so each is charged for a state. A page's keys and values
    take about as much as that, which wastes at most half.
    """
    size = footprint.per_sequence // footprint.per_token if footprint.per_token else 2**30
    size = min(max(size, SMALLEST_PAGE), options.max_model_len)
    page = size * footprint.per_token + footprint.per_sequence
    if left < page:
        raise OutOfMemoryError(
            "the model leaves no memory for the KV cache; free some, or choose a smaller model"
        )
    if options.kv_cache_memory is not None:
        return asked_pages(options.kv_cache_memory, page, left), size
    pages = max(1, int(left * DEFAULT_SHARES[device.type]) // page)
    return min(pages, useful_pages(options, size)), size
