"""Decides how large the KV cache is, or that the model does not fit."""

from headway.backends.cpu._kernels import STRIP
from headway.backends.interface import BackendOptions
from headway.checkpoints.architecture import ModelConfig
from headway.exceptions import OutOfMemoryError
from headway.machine import gibibytes

PAGE_SIZE = STRIP
DEFAULT_SHARE = 0.25
"""Of the memory left after the weights. The rest is for other models and the user's own code."""
WORKING_MEMORY = 128 << 20


def count_pages(
    config: ModelConfig, options: BackendOptions, *, weights: int, available: int
) -> int:
    """`weights` and `available` are in bytes."""
    page = config.kv_values_per_token * PAGE_SIZE * 2
    left = available - weights - WORKING_MEMORY
    if left < page:
        raise OutOfMemoryError(
            f"the model needs {gibibytes(weights + WORKING_MEMORY + page)} of memory and "
            f"{gibibytes(available)} is available; free some, or choose a smaller model"
        )

    asked = options.kv_cache_memory
    if asked is None:
        return default_pages(page, left, options)
    if asked > left:
        raise OutOfMemoryError(
            f"kv_cache_memory is {gibibytes(asked)}, but only {gibibytes(left)} is left after the "
            "weights; lower it"
        )
    if asked < page:
        raise OutOfMemoryError(
            f"kv_cache_memory is {asked:,} bytes, less than one page of {page:,}; raise it"
        )
    return asked // page


def default_pages(page: int, left: int, options: BackendOptions) -> int:
    """For pages of `page` bytes, with `left` bytes beside the weights."""
    longest = -(-options.max_model_len // PAGE_SIZE)
    enough_for_one = min(longest * page, left * 2 * DEFAULT_SHARE)
    size = max(page, left * DEFAULT_SHARE, enough_for_one)
    return min(int(size // page), 2 * options.max_num_seqs * longest)
