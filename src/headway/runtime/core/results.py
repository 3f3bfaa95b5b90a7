"""Loads users' code, and turns what it returned or raised into values to send."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from headway.exceptions import HeadwayError
from headway.runtime.core import values
from headway.runtime.core.objects import ObjectTable
from headway.runtime.core.values import Error, SerializedObject, Value
from headway.runtime.errors import Failure

_load_small = lru_cache(maxsize=128)(values.unpack)
_load_large = lru_cache(maxsize=1)(values.unpack)


def load_code(code: Value) -> Any:
    """Code that holds refs is not kept, or their objects would be."""
    if type(code) is bytes:
        return _load_small(code)
    return (
        _load_large(code)
        if type(code) is SerializedObject and not code.refs
        else values.unpack(code)
    )


def split_results(result: object, returns: int) -> list[object]:
    if returns <= 1:
        return [result]
    items = list(result) if isinstance(result, Iterable) else [result]
    if len(items) != returns:
        raise ValueError(f"num_returns is {returns}, but the number of results was {len(items)}")
    return items


def pack_results(
    objects: ObjectTable, items: list[object], is_message: bool = False
) -> list[Value]:
    """Keep `items` alive until the values have been sent."""
    if len(items) == 1:
        return [
            objects.pack_or_explain(items[0], "the result", is_result=True, is_message=is_message)
        ]
    packed: list[Value] = []
    try:
        for item in items:
            packed.append(
                objects.pack_or_explain(item, "the result", is_result=True, is_message=is_message)
            )
    except (HeadwayError, TypeError):
        for value in packed:
            values.free(value)
        raise
    return packed


def pack_error(name: str, error: BaseException, returns: int) -> list[Value]:
    return [Error.of(Failure.of(name, error))] * (returns or 1)
