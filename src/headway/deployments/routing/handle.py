"""Calls a deployment, from a program or from another deployment."""

import sys
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Self

from headway.deployments.routing.table_cache import RoutingTableCache, current_table_cache
from headway.deployments.specs import DeploymentKey
from headway.exceptions import InvalidRequest
from headway.runtime import api
from headway.runtime.backend import Arguments
from headway.runtime.options import MethodOptions
from headway.runtime.refs import ObjectRef, ObjectRefGenerator
from headway.runtime.routing import MULTIPLEXED
from headway.urgency import Priority
from headway.validation.values import Rule

ASGI_METHOD = "http:"
"""The name under which a replica takes ASGI requests."""
_PLAIN = MethodOptions()
_MODEL_ID = Rule(lambda id: isinstance(id, str), "a string")


class DeploymentHandle:
    """`handle.remote(...)` calls the deployment, and `handle.method.remote(...)` a method.

    A call takes the current urgency. A handle can be passed to tasks and to other deployments.
    """

    def __init__(
        self,
        key: DeploymentKey,
        method: str = "__call__",
        options: MethodOptions = _PLAIN,
        table_cache: RoutingTableCache | None = None,
        model_id: str = "",
    ) -> None:
        self._key = key
        self._method = method
        self._options = options
        self._table_cache = table_cache
        self._model_id = model_id

    @property
    def app_name(self) -> str:
        return self._key.app

    @property
    def deployment_name(self) -> str:
        return self._key.deployment

    def options(
        self,
        *,
        method_name: str | None = None,
        stream: bool | None = None,
        multiplexed_model_id: str | None = None,
        priority: Priority | None = None,
        timeout: float | None = None,
        tenant: str | None = None,
        **others: object,
    ) -> Self:
        """A handle whose calls differ in these. `timeout` is in seconds from each call."""
        options = call_options(self._options, priority, timeout, tenant, others)
        if stream is not None:
            options = replace(options, num_returns="streaming" if stream else 1)
        method = method_name or self._method
        model_id = chosen_model(multiplexed_model_id, self._model_id)
        return type(self)(self._key, method, options, self._table_cache, model_id)

    def remote(self, *args: Any, **kwargs: Any) -> Any:
        """Returns a `DeploymentResponse`, or with `stream=True` a `DeploymentResponseGenerator`."""
        if DeploymentResponse in map(type, args):
            args = tuple(map(as_input, args))
        if kwargs:
            kwargs = {name: as_input(value) for name, value in kwargs.items()}
        return self._submit(args, kwargs)

    def __getattr__(self, name: str) -> Self:
        if name.startswith("_"):
            raise AttributeError(name)
        found = vars(self)[name] = self.options(method_name=name)
        return found

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        path = "handle" if self._method == "__call__" else f"handle.{self._method}"
        raise TypeError(f"a deployment is remote: write {path}.remote(...), not {path}(...)")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._key, self._method, self._options, None, self._model_id)

    def __repr__(self) -> str:
        return f"DeploymentHandle({self._key.deployment!r}, app={self._key.app!r})"

    def _submit(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        result = self._call(self._method, (args, kwargs), self._options)
        if self._options.num_returns == 1:
            return DeploymentResponse(result)
        return DeploymentResponseGenerator(result)

    def _call(self, method: str, arguments: Arguments, options: MethodOptions) -> Any:
        """The runtime offers the call to the `Router` once its inputs are ready."""
        cache = self._cache()
        cache.ensure_connected(self._key)
        if self._model_id:
            method, arguments, options = for_model(self._model_id, method, arguments, options)
        return cache.backend.call(cache.router(self._key), method, arguments, options)

    def _cache(self) -> RoutingTableCache:
        return self._table_cache or current_table_cache()


class DeploymentResponse:
    """Await it, call `result`, or pass it to another call, which then gets its value."""

    __slots__ = ("_others", "_ref")

    def __init__(self, ref: ObjectRef, others: Sequence[ObjectRef] = ()) -> None:
        """`others` are a graph's intermediate calls, which `cancel` also cancels."""
        self._ref = ref
        self._others = others

    def result(self, *, timeout_s: float | None = None) -> Any:
        """Blocks. After `timeout_s` it raises `TimeoutError`, and the call goes on."""
        return api.get(self._ref, timeout=timeout_s)

    def cancel(self) -> None:
        """Cancels the call, and those that it has made."""
        for ref in (self._ref, *self._others):
            api.cancel(ref)

    def __await__(self) -> Generator[Any, None, Any]:
        try:
            return (yield from self._ref.__await__())
        except sys.modules["asyncio"].CancelledError:
            self.cancel()
            raise

    async def _to_object_ref(self) -> ObjectRef:
        return self._ref

    def _to_object_ref_sync(self) -> ObjectRef:
        return self._ref

    def __reduce__(self) -> tuple[Any, ...]:
        return DeploymentResponse, (self._ref,)


class DeploymentResponseGenerator:
    """Yields what a streaming call does, to `for` or `async for`. Dropping it cancels the call."""

    def __init__(self, refs: ObjectRefGenerator) -> None:
        self._refs = refs

    def cancel(self) -> None:
        api.cancel(self._refs)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self._refs._is_ready():
            api.wait([self._refs])
        return next(self._refs)._result()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return (await anext(self._refs))._result()
        except sys.modules["asyncio"].CancelledError:
            self.cancel()
            raise

    def __reduce__(self) -> NoReturn:
        raise TypeError("a stream cannot be passed to another call; pass what it yields")


def as_input(value: Any) -> Any:
    """Replaces a response with its ref, which the runtime resolves before the call runs."""
    return value._ref if type(value) is DeploymentResponse else value


def chosen_model(given: str | None, current: str) -> str:
    if given is None:
        return current
    _MODEL_ID.check("multiplexed_model_id", given)
    return given


def for_model(
    model_id: str, method: str, arguments: Arguments, options: MethodOptions
) -> tuple[str, Arguments, MethodOptions]:
    """Marks a call as one for a model, for its router and its replica."""
    (args, kwargs), options = arguments, replace(options, prefix_hashes=(hash(model_id),))
    return method + MULTIPLEXED, ((model_id, *args), kwargs), options


def call_options(
    options: MethodOptions,
    priority: Priority | None,
    timeout: float | None,
    tenant: str | None,
    others: Mapping[str, object],
) -> MethodOptions:
    for name in others:
        raise InvalidRequest(f"{name} is not an option of this handle", name)
    if priority is None and timeout is None and tenant is None:
        return options
    return options.updated({"priority": priority, "timeout": timeout, "tenant": tenant})
