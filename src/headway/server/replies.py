"""Responses as JSON or server-sent events, and errors in the format of their path's API."""

import json
import logging
from collections.abc import Mapping
from typing import Protocol

from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from headway.exceptions import HeadwayError
from headway.protocols.dialects import Dialect, dialect_at, refusal_events
from headway.protocols.openai.errors import FAILED, ErrorReply
from headway.protocols.sse import EventParser
from headway.server.request import timing_headers
from headway.server.transport.capacity import PortFull
from headway.validation.values import Json

logger = logging.getLogger("headway.serve")
RETRY_AFTER_SECONDS = 1

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds tokens back until its buffer is full
]


class JsonResponse(JSONResponse):
    def render(self, content: object) -> bytes:
        return to_json(content)


def list_response(items: list[Json], has_more: bool) -> Response:
    """One page of a list, in OpenAI's format."""
    ids = [each["id"] for each in items] or [None]
    ends = {"first_id": ids[0], "last_id": ids[-1], "has_more": has_more}
    return JsonResponse({"object": "list", "data": items, **ends})


class EventSource(Protocol):
    async def next_step(self) -> bytes | None:
        """Some whole events, or None at the end."""

    def cancel(self) -> None: ...


class EventStream:
    """Writes a model's stream, whose replica has already encoded each step's events.

    The headers wait for the first step, so that an error before it is raised and gets its own
    status. A later error can only be reported in the stream's last events, and no `[DONE]` follows
    them: some clients skip what they do not know, and take `[DONE]` to mean a whole reply.
    """

    def __init__(self, stream: EventSource, dialect: Dialect) -> None:
        self._stream = stream
        self._dialect = dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
        try:
            first = await self._stream.next_step() or b""
        except HeadwayError as error:
            # The official clients accept JSON even for a stream, and are better served by a status.
            events = refusal_events(self._dialect, ErrorReply.of(error))
            if not events or Headers(scope=scope).get("accept") != "text/event-stream":
                raise
            await send(start)
            end = self._dialect.encode(events)
        else:
            await send(start)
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
                events = await self._stream.next_step() or b""
        except Exception as error:
            opening = json.loads(EventParser().feed(first)[0].data)
            return dialect.encode(dialect.error_events(error_reply(error), opening, num_sent))
        return dialect.ending


def error_reply(error: Exception) -> ErrorReply:
    """The reply for an error. If that reply hides the cause, the cause is logged."""
    if not isinstance(error, HeadwayError):
        logger.error("A reply failed", exc_info=error)
        return FAILED
    if (reply := ErrorReply.of(error)) is FAILED:
        logger.error("%s", error)
    return reply


def error_response(
    scope: Scope, reply: ErrorReply, headers: Mapping[str, str] | None = None
) -> Response:
    headers = {**(headers or {}), **timing_headers(scope)}
    return JsonResponse(dialect_at(scope["path"]).error(reply), reply.status, headers)


async def _on_error(request: Request, error: Exception) -> Response:
    reply, headers = FAILED, {}
    if isinstance(error, HeadwayError):
        reply = error_reply(error)
        if reply.status == 429:
            headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
        if isinstance(error, PortFull):
            headers["Connection"] = "close"
    elif isinstance(error, HTTPException):
        message = error.detail
        if message in ("Not Found", "Method Not Allowed"):
            message = f"there is no route {request.method} {request.scope['path']:.200}"
            message += "; /openapi.json lists the routes"
        reply, headers = ErrorReply(error.status_code, message), dict(error.headers or {})
    elif isinstance(error, ClientDisconnect):
        reply = ErrorReply(400, "the connection closed before the body's end")
    return error_response(request.scope, reply, headers)


# Starlette raises an error again after its response, unless its own type is listed here.
_HANDLED = HeadwayError, HTTPException, ClientDisconnect, Exception
ERROR_HANDLERS = dict.fromkeys(_HANDLED, _on_error)
