"""The errors that Headway raises on purpose. Each names its cause and survives pickling."""


class HeadwayError(Exception):
    """The base of every error below."""


class InvalidRequest(HeadwayError, ValueError):
    """A value was refused before any work started. `field` names the argument at fault."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextLengthExceeded(InvalidRequest):
    """A prompt leaves no room for a reply in the model's context, so the caller must shorten it."""

    def __init__(
        self, message: str, field: str | None = None, prompt_tokens: int = 0, max_model_len: int = 0
    ) -> None:
        """`prompt_tokens` is an estimate for a text many times too long, and 0 if it is unknown."""
        super().__init__(message, field)
        self.prompt_tokens = prompt_tokens
        self.max_model_len = max_model_len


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


class UpstreamError(HeadwayError):
    """An upstream engine refused a request or failed at it. It holds what the engine said."""

    retry_after: float | None = None
    """In seconds."""

    def __init__(
        self, message: str, status: int = 502, field: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.field = field
        self.code = code


class StorageError(HeadwayError):
    """The data folder cannot be used or written, as when its disk is full."""


class RayError(HeadwayError):
    """The base of the task runtime's errors. They have Ray's names, so programs can move over."""


class RayTaskError(RayError):
    """A task or an actor's method raised. Its text is the remote traceback.

    What `get` raises is also an instance of the original type, wherever that can be rebuilt.
    """

    cause: BaseException | None = None
    function_name: str
    traceback_str: str
    pid: int
    """Of the process in which the code raised."""

    def as_instanceof_cause(self) -> "RayTaskError":
        """This error, since it has its cause's type already wherever that is possible."""
        return self


class UnserializableException(RayError):
    """Never raised: an exception that cannot be unpickled is a `RayTaskError` with no `cause`."""


class RayActorError(RayError):
    """A call was lost with its actor."""

    actor_init_failed = False
    """Whether the actor's constructor raised."""
    preempted = False

    @property
    def error_msg(self) -> str:
        return str(self)


class ActorDiedError(RayActorError):
    """The actor is gone for good."""


class ActorUnavailableError(RayActorError):
    """The actor died during the call and has been restarted. The call may or may not have run."""


class AsyncioActorExit(RayError):
    """Never raised: `exit_actor` raises `SystemExit` in an async actor too."""


class ActorAlreadyExistsError(InvalidRequest, RayError):
    """A living actor has the name already."""


class PendingCallsLimitExceeded(RayError):
    """Never raised, since `max_pending_calls` is refused."""


class WorkerCrashedError(RayError):
    """A task's process died, and its retries ran out."""


class NodeDiedError(RayError):
    """Never raised: a task that dies with its node raises `WorkerCrashedError`."""


class LocalRayletDiedError(RayError):
    """Never raised, like `NodeDiedError`."""


class TaskCancelledError(RayError):
    """The work was cancelled."""


class TimeLimitExceeded(RayError, TimeoutError):
    """A task ran for longer than its `time_limit`, and was killed."""


class TaskUnschedulableError(RayError):
    """The work asks for resources that no node has."""

    @property
    def error_message(self) -> str:
        return str(self)


class ActorUnschedulableError(TaskUnschedulableError, ActorDiedError):
    """An actor asks for resources that no node has, or for a node that is gone."""


class RuntimeEnvSetupError(RayError):
    """The work's `runtime_env` could not be set up."""

    @property
    def error_message(self) -> str:
        return str(self)


class TaskPlacementGroupRemoved(RayError):
    """The placement group that the work was in, or was waiting for, has been removed."""


class ActorPlacementGroupRemoved(ActorDiedError):
    """The placement group that the actor was in, or was waiting for, has been removed."""


class GetTimeoutError(RayError, TimeoutError):
    """`get` gave up waiting. The work goes on."""


class ObjectLostError(RayError):
    """A ref's value no longer exists, or never will."""


class OwnerDiedError(ObjectLostError):
    """The process that made an actor call died before it had the result."""


class ObjectFetchTimedOutError(ObjectLostError):
    """Never raised: a value that does not arrive from its node raises `ObjectLostError`."""


class ObjectReconstructionFailedError(ObjectLostError):
    """Never raised: a value that cannot be made again raises `ObjectLostError`."""


class ObjectStoreFullError(RayError, OutOfMemoryError):
    """The object store has no room for a value."""


class OutOfDiskError(ObjectStoreFullError):
    """Neither the object store nor the disk to which it spills has room for a value."""


class RaySystemError(RayError):
    """The runtime cannot be reached, or has been shut down."""


class ReplicaDiedError(ActorDiedError):
    """A replica died after a call to a user's code had started, so it was not sent again."""


class DeploymentUnavailableError(HeadwayError):
    """The deployment is not running, or its replicas keep failing to start."""


class DeploymentFailedError(HeadwayError, RuntimeError):
    """An app could not start. The text has the traceback of the code at fault."""
