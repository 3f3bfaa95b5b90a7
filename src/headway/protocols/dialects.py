"""How each API words its errors and frames its streams."""

from collections.abc import Callable
from typing import NamedTuple

from headway.protocols.anthropic.errors import render_error
from headway.protocols.openai.errors import ErrorReply
from headway.protocols.parsing import Json
from headway.protocols.routes import ROUTES


class Dialect(NamedTuple):
    error: Callable[[ErrorReply], Json]
    error_event: Callable[[ErrorReply, int], Json]
    """Ends a stream that has had this many events."""
    names_events: bool
    """Whether each event is named after its `type`. If not, `[DONE]` ends the stream."""


def _numbered_error(reply: ErrorReply, number: int) -> Json:
    """The API's reference has the fields at the top, but its clients raise only on `error`."""
    fields = {"code": reply.code, "message": reply.message, "param": reply.param}
    return {"type": "error", "sequence_number": number, **fields, **reply.render()}


OPENAI = Dialect(ErrorReply.render, lambda reply, _: reply.render(), names_events=False)
RESPONSES = Dialect(ErrorReply.render, _numbered_error, names_events=True)
ANTHROPIC = Dialect(render_error, lambda reply, _: render_error(reply), names_events=True)


def dialect_at(path: str) -> Dialect:
    """The path need not be a route's."""
    if f"{path}/".startswith(ROUTES["messages"].path + "/"):
        return ANTHROPIC
    return RESPONSES if path == ROUTES["responses"].path else OPENAI
