"""Passes requests on to users' apps, and their responses back."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from math import inf
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.routing import BaseRoute, Match
from starlette.types import Message, Receive, Scope, Send

from headway.deployments.replica.rendering import render_json, render_stream
from headway.deployments.specs import RoutingTable
from headway.exceptions import DeadlineExceeded, HeadwayError
from headway.hosting.catalogue import Catalogue, ServedApp
from headway.protocols.parsing import MAX_BODY_BYTES, parse_json
from headway.protocols.routes import METHODS, ROUTES
from headway.server.middleware.auth import Access, access_to
from headway.server.middleware.tracking import set_request_urgency
from headway.server.request import UrgencyHeaders, read_body, start_timing, while_connected
from headway.server.routes import batches, responses
from headway.server.routes.websockets import SocketRelay
from headway.server.transport.capacity import reservation_of

logger = logging.getLogger("headway.serve")

MAX_UPLOAD_BYTES = 128 * 2**20

_UNBUFFERED = b"x-accel-buffering", b"no"
"""Without this header, nginx holds a response of unknown length back until its buffer is full."""
_ONLY_POST = (
    "this app takes a JSON body by POST; for whole requests, give its root an ingress, or a "
    "parameter `request: Request`"
)
_MODEL_ID_HEADERS = {b"serve_multiplexed_model_id", b"serve-multiplexed-model-id"}
_MODEL_PATHS = {"/openapi.json", *METHODS}
_MODEL_PREFIXES = tuple(f"{path}/" for path in ("/v1/models", responses.PREFIX, *batches.PREFIXES))
"""An app may use these prefixes, and `_MODEL_PATHS`, only while no model is served."""
_FORWARDED_SCOPE = (
    *("type", "asgi", "http_version", "method", "scheme", "path", "raw_path", "query_string"),
    *("headers", "client", "server"),
)
_FORWARDED_SOCKET_SCOPE = {*_FORWARDED_SCOPE, "subprotocols", "extensions"} - {"method"}
_finishing: set[asyncio.Task[None]] = set()


class AppRoute(BaseRoute):
    """Matches the paths under any app's prefix."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        app = self._app_at(scope["path"])
        if app and (scope["type"] == "http" or app.entrypoint.has_ingress):
            return Match.FULL, {"served_app": app}
        return Match.NONE, {}

    def takes_websocket(self, path: str) -> bool:
        app = self._app_at(path)
        return app is not None and app.entrypoint.has_ingress

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        app: ServedApp = scope["served_app"]
        is_asgi = app.entrypoint.style == "asgi"
        if not is_asgi and scope["path"].rstrip("/") != app.prefix:
            raise HTTPException(404)
        if not is_asgi and scope["method"] != "POST":
            raise HTTPException(405, _ONLY_POST, {"Allow": "POST"})
        urgency = UrgencyHeaders.parse(scope).urgency(app.entrypoint.priority)
        set_request_urgency(scope, urgency)
        if is_socket := scope["type"] == "websocket":
            answer = partial(_call_socket, app, scope, receive)
        else:
            limit = MAX_UPLOAD_BYTES if is_asgi else MAX_BODY_BYTES
            try:
                body = await read_body(Request(scope, receive), limit)
            except ClientDisconnect:
                return
            answer = partial(_call_asgi if is_asgi else _call_json, app, scope, body)
        reservation_of(scope).admit(urgency)
        send = start_timing(scope, send)
        deadline = urgency.deadline
        work = answer(send) if deadline is None else _answer_by(deadline, answer, send)
        await (work if is_socket else while_connected(receive, work))

    def _app_at(self, path: str) -> ServedApp | None:
        app = self._catalogue.app(path) if access_to(path) is Access.ANY_KEY else None
        return None if app and _is_models_path(path, app) and self._catalogue.models else app


