"""The errors with which either backend ends work that did not fail by itself."""

from collections.abc import Mapping

from headway.exceptions import (
    ActorDiedError,
    DeadlineExceeded,
    RayError,
    TaskCancelledError,
    TaskPlacementGroupRemoved,
    TimeLimitExceeded,
)
from headway.runtime.core.values import Error
from headway.runtime.rpc.messages import TaskSpec
from headway.scheduling.tasks.resources import ResourceDemand

CANCELLED = Error.of(TaskCancelledError("the work was cancelled"))
EXPIRED = Error.of(DeadlineExceeded("the deadline passed before the work started"))
GROUP_REMOVED = Error.of(TaskPlacementGroupRemoved("the placement group has been removed"))
ACTOR_GONE = Error.of(ActorDiedError("the actor ended with its last handle, or with its runtime"))


def actor_died(name: str, cause: str) -> Error:
    return Error.of(ActorDiedError(f"the actor {name} is dead: {cause}"))


def overran(spec: TaskSpec) -> Error:
    return Error.of(TimeLimitExceeded(f"{spec.name} ran for its time_limit of {spec.time_limit} s"))


def too_large(
    kind: type[RayError], name: str, demand: ResourceDemand, total: Mapping[str, float]
) -> Error:
    """For work that asks for more than the `total` of a runtime that no node will join."""
    return Error.of(
        kind(
            f"{name} needs {demand.amounts()}, but this machine has {total}; ask for less, or "
            "declare more in headway.init"
        )
    )
