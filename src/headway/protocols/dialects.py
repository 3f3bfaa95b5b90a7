"""How each API formats its errors and its streams."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from pydantic_core import to_json

from headway.protocols.openai.errors import ErrorReply
from headway.protocols.routes import ROUTES
from headway.protocols.sse import encode_event
from headway.validation.values import Json

_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class Dialect(NamedTuple):
    error: Callable[[ErrorReply], Json]
    error_events: Callable[[ErrorReply, Json, int], list[Json]]
    """The events that end a failed stream, given its first event and how many were sent."""
    names_events: bool
    """Whether each event is named after its `type`. If not, `[DONE]` ends the stream."""

    def encode(self, chunks: Iterable[Json]) -> bytes:
        events = []
        for chunk in chunks:
            name = None
            if self.names_events:  # an upstream engine's chunk may have any type, or none
                name = str(chunk.get("type", "message")).encode("unicode_escape")
            # Escaped to ASCII, since some clients also end a line at U+0085 and U+2028.
            events.append(encode_event(to_json(chunk, ensure_ascii=True), name))
        return b"".join(events)


def _anthropic_error(reply: ErrorReply) -> Json:
    """This format has no `param`, so only the message names the field at fault."""
    other = "invalid_request_error" if reply.status < 500 else "api_error"
    error = {"type": _ANTHROPIC_ERROR_TYPES.get(reply.status, other), "message": reply.message}
    return {"type": "error", "error": error, "request_id": None}


def _failed_response(reply: ErrorReply, first: Json, count: int) -> list[Json]:
    """Both `error` and `response.failed`, since each client listens for only one of them.

    The API's reference has an error's fields at the top, but the official clients raise only on
    `error`. A response's error must have one of a few codes.
    """
    fields = {"code": reply.code, "message": reply.message, "param": reply.param}
    events = [{"type": "error", "sequence_number": count, **fields, **reply.render()}]
    if isinstance(created := first.get("response"), dict):  # an upstream engine may leave it out
        error = {"code": "server_error", "message": reply.message}
        failed = created | {"status": "failed", "error": error}
        events.append({"type": "response.failed", "sequence_number": count + 1, "response": failed})
    return events


OPENAI = Dialect(ErrorReply.render, lambda reply, *_: [reply.render()], names_events=False)
RESPONSES = Dialect(ErrorReply.render, _failed_response, names_events=True)
ANTHROPIC = Dialect(
    _anthropic_error, lambda reply, *_: [_anthropic_error(reply)], names_events=True
)


def dialect_at(path: str) -> Dialect:
    """Takes any path, so that a 404 has the format of the API that it falls under."""
    if f"{path}/".startswith(ROUTES["messages"].path + "/"):
        return ANTHROPIC
    return RESPONSES if path == ROUTES["responses"].path else OPENAI
