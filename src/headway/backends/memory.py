"""Rules that every backend follows to size its KV cache or refuse a model. Sizes are in bytes."""

from headway.backends.interface import BackendOptions
from headway.device.machine import gibibytes
from headway.exceptions import OutOfMemoryError


def require_memory(needed: int, available: int, advice: str) -> None:
    if needed > available:
        raise OutOfMemoryError(
            f"the model needs {gibibytes(needed)} of memory and {gibibytes(available)} is "
            f"available; free some, {advice}"
        )


def useful_pages(options: BackendOptions, page_size: int) -> int:
    """The most pages worth having: half for the running sequences, half for the prefix cache."""
    return 2 * options.max_num_seqs * -(-options.max_model_len // page_size)


def asked_pages(asked: int, page: int, left: int | None = None) -> int:
    """The pages in `kv_cache_memory`. `left` is what the weights leave, if that is known."""
    if left is not None and asked > left:
        raise OutOfMemoryError(
            f"kv_cache_memory is {gibibytes(asked)}, but only {gibibytes(max(left, 0))} is left "
            "after the weights; lower it"
        )
    if asked < page:
        raise OutOfMemoryError(
            f"kv_cache_memory is {asked:,} bytes, less than one page of {page:,}; raise it"
        )
    return asked // page
