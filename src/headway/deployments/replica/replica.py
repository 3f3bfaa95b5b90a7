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

from headway.deployments.graph.execution import GRAPH_STEP, ONE_ARGUMENT, Placeholder
from headway.deployments.replica.context import ThisProcess, get_replica_context
from headway.deployments.replica.invocation import Invoker
from headway.deployments.replica.models import ReplicaModels
from headway.deployments.routing.handle import ASGI_METHOD
from headway.deployments.specs import DeploymentSpec, Metadata
from headway.device.timeline import Timeline, read_timelines
from headway.exceptions import HeadwayError
from headway.runtime.api.graphs import GraphArguments, substitute
from headway.runtime.core import local_pools
from headway.runtime.core.signatures import is_async
from headway.runtime.routing import MULTIPLEXED, RoutedActor, current_model_id
from headway.runtime.session import current_backend
from headway.scheduling.slots import Slots
from headway.telemetry import tracing
from headway.telemetry.custom import CUSTOM_METRICS
from headway.telemetry.stats import StatsSnapshot
from headway.urgency import DEFAULT_URGENCY, adopt_urgency

_UNLIMITED = 10**9


class NoSuchMethod(HeadwayError, AttributeError):
    """A call named a method that the deployment lacks. Ray Serve raises its own base error."""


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

    async def start(self, spec: DeploymentSpec, serial: int, rank: int = 0) -> ReplicaInfo:
        adopt_urgency(DEFAULT_URGENCY)
        self._name = spec.key.deployment
        self._traits = spec.traits
        ThisProcess.become(spec, serial, rank)
        CUSTOM_METRICS.process_labels = {
            "application": spec.key.app,
            "deployment": self._name,
            "replica": get_replica_context().replica_tag,
        }
        turns = None
        if spec.options.device:
            from headway.deployments.replica.user_turns import UserTurns  # it needs NumPy

            turns = UserTurns(current_backend().scratch, spec.options.device)
        self._invoker = Invoker(turns)
        self._models = ReplicaModels.current = ReplicaModels(self._invoker)
        local_pools.BatchAdapter.adapt = self._invoker.for_batches
        ThisProcess.is_importing = True
        target, args, kwargs = pickle.loads(spec.code)
        ThisProcess.is_importing = False
        self._instance = (
            await _construct(target, args, kwargs) if inspect.isclass(target) else target
        )
        ThisProcess.instance = self._instance
        self._is_async = is_async(target) or any(
            is_async(member)
            for base in getattr(target, "__mro__", ())
            for member in vars(base).values()
        )
        if spec.user_config is None and self._takes_rank():
            await self._reconfigure(None)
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
        ThisProcess.configure(spec)
        if spec.user_config not in (None, self._config):
            self._config = None  # so that a rollback applies the old config if this fails
            await self._reconfigure(pickle.loads(spec.user_config or b""))
            self._config = spec.user_config
        limit = spec.options.max_ongoing_requests or 0
        self.slots.limit = _UNLIMITED if spec.traits.has_own_queue else limit
        # With `max_ongoing_requests=1`, sync calls never overlap, even across priority classes.
        self.slots.by_class = self._is_async or self.slots.limit > 1

    async def check_health(self) -> None:
        await self._call_hook("check_health")

    async def stats(self) -> StatsSnapshot:
        stats = self.read_stats() if self._traits.counts_calls else StatsSnapshot()
        stats.custom, stats.custom_dropped = CUSTOM_METRICS.read()
        if self._traits.has_own_queue:
            own: StatsSnapshot = self._instance._stats()
            own.increments += stats.increments
            return replace(own, queued=stats.queued, running=stats.running)
        return stats

    async def timelines(self, seconds: float) -> list[Timeline]:
        return read_timelines(current_backend().scratch, seconds)

    async def poll_models(self, known: frozenset[str] | None) -> frozenset[str]:
        return await self._models.poll(known)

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
        await self._models.unload_all()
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
            raise NoSuchMethod(f"the deployment {self._name} has no method {name}")
        return method

    def _takes_rank(self) -> bool:
        hook = getattr(self._instance, "reconfigure", None)
        return callable(hook) and "rank" in inspect.signature(hook).parameters

    async def _reconfigure(self, config: object) -> None:
        rank = {"rank": get_replica_context().rank} if self._takes_rank() else {}
        await self._call_hook("reconfigure", config, **rank)

    async def _call_hook(self, name: str, *args: Any, **kwargs: Any) -> None:
        adopt_urgency(DEFAULT_URGENCY)
        if hook := getattr(self._instance, name, None):
            await self._hooks.unary(hook)(*args, **kwargs)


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
