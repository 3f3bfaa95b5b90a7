"""Errors in OpenAI's shape. Each has a status, which batch files record as well as HTTP."""

from dataclasses import dataclass

from headway.exceptions import (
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
from headway.protocols.parsing import Json

UPSTREAM_KEY = "invalid_upstream_api_key"
"""The code of a 401 that is not about the caller's key."""


class ModelNotFound(InvalidRequest):
    """A request named a model that is not served."""


class NotFound(InvalidRequest):
    """A request named a file or a batch that its tenant does not have."""


class Conflict(InvalidRequest):
    """The file or batch that a request names is no longer in a state that allows it."""


class UpstreamNotReady(UpstreamError):
    """An upstream engine's error that any request would get now, so a job waits it out."""


@dataclass(frozen=True)
class ErrorReply:
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    @classmethod
    def of(cls, error: HeadwayError) -> "ErrorReply":
        """An exception in a user's code becomes `FAILED`, so that clients never see its text."""
        if isinstance(error, RayTaskError):
            cause = error.cause
            return cls.of(cause) if isinstance(cause, HeadwayError) else FAILED
        message = str(error)
        match error:
            case ModelNotFound():
                return cls(404, message, "model", "model_not_found")
            case NotFound():
                return cls(404, message, error.field, "not_found")
            case Conflict():
                return cls(409, message, code="conflict")
            case InvalidRequest():
                return cls(400, message, error.field)
            case Overloaded():
                return cls(429, message, code="overloaded")
            case DeadlineExceeded():
                return cls(504, message, code="deadline_exceeded")
            case DeploymentUnavailableError() | RaySystemError():
                return cls(503, message, code="unavailable")
            case OutOfMemoryError():
                return cls(503, message, code="out_of_memory")
            case ReplicaDiedError():
                return cls(502, message, code="replica_died")
            case StorageError():
                return cls(507, message, code="storage_error")
            case UpstreamError():
                return cls(error.status, message, error.field, error.code)
            case EngineError():
                return cls(500, message, code="engine_error")
        return FAILED

    def render(self) -> Json:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


FAILED = ErrorReply(500, "the server failed; its log has the details")
