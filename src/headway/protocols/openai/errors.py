"""Errors in OpenAI's shape. Each has a status, which batch files record as well as HTTP."""

from dataclasses import dataclass, field

from headway.exceptions import (
    ContextLengthExceeded,
    DeadlineExceeded,
    DeploymentUnavailableError,
    EngineError,
    HeadwayError,
    InvalidRequest,
    OutOfMemoryError,
    Overloaded,
    RaySystemError,
    RayTaskError,
    ReplicaDiedError,
    StorageError,
    UpstreamError,
)
from headway.validation.values import Json

UPSTREAM_KEY = "invalid_upstream_api_key"
"""The code of a 401 that is not about the caller's key."""
CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
"""The code on which agents shorten their conversation."""


class ModelNotFound(InvalidRequest):
    """A request named a model that is not served."""


class NotFound(InvalidRequest):
    """A request named a file, a batch or a stored response that its tenant does not have."""


class PreviousResponseNotFound(InvalidRequest):
    """Clients that see this error's code send their whole conversation instead."""


class Conflict(InvalidRequest):
    """The file or batch that a request names is no longer in a state that allows it."""


class UpstreamNotReady(UpstreamError):
    """An upstream engine's error that any request would get now, so a job waits it out."""


_STATUSES: dict[type[HeadwayError], tuple[int, str | None]] = {  # subclasses first
    ModelNotFound: (404, "model_not_found"),
    NotFound: (404, "not_found"),
    PreviousResponseNotFound: (400, "previous_response_not_found"),
    Conflict: (409, "conflict"),
    ContextLengthExceeded: (400, CONTEXT_LENGTH_EXCEEDED),
    InvalidRequest: (400, None),
    Overloaded: (429, "overloaded"),
    DeadlineExceeded: (504, "deadline_exceeded"),
    DeploymentUnavailableError: (503, "unavailable"),
    RaySystemError: (503, "unavailable"),
    OutOfMemoryError: (503, "out_of_memory"),
    ReplicaDiedError: (502, "replica_died"),
    StorageError: (507, "storage_error"),
    EngineError: (500, "engine_error"),
}


@dataclass(frozen=True)
class ErrorReply:
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    cause: HeadwayError | None = field(default=None, compare=False, repr=False)
    """For an API that words the error in its own way."""

    @classmethod
    def of(cls, error: HeadwayError) -> "ErrorReply":
        """An exception in a user's code becomes `FAILED`, so that clients never see its text."""
        if isinstance(error, RayTaskError):
            cause = error.cause
            return cls.of(cause) if isinstance(cause, HeadwayError) else FAILED
        if isinstance(error, UpstreamError):
            return cls(error.status, str(error), error.field, error.code)
        for kind, (status, code) in _STATUSES.items():
            if isinstance(error, kind):
                return cls(status, str(error), getattr(error, "field", None), code, error)
        return FAILED

    def render(self) -> Json:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


FAILED = ErrorReply(500, "the server failed; its log has the details")
