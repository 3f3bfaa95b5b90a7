"""Decides how large the KV cache is, or that the model does not fit."""

from headway.backends.cpu._kernels import STRIP
from headway.backends.interface import BackendOptions
from headway.checkpoints.architecture import ModelConfig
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
    left = available - weights - WORKING_MEMORY
    if left < page:
        raise OutOfMemoryError(
            f"the model needs {_size(weights + WORKING_MEMORY + page)} of memory and "
            f"{_size(available)} is available; free some, or choose a smaller model"
        )

    asked = options.kv_cache_memory
    if asked is None:
        longest = -(-options.max_model_len // PAGE_SIZE)
        enough_for_one = min(longest * page, left * 2 * DEFAULT_SHARE)
        size = max(page, left * DEFAULT_SHARE, enough_for_one)
        return min(int(size // page), 2 * options.max_num_seqs * longest)
    if asked > left:
        raise OutOfMemoryError(
            f"kv_cache_memory is {_size(asked)}, but only {_size(left)} is left after the "
            "weights; lower it"
        )
    if asked < page:
        raise OutOfMemoryError(
            f"kv_cache_memory is {asked:,} bytes, less than one page of {page:,}; raise it"
        )
    return asked // page


def _size(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"