def _is_models_path(path: str, app: ServedApp) -> bool:
    """Whether a served model takes this path from the app. `/infill` is in neither OpenAI's API nor
    vLLM's, so it is left to an app that may answer it."""
    if path == ROUTES["infill"].path:
        return app.entrypoint.style != "asgi" and app.prefix != path
    return path in _MODEL_PATHS or f"{path}/".startswith(_MODEL_PREFIXES)


def warn_of_hidden_apps(table: RoutingTable) -> None:
    for name, entrypoint in table.entrypoints.items():
        if (prefix := entrypoint.route_prefix) and access_to(prefix) is not Access.ANY_KEY:
            advice = "which is the server's own; give it another route_prefix"
            logger.warning("The app %s cannot answer at %s, %s.", name, prefix, advice)


async def _answer_by(
    deadline: float, answer: Callable[[Send], Awaitable[None]], send: Send
) -> None:
    """Cancels a call whose response has not begun in time, since its replica may be frozen."""

    async def send_in_time(message: Message) -> None:
        if not timeout.expired():  # a stream sends from another task, which is cancelled later
            timeout.reschedule(None)
            await send(message)

    try:
        async with asyncio.timeout(deadline - time.monotonic()) as timeout:
            await answer(send_in_time)
    except TimeoutError:
        if not timeout.expired():
            raise
        raise DeadlineExceeded("the deadline passed before the app began its reply") from None


def _handle(app: ServedApp, scope: Scope) -> Any:
    """The app's handle, for the multiplexed model that the request names, if any."""
    for name, value in scope["headers"]:
        if name in _MODEL_ID_HEADERS:
            return app.handle.options(multiplexed_model_id=value.decode(errors="replace"))
    return app.handle


async def _call_json(app: ServedApp, scope: Scope, body: bytes, send: Send) -> None:
    arguments = [parse_json(body)] if body or app.entrypoint.needs_body else []
    result = _handle(app, scope).remote(*arguments)
    try:
        streams = app.entrypoint.style == "json-stream"
        response = await render_stream(result) if streams else render_json(await result)
        if streams:
            response.raw_headers.append(_UNBUFFERED)
        # `while_connected` watches for the disconnect, so this `receive` never returns.
        await response(scope, asyncio.Future[Message], send)
    finally:
        result.cancel()


async def _call_socket(app: ServedApp, scope: Scope, receive: Receive, send: Send) -> None:
    forwarded = {name: scope[name] for name in _FORWARDED_SOCKET_SCOPE}
    call = _handle(app, scope).remote(forwarded | {"root_path": app.prefix}, b"")
    await SocketRelay(call, receive, send).run()


async def _call_asgi(app: ServedApp, scope: Scope, body: bytes, send: Send) -> None:
    """Sends on the ASGI messages that the app makes in its replica, which arrive in lists."""
    forwarded = {name: scope.get(name) for name in _FORWARDED_SCOPE}
    stream = _handle(app, scope).remote(forwarded | {"root_path": app.prefix}, body)
    unsent, is_complete = inf, False
    try:
        async for messages in stream:
            for message in messages:
                if message["type"] == "http.response.start":
                    headers = Headers(raw=message.get("headers", []))
                    unsent = float(headers.get("content-length", inf))
                    if unsent == inf and "x-accel-buffering" not in headers:
                        message = {**message, "headers": [*headers.raw, _UNBUFFERED]}
                else:
                    unsent -= len(message.get("body", b""))
                    is_complete = unsent <= 0 or not message.get("more_body")
                if is_complete:
                    # The last byte causes a disconnect, which must not cancel background tasks.
                    _finishing.add(task := asyncio.create_task(_finish(stream)))
                    task.add_done_callback(_finishing.discard)
                    await send({**message, "more_body": False})
                    return
                await send(message)
        raise HeadwayError("the app returned before the end of its reply")
    finally:
        if not is_complete:
            stream.cancel()


async def _finish(stream: Any) -> None:
    try:
        async for _ in stream:
            pass
    except HeadwayError as error:
        logger.error("An app failed after it had replied: %s", error)
