"""Replies as JSON, and as server-sent events."""

import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing

from pydantic_core import to_json
from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send

from headway.exceptions import HeadwayError
from headway.protocols.dialects import OPENAI, Dialect
from headway.protocols.openai.errors import FAILED, ErrorReply
from headway.protocols.parsing import Json

logger = logging.getLogger("headway.serve")

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds tokens back until its buffer is full
]


def explain(error: Exception) -> ErrorReply:
    """What the client is not told goes to the log."""
    if not isinstance(error, HeadwayError):
        logger.error("A reply failed", exc_info=error)
        return FAILED
    if (reply := ErrorReply.of(error)) is FAILED:
        logger.error("%s", error)
    return reply


class JsonResponse(JSONResponse):
    def render(self, content: object) -> bytes:
        return to_json(content)


class EventStream:
    """Sends each list of chunks in one write.

    The headers wait for the first list, so that an error before it is raised and gets its own
    status. A later error can only be reported in the stream's last events, and no `[DONE]` follows
    them: some clients skip what they do not know, and take `[DONE]` to mean a whole reply.
    """

    def __init__(self, chunks: AsyncGenerator[list[Json], None], dialect: Dialect = OPENAI) -> None:
        self._chunks = chunks
        self._dialect = dialect
        self._num_sent = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._chunks) as chunks:
            first = await anext(chunks)
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await send(self._events(first))
            end = b"" if self._dialect.names_events else b"data: [DONE]\n\n"
            try:
                async for ready in chunks:
                    await send(self._events(ready))
            except Exception as error:
                last = self._dialect.error_events(explain(error), first[0], self._num_sent)
                end = self._events(last)["body"]
        await send({"type": "http.response.body", "body": end})

    def _events(self, chunks: list[Json]) -> Message:
        self._num_sent += len(chunks)
        body = b"".join(map(_named_event if self._dialect.names_events else _event, chunks))
        return {"type": "http.response.body", "body": body, "more_body": True}


def _event(chunk: Json) -> bytes:
    # Escaped to ASCII, since some clients also end a line at U+0085 and U+2028.
    return b"data: %b\n\n" % to_json(chunk, ensure_ascii=True)


def _named_event(chunk: Json) -> bytes:
    """An upstream engine's chunk may have any type, or none."""
    name = str(chunk.get("type", "message")).encode("unicode_escape")
    return b"event: %b\n%b" % (name, _event(chunk))
