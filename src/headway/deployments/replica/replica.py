"""The actor that holds one instance of a deployment."""

import asyncio
import inspect
import os
import pickle
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from headway.deployments.graph.execution import (
    GRAPH_STEP,
    ONE_ARGUMENT,
    GraphArguments,
    Placeholder,
    substitute,
)
from headway.deployments.replica.context import ReplicaContext, ThisProcess
from headway.deployments.replica.invocation import Invoker
from headway.deployments.routing.handle import ASGI_METHOD
from headway.deployments.specs import DeploymentSpec, Metadata
from headway.device.timeline import Timeline, read_timelines
from headway.runtime.core import local_pools
from headway.runtime.routing import MULTIPLEXED, RoutedActor, current_model_id
from headway.runtime.session import current_backend
from headway.scheduling.slots import Slots
from headway.telemetry import tracing
from headway.telemetry.stats import StatsSnapshot
from headway.urgency import DEFAULT_URGENCY, adopt_urgency

_UNLIMITED = 10**9


class ReplicaInfo(NamedTuple):
    pid: int
    node: str
    metadata: Metadata | None


class Replica(RoutedActor):
    """Wraps a deployment's instance. The controller calls the methods defined here, and calls from
    handles reach the instance through `resolve`."""

    def __init__(self) -> None:
        self.slots = Slots(0)
        self._instance: Any = None
        self._methods: dict[tuple[str, bool], Callable[..., Any]] = {}
        self._config: bytes | None = None
        self._hooks = Invoker(None)
        self._lifespan = AsyncExitStack()

    async def start(self, spec: DeploymentSpec, serial: int) -> ReplicaInfo:
        adopt_urgency(DEFAULT_URGENCY)
        self._name = spec.key.deployment
        self._traits = spec.traits
        ThisProcess.replica = ReplicaContext(spec.key.app, self._name, f"{self._name}#{serial}")
        ThisProcess.serial = serial
        turns = None
        if spec.options.device:
            from headway.deployments.replica.user_turns import UserTurns  # it needs NumPy

            turns = UserTurns(current_backend().scratch, spec.options.device)
        self._invoker = Invoker(turns)
        local_pools.BatchAdapter.adapt = self._invoker.direct
        ThisProcess.is_importing = True
        target, args, kwargs = pickle.loads(spec.code)
        ThisProcess.is_importing = False
        self._instance = (
            await _construct(target, args, kwargs) if inspect.isclass(target) else target
        )
        self._is_async = inspect.iscoroutinefunction(target) or any(
            inspect.iscoroutinefunction(member) or inspect.isasyncgenfunction(member)
            for base in getattr(target, "__mro__", ())
            for member in vars(base).values()
        )
        await self.configure(spec)
        await self.check_health()
        if spec.takes_http:
            from headway.deployments.replica.asgi import asgi_method  # it needs Starlette

            call = self._method("__call__") if callable(self._instance) else None
            method = await asgi_method(self._instance, call, self._invoker, self._lifespan)
            self._methods[ASGI_METHOD, True] = method
        metadata = self._instance._metadata() if spec.traits.check_metadata else None
        return ReplicaInfo(os.getpid(), current_backend().node, metadata)

    async def configure(self, spec: DeploymentSpec) -> None:
        if spec.user_config not in (None, self._config):
            self._config = None  # so that a rollback applies the old config if this fails
            await self._call_hook("reconfigure", pickle.loads(spec.user_config or b""))
            self._config = spec.user_config
        limit = spec.options.max_ongoing_requests or 0
        self.slots.limit = _UNLIMITED if spec.traits.has_own_queue else limit
        # With `max_ongoing_requests=1`, sync calls never overlap, even across priority classes.
        self.slots.by_class = self._is_async or self.slots.limit > 1

    async def check_health(self) -> None:
        await self._call_hook("check_health")

    async def stats(self) -> StatsSnapshot:
        stats = self.read_stats() if self._traits.counts_calls else StatsSnapshot()
        if self._traits.has_own_queue:
            own: StatsSnapshot = self._instance._stats()
            own.increments += stats.increments
            return replace(own, queued=stats.queued, running=stats.running)
        return stats

    async def timelines(self, seconds: float) -> list[Timeline]:
        return read_timelines(current_backend().scratch, seconds)

    async def watch(self) -> None:
        """Never returns, so its caller hears of the replica's death."""
        await asyncio.Event().wait()

    async def stop(self, seconds: float) -> None:
        """Drains for up to `seconds`. Later calls never start, so their routers resend them."""
        deadline, idle_polls = time.monotonic() + seconds, 0
        # On a cluster, a call still in transit would count as started, so the drain waits longer.
        enough = 50 if current_backend().is_cluster else 2
        while idle_polls < enough and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
            idle_polls = idle_polls + 1 if self.slots.is_idle and self.has_delivered() else 0
        self.slots.limit = 0
        await self._lifespan.aclose()
        await self._call_hook("__del__")
        await asyncio.to_thread(tracing.flush)

    def resolve(self, name: str, streaming: bool) -> Callable[..., Any]:
        if (method := self._methods.get((name, streaming))) is None:
            if name.endswith(MULTIPLEXED):
                method = _with_model_id(self.resolve(name.removesuffix(MULTIPLEXED), streaming))
            elif name.startswith(GRAPH_STEP):
                method = _from_template(self.resolve(name.removeprefix(GRAPH_STEP), streaming))
            else:
                adapt = self._invoker.streaming if streaming else self._invoker.unary
                method = adapt(self._method(name))
            self._methods[name, streaming] = method
        return method

    def label(self, name: str) -> str:
        kind, method = (
            "node" if name.startswith(GRAPH_STEP) else "hop",
            name.removeprefix(GRAPH_STEP).removesuffix(MULTIPLEXED),
        )
        is_named = method != ASGI_METHOD and not method.startswith("_")
        return f"{kind} {self._name}.{method}" if is_named else f"{kind} {self._name}"

    def _method(self, name: str) -> Any:
        if name == "__call__" and inspect.isfunction(self._instance):
            return self._instance
        if not callable(method := getattr(self._instance, name, None)):
            raise AttributeError(f"the deployment {self._name} has no method {name}")
        return method

    async def _call_hook(self, name: str, *args: Any) -> None:
        adopt_urgency(DEFAULT_URGENCY)
        if hook := getattr(self._instance, name, None):
            await self._hooks.unary(hook)(*args)


async def _construct(cls: Any, args: Any, kwargs: Any) -> Any:
    if not inspect.iscoroutinefunction(cls.__init__):
        return cls(*args, **kwargs)
    instance = cls.__new__(cls)
    await instance.__init__(*args, **kwargs)
    return instance


def _with_model_id(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(model_id: str, /, *args: Any, **kwargs: Any) -> Any:
        current_model_id.set(model_id)  # each call has a context of its own
        return method(*args, **kwargs)

    return call


def _from_template(method: Callable[..., Any]) -> Callable[..., Any]:
    """Adapts a method to a graph's call, whose inputs fill the placeholders in a template."""

    def call(template: bytes | None, *inputs: Any) -> Any:
        if template is None:
            if GraphArguments in map(type, inputs):
                raise TypeError(ONE_ARGUMENT)
            return method(*inputs)
        args, kwargs = substitute(
            pickle.loads(template), Placeholder, lambda placeholder: placeholder.pick(inputs)
        )
        return method(*args, **kwargs)

    return call
