"""Runs an ingress's start-up and shutdown, by ASGI's lifespan protocol."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.types import ASGIApp, Message


@asynccontextmanager
async def lifespan_of(app: ASGIApp) -> AsyncIterator[dict[str, Any]]:
    """Yields the state that the app keeps for its requests.

    Both ends run in one task, as a lifespan that holds a task group or a cancel scope needs.
    """
    state: dict[str, Any] = {}
    events, answers = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
    scope = {"type": "lifespan", "asgi": {"version": "3.0", "spec_version": "2.0"}, "state": state}
    running = asyncio.ensure_future(app(scope, events.get, answers.put))
    running.add_done_callback(lambda _: answers.put_nowait(None))

    async def announce(event: str) -> None:
        events.put_nowait({"type": f"lifespan.{event}"})
        answer = await answers.get()
        error = running.exception() if running.done() else None
        # An app that ends without an answer has no lifespan, whatever it raises.
        if answer and answer["type"] == f"lifespan.{event}.failed":
            raise error or RuntimeError(f"the app's {event} failed: {answer.get('message', '')}")

    await announce("startup")
    try:
        yield state
    finally:
        if not running.done():
            await announce("shutdown")
