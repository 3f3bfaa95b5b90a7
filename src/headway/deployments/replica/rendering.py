"""Turns what a deployment returns into an HTTP response."""

import sys
from abc import ABC
from collections.abc import AsyncIterator
from functools import wraps
from typing import Any

from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python
from starlette.responses import Response, StreamingResponse

_END = object()


def render(value: object) -> Response:
    """The result of a handler that took a request, as Ray Serve sends it."""
    if value is None or isinstance(value, str):
        return Response(value, media_type="text/plain")
    if isinstance(value, Response | bytes):
        return render_json(value)
    body = to_json(value, fallback=_as_plain, inf_nan_mode="null", timedelta_mode="float")
    return Response(body, media_type="application/json")


def render_json(value: object) -> Response:
    """The result of a handler that took a JSON body: JSON, unless it is a response or bytes."""
    if isinstance(value, Response):
        return value
    if isinstance(value, bytes):
        return Response(value, media_type="application/octet-stream")
    return Response(_json(value), media_type="application/json")


async def render_stream(items: AsyncIterator[Any]) -> Response:
    """Text and bytes go as they are, and other items as JSON lines. An error before the first
    item is raised here, so that it gets a status."""
    first = await anext(items, _END)

    async def pieces() -> AsyncIterator[str | bytes]:
        item = first
        while item is not _END:
            yield item if isinstance(item, str | bytes) else _json(item) + b"\n"
            item = await anext(items, _END)

    is_text = isinstance(first, str | bytes)
    return StreamingResponse(pieces(), media_type="text/plain" if is_text else "application/jsonl")


def teach_fastapi_arrays() -> None:
    """Lets this process's FastAPI routes return arrays, tensors, their scalars and DataFrames."""
    if "fastapi" not in sys.modules:
        return
    from fastapi import encoders, routing

    def encode(value: Any) -> Any:
        """Only an array of numbers is sure to hold nothing that needs encoding, such as dates."""
        kind = getattr(getattr(value, "dtype", None), "kind", "f")  # a tensor's has no kind
        is_numeric = isinstance(value, _Array) and kind in "biuf"
        return value.tolist() if is_numeric else encoders.jsonable_encoder(_as_plain(value))

    encoders.encoders_by_class_tuples[encode] = (_Array, _Frame)
    serialize = routing.serialize_response

    # A route with a return type goes through pydantic, which has no table of encoders.
    @wraps(serialize)
    async def serialize_response(*, response_content: Any, **options: Any) -> Any:
        try:
            return await serialize(response_content=response_content, **options)
        except PydanticSerializationError:
            plain = to_jsonable_python(response_content, fallback=_as_plain)
            return await serialize(response_content=plain, **options)

    routing.serialize_response = serialize_response


class _Array(ABC):  # noqa: B024 (it is only for `isinstance`)
    """Matches by methods, so that neither NumPy nor torch is imported."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return hasattr(other, "tolist") and not hasattr(other, "keys")  # a Series is a mapping


class _Frame(ABC):  # noqa: B024
    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return hasattr(other, "to_dict") and hasattr(other, "to_records")


def _json(value: object) -> bytes:
    return to_json(value, fallback=_as_list, inf_nan_mode="null")


def _as_list(value: Any) -> Any:
    """A Series too is a list here."""
    return _array_as_list(value) if hasattr(type(value), "tolist") else _as_plain(value)


def _array_as_list(array: Any) -> Any:
    """Python's dates have no nanoseconds, so NumPy would give such a date as a bare number."""
    is_nanoseconds = type(array).__module__ == "numpy" and array.dtype == "datetime64[ns]"
    return (array.astype("datetime64[us]") if is_nanoseconds else array).tolist()


def _as_plain(value: Any) -> Any:
    # Headway's own objects, such as a response that was not awaited, are always a mistake.
    if not (callable(value) or type(value).__module__.startswith("headway.")):
        if isinstance(value, _Array):
            return _array_as_list(value)
        if isinstance(value, _Frame):
            return value.to_dict(orient="records")  # type: ignore[attr-defined]
        if hasattr(value, "keys"):
            return dict(value)
        if hasattr(value, "__dict__"):
            # SQLAlchemy keeps its session in each row, which FastAPI leaves out too.
            return {name: each for name, each in vars(value).items() if not name.startswith("_sa_")}
    raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")
