"""Turns what a deployment returned into an HTTP response."""

from collections.abc import AsyncIterator
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse

_END = object()


def render(value: object, *, text: bool) -> Response:
    """JSON, unless it is a response or bytes already. With `text`, a string is plain text."""
    if isinstance(value, Response):
        return value
    if isinstance(value, bytes):
        return Response(value, media_type="application/octet-stream")
    if text and isinstance(value, str):
        return Response(value, media_type="text/plain")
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


def _json(value: object) -> bytes:
    return to_json(value, fallback=_plain, inf_nan_mode="null")


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # as arrays and tensors have
        raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")
    return value.tolist()
