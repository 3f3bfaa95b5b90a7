"""Calls a deployment, from a program or from another deployment."""

import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import GenericAlias
from typing import Any, NoReturn, Self

from headway.deployments.routing.broadcast import DeploymentBroadcastResponse
from headway.deployments.routing.table_cache import RoutingTableCache, current_table_cache
from headway.deployments.specs import DeploymentKey
from headway.exceptions import DeploymentUnavailableError, InvalidRequest
from headway.runtime import api
from headway.runtime.backend import Arguments
from headway.runtime.options import MethodOptions
from headway.runtime.refs import ObjectRef, ObjectRefGenerator
from headway.runtime.routing import MULTIPLEXED
from headway.urgency import Priority
from headway.validation.values import InvalidType, Rule, is_a

ASGI_METHOD = "http:"
"""The name under which a replica takes ASGI requests."""
_PLAIN = MethodOptions()
_MODEL_ID = Rule(is_a(str), "a string", is_a(str))
_NO_EFFECT = {
    "session_id",
    "request_serialization",
    "response_serialization",
    "_by_reference",
    "_prefer_local_routing",
}
"""Ray Serve's options that only choose a call's transport, or matter only to a custom router."""


class StreamNotPassable(TypeError, RuntimeError):
    """A stream was given to another call. Ray Serve raises a `RuntimeError`."""


class _LocalOrRemote:
    """A handle's own method whose name a deployment may use too. `handle.name(...)` calls the
    handle's, and `handle.name.remote(...)` the deployment's."""

    def __init__(self, own: Callable[..., Any], remote: "DeploymentHandle") -> None:
        self._own, self.remote, self.options = own, remote.remote, remote.options

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._own(*args, **kwargs)


def _also_remote(method: Callable[..., Any]) -> Any:
    def get(handle: "DeploymentHandle") -> _LocalOrRemote:
        return _LocalOrRemote(partial(method, handle), handle.options(method_name=method.__name__))

    return property(get, doc=method.__doc__)


class DeploymentHandle:
    """`handle.remote(...)` calls the deployment, and `handle.method.remote(...)` a method.

    A call takes the current urgency. A handle can be passed to tasks and to other deployments.
    """

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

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
        try:
            return self._submit(args, kwargs)
        except TypeError as error:
            if isinstance(error.__cause__, StreamNotPassable):
                raise error.__cause__ from None
            raise

    @_also_remote
    def broadcast(
        self, method_name: str, /, *args: Any, **kwargs: Any
    ) -> DeploymentBroadcastResponse:
        """Calls a method on every ready replica. The calls skip this process's queue."""
        if not (replicas := self._replicas()):
            raise DeploymentUnavailableError(f"{self._key.deployment} has no replica running")
        arguments = tuple(map(as_input, args)), {k: as_input(v) for k, v in kwargs.items()}
        call: tuple[str, Arguments, MethodOptions]
        call = method_name, arguments, replace(self._options, num_returns=1)
        if self._model_id:
            call = for_model(self._model_id, *call)
        refs: list[Any] = [self._cache().backend.call(actor, *call) for actor in replicas]
        return DeploymentBroadcastResponse(refs)

    @_also_remote
    def running_replicas_populated(self) -> bool:
        return bool(self._replicas())

    @_also_remote
    def shutdown(self) -> None:
        """Does nothing, since a process's handles share one router."""

    @_also_remote
    async def shutdown_async(self) -> None:
        """Does nothing, as `shutdown` does."""

    @_also_remote
    def choose_replica(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidRequest("choose_replica and dispatch are not supported; use handle.remote")

    def __getattr__(self, name: str) -> Self:
        if name.startswith("_") and (name.endswith("_") or name.startswith("_headway")):
            raise AttributeError(name)
        found = vars(self)[name] = self.options(method_name=name)
        return found

    @_also_remote
    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        path = "handle" if self._method == "__call__" else f"handle.{self._method}"
        raise TypeError(f"a deployment is remote: write {path}.remote(...), not {path}(...)")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._key, self._method, self._options, None, self._model_id)

    def __repr__(self) -> str:
        return f"DeploymentHandle({self._key.deployment!r}, app={self._key.app!r})"

    def _init(self, **options: object) -> None:
        """Ray Serve's manual tunes a handle's router with this, which changes no result."""

    def _replicas(self) -> list[ObjectRef]:
        cache = self._cache()
        target = cache.table.targets.get(self._key) or cache.fetch().targets.get(self._key)
        return list(target.replicas.values()) if target else []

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

    __slots__ = ("_is_cancelled", "_others", "_ref")
    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]
    by_reference = True

    def __init__(self, ref: ObjectRef, others: Sequence[ObjectRef] = ()) -> None:
        """`others` are a graph's intermediate calls, which `cancel` also cancels."""
        self._ref = ref
        self._others = others
        self._is_cancelled = False

    @property
    def request_id(self) -> str:
        return self._ref.hex()

    def result(self, *, timeout_s: float | None = None, _skip_asyncio_check: bool = False) -> Any:
        """Blocks. After `timeout_s` it raises `TimeoutError`, and the call goes on."""
        return api.get(self._ref, timeout=timeout_s)

    def cancel(self) -> None:
        """Cancels the call, and those that it has made."""
        self._is_cancelled = True
        for ref in (self._ref, *self._others):
            api.cancel(ref)

    def cancelled(self) -> bool:
        """Whether `cancel` was called. The call may have ended before that."""
        return self._is_cancelled

    def __await__(self) -> Generator[Any, None, Any]:
        try:
            return (yield from self._ref.__await__())
        except sys.modules["asyncio"].CancelledError:
            self.cancel()
            raise

    async def _to_object_ref(self) -> ObjectRef:
        return self._ref

    def _to_object_ref_sync(
        self, _timeout_s: float | None = None, _allow_running_in_asyncio_loop: bool = False
    ) -> ObjectRef:
        return self._ref

    def __reduce__(self) -> tuple[Any, ...]:
        return DeploymentResponse, (self._ref,)


class DeploymentResponseGenerator:
    """Yields what a streaming call does, to `for` or `async for`. Dropping it cancels the call."""

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]
    by_reference = True
    _is_cancelled = False

    def __init__(self, refs: ObjectRefGenerator) -> None:
        self._refs = refs

    @property
    def request_id(self) -> str:
        return self._refs.completed().hex()

    def cancel(self) -> None:
        self._is_cancelled = True
        api.cancel(self._refs)

    def cancelled(self) -> bool:
        """Whether `cancel` was called. The stream may have ended before that."""
        return self._is_cancelled

    def result(self, **options: object) -> NoReturn:
        raise TypeError("a stream has no single result: write `for item in stream`")

    def __await__(self) -> NoReturn:
        raise TypeError("a stream cannot be awaited: write `async for item in stream`")

    async def _to_object_ref_gen(self) -> ObjectRefGenerator:
        return self._refs

    def _to_object_ref_gen_sync(
        self, _timeout_s: float | None = None, _allow_running_in_asyncio_loop: bool = False
    ) -> ObjectRefGenerator:
        return self._refs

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
        raise StreamNotPassable("a stream cannot be passed to another call; pass what it yields")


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
    for name in others.keys() - _NO_EFFECT:
        raise InvalidType(f"{name} is not an option of this handle", name)
    if priority is None and timeout is None and tenant is None:
        return options
    return options.updated({"priority": priority, "timeout": timeout, "tenant": tenant})
