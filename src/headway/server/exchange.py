"""Reads a request's body, and ends its work when its client leaves."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from io import BytesIO
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Receive

from headway.server.capacity import claim_of


async def read_body(request: Request, limit: int) -> bytes:
    """Raises `ClientDisconnect`, `PortFull`, or a 413 past `limit` bytes."""
    claim, body = claim_of(request.scope), BytesIO()
    async for piece in pieces(request, limit):
        claim.hold(len(piece))
        body.write(piece)
    return body.getvalue()


async def pieces(request: Request, limit: int) -> AsyncIterator[bytes]:
    _check_size(int(request.headers.get("content-length", 0)), limit)
    size = 0
    async for piece in request.stream():
        _check_size(size := size + len(piece), limit)
        yield piece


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
