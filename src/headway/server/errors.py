"""Turns every failure, 404s included, into an error response in the format of its path's API."""

from collections.abc import Callable, Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Scope

from headway.exceptions import HeadwayError
from headway.protocols.dialects import dialect_at
from headway.protocols.openai.errors import FAILED, ErrorReply
from headway.server.replies import JsonResponse, explain
from headway.server.request import timing_headers
from headway.server.transport.capacity import PortFull

RETRY_AFTER_SECONDS = 1


def error_response(
    scope: Scope, reply: ErrorReply, headers: Mapping[str, str] | None = None
) -> Response:
    headers = {**(headers or {}), **timing_headers(scope)}
    return JsonResponse(dialect_at(scope["path"]).error(reply), reply.status, headers)


async def _on_headway_error(request: Request, error: HeadwayError) -> Response:
    reply = explain(error)
    headers = {"Retry-After": str(RETRY_AFTER_SECONDS)} if reply.status == 429 else {}
    if isinstance(error, PortFull):
        headers["Connection"] = "close"
    return error_response(request.scope, reply, headers)


async def _on_http_error(request: Request, error: HTTPException) -> Response:
    message = error.detail
    if message in ("Not Found", "Method Not Allowed"):
        message = f"there is no route {request.method} {request.scope['path']:.200}"
        message += "; /openapi.json lists the routes"
    return error_response(request.scope, ErrorReply(error.status_code, message), error.headers)


async def _on_disconnect(request: Request, error: ClientDisconnect) -> Response:
    return error_response(
        request.scope, ErrorReply(400, "the connection closed before the body's end")
    )


async def _on_unexpected_error(request: Request, error: Exception) -> Response:
    return error_response(request.scope, FAILED)


ERROR_HANDLERS: Mapping[type[Exception], Callable[[Request, Any], Any]] = {
    HeadwayError: _on_headway_error,
    HTTPException: _on_http_error,
    ClientDisconnect: _on_disconnect,
    Exception: _on_unexpected_error,
}
