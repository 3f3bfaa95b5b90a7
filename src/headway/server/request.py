"""What the handlers share in serving a request: its urgency, body, timing and cancellation."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from io import BytesIO
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from headway.protocols.body import RoutingFields
from headway.runtime.scope import Delays, TaskScope, current_scope
from headway.server.keys import principal_of
from headway.server.transport.capacity import reservation_of
from headway.urgency import Urgency, parse_priority
from headway.validation.values import renamed_fields

RESPONSE_STARTS = {"http.response.start", "websocket.accept", "websocket.http.response.start"}
"""The types of the ASGI messages that have a response's headers."""
_TIMING_KEY = "headway.timing"


@dataclass(frozen=True)
class UrgencyHeaders:
    """`X-Priority` and `X-Timeout`, with the defaults of the request's API key."""

    priority: float | None
    key_priority: float | None
    default: Urgency
    """Holds the key's tenant and limit, and the deadline, which counts from the headers."""

    @classmethod
    def parse(cls, scope: Scope) -> "UrgencyHeaders":
        headers, principal = Headers(scope=scope), principal_of(scope)
        priority, timeout = headers.get("x-priority"), headers.get("x-timeout")
        with renamed_fields({"priority": "X-Priority", "timeout": "X-Timeout"}):
            return cls(
                parse_priority(_number_or_text(priority)) if priority else None,
                principal.priority,
                # `override` refuses text, with the message that every other caller gets.
                principal.urgency().override(timeout=_number_or_text(timeout) if timeout else None),  # type: ignore[arg-type]
            )

    def urgency(
        self, deployment_priority: float | None, body: RoutingFields | None = None
    ) -> Urgency:
        """A header wins over the body, the body over the key, and the key over the deployment."""
        default = self.default.override(deployment_priority).override(self.key_priority)
        return (body.urgency(default) if body else default).override(self.priority)


def _number_or_text(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


async def read_body(request: Request, limit: int) -> bytes:
    """Raises `ClientDisconnect`, `PortFull`, or a 413 past `limit` bytes."""
    reservation, body = reservation_of(request.scope), BytesIO()
    async for chunk in stream_body(request, limit):
        reservation.hold(len(chunk))
        body.write(chunk)
    return body.getvalue()


async def stream_body(request: Request, limit: int) -> AsyncIterator[bytes]:
    _check_size(int(request.headers.get("content-length", 0)), limit)
    size = 0
    async for chunk in request.stream():
        _check_size(size := size + len(chunk), limit)
        yield chunk


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise HTTPException(413, f"the body is larger than the limit of {limit >> 20} MiB")


async def while_connected(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    """Runs `work`, and cancels it if the client leaves first."""
    working = asyncio.create_task(work)
    # Once the body has been read, the only message left to receive is the disconnect.
    leaving = asyncio.ensure_future(receive())
    leaving.add_done_callback(lambda _: working.cancel())
    try:
        await working
    except asyncio.CancelledError:
        if not leaving.done():
            raise
    finally:
        leaving.cancel()


def with_header(send: Send, name: bytes, value: Callable[[], str]) -> Send:
    """Wraps `send` to add a response header, whose value is computed as the response starts."""

    async def send_with_header(message: Message) -> None:
        if message["type"] in RESPONSE_STARTS:
            headers = [*message.get("headers", ()), (name, value().encode())]
            message = {**message, "headers": headers}
        await send(message)

    return send_with_header


def start_timing(scope: Scope, send: Send) -> Send:
    """Times the calls that this task goes on to make. The returned `send` adds `Server-Timing`."""
    calls = scope[_TIMING_KEY] = TaskScope()
    calls.asked_at, calls.delays = time.monotonic(), Delays(is_wanted=True)
    current_scope.set(calls)
    return with_header(send, b"server-timing", lambda: _server_timing(calls))


def timing_headers(scope: Scope) -> dict[str, str]:
    """For an error response, which does not go through the `send` of `start_timing`."""
    return {"Server-Timing": _server_timing(scope[_TIMING_KEY])} if _TIMING_KEY in scope else {}


def _server_timing(calls: TaskScope) -> str:
    total = (now := time.monotonic()) - calls.asked_at
    queue, device = calls.timed().whole(now)
    compute = max(0, total - queue - device)
    return (
        f"queue;dur={1000 * queue:.2f}, device;dur={1000 * device:.2f}, "
        f"compute;dur={1000 * compute:.2f}"
    )
