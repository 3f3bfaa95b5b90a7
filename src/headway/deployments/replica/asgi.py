"""Answers HTTP requests inside a replica."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from math import inf
from typing import Any

from anyio import to_thread
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headway.deployments.replica.ingress import INGRESS, app_of
from headway.deployments.replica.invocation import Invoker
from headway.deployments.replica.lifespan import lifespan_of
from headway.deployments.replica.rendering import render, render_stream, teach_fastapi_arrays
from headway.deployments.replica.websocket import ReplicaSocket
from headway.runtime.core.signatures import is_generator
from headway.telemetry import tracing
from headway.urgency import current_urgency

SILENCE_SECONDS = 0.5
"""How long the headers of server-sent events wait for the first, so that an error gets a status."""

_Outbox = asyncio.Queue[list[Message] | None]


async def asgi_method(
    instance: Any, call: Any, invoker: Invoker, lifespan: AsyncExitStack
) -> Callable[[Scope, bytes], AsyncIterator[list[Message]]]:
    """The streaming method that answers an HTTP request or a WebSocket with ASGI messages.

    It runs the class's ingress if it has one, or else `call`, which takes a request or nothing.
    """
    state: dict[str, Any] = {}
    if not hasattr(instance, INGRESS):
        app = _as_asgi_app(call, invoker)
    else:
        app = await app_of(instance)
        teach_fastapi_arrays()
        to_thread.current_default_thread_limiter().total_tokens = inf  # slots are the only limit
        state = await lifespan.enter_async_context(lifespan_of(app))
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
    streams, takes_request = is_generator(call), bool(inspect.signature(call).parameters)
    method = invoker.streaming(call) if streams else invoker.unary(call)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        result: Any = method(Request(scope, receive)) if takes_request else method()
        if not streams:
            result = await result
        is_stream = hasattr(type(result), "__anext__")
        response = await render_stream(result) if is_stream else render(result)
        await response(scope, receive, send)

    return app


async def _run_app(app: ASGIApp, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
    outbox: _Outbox = asyncio.Queue(2)
    exchange = _Exchange(body, outbox) if scope["type"] == "http" else ReplicaSocket(outbox.put)

    async def run() -> None:
        try:
            await app(scope, exchange.receive, exchange.send)
        finally:
            if not task.cancelling():
                await outbox.put(None)

    task = asyncio.create_task(run())
    try:
        while messages := await outbox.get():
            yield messages
        await task
        if isinstance(exchange, _Exchange) and exchange.held:
            yield exchange.held
    finally:
        task.cancel()
        await asyncio.wait([task])


class _Exchange:
    """One request's `receive` and `send`. A reply's start travels with its first bytes."""

    def __init__(self, body: bytes, outbox: _Outbox) -> None:
        self.held: list[Message] = []
        self._unread: bytes | None = body
        self._outbox = outbox
        self._has_replied = asyncio.Event()

    async def receive(self) -> Message:
        if self._unread is not None:
            body, self._unread = self._unread, None
            return {"type": "http.request", "body": body, "more_body": False}
        await self._has_replied.wait()  # a client that leaves before then cancels the call
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if message["type"] != "http.response.body":
            self.held.append(message)
            if _is_event_stream(message) and current_urgency().deadline is None:
                asyncio.get_running_loop().call_later(SILENCE_SECONDS, self._send_start)
            return
        body = bytes(message.get("body", b""))  # a memoryview cannot be pickled
        self.held.append({**message, "body": body})
        # Starlette sends this 500 and then raises. It is held back, so that the server can choose
        # the status from the error.
        if self.held[0].get("status") != 500 or body != b"Internal Server Error":
            messages, self.held = self.held, []
            await self._outbox.put(messages)
        if not message.get("more_body"):
            self._has_replied.set()

    def _send_start(self) -> None:
        if len(self.held) == 1 and self._outbox.empty():
            self._outbox.put_nowait([self.held.pop()])


def _is_event_stream(start: Message) -> bool:
    return any(value.startswith(b"text/event-stream") for _, value in start.get("headers", ()))
