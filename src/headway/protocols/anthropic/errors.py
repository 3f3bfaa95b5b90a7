"""Errors in Anthropic's shape."""

from headway.protocols.openai.errors import ErrorReply
from headway.protocols.parsing import Json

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
