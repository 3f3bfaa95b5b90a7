"""Runs a declared graph from the process that calls it: no deployment drives it."""

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

from headway.deployments.routing.handle import (
    DeploymentResponse,
    as_input,
    call_options,
    chosen_model,
    for_model,
)
from headway.deployments.routing.table_cache import RoutingTableCache, current_table_cache
from headway.deployments.specs import DeploymentKey
from headway.runtime.api.graphs import GraphArguments, pick
from headway.runtime.backend import Arguments
from headway.runtime.options import MethodOptions
from headway.runtime.refs import ObjectRef
from headway.urgency import Priority, urgency

GRAPH_STEP = "node:"
"""The prefix of a graph step's method name. The replica then fills in the step's template."""
INPUT = -1
"""In `GraphStep.sources`, the graph's own input."""
ONE_ARGUMENT = "the graph takes one argument, since a node uses its input whole"
_NO_KEYWORDS: Mapping[str, Any] = {}


@dataclass(frozen=True)
class Placeholder:
    """Stands in a node's arguments for one of its inputs, or for a part of one."""

    index: int
    path: tuple[Any, ...] = ()

    def pick(self, inputs: Sequence[Any]) -> Any:
        value = inputs[self.index]
        if isinstance(value, GraphArguments) and not self.path:
            raise TypeError(ONE_ARGUMENT)
        return pick(value, self.path)


class GraphStep(NamedTuple):
    key: DeploymentKey
    method: str
    template: bytes | None
    """The pickled arguments, with placeholders. None if they are just the sources, in order."""
    sources: tuple[int, ...]
    """The earlier steps whose results it takes, or `INPUT`."""


@dataclass(frozen=True)
class GraphHandle:
    """`handle.remote(input)` starts every node. Each runs once those that it needs have."""

    _steps: Sequence[GraphStep]
    """In dependency order. The last step gives the result."""
    _app: str | None = None
    """Set if the graph is an app's root. The handle then follows that app's updates."""
    _options: MethodOptions = field(default_factory=MethodOptions)
    _table_cache: RoutingTableCache | None = None
    _model_id: str = ""

    def options(
        self,
        *,
        multiplexed_model_id: str | None = None,
        priority: Priority | None = None,
        timeout: float | None = None,
        tenant: str | None = None,
        **others: object,
    ) -> Self:
        options = call_options(self._options, priority, timeout, tenant, others)
        model_id = chosen_model(multiplexed_model_id, self._model_id)
        return replace(self, _options=options, _model_id=model_id)

    def remote(self, *args: Any, **kwargs: Any) -> DeploymentResponse:
        cache, options = self._table_cache or current_table_cache(), self._options
        if options.timeout is not None:  # one deadline for all nodes
            untimed = replace(self, _options=replace(options, timeout=None))
            with urgency(timeout=options.timeout):
                return untimed.remote(*args, **kwargs)

        backend = cache.backend
        value = as_input(args[0]) if len(args) == 1 and not kwargs else GraphArguments(args, kwargs)
        given = value if isinstance(value, ObjectRef) else backend.put(value)
        cache.ensure_connected(self._steps[0].key)
        results: list[Any] = []
        with backend.loop:  # so that the table cannot change between two nodes
            entrypoint = cache.table.entrypoints.get(self._app or "")
            steps = _current_steps(entrypoint and entrypoint.handle) or self._steps
            for key, method, template, sources in steps:
                inputs = [given if source == INPUT else results[source] for source in sources]
                arguments: Arguments = (template, *inputs), _NO_KEYWORDS
                call = GRAPH_STEP + method, arguments, options
                if self._model_id:
                    call = for_model(self._model_id, *call)
                results.append(backend.call(cache.router(key), *call))
        return DeploymentResponse(results.pop(), results)


@lru_cache(maxsize=64)
def _current_steps(pickled_handle: bytes | None) -> Sequence[GraphStep]:
    handle = pickled_handle and pickle.loads(pickled_handle)
    return handle._steps if isinstance(handle, GraphHandle) else ()
