"""Loads user code, and makes the values with which work ends: its results, its exception, or the
reason why the runtime stopped it."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from headway.exceptions import (
    ActorDiedError,
    DeadlineExceeded,
    HeadwayError,
    RayError,
    TaskCancelledError,
    TaskPlacementGroupRemoved,
    TimeLimitExceeded,
)
from headway.runtime.core.objects import ObjectTable
from headway.runtime.rpc.messages import TaskSpec
from headway.runtime.rpc.serialization import (
    SerializedError,
    SerializedObject,
    TaskFailure,
    Value,
    free,
    unpack,
)
from headway.scheduling.tasks.resources import ResourceDemand

CANCELLED = SerializedError.of(TaskCancelledError("the work was cancelled"))
EXPIRED = SerializedError.of(DeadlineExceeded("the deadline passed before the work started"))
GROUP_REMOVED = SerializedError.of(
    TaskPlacementGroupRemoved("the placement group has been removed")
)
ACTOR_GONE = SerializedError.of(
    ActorDiedError("the actor ended with its last handle, or with its runtime")
)
EXITED = "it called exit_actor or sys.exit(0)"


def actor_died(name: str, cause: str) -> SerializedError:
    return SerializedError.of(ActorDiedError(f"the actor {name} is dead: {cause}"))


def actor_failed(name: str, failure: SerializedError) -> SerializedError:
    """For an actor that never started, because its constructor raised or an argument had."""
    error = ActorDiedError(f"the actor {name} is dead: {failure.text()}")
    error.actor_init_failed = True
    return SerializedError.of(error)


def overran(spec: TaskSpec) -> SerializedError:
    message = f"{spec.name} ran for its time_limit of {spec.time_limit} s"
    return SerializedError.of(TimeLimitExceeded(message))


def too_large(
    kind: type[RayError], name: str, demand: ResourceDemand, total: Mapping[str, float]
) -> SerializedError:
    """For work that asks for more than the `total` of a runtime that no node will join."""
    problem = f"{name} needs {demand.amounts()}, but this machine has {total}"
    return SerializedError.of(kind(f"{problem}; ask for less, or declare more in headway.init"))


_load_small = lru_cache(maxsize=128)(unpack)
_load_large = lru_cache(maxsize=1)(unpack)


def load_code(code: Value) -> Any:
    """Code that holds refs is not cached, because the cache would keep their objects alive."""
    if type(code) is bytes:
        return _load_small(code)
    return _load_large(code) if type(code) is SerializedObject and not code.refs else unpack(code)


def split_results(result: object, returns: int) -> list[object]:
    if returns <= 1:
        return [result]
    items = list(result) if isinstance(result, Iterable) else [result]
    if len(items) != returns:
        raise ValueError(f"num_returns is {returns}, but the number of results was {len(items)}")
    return items


def pack_results(
    objects: ObjectTable, items: list[object], is_message: bool = False
) -> list[Value]:
    """Keep `items` alive until the values have been sent."""
    packed: list[Value] = []
    try:
        for item in items:
            packed.append(objects.pack(item, "the result", is_result=True, is_message=is_message))
    except (HeadwayError, TypeError):
        for value in packed:
            free(value)
        raise
    return packed


def pack_error(name: str, error: BaseException, returns: int) -> list[Value]:
    return [SerializedError.of(TaskFailure.of(name, error))] * (returns or 1)
