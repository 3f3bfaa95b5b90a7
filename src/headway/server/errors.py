"""Turns every failure, 404s included, into an error response in the format of its path's API."""

from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Scope

from headway.exceptions import HeadwayError
from headway.protocols.dialects import dialect_at
from headway.protocols.openai.errors import FAILED, ErrorReply
from headway.server.replies import JsonResponse, error_reply
from headway.server.request import timing_headers
from headway.server.transport.capacity import PortFull

RETRY_AFTER_SECONDS = 1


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
