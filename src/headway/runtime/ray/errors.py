"""Ray's errors, under Headway's classes."""

from ray import exceptions as theirs

from headway import exceptions as ours
from headway.runtime.core.results import CANCELLED
from headway.runtime.rpc.serialization import SerializedError

_CLASSES: list[tuple[type[BaseException], type[ours.RayError]]] = [
    (theirs.ActorUnschedulableError, ours.ActorDiedError),
    (theirs.ActorPlacementGroupRemoved, ours.ActorDiedError),
    (theirs.RayActorError, ours.ActorDiedError),
    (theirs.WorkerCrashedError, ours.WorkerCrashedError),
    (theirs.NodeDiedError, ours.WorkerCrashedError),
    (theirs.LocalRayletDiedError, ours.WorkerCrashedError),
    (theirs.OutOfMemoryError, ours.WorkerCrashedError),
    (theirs.OwnerDiedError, ours.OwnerDiedError),
    (theirs.ObjectLostError, ours.ObjectLostError),
    (theirs.ObjectStoreFullError, ours.ObjectStoreFullError),
    (theirs.OutOfDiskError, ours.ObjectStoreFullError),
    (theirs.TaskUnschedulableError, ours.TaskUnschedulableError),
    (theirs.TaskPlacementGroupRemoved, ours.TaskPlacementGroupRemoved),
]


def translated(error: BaseException) -> ours.RayError:
    cls = next((cls for kind, cls in _CLASSES if isinstance(error, kind)), ours.RaySystemError)
    return cls(str(error).strip() or repr(error))


def as_value(error: BaseException) -> SerializedError:
    cause = getattr(error, "cause", error)  # an async actor's cancelled call comes wrapped
    is_cancelled = isinstance(cause, theirs.TaskCancelledError)
    return CANCELLED if is_cancelled else SerializedError.of(translated(error))
