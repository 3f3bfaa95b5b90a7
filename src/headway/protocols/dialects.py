"""How each API formats its errors and its streams."""

import secrets
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from pydantic_core import to_json

from headway.exceptions import ContextLengthExceeded
from headway.protocols.openai.errors import CONTEXT_LENGTH_EXCEEDED, ErrorReply
from headway.protocols.routes import ROUTES
from headway.protocols.sse import DONE, encode_event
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
_LLAMA_CPP_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    503: "unavailable_error",
}


class Dialect(NamedTuple):
    error: Callable[[ErrorReply], Json]
    error_events: Callable[[ErrorReply, Json, int], list[Json]]
    """The events that end a failed stream, given its first event and how many were sent."""
    names_events: bool
    """Whether each event is named after its `type`."""
    ending: bytes = b""
    """What follows the last chunk of a whole stream."""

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
    message = _prompt_too_long(reply) if reply.code == CONTEXT_LENGTH_EXCEEDED else reply.message
    error = {"type": _ANTHROPIC_ERROR_TYPES.get(reply.status, other), "message": message}
    return {"type": "error", "error": error, "request_id": None}


def _prompt_too_long(reply: ErrorReply) -> str:
    """Anthropic's exact words. Claude Code reads from the numbers how much it has to drop."""
    if not (isinstance(cause := reply.cause, ContextLengthExceeded) and cause.prompt_tokens):
        return f"prompt is too long: {reply.message}"
    # A prompt that fills the context exactly is too long by the reply's first token.
    maximum = min(cause.max_model_len, cause.prompt_tokens - 1)
    return f"prompt is too long: {cause.prompt_tokens} tokens > {maximum} maximum"


def _llama_cpp_error(reply: ErrorReply) -> Json:
    """OpenAI's format, with more types. An error without a code has its status there."""
    error = reply.render()["error"] | {"code": reply.code or reply.status}
    return {"error": error | {"type": _LLAMA_CPP_ERROR_TYPES.get(reply.status, error["type"])}}


def _failed_response(reply: ErrorReply, first: Json, count: int) -> list[Json]:
    """Both `error` and `response.failed`, since each client listens for only one of them.

    The API's reference has an error's fields at the top, but the official clients raise only on
    `error`. A response's error must have one of a few codes.
    """
    fields = {"code": reply.code, "message": reply.message, "param": reply.param}
    events = [{"type": "error", "sequence_number": count, **fields, **reply.render()}]
    if isinstance(created := first.get("response"), dict):  # an upstream engine may leave it out
        code = reply.code if reply.code == CONTEXT_LENGTH_EXCEEDED else "server_error"
        error = {"code": code, "message": reply.message}
        failed = created | {"status": "failed", "error": error, "store": False}
        events.append({"type": "response.failed", "sequence_number": count + 1, "response": failed})
    return events


OPENAI = Dialect(
    ErrorReply.render,
    lambda reply, *_: [reply.render()],
    names_events=False,
    ending=encode_event(DONE),
)
LLAMA_CPP = Dialect(
    _llama_cpp_error, lambda reply, *_: [_llama_cpp_error(reply)], names_events=False
)
RESPONSES = Dialect(ErrorReply.render, _failed_response, names_events=True)
ANTHROPIC = Dialect(
    _anthropic_error, lambda reply, *_: [_anthropic_error(reply)], names_events=True
)


def refusal_events(dialect: Dialect, reply: ErrorReply) -> list[Json]:
    """The stream that reports an error before the first token, or none if a status should.

    Codex recognises a full context only from this code in a stream's `response.failed`, which is
    also how OpenAI reports it. Its compaction then drops old items until the request fits.
    """
    if dialect is not RESPONSES or reply.code != CONTEXT_LENGTH_EXCEEDED:
        return []
    response = {
        "id": f"resp_{secrets.token_hex(12)}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "output": [],
    }
    created = {"type": "response.created", "sequence_number": 0, "response": response}
    return [created, *_failed_response(reply, created, 1)]


def dialect_at(path: str) -> Dialect:
    """Takes any path, so that a 404 has the format of the API that it falls under."""
    if f"{path}/".startswith(ROUTES["messages"].path + "/"):
        return ANTHROPIC
    if path == ROUTES["infill"].path:
        return LLAMA_CPP
    return RESPONSES if path == ROUTES["responses"].path else OPENAI
