"""The life of one request to a model: read it, prepare it, and answer while its client waits."""

import asyncio
from collections.abc import Coroutine
from functools import partial
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from headway.protocols.openai.bodies import Body
from headway.protocols.openai.generation import Generation
from headway.protocols.openai.models import ServedModel
from headway.protocols.parsing import parse_body, parse_json
from headway.server.headers import UrgencyHeaders
from headway.server.lanes import Lanes
from headway.server.replies import EventStream, JsonResponse

MAX_BODY_BYTES = 4 * 2**20


class ModelEndpoint:
    """Plain ASGI, because one watch on the connection has to span the queue and the reply."""

    def __init__(self, body_type: type[Body], model: ServedModel, lanes: Lanes) -> None:
        self.body_type = body_type
        self._model = model
        self._lanes = lanes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        headers = UrgencyHeaders.parse(request.headers)
        try:
            raw = await _read_body(request)
        except ClientDisconnect:
            return
        await _while_connected(receive, self._answer(request, headers, raw, send))

    async def _answer(
        self, request: Request, headers: UrgencyHeaders, raw: bytes, send: Send
    ) -> None:
        model = self._model
        body = parse_body(self.body_type, parse_json(raw))
        model.check_name(body.model)
        urgency = headers.urgency(body)
        prepare = partial(body.prepare, model.engine.frontend, urgency)
        reply = await self._lanes.run(prepare, urgency, size=len(raw))

        response: JsonResponse | EventStream
        if not isinstance(reply, Generation):
            response = JsonResponse(reply)
        elif reply.stream:
            response = EventStream(reply.chunks(model.engine, model.name))
        else:
            response = JsonResponse(await reply.whole(model.engine, model.name))
        await response(request.scope, request.receive, send)


async def _read_body(request: Request) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for piece in request.stream():
        body += piece
        _check_size(len(body))
    return bytes(body)


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise HTTPException(413, f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")


async def _while_connected(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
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
