"""The rules that every backend follows in sizing its KV cache, or refusing a model. In bytes."""

from headway.backends.interface import BackendOptions
from headway.device.machine import gibibytes
from headway.exceptions import OutOfMemoryError


def require_memory(needed: int, available: int, way_out: str) -> None:
    if needed > available:
        raise OutOfMemoryError(
            f"the model needs {gibibytes(needed)} of memory and {gibibytes(available)} is "
            f"available; free some, {way_out}"
        )


def useful_pages(options: BackendOptions, page_size: int) -> int:
    """The running sequences can fill half of these. The rest hold prefixes for later ones."""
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
