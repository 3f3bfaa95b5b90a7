"""Sends on the reply that an app makes in its replica, as ASGI messages."""

import asyncio
import logging
from math import inf
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Send

from headway.exceptions import HeadwayError

logger = logging.getLogger("headway.serve")

UNBUFFERED = b"x-accel-buffering", b"no"
"""For a reply of unknown length, which nginx would hold back until its buffer is full."""

_finishing: set[asyncio.Task[None]] = set()


async def relay(stream: Any, send: Send) -> None:
    """`stream` yields lists of messages. It is cancelled unless the reply gets to its last byte."""
    unsent, is_whole = inf, False
    try:
        while True:
            for message in await anext(stream):
                if message["type"] == "http.response.start":
                    headers = Headers(raw=message.get("headers", []))
                    unsent = float(headers.get("content-length", inf))
                    if unsent == inf and "x-accel-buffering" not in headers:
                        message = {**message, "headers": [*headers.raw, UNBUFFERED]}
                else:
                    unsent -= len(message.get("body", b""))
                    is_whole = unsent <= 0 or not message.get("more_body")
                if is_whole:
                    # A finished reply counts as a disconnect, but background tasks must go on.
                    _finishing.add(task := asyncio.create_task(_finish(stream)))
                    task.add_done_callback(_finishing.discard)
                    await send({**message, "more_body": False})
                    return
                await send(message)
    finally:
        if not is_whole:
            stream.cancel()


async def _finish(stream: Any) -> None:
    try:
        async for _ in stream:
            pass
    except HeadwayError as error:
        logger.error("An app failed after it had replied: %s", error)
