"""Replies as JSON, and as server-sent events."""

import json
import logging

from pydantic_core import to_json
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from headway.exceptions import HeadwayError
from headway.hosting.handle import ModelStream
from headway.protocols.dialects import Dialect
from headway.protocols.openai.errors import FAILED, ErrorReply
from headway.protocols.sse import DONE, EventParser, encode_event

logger = logging.getLogger("headway.serve")

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds tokens back until its buffer is full
]


def error_reply(error: Exception) -> ErrorReply:
    """The reply for an error. If that reply hides the cause, the cause is logged."""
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
    """Writes a model's stream, whose replica has already encoded each step's events.

    The headers wait for the first step, so that an error before it is raised and gets its own
    status. A later error can only be reported in the stream's last events, and no `[DONE]` follows
    them: some clients skip what they do not know, and take `[DONE]` to mean a whole reply.
    """

    def __init__(self, stream: ModelStream, dialect: Dialect) -> None:
        self._stream = stream
        self._dialect = dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            first = await self._stream.next_step()
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            end = await self._write_steps(first, send)
        finally:
            self._stream.cancel()
        await send({"type": "http.response.body", "body": end})

    async def _write_steps(self, first: bytes, send: Send) -> bytes:
        """Returns the events that end the stream."""
        events, num_sent, dialect = first, 0, self._dialect
        try:
            while events:
                num_sent += events.count(b"\n\n")
                await send({"type": "http.response.body", "body": events, "more_body": True})
                events = await self._stream.next_step()
        except Exception as error:
            opening = json.loads(EventParser().feed(first)[0].data)
            return dialect.encode(dialect.error_events(error_reply(error), opening, num_sent))
        return b"" if dialect.names_events else encode_event(DONE)
