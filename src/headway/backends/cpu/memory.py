"""Sizes and allocates the KV cache and the state slots, or refuses a model that does not fit."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headway.backends.cpu._kernels import STRIP
from headway.backends.cpu.blocks.attention import CACHE_DTYPES, SCALE_BYTES, allocate_pages
from headway.backends.cpu.blocks.recurrent import allocate_slots
from headway.backends.interface import BackendOptions, asked_pages, require_memory, useful_pages
from headway.exceptions import OutOfMemoryError
from headway.models.blocks.recurrent import DeltaRule, ShortConv
from headway.models.spec import DraftHead, LayerSpec, Mixer, ModelSpec
from headway.scheduling.tokens.limits import BackendCapacity
from headway.scheduling.tokens.state import (
    CacheLayout,
    FullKV,
    LayerState,
    RecurrentState,
    SlidingWindowKV,
    useful_slots,
)

PAGE_SIZE = STRIP
DEFAULT_SHARE = 0.25
"""The cache's share of the memory that the weights leave. Other models and code need the rest."""
ENOUGH_SEQUENCES = 16
"""The cache takes up to twice its share to give this many sequences their state slots."""
WORKING_MEMORY = 128 << 20
"""What a plan sets aside for steps: half for the kernels' scratch, half for rows and logits."""
MAX_STEP_ROWS = 512
"""Past this a step is no more efficient, only longer."""


def cache_layout(layers: Iterable[LayerSpec | DraftHead], kv_cache_dtype: str) -> CacheLayout:
    itemsize = np.dtype(CACHE_DTYPES[kv_cache_dtype]).itemsize
    return CacheLayout.of((layer.state for layer in layers), PAGE_SIZE, itemsize, SCALE_BYTES)


def plan_capacity(
    spec: ModelSpec, options: BackendOptions, *, weights: int, available: int
) -> BackendCapacity:
    """Picks a budget for the cache and divides it. `weights` and `available` are in bytes."""
    layout = cache_layout(spec.stateful_parts, options.kv_cache_dtype)
    advice = "use int8 or a smaller GGUF file, or split it over machines with stages"
    require_memory(weights + WORKING_MEMORY + layout.bytes_for(1), available, advice)
    left = available - weights - WORKING_MEMORY
    if options.capacity:
        asked_budget(layout, layout.bytes_of(options.capacity), left)
        return options.capacity
    if options.kv_cache_memory is None:
        budget = default_budget(layout, left, options)
    else:
        budget = asked_budget(layout, options.kv_cache_memory, left)
    return divide_budget(layout, budget, options)


def require_scratch(
    spec: ModelSpec,
    options: BackendOptions,
    capacity: BackendCapacity,
    *,
    scratch: int,
    weights: int,
    available: int,
) -> None:
    """Checks a plan again once the kernels have measured their scratch. Wide layers, many rows and
    long contexts need several times what the plan set aside."""
    cache = cache_layout(spec.stateful_parts, options.kv_cache_dtype).bytes_of(capacity)
    advice = "or lower kv_cache_memory, max_num_seqs or max_model_len"
    require_memory(weights + cache + scratch + WORKING_MEMORY // 2, available, advice)


def divide_budget(layout: CacheLayout, budget: int, options: BackendOptions) -> BackendCapacity:
    rows = max(MAX_STEP_ROWS, options.max_num_seqs)
    return layout.divide(
        budget,
        max_model_len=options.max_model_len,
        max_num_seqs=options.max_num_seqs,
        max_step_rows=rows,
        max_step_samples=rows,
        can_pause=True,
    )


def default_budget(layout: CacheLayout, left: int, options: BackendOptions) -> int:
    """The bytes to take by default, if the weights leave `left`."""

    def bytes_for(pages: int, sequences: int) -> int:
        """State slots get at most half of a budget that they share with pages."""
        slots = useful_slots(sequences) * layout.slot_bytes
        keys_and_values = layout.bytes_for(pages, sequences=0)
        return slots + max(slots, keys_and_values) if keys_and_values else slots

    two_slots = layout.bytes_for(pages=0)  # without them nothing runs, so they come on top
    usual = two_slots + (left - two_slots) * DEFAULT_SHARE
    longest = -(-options.max_model_len // PAGE_SIZE)
    enough = min(bytes_for(longest, ENOUGH_SEQUENCES), left * 2 * DEFAULT_SHARE)
    useful = bytes_for(useful_pages(options, PAGE_SIZE), options.max_num_seqs)
    return min(int(max(layout.bytes_for(1), usual, enough)), useful)


def asked_budget(layout: CacheLayout, asked: int, left: int | None = None) -> int:
    """Returns `kv_cache_memory` if one sequence can run in it, and the weights leave that much."""
    least = layout.bytes_for(1)
    if layout.slot_bytes and asked < least:
        raise OutOfMemoryError(
            f"kv_cache_memory is {asked:,} bytes, but one sequence needs {least:,}, since it keeps "
            "two copies of the model's recurrent state; raise it"
        )
    asked_pages(asked, least, left)
    return asked


def pool_size(state: LayerState, capacity: BackendCapacity) -> int:
    """How many pages or slots a layer with this kind of state has."""
    match state:
        case FullKV():
            return capacity.num_pages
        case SlidingWindowKV():
            return capacity.num_window_pages
        case RecurrentState():
            return capacity.num_state_slots


def allocate_cache(mixer: Mixer, size: int, kv_cache_dtype: str = "auto") -> NDArray[Any]:
    """One layer's `size` pages or slots. They take memory only once they are written."""
    if isinstance(mixer, DeltaRule | ShortConv):
        return allocate_slots(mixer.state.values, size)
    return allocate_pages(mixer, size, CACHE_DTYPES[kv_cache_dtype])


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
