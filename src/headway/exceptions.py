"""The errors that Headway raises on purpose. Each has a one-line message and survives pickling."""


class HeadwayError(Exception):
    """The base of every error below."""


class InvalidRequest(HeadwayError, ValueError):
    """A value was refused before any work started. `field` names the argument at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class DeadlineExceeded(HeadwayError, TimeoutError):
    """The work's deadline passed before it ended."""


class Overloaded(HeadwayError):
    """A full queue shed the work before it started, so it is safe to send again."""


class CheckpointError(HeadwayError):
    """A model cannot be found, is damaged, or needs something that Headway does not implement."""


class OutOfMemoryError(HeadwayError):
    """The machine or device has too little memory for what was asked."""


class EngineError(HeadwayError):
    """The engine could not start, or could not finish a request that it had accepted."""
