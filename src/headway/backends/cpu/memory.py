"""Sizes and allocates the KV cache and the state slots, or refuses a model that does not fit."""

import mmap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headway.backends.cpu._kernels import STRIP
from headway.backends.cpu.blocks.attention import allocate_pages
from headway.backends.cpu.packing import HUGE_PAGE, reserve
from headway.backends.interface import BackendOptions, asked_pages, require_memory, useful_pages
from headway.exceptions import OutOfMemoryError
from headway.models.blocks.recurrent import DeltaRule, ShortConv
from headway.models.spec import LayerSpec, Mixer, ModelSpec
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
MAX_STEP_ROWS = 512
"""Past this a step is no more efficient, only longer."""


def cache_layout(layers: Iterable[LayerSpec]) -> CacheLayout:
    return CacheLayout.of((layer.state for layer in layers), PAGE_SIZE, kv_itemsize=2)


def plan_capacity(
    spec: ModelSpec, options: BackendOptions, *, weights: int, available: int
) -> BackendCapacity:
    """Picks a budget for the cache and divides it. `weights` and `available` are in bytes."""
    layout = cache_layout(spec.layers)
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

    longest = -(-options.max_model_len // PAGE_SIZE)
    enough = min(bytes_for(longest, ENOUGH_SEQUENCES), left * 2 * DEFAULT_SHARE)
    useful = bytes_for(useful_pages(options, PAGE_SIZE), options.max_num_seqs)
    return min(int(max(layout.bytes_for(1), left * DEFAULT_SHARE, enough)), useful)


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


def allocate_cache(mixer: Mixer, size: int) -> NDArray[Any]:
    """One layer's `size` pages or slots. They take memory only once they are written."""
    if isinstance(mixer, DeltaRule | ShortConv):
        return allocate_slots(mixer.state.values, size)
    return allocate_pages(mixer, size)


def allocate_slots(values: int, slots: int) -> NDArray[np.float32]:
    """(slots, values). A step reads and writes a slot whole, so large ones get huge pages."""
    memory = reserve(4 * slots * values, huge_pages=4 * values >= HUGE_PAGE // 2)
    return memory.view(np.float32).reshape(slots, values)


def clear_slots(slots: NDArray[np.float32]) -> None:
    """Gives the memory of `allocate_slots` back to the system, until it is written again."""
    owner: Any = slots
    while isinstance(owner, np.ndarray):
        owner = owner.base
    owner.obj.madvise(mmap.MADV_DONTNEED)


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
