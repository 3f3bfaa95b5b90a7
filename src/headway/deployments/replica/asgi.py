"""Answers HTTP requests inside a replica, and turns a deployment's results into responses."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from math import inf
from typing import Any

from anyio import to_thread
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headway.deployments.replica.ingress import INGRESS, bind_routes
from headway.deployments.replica.invocation import Invoker
from headway.runtime.core.signatures import is_generator
from headway.telemetry import tracing
from headway.urgency import current_urgency

_END = object()


async def asgi_method(
    instance: Any, call: Any, invoker: Invoker, lifespan: AsyncExitStack
) -> Callable[[Scope, bytes], AsyncIterator[list[Message]]]:
    """The streaming method that answers an HTTP request with ASGI messages.

    It runs the class's ingress if it has one, or else `call`, which takes a Starlette request.
    """
    state: dict[str, Any] = {}
    if not hasattr(instance, INGRESS):
        app = _as_asgi_app(call, invoker)
    else:
        (app,) = getattr(instance, INGRESS)
        if inspect.isfunction(app) and not inspect.signature(app).parameters:
            app = app()
        to_thread.current_default_thread_limiter().total_tokens = inf  # slots are the only limit
        if router := getattr(app, "router", None):
            bind_routes(router, instance)
            state |= await lifespan.enter_async_context(router.lifespan_context(app)) or {}
    return lambda scope, body: _run_app(
        app, {**_with_trace_headers(scope), "state": dict(state)}, body
    )


def _with_trace_headers(scope: Scope) -> Scope:
    """Middleware that reads `traceparent` must find this hop there, not the caller's span."""
    origin = tracing.propagate(current_urgency()).origin
    if not (origin and origin.parent):
        return scope
    own = {name.encode(): value.encode() for name, value in origin.parent.items()}
    others = [pair for pair in scope["headers"] if pair[0] not in own]
    return {**scope, "headers": [*others, *own.items()]}


def _as_asgi_app(call: Any, invoker: Invoker) -> ASGIApp:
    streams = is_generator(call)
    method = invoker.streaming(call) if streams else invoker.unary(call)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        result: Any = method(Request(scope, receive))
        response = await render_stream(result) if streams else render(await result, text=True)
        await response(scope, receive, send)

    return app


async def _run_app(app: ASGIApp, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
    unread = [{"type": "http.request", "body": body}]
    ready = asyncio.Queue[list[Message] | None](2)
    held: list[Message] = []
    own_errors = getattr(app, "exception_handlers", {}).keys() & {500, Exception}

    async def receive() -> Message:
        # A client that leaves cancels the call, so there is no disconnect to report.
        return unread.pop() if unread else await asyncio.Future[Message]()

    async def send(message: Message) -> None:
        held.append(message)
        # Starlette sends a 500 and then raises. That reply is held back, so that the server can
        # choose the status from the error.
        if message["type"] == "http.response.body" and (own_errors or held[0].get("status") != 500):
            messages, held[:] = held[:], []
            await ready.put(messages)

    async def run() -> None:
        try:
            await app(scope, receive, send)
        finally:
            if not task.cancelling():
                await ready.put(None)

    task = asyncio.create_task(run())
    try:
        while messages := await ready.get():
            yield messages
        await task
        if held:
            yield held
    finally:
        task.cancel()
        await asyncio.wait([task])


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
    return to_json(value, fallback=_as_list, inf_nan_mode="null")


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):  # as arrays and tensors have
        raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")
    return value.tolist()
