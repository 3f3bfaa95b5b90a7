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
from headway.protocols.parsing import (
    MAX_BODY_BYTES,
    MAX_BODY_BYTES_WITH_IMAGES,
    check_complexity,
    parse_body,
    without_images,
)
from headway.server.responses.store import ResponseStore
from headway.urgency import Urgency
from headway.validation.values import Json, refusal

_ITEM_PATH = re.compile(r"\binput\[(\d{1,9})\]")
_RESPONSE_EVENT = re.compile(
    rb"^(event: response\.(?:created|queued|in_progress|completed|incomplete)\ndata: (.*)\n\n)",
    re.MULTILINE,
)
"""An encoded event that holds the response. The others pass unparsed."""
_LAST_EVENTS = ("response.completed", "response.incomplete")


class _StateAndInput(StateFields):
    input: Input | None = None


def is_stateful(fields: Json) -> bool:
    return bool(fields.get("store") or first_reference(fields))


@dataclass
class StatefulRequest:
    """Sends the model a stateless request, with the whole conversation, and stores its response."""

    store: ResponseStore
    urgency: Urgency
    asked: _StateAndInput
    """As the client sent them."""
    fields: Json
    """The stateless request."""
    raw: bytes
    """`fields` as JSON."""
    num_earlier: int
    """How many of its items come from the previous response."""
    state: Json
    """The fields that replace the model's in the response."""

    @classmethod
    async def load(cls, store: ResponseStore, fields: Json, urgency: Urgency) -> Self:
        asked = parse_body(_StateAndInput, fields)
        # This goes first, so that no request waits for it with a conversation in memory.
        is_stored = asked.store and await store.can_store(urgency)
        if isinstance(asked.input, str):
            items = [{"role": "user", "content": asked.input}]
        else:
            items = await _resolve_references(store, asked.input or [], urgency)
        earlier = await _earlier_items(store, asked.previous_response_id, urgency)
        stateless = fields | {"input": earlier + items, "store": False}
        stateless.pop("previous_response_id", None)
        _check_limits(raw := to_json(stateless))
        state = {
            "id": f"resp_{secrets.token_hex(12)}",  # an upstream engine's ids may repeat
            "store": is_stored,
            "previous_response_id": asked.previous_response_id,
        }
        return cls(store, urgency, asked, stateless, raw, len(earlier), state)

    async def respond(self, model: ServedModel) -> Json:
        with self.renumbered_errors():
            reply, _ = await model.respond("responses", self.fields, self.raw)
        response = self.with_state(from_json(reply))
        await self.save(response)
        return response

    def stream(self, model: ServedModel) -> "StatefulStream":
        return StatefulStream(self, model.stream("responses", self.fields, self.raw))

    def with_state(self, response: object) -> Json:
        if not isinstance(response, dict):
            raise UpstreamError("the upstream's reply is not a response")
        return response | self.state

    async def save(self, response: Json) -> None:
        """Stores a finished response, if it says `store: true`."""
        if response["store"]:
            output = response.get("output")
            if not (isinstance(output, list) and all(isinstance(each, dict) for each in output)):
                raise UpstreamError("the upstream's response has no list of items to store")
            await self.store.add(self.fields["input"], response, self.urgency)

    @contextmanager
    def renumbered_errors(self) -> Iterator[None]:
        """Makes an error about `input[n]` count the client's items, without the earlier ones."""
        try:
            yield
        except HeadwayError as raised:
            error = raised.cause if isinstance(raised, RayTaskError) else raised
            if not isinstance(error, InvalidRequest | UpstreamError):
                raise
            if not (found := _ITEM_PATH.search(error.field or str(error))):
                raise
            if (index := int(found[1]) - self.num_earlier) < 0:
                name = f"previous_response_id's items[{found[1]}]"
                error.field = "previous_response_id"
            else:
                name = "input" if isinstance(self.asked.input, str) else f"input[{index}]"
                error.field = error.field and error.field.replace(found[0], name)
            error.args = (str(error).replace(found[0], name, 1),)
            raise error from None


class StatefulStream:
    """The model's events. The last waits for the store, so a client can go on from it at once."""

    def __init__(self, request: StatefulRequest, stream: ModelStream) -> None:
        self._request = request
        self._stream = stream

    async def next_step(self) -> bytes | None:
        with self._request.renumbered_errors():
            step: bytes | None = await self._stream.next_step()
        if step is None:
            return None
        for text, data in _RESPONSE_EVENT.findall(step):
            event = from_json(data)
            event["response"] = self._request.with_state(event.get("response"))
            if event["type"] in _LAST_EVENTS:
                await self._request.save(event["response"])
            step = step.replace(text, RESPONSES.encode([event]))
        return step

    def cancel(self) -> None:
        self._stream.cancel()


async def _earlier_items(store: ResponseStore, id: str | None, urgency: Urgency) -> list[Json]:
    if id is None:
        return []
    if conversation := await store.conversation(id, urgency):
        return conversation.items
    raise PreviousResponseNotFound(store.not_found("Previous response", id), "previous_response_id")


async def _resolve_references(
    store: ResponseStore, given: list[Json], urgency: Urgency
) -> list[Json]:
    ids: dict[int, str] = {}  # by the reference's index
    for n, item in enumerate(given):
        if is_reference(item):
            if not isinstance(id := item.get("id"), str):
                raise refusal(f"input[{n}].id", "be a string", id)
            ids[n] = id
    stored = await store.items(list(set(ids.values())), urgency)
    # A short request may name a large item many times, so measure before copying or parsing.
    bodies = [stored.get(id, b"") for id in ids.values()]
    if sum(map(len, bodies)) > MAX_BODY_BYTES_WITH_IMAGES:
        raise _too_large()
    _check_limits(b"".join(bodies))
    for n, id in ids.items():
        if id not in stored:
            raise NotFound(store.not_found("Item", id), f"input[{n}]")
    return [from_json(stored[ids[n]]) if n in ids else item for n, item in enumerate(given)]


def _check_limits(raw: bytes) -> None:
    """A request with its stored items has the limits that it would have if it were sent whole."""
    counted = without_images(raw)
    if len(counted) > MAX_BODY_BYTES or len(raw) > MAX_BODY_BYTES_WITH_IMAGES:
        raise _too_large()
    try:
        check_complexity(counted)
    except InvalidRequest as error:
        raise ContextLengthExceeded(f"with its stored items, {error}", "input") from None


def _too_large() -> ContextLengthExceeded:
    return ContextLengthExceeded(
        f"with its stored items, the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB, "
        f"or {MAX_BODY_BYTES_WITH_IMAGES >> 20} MiB with images; start a shorter conversation",
        "input",
    )
