"""Reads the results of many tasks as they finish."""

from collections.abc import Iterable, Iterator, Sequence
from contextvars import copy_context
from itertools import islice
from typing import Any

from headway.runtime import api
from headway.runtime.api.remote import RemoteFunction
from headway.runtime.refs import ObjectRef
from headway.validation.values import int_rule

_AT_LEAST_ONE = int_rule("a whole number, 1 or more", 1)


def as_completed(
    refs: Sequence[ObjectRef], *, chunk_size: int = 10, yield_obj_refs: bool = False, **kwargs: Any
) -> Iterator[Any]:
    """Yields the values, or the refs, whenever `chunk_size` are ready. `kwargs` go to `wait`."""
    _AT_LEAST_ONE.check("chunk_size", chunk_size)
    return _in_chunks(iter(refs), None, chunk_size, yield_obj_refs, kwargs)


def map_unordered(
    fn: RemoteFunction,
    items: Iterable[Any],
    *,
    backpressure_size: int | None = 100,
    chunk_size: int = 10,
    yield_obj_refs: bool = False,
    **kwargs: Any,
) -> Iterator[Any]:
    """`as_completed` of `fn.remote(item)` for each item, with at most `backpressure_size` unread.

    Every task has the urgency of this call, whenever it is submitted.
    """
    _AT_LEAST_ONE.check("chunk_size", chunk_size)
    if backpressure_size is not None:
        _AT_LEAST_ONE.check("backpressure_size", backpressure_size)
    context = copy_context()
    refs = (context.run(fn.remote, item) for item in items)
    return _in_chunks(refs, backpressure_size, chunk_size, yield_obj_refs, kwargs)


def _in_chunks(
    refs: Iterator[ObjectRef], window: int | None, size: int, as_refs: bool, kwargs: dict[str, Any]
) -> Iterator[Any]:
    unread = list(islice(refs, window))
    while unread:
        ready, unread = api.wait(unread, num_returns=min(size, len(unread)), **kwargs)
        unread += islice(refs, len(ready))
        yield from ready if as_refs else map(api.get, ready)
