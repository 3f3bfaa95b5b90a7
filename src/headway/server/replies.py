"""Replies as JSON, and as server-sent events."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing

from pydantic_core import to_json
from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send

from headway.exceptions import HeadwayError
from headway.protocols.openai.errors import FAILED, ErrorReply
from headway.protocols.parsing import Json

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds tokens back until its buffer is full
]


def explain(error: HeadwayError) -> ErrorReply:
    """What the client is not told goes to the log."""
    if (reply := ErrorReply.of(error)) is FAILED:
        logging.getLogger("headway.serve").error("%s", error)
    return reply


class JsonResponse(JSONResponse):
    def render(self, content: object) -> bytes:
        return to_json(content)


class EventStream:
    """Sends each list of chunks in one write.

    The headers wait for the first list, so that an error before it is raised and gets its own
    status. A later error can only be the stream's last event.
    """

    def __init__(self, chunks: AsyncGenerator[list[Json], None]) -> None:
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._chunks) as chunks:
            first = await anext(chunks)
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await send(_events(first))
            try:
                async for ready in chunks:
                    await send(_events(ready))
            except HeadwayError as error:
                await send(_events([explain(error).render()]))
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


def _events(chunks: list[Json]) -> Message:
    # Escaped to ASCII, since some clients also end a line at U+0085 and U+2028.
    body = b"".join([b"data: %b\n\n" % to_json(chunk, ensure_ascii=True) for chunk in chunks])
    return {"type": "http.response.body", "body": body, "more_body": True}
