"""The `Server-Timing` header: where a request's time went, until its reply began."""

import time

from starlette.types import Message, Scope, Send

from headway.runtime import scope as work
from headway.runtime.delays import Delays

_CLOCK = "headway.clock"


def start_timing(scope: Scope, send: Send) -> Send:
    """Times the calls that this task goes on to make. Returns a `send` that adds the header."""
    calls = work.Scope()
    calls.asked_at, calls.delays = time.monotonic(), Delays(is_wanted=True)
    work.current_scope.set(calls)
    scope[_CLOCK] = calls

    async def timed(message: Message) -> None:
        if message["type"] == "http.response.start":
            header = b"server-timing", _describe(calls).encode()
            message = {**message, "headers": [*message.get("headers", ()), header]}
        await send(message)

    return timed


def timing_headers(scope: Scope) -> dict[str, str]:
    """For an error's reply, which does not go through that `send`."""
    return {"Server-Timing": _describe(scope[_CLOCK])} if _CLOCK in scope else {}


def _describe(calls: work.Scope) -> str:
    total = (now := time.monotonic()) - calls.asked_at
    queue, device = calls.timed().whole(now)
    compute = max(0, total - queue - device)
    return (
        f"queue;dur={1000 * queue:.2f}, device;dur={1000 * device:.2f}, "
        f"compute;dur={1000 * compute:.2f}"
    )
