"""One request to a model: choose the model and the urgency, and pass the body on."""

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headway.hosting.catalogue import Catalogue
from headway.protocols.body import RoutingFields
from headway.protocols.dialects import dialect_at
from headway.protocols.parsing import (
    MAX_BODY_BYTES,
    MAX_BODY_BYTES_WITH_IMAGES,
    parse_body,
    parse_json,
    without_images,
)
from headway.protocols.routes import ROUTES
from headway.server.middleware.tracking import set_request_urgency
from headway.server.replies import EventStream, JsonResponse
from headway.server.request import UrgencyHeaders, read_body, start_timing, while_connected
from headway.server.responses.stateful import StatefulRequest, is_stateful
from headway.server.responses.store import ResponseStore
from headway.server.transport.capacity import reservation_of


class ModelEndpoint:
    """A plain ASGI app, so that one watch for a disconnect covers both the queue and the reply."""

    def __init__(self, method: str, catalogue: Catalogue, responses: ResponseStore) -> None:
        self.method = method
        self._route = ROUTES[method]
        self._dialect = dialect_at(self._route.path)
        self._catalogue = catalogue
        self._responses = responses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        headers = UrgencyHeaders.parse(scope)
        limit = MAX_BODY_BYTES_WITH_IMAGES if self._route.takes_images else MAX_BODY_BYTES
        try:
            raw = await read_body(request, limit)
        except ClientDisconnect:
            return
        if len(without_images(raw)) > MAX_BODY_BYTES:
            cause = f"is larger than the limit of {MAX_BODY_BYTES >> 20} MiB, not counting images"
            raise HTTPException(413, f"the body {cause}")
        send = start_timing(scope, send)
        await while_connected(receive, self._answer(request, headers, raw, send))

    async def _answer(
        self, request: Request, headers: UrgencyHeaders, raw: bytes, send: Send
    ) -> None:
        fields = parse_json(raw)
        routing = parse_body(RoutingFields, fields)  # the replica checks the rest
        assert isinstance(fields, dict)
        model = self._catalogue.model(routing.model, self._route.kind)
        set_request_urgency(request.scope, urgency := headers.urgency(model.priority, routing))
        reservation_of(request.scope).admit(urgency)  # raises a 429 if the port is full

        response: Response | EventStream
        streams = self._route.streams and fields.get("stream") is True
        if self.method == "responses" and is_stateful(fields):
            stateful = await StatefulRequest.load(self._responses, fields, urgency)
            reservation_of(request.scope).hold(len(stateful.raw))
            if streams:
                response = EventStream(stateful.stream(model), self._dialect)
            else:
                response = JsonResponse(await stateful.respond(model))
        elif streams:
            response = EventStream(model.stream(self.method, fields, raw), self._dialect)
        else:
            reply, truncated = await model.respond(self.method, fields, raw)
            notice = {"X-Truncated-Inputs": str(truncated)} if truncated else None
            response = Response(reply, headers=notice, media_type="application/json")
        await response(request.scope, request.receive, send)
