"""Answers a Responses request that reads or writes stored state, from a model that has none."""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from pydantic_core import from_json, to_json

from headway.exceptions import (
    ContextLengthExceeded,
    HeadwayError,
    InvalidRequest,
    RayTaskError,
    UpstreamError,
)
from headway.hosting.catalogue import ServedModel
from headway.hosting.handle import ModelStream
from headway.protocols.dialects import RESPONSES
from headway.protocols.openai.errors import NotFound, PreviousResponseNotFound
from headway.protocols.openai.responses.state import (
    Input,
    StateFields,
    first_reference,
    is_reference,
)
from headway.protocols.parsing import MAX_BODY_BYTES, check_complexity, parse_body
from headway.server.responses.store import WHY_MISSING, ResponseStore
from headway.urgency import Urgency
from headway.validation.values import Json, refusal

_ITEM_PATH = re.compile(r"\binput\[(\d{1,9})\]")
_RESPONSE_EVENT = re.compile(
    rb"^(event: response\.(?:created|queued|in_progress|completed|incomplete)\ndata: (.*)\n\n)",
    re.MULTILINE,
)
_LAST_EVENTS = ("response.completed", "response.incomplete")


class _TurnFields(StateFields):
    input: Input | None = None


def uses_state(fields: Json) -> bool:
    return bool(fields.get("store") or first_reference(fields))


@dataclass
class Turn:
    """One request of a conversation. The model gets the whole conversation, and `store: false`."""

    _store: ResponseStore
    _urgency: Urgency
    _asked: _TurnFields
    _num_earlier: int
    """How many of the items in `fields` come from the previous response."""
    _own_fields: Json
    """What the server sets in the model's response."""
    fields: Json
    raw: bytes
    """`fields` as JSON."""

    @classmethod
    async def load(cls, store: ResponseStore, fields: Json, urgency: Urgency) -> Self:
        asked = parse_body(_TurnFields, fields)
        earlier = await _earlier_items(store, asked.previous_response_id, urgency)
        if isinstance(asked.input, str):
            items = [{"role": "user", "content": asked.input}]
        else:
            items = await _without_references(store, asked.input or [], urgency)
        stateless = fields | {"input": earlier + items, "store": False}
        stateless.pop("previous_response_id", None)
        _check_size(raw := to_json(stateless))
        if asked.store:
            await store.check_room(urgency)
        own_fields = {
            "id": f"resp_{secrets.token_hex(12)}",  # an upstream engine's ids may repeat
            "store": asked.store,
            "previous_response_id": asked.previous_response_id,
        }
        return cls(store, urgency, asked, len(earlier), own_fields, stateless, raw)

    async def respond(self, model: ServedModel) -> Json:
        with self.locating_errors():
            reply, _ = await model.respond("responses", self.fields, self.raw)
        return await self.finish(from_json(reply))

    def stream(self, model: ServedModel) -> "TurnStream":
        return TurnStream(self, model.stream("responses", self.fields, self.raw))

    def amend(self, response: object) -> Json:
        if not isinstance(response, dict):
            raise UpstreamError("the upstream's reply is not a response")
        return response | self._own_fields

    async def finish(self, response: object) -> Json:
        """Amends the model's whole response, and stores it if the request asks for that."""
        amended = self.amend(response)
        if self._asked.store:
            output = amended.get("output")
            if not (isinstance(output, list) and all(isinstance(each, dict) for each in output)):
                raise UpstreamError("the upstream's response has no list of items to store")
            await self._store.add(self.fields["input"], amended, self._urgency)
        return amended

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Rewords an error about an item, so that it names the item as the client knows it."""
        try:
            yield
        except HeadwayError as raised:
            error = raised.cause if isinstance(raised, RayTaskError) else raised
            if not isinstance(error, InvalidRequest | UpstreamError):
                raise
            if not (found := _ITEM_PATH.search(error.field or str(error))):
                raise
            if (index := int(found[1]) - self._num_earlier) < 0:
                name = f"previous_response_id's items[{found[1]}]"
                error.field = "previous_response_id"
            else:
                name = "input" if isinstance(self._asked.input, str) else f"input[{index}]"
                error.field = error.field and error.field.replace(found[0], name)
            error.args = (str(error).replace(found[0], name, 1),)
            raise error from None


class TurnStream:
    """The model's events. The last waits for the store, so a client can go on from it at once."""

    def __init__(self, turn: Turn, stream: ModelStream) -> None:
        self._turn = turn
        self._stream = stream

    async def next_step(self) -> bytes | None:
        with self._turn.locating_errors():
            step: bytes | None = await self._stream.next_step()
        if step is None:
            return None
        for text, data in _RESPONSE_EVENT.findall(step):
            event = from_json(data)
            if event["type"] in _LAST_EVENTS:
                event["response"] = await self._turn.finish(event.get("response"))
            else:
                event["response"] = self._turn.amend(event.get("response"))
            step = step.replace(text, RESPONSES.encode([event]))
        return step

    def cancel(self) -> None:
        self._stream.cancel()


async def _earlier_items(store: ResponseStore, id: str | None, urgency: Urgency) -> list[Json]:
    if id is None:
        return []
    if conversation := await store.conversation(id, urgency):
        return conversation.items
    raise PreviousResponseNotFound(
        f"Previous response with id {id!r:.100} not found. {WHY_MISSING}", "previous_response_id"
    )


async def _without_references(
    store: ResponseStore, given: list[Json], urgency: Urgency
) -> list[Json]:
    ids: dict[int, str] = {}
    for n, item in enumerate(given):
        if is_reference(item):
            if not isinstance(id := item.get("id"), str):
                raise refusal(f"input[{n}].id", "be a string", id)
            ids[n] = id
    stored = await store.items(list(set(ids.values())), urgency)
    if sum(len(stored.get(id, b"")) for id in ids.values()) > MAX_BODY_BYTES:
        raise _too_long()
    for n, id in ids.items():
        if id not in stored:
            raise NotFound(f"Item with id {id!r:.100} not found. {WHY_MISSING}", f"input[{n}]")
    return [from_json(stored[ids[n]]) if n in ids else item for n, item in enumerate(given)]


def _check_size(raw: bytes) -> None:
    """A request with its stored items has the limits that it would have if it were sent whole."""
    if len(raw) > MAX_BODY_BYTES:
        raise _too_long()
    try:
        check_complexity(raw)
    except InvalidRequest:
        raise _too_long() from None


def _too_long() -> ContextLengthExceeded:
    return ContextLengthExceeded(
        f"input, with its stored items, exceeds the limits of a body, such as "
        f"{MAX_BODY_BYTES >> 20} MiB; start a shorter conversation",
        "input",
    )
