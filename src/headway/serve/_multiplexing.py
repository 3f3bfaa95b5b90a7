"""Many models behind one deployment, each replica holding a few."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from headway.exceptions import InvalidRequest
from headway.runtime.routing import current_model_id
from headway.validation.values import int_rule

_USAGE = (
    "@serve.multiplexed goes on an async function or method that takes a model's id: "
    "async def load(self, model_id: str)"
)


def multiplexed(func: Callable[..., Any] | None = None, max_num_models_per_replica: int = 3) -> Any:
    """Caches the models that an async function loads, and routes calls to the replica with theirs.

    Loads start in order of urgency, and callers that want one model share its load. To make room,
    a load unloads an idle model if there is one, and calls its `__del__`. It waits for a model
    that a more urgent class is using.
    """
    capacity = max_num_models_per_replica
    int_rule("1 or more", 1).check("max_num_models_per_replica", capacity)

    def mark(function: Any) -> Any:
        if not inspect.iscoroutinefunction(function):
            raise TypeError(_USAGE)
        if list(inspect.signature(function).parameters) in ([], ["self"]):
            raise TypeError(_USAGE)

        @wraps(function)
        async def get_model(*args: Any, **kwargs: Any) -> Any:
            return await _get_model(function, capacity, (*args, *kwargs.values()))

        return get_model

    return mark if func is None else mark(func)


def get_multiplexed_model_id() -> str:
    """The model that the current call or batch is for, or "" if its caller named none."""
    return current_model_id.get()


async def _get_model(function: Any, capacity: int, arguments: tuple[Any, ...]) -> Any:
    from headway.deployments.replica.models import ReplicaModels  # asyncio is slow to import

    if ReplicaModels.current is None:
        raise RuntimeError("a @serve.multiplexed function works only inside a deployment")
    self_count = int(len(arguments) > 1 and not isinstance(arguments[0], str))
    owner, ids = arguments[:self_count], arguments[self_count:]
    if len(ids) != 1 or not isinstance(ids[0], str):
        raise TypeError(f"{function.__name__} takes one string, the model's id; got {ids!r:.60}")
    if not ids[0]:
        raise InvalidRequest(
            "the model's id is empty; name one with handle.options(multiplexed_model_id=) or the "
            "header serve_multiplexed_model_id"
        )
    return await ReplicaModels.current.get(function, owner, capacity, ids[0])
