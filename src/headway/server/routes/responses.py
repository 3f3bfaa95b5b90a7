"""The routes that read and delete stored responses."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headway.exceptions import InvalidRequest
from headway.protocols.openai.errors import NotFound
from headway.protocols.parsing import parse_body
from headway.server.middleware.tracking import set_request_urgency
from headway.server.replies import JsonResponse, list_response
from headway.server.request import UrgencyHeaders
from headway.server.responses.store import ResponseStore
from headway.server.transport.capacity import reservation_of
from headway.urgency import Urgency
from headway.validation.values import Json

PREFIX = "/v1/responses"
RESPONSE_PATH = PREFIX + "/{response_id}"
ITEMS_PATH = RESPONSE_PATH + "/input_items"


class ItemsQuery(BaseModel):
    after: str | None = None
    limit: Annotated[int, Field(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class ResponseRoutes:
    """The handlers' docstrings are their summaries in the OpenAPI document."""

    def __init__(self, store: ResponseStore) -> None:
        self._store = store

    def routes(self) -> list[Route]:
        return [
            Route(RESPONSE_PATH, self.get),
            Route(RESPONSE_PATH, self.delete, methods=["DELETE"]),
            Route(ITEMS_PATH, self.list_input_items),
        ]

    async def get(self, request: Request) -> Response:
        """Gives a stored response."""
        if request.query_params.get("stream", "false").lower() != "false":
            raise InvalidRequest("stream is not supported for a stored response", "stream")
        id = request.path_params["response_id"]
        if not (response := await self._store.response(id, _admit(request))):
            raise self._not_found(id)
        return Response(response, media_type="application/json")

    async def delete(self, request: Request) -> Response:
        """Deletes a stored response. Later responses keep their whole conversations."""
        id = request.path_params["response_id"]
        if not await self._store.delete(id, _admit(request)):
            raise self._not_found(id)
        return JsonResponse({"id": id, "object": "response", "deleted": True})

    async def list_input_items(self, request: Request) -> Response:
        """Lists the items before a stored response's output. Takes after, limit and order."""
        query = parse_body(ItemsQuery, dict(request.query_params))
        id = request.path_params["response_id"]
        if not (conversation := await self._store.conversation(id, _admit(request))):
            raise self._not_found(id)
        items = list(zip(conversation.ids, conversation.items, strict=True))
        del items[len(items) - conversation.num_outputs :]
        if query.order == "desc":
            items.reverse()
        start = 0
        if query.after:
            starts = {id: n for n, (id, _) in enumerate(items, 1)}
            if not (start := starts.get(query.after, 0)):
                problem = f"after must be an id from this list; got {query.after!r:.100}"
                raise NotFound(problem, "after")
        end = start + query.limit
        return list_response([_listed(*each) for each in items[start:end]], end < len(items))

    def _not_found(self, id: str) -> NotFound:
        return NotFound(self._store.not_found("Response", id), "response_id")


def _admit(request: Request) -> Urgency:
    urgency = UrgencyHeaders.parse(request.scope).urgency(None)
    set_request_urgency(request.scope, urgency)
    reservation_of(request.scope).admit(urgency)
    return urgency


def _listed(id: str, item: Json) -> Json:
    """A request may give an item in short. A listed one has an id, a type, a status and parts."""
    listed = {"status": "completed", **item, "id": id, "type": item.get("type") or "message"}
    if isinstance(text := item.get("content"), str):
        is_output = item.get("role") == "assistant"
        part = {"type": "output_text", "annotations": []} if is_output else {"type": "input_text"}
        listed["content"] = [part | {"text": text}]
    return listed
