"""How tasks and calls stand or have ended, in the words of Ray's state API."""

import pickle

from headway import exceptions
from headway.runtime.rpc.serialization import SerializedError, Value
from headway.scheduling.tasks.scheduler import TaskState

MAX_ENDED = 10_000
"""How many ended tasks, calls or actors a process remembers for `util.state`."""
RUNNING_CALLS = "calls:running"
"""Not a method: the actor's runtime answers at once, with the ids of the calls that it runs."""

STATE_NAMES = {
    TaskState.PENDING: "PENDING_ARGS_AVAIL",
    TaskState.QUEUED: "PENDING_NODE_ASSIGNMENT",
    TaskState.RESERVED: "SUBMITTED_TO_WORKER",
    TaskState.RUNNING: "RUNNING",
    TaskState.BLOCKED: "RUNNING",
}
_ERROR_TYPES: dict[type[Exception], str] = {
    exceptions.TaskCancelledError: "TASK_CANCELLED",
    exceptions.WorkerCrashedError: "WORKER_DIED",
    exceptions.ActorUnavailableError: "ACTOR_UNAVAILABLE",
    exceptions.RayActorError: "ACTOR_DIED",
    exceptions.TaskUnschedulableError: "TASK_UNSCHEDULABLE_ERROR",
    exceptions.TaskPlacementGroupRemoved: "TASK_PLACEMENT_GROUP_REMOVED",
    exceptions.ObjectLostError: "OBJECT_LOST",
    exceptions.DeadlineExceeded: "DEADLINE_EXCEEDED",
    exceptions.TimeLimitExceeded: "TIME_LIMIT_EXCEEDED",
}


def error_type(result: Value) -> str | None:
    """None unless the work has failed."""
    if type(result) is not SerializedError:
        return None
    error = pickle.loads(result.pickled)  # which loads no user-defined class
    names = (name for kind, name in _ERROR_TYPES.items() if isinstance(error, kind))
    return next(names, "TASK_EXECUTION_EXCEPTION")
