"""Decides how large the KV cache is, or that the model does not fit."""

from collections.abc import Iterator
from contextlib import contextmanager

from headway.backends.cpu._kernels import STRIP
from headway.backends.interface import BackendOptions
from headway.backends.memory import asked_pages, require_memory, useful_pages
from headway.checkpoints.architecture import ModelConfig
from headway.device.machine import available_memory
from headway.exceptions import OutOfMemoryError

PAGE_SIZE = STRIP
DEFAULT_SHARE = 0.25
"""Of the memory left after the weights. The rest is for other models and the user's own code."""
WORKING_MEMORY = 128 << 20


def count_pages(
    config: ModelConfig, options: BackendOptions, *, weights: int, available: int
) -> int:
    """`weights` and `available` are in bytes."""
    page = config.kv_values_per_token * PAGE_SIZE * 2
    way_out = "use int8 or a smaller GGUF file, or split it over machines with stages"
    require_memory(weights + WORKING_MEMORY + page, available, way_out)
    left = available - weights - WORKING_MEMORY
    if options.kv_cache_memory is None:
        return default_pages(page, left, options)
    return asked_pages(options.kv_cache_memory, page, left)


def default_pages(page: int, left: int, options: BackendOptions) -> int:
    """For pages of `page` bytes, with `left` bytes beside the weights."""
    longest = -(-options.max_model_len // PAGE_SIZE)
    enough_for_one = min(longest * page, left * 2 * DEFAULT_SHARE)
    size = max(page, left * DEFAULT_SHARE, enough_for_one)
    return min(int(size // page), useful_pages(options, PAGE_SIZE))


def require_room_for_encoder(weights: int) -> None:
    """`weights` is in bytes."""
    require_memory(
        weights + WORKING_MEMORY, available_memory(), "use int8, or choose a smaller one"
    )


@contextmanager
def explained_refusals() -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError) as error:
        raise OutOfMemoryError(
            f"the system refused memory or threads for the model ({str(error) or 'no memory'}); "
            "raise the process's limits, or choose a smaller model or KV cache"
        ) from None
