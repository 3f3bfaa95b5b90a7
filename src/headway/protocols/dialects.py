"""How each API words its errors and frames its streams."""

from collections.abc import Callable
from typing import NamedTuple

from headway.protocols.openai.errors import ErrorReply
from headway.protocols.parsing import Json
from headway.protocols.routes import ROUTES

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def render_error(reply: ErrorReply) -> Json:
    """It has no place for the field at fault, which the message names."""
    kind = _TYPES.get(reply.status, "invalid_request_error" if reply.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": reply.message}, "request_id": None}


class Dialect(NamedTuple):
    error: Callable[[ErrorReply], Json]
    error_events: Callable[[ErrorReply, Json, int], list[Json]]
    """They end a stream, given its first event and how many it has had."""
    names_events: bool
    """Whether each event is named after its `type`. If not, `[DONE]` ends the stream."""


def _failed_response(reply: ErrorReply, first: Json, count: int) -> list[Json]:
    """Clients listen for one event or the other.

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
ANTHROPIC = Dialect(render_error, lambda reply, *_: [render_error(reply)], names_events=True)


def dialect_at(path: str) -> Dialect:
    """The path need not be a route's."""
    if f"{path}/".startswith(ROUTES["messages"].path + "/"):
        return ANTHROPIC
    return RESPONSES if path == ROUTES["responses"].path else OPENAI
