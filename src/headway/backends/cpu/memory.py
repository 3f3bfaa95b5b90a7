"""Sizes and allocates the KV cache, or refuses a model that does not fit."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from headway.backends.cpu._kernels import STRIP
from headway.backends.cpu.packing import reserve
from headway.backends.interface import BackendOptions, asked_pages, require_memory, useful_pages
from headway.exceptions import OutOfMemoryError
from headway.models.blocks.attention import Attention
from headway.models.spec import LayerSpec, ModelSpec
from headway.scheduling.tokens.limits import BackendCapacity
from headway.scheduling.tokens.state import CacheLayout

PAGE_SIZE = STRIP
DEFAULT_SHARE = 0.25
"""The cache's share of the memory that the weights leave. Other models and code need the rest."""
WORKING_MEMORY = 128 << 20
MAX_STEP_ROWS = 512
"""Past this a step is no more efficient, only longer."""


def cache_layout(layers: Iterable[LayerSpec]) -> CacheLayout:
    return CacheLayout.of((layer.mixer.state for layer in layers), PAGE_SIZE, kv_itemsize=2)


def plan_capacity(
    spec: ModelSpec, options: BackendOptions, *, weights: int, available: int
) -> BackendCapacity:
    """Picks a budget for the cache and divides it. `weights` and `available` are in bytes."""
    layout = cache_layout(spec.layers)
    page = layout.bytes_for(1)
    advice = "use int8 or a smaller GGUF file, or split it over machines with stages"
    require_memory(weights + WORKING_MEMORY + page, available, advice)
    left = available - weights - WORKING_MEMORY
    if options.kv_cache_memory is None:
        pages = default_pages(page, left, options)
    else:
        pages = asked_pages(options.kv_cache_memory, page, left)
    rows = max(MAX_STEP_ROWS, options.max_num_seqs)
    return layout.divide(
        pages * page,
        max_model_len=options.max_model_len,
        max_num_seqs=options.max_num_seqs,
        max_step_rows=rows,
        max_step_samples=rows,
        can_pause=True,
    )


def default_pages(page: int, left: int, options: BackendOptions) -> int:
    """How many pages of `page` bytes to take by default, if the weights leave `left` bytes."""
    longest = -(-options.max_model_len // PAGE_SIZE)
    enough_for_one = min(longest * page, left * 2 * DEFAULT_SHARE)
    size = max(page, left * DEFAULT_SHARE, enough_for_one)
    return min(int(size // page), useful_pages(options, PAGE_SIZE))


def allocate_cache(attention: Attention, pages: int) -> NDArray[np.uint16]:
    """One layer's keys and values in float16: (KV heads, pages, 2, a page's keys or values)."""
    shape = attention.kv_heads, pages, 2, PAGE_SIZE * attention.head_dim
    # No huge pages, so that the cache takes memory only for the tokens that it has held.
    return reserve(2 * math.prod(shape), huge_pages=False).view(np.uint16).reshape(shape)


@contextmanager
def explained_refusals() -> Iterator[None]:
    """Turns the system's refusal of memory or threads into an error that says what to do."""
    try:
        yield
    except (MemoryError, OSError) as error:
        raise OutOfMemoryError(
            f"the system refused memory or threads for the model ({str(error) or 'no memory'}); "
            "raise the process's limits, or choose a smaller model or KV cache"
        ) from None
