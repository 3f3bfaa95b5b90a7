"""The replicas of one version of a deployment."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any, Literal, NamedTuple

from headway.deployments.control import history, supervision
from headway.deployments.control.metrics import MetricsAggregator, PolledReplica
from headway.deployments.control.status import DeploymentStatusOverview, ReplicaState
from headway.deployments.control.system_actors import (
    NAMESPACE,
    call_control,
    find_actor,
    start_actor,
)
from headway.deployments.replica.replica import Replica, ReplicaInfo
from headway.deployments.routing.router import REPORT_SECONDS
from headway.deployments.specs import DeploymentKey, DeploymentSpec, DeploymentTarget, Metadata
from headway.exceptions import DeploymentUnavailableError, HeadwayError, RayError, RayTaskError
from headway.runtime.refs import ObjectRef
from headway.runtime.session import current_backend
from headway.scheduling.routing.scaling import Autoscaler
from headway.urgency import parse_priority

logger = logging.getLogger("headway.serve")

MAX_START_FAILURES = 3
"""How many starts may fail in a row before calls stop waiting for a replica."""
MAX_BACKOFF_SECONDS = 30
PROPAGATION_SECONDS = {False: 0.1, True: 0.5}
"""How long routers get to receive a table and report back, on one machine and on a cluster."""
RECONNECT_SECONDS = 2
"""How long routers get to find a restarted controller."""
_STATES = {
    "starting": ReplicaState.STARTING,
    "ready": ReplicaState.RUNNING,
    "unresponsive": ReplicaState.RECOVERING,
    "stopping": ReplicaState.STOPPING,
}


@dataclass(eq=False)
class _ManagedReplica:
    serial: int
    rank: int
    planned_node: str | None
    state: Literal["starting", "ready", "unresponsive", "stopping"] = "starting"
    actor: ObjectRef | None = None
    info: ReplicaInfo | None = None
    polled: PolledReplica | None = None  # set once it has been ready
    task: asyncio.Task[None] = field(init=False)

    @property
    def actor_name(self) -> str:
        """A restarted controller finds the actor by this name."""
        return f"replica-{self.serial}"


class SavedReplicaSet(NamedTuple):
    spec: DeploymentSpec
    environment: Any
    spread_group: str
    wanted: int
    metadata: Metadata | None
    in_service: bool
    replicas: list[tuple[int, int, str | None, ReplicaInfo | None, bool]]
    """Each replica's serial, rank, planned node and info, and whether it is stopping."""


@dataclass(eq=False)
class ReplicaSet:
    """Starts, replaces, scales and drains replicas, each in an asyncio task of its own.

    The controller calls `start` and then `enter_service`, and in the end `close` and then `drain`.
    """

    spec: DeploymentSpec
    _environment: Any
    _serials: Iterator[int]
    _metrics: MetricsAggregator
    _on_change: Callable[[], None]
    _on_death: Callable[[DeploymentKey, ReplicaInfo | None, str], None]

    def __post_init__(self) -> None:
        self.metadata: Metadata | None = None
        self._spread_group = f"replicas-{next(self._serials)}"
        self._replicas: list[_ManagedReplica] = []
        self._wanted = self._initial = 0
        self._in_service = self._closing = False
        self._reconnected_at = 0.0  # when routers should have found a restarted controller
        self._scaling_from_zero = False  # from when no replica is wanted until one is ready again
        self._failures = 0  # consecutive failed starts
        self._problem = ""  # why the last of them failed, in one line
        self._error: Exception | None = None  # what fails a deploy, until the options change
        self._change = history.UPDATE  # why the replicas last differed from those wanted
        self._changed = asyncio.Event()
        self._reports: dict[str, tuple[float, float]] = {}  # each router's load, and its time
        self._scaling: asyncio.Task[None] | None = None

    async def start(self, predecessor: "ReplicaSet | None") -> None:
        """Waits for the replicas to be ready. Raises the error of any that fails to start."""
        options = self.spec.options
        self._initial = options.initial_replicas
        if predecessor and options.autoscaling_config:
            self._initial = options.autoscaling_config._clamp(predecessor._wanted)
        self._resize(max(1, self._initial))  # one at least, so that broken code is refused now
        # The old version may hold resources that the rest of the new one must wait for.
        await self._until_ready(1 if predecessor and resources_of(self.spec) else self._wanted)

    def saved(self) -> SavedReplicaSet:
        replicas = [
            (r.serial, r.rank, r.planned_node, r.info, r.state == "stopping")
            for r in self._replicas
        ]
        fields = self.spec, self._environment, self._spread_group, self._wanted, self.metadata
        return SavedReplicaSet(*fields, self._in_service, replicas)

    def recover(self, saved: SavedReplicaSet, *, is_current: bool) -> None:
        """Takes over the replicas that an earlier controller left."""
        self._spread_group, self.metadata = saved.spread_group, saved.metadata
        self._in_service = saved.in_service
        self._reconnected_at = time.monotonic() + RECONNECT_SECONDS
        wanted = self._clamp_to_options(saved.wanted)
        for serial, rank, node, info, is_stopping in saved.replicas:
            is_kept = info and not is_stopping and len(self._ready()) < wanted
            replica = _ManagedReplica(serial, rank, node, "ready" if is_kept else "stopping")
            replica.info = info
            replica.actor = find_actor(replica.actor_name)
            if replica.actor:
                self._spawn(replica, self._supervise(replica, replica.actor, self._adopt))
            elif info and not is_stopping:
                self._on_death(self.spec.key, info, supervision.DIED)
        self._resize(wanted if is_current else len(self._ready()))
        if is_current:
            self._ensure_autoscaling()

    def enter_service(self) -> None:
        self._in_service = True
        self._resize(self._initial)
        self._ensure_autoscaling()

    async def reconfigure(self, spec: DeploymentSpec) -> None:
        """Applies options that need no new replicas. Raises if a replica refuses them."""
        if spec == self.spec:
            return
        self.spec, self._error, self._change = spec, None, history.UPDATE
        for polled in self.polled_replicas():
            polled.key = spec.key
        started = [each for each in self._replicas if each.info and each.state != "stopping"]
        actors = [replica.actor for replica in started if replica.actor]
        try:
            await asyncio.gather(*(call_control(each, Replica.configure, spec) for each in actors))
        except RayTaskError as error:
            raise supervision.deployment_error(error, spec, "could not be reconfigured") from None
        except RayError:
            pass  # a replica has died, and its replacement will have the new options
        self._resize(self._clamp_to_options(self._wanted))
        await self._until_ready(self._wanted)
        self._ensure_autoscaling()

    async def close(self) -> None:
        """Refuses new calls, and waits until no router holds a call that only this set can take."""
        self._closing, self._reports = True, {}
        self._notify()
        deadline = time.monotonic() + self.spec.options.graceful_shutdown_timeout_s
        if self._in_service:
            propagation = PROPAGATION_SECONDS[current_backend().is_cluster]
            await asyncio.sleep(max(propagation, self._reconnected_at - time.monotonic()))
        while self._load() and time.monotonic() < deadline:
            await asyncio.sleep(REPORT_SECONDS / 4)

    async def drain(self) -> None:
        if self._scaling:
            self._scaling.cancel()
        self._resize(0)
        while self._replicas:
            await self._changed.wait()

    def record_load(self, router: str, load: float) -> None:
        self._reports[router] = load, time.monotonic()
        self._ensure_autoscaling()

    def target(self) -> DeploymentTarget:
        options = self.spec.options
        return DeploymentTarget(
            {replica.serial: replica.actor for replica in self._ready() if replica.actor},
            nodes={r.serial: r.info.node for r in self._ready() if r.info},
            max_ongoing_requests=options.max_ongoing_requests or 0,
            max_queued=options.max_queued_requests if options.max_queued_requests > 0 else None,
            traits=self.spec.traits,
            autoscaled=options.autoscaling_config is not None,
            in_service=self._in_service and not self._closing,
            closing=self._closing,
            scaled_to_zero=self._scaling_from_zero and not self._failures,
            problem=self._problem if self._failures >= MAX_START_FAILURES else None,
            priority=None if options.priority is None else parse_priority(options.priority),
            metadata=self.metadata,
        )

    def serials(self) -> list[int]:
        return [replica.serial for replica in self._replicas]

    def polled_replicas(self) -> list[PolledReplica]:
        return [replica.polled for replica in self._replicas if replica.polled]

    def status(self) -> dict[str, Any]:
        replicas = [
            {"pid": r.info and r.info.pid, "node": r.info and r.info.node, "state": r.state}
            for r in self._replicas
        ]
        return {
            "name": self.spec.key.deployment,
            "app": self.spec.key.app,
            "version": self.spec.version,
            "uses": list(self.spec.uses),
            **self.spec.traits.status,
            "replicas": replicas,
            "wanted_replicas": self._wanted,
            "error": self._problem if self._failures else None,
        }

    def overview(self) -> DeploymentStatusOverview:
        states = Counter(_STATES[replica.state].value for replica in self._replicas)
        change, is_over = self._change, len(self._ready()) >= self._wanted
        if self._closing:
            change, is_over = history.DELETION, False
        elif self._in_service and self._failures:
            change = history.FAILED_START._replace(message=self._problem)
        elif states[ReplicaState.RECOVERING]:
            change = history.FAILED_CHECK._replace(message="a replica does not answer")
        elif change is history.DOWNSCALE:
            is_over = not states[ReplicaState.STOPPING]
        return change.overview(dict(states), is_over=is_over)

    def _ready(self) -> list[_ManagedReplica]:
        return [replica for replica in self._replicas if replica.state == "ready"]

    def _clamp_to_options(self, wanted: int) -> int:
        scaling = self.spec.options.autoscaling_config
        return scaling._clamp(wanted) if scaling else self.spec.options.num_replicas

    async def _until_ready(self, number: int) -> None:
        while len(self._ready()) < min(number, self._wanted):
            if self._error:
                raise self._error
            await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
        self._on_change()

    def _resize(self, wanted: int) -> None:
        """Starts or stops replicas to match. Those that are not ready are stopped first."""
        self._notify()  # first, so that new replicas are saved before their actors start
        self._wanted = wanted
        self._scaling_from_zero |= not wanted
        active = [replica for replica in self._replicas if replica.state != "stopping"]
        for _ in range(wanted - len(active)):
            replica = _ManagedReplica(next(self._serials), self._vacant_rank(), self._vacant_node())
            self._spawn(replica, self._launch(replica))
        for replica in sorted(active, key=lambda r: (r.state != "ready", r.rank))[wanted:]:
            replica.state = "stopping"
            replica.task.cancel()

    def _spawn(self, replica: _ManagedReplica, lifecycle: Coroutine[Any, Any, None]) -> None:
        replica.task = asyncio.create_task(lifecycle)
        replica.task.add_done_callback(lambda _: self._remove(replica))
        self._replicas.append(replica)

    def _vacant_rank(self) -> int:
        taken = {each.rank for each in self._replicas if each.state != "stopping"}
        return next(rank for rank in count() if rank not in taken)

    def _vacant_node(self) -> str | None:
        taken = Counter(each.planned_node for each in self._replicas if each.state != "stopping")
        return next(iter(Counter[str | None](self.spec.traits.nodes) - taken), None)

    async def _launch(self, replica: _ManagedReplica) -> None:
        options = replace(
            self.spec.options.actor_options(),
            name=replica.actor_name,
            namespace=NAMESPACE,
            lifetime="detached",
            environment=self._environment,
            spread=(self._spread_group, self.spec.options.max_replicas_per_node),
            near=replica.planned_node,
            cluster_memory=self.spec.traits.memory,
            all_cores=self.spec.traits.is_built_in or self.spec.options.device is not None,
        )
        if self._failures:
            rounds = min(self._failures / max(1, self._wanted), 20)
            await asyncio.sleep(min(0.1 * 2**rounds, MAX_BACKOFF_SECONDS))
        try:
            actor = replica.actor = start_actor(Replica, (), options, self.spec.key.deployment)
        except (HeadwayError, ValueError) as error:  # such as a runtime_env that is refused
            self._record_failure(error, may_retry=False)
            self._replace(replica)
            return
        await self._supervise(replica, actor, self._start)

    async def _supervise(
        self,
        replica: _ManagedReplica,
        actor: ObjectRef,
        begin: Callable[[_ManagedReplica, ObjectRef], Awaitable[bool]],
    ) -> None:
        """A replica's life, from `begin` until its actor is killed. Cancelling this drains it."""
        try:
            if await begin(replica, actor):
                replica.polled = PolledReplica(self.spec.key, actor)
                on_ping = partial(self._on_ping, replica)
                failure = await supervision.watch_replica(actor, lambda: self.spec, on_ping)
                self._on_death(self.spec.key, replica.info, failure.cause)
                self._change = history.FAILED_CHECK._replace(message=failure.cause)
                if failure.can_drain:
                    self._replace(replica)
                    await self._stop(replica, actor)
        except asyncio.CancelledError:
            if replica.info:
                await self._stop(replica, actor)
        finally:
            self._replace(replica)
            await asyncio.to_thread(current_backend().kill, actor, no_restart=True)

    async def _start(self, replica: _ManagedReplica, actor: ObjectRef) -> bool:
        try:
            spec = self.spec
            info = await supervision.start_replica(actor, spec, replica.serial, replica.rank)
            while spec is not self.spec:  # `reconfigure` skips starting replicas
                await call_control(actor, Replica.configure, spec := self.spec)
        except RayError as error:
            failure = supervision.deployment_error(error, self.spec, "could not start")
            self._record_failure(failure, may_retry=not self.spec.traits.is_built_in)
            if self._in_service:
                logger.warning("%s", failure)
            return False
        replica.state, replica.info, self.metadata = "ready", info, info.metadata
        self._failures, self._scaling_from_zero = 0, False
        self._notify()
        return True

    async def _adopt(self, replica: _ManagedReplica, actor: ObjectRef) -> bool:
        """After a restart. A replica that was still starting has no calls, so it is just killed."""
        if replica.state == "ready":
            call_control(actor, Replica.configure, self.spec)  # undoes any unfinished update
            return True
        if replica.info:
            await self._stop(replica, actor)
        return False

    def _on_ping(self, replica: _ManagedReplica, is_answering: bool) -> None:
        """New calls avoid a replica from its first unanswered ping until it answers one."""
        if replica.state == ("unresponsive" if is_answering else "ready"):
            replica.state = "ready" if is_answering else "unresponsive"
            self._notify()

    def _record_failure(self, error: Exception, *, may_retry: bool) -> None:
        """A user's constructor may fail by chance, so a deploy gives it several attempts."""
        self._failures += 1
        if isinstance(error, DeploymentUnavailableError):  # no quick retry will mend this
            self._failures = max(self._failures, MAX_START_FAILURES)
        self._problem = supervision.last_line(error)
        attempts = MAX_START_FAILURES * max(1, self._wanted)
        limit = min(attempts, self.spec.options.max_constructor_retry_count) if may_retry else 1
        if self._failures >= limit:
            self._error = error

    def _replace(self, replica: _ManagedReplica) -> None:
        """Takes a replica out of service, and starts another if one is still wanted."""
        replica.state = "stopping"
        self._resize(self._wanted)

    async def _stop(self, replica: _ManagedReplica, actor: ObjectRef) -> None:
        await supervision.stop_replica(actor, self.spec)
        await self._metrics.poll_replicas(filter(None, [replica.polled]))

    def _remove(self, replica: _ManagedReplica) -> None:
        self._replicas.remove(replica)
        self._notify()

    def _load(self) -> float:
        fresh_from = time.monotonic() - 10 * REPORT_SECONDS  # a silent router is taken for dead
        self._reports = {id: each for id, each in self._reports.items() if each[1] > fresh_from}
        return sum(load for load, _ in self._reports.values())

    def _ensure_autoscaling(self) -> None:
        if self._scaling is None or (self._scaling.done() and not self._scaling.cancelled()):
            self._scaling = asyncio.create_task(self._autoscale())

    async def _autoscale(self) -> None:
        """Runs until there is no load and the deployment is at `min_replicas`."""
        scaler = Autoscaler()
        while config := self.spec.options.autoscaling_config:
            now, load = time.monotonic(), self._load()
            if (wanted := scaler.decide(config, self._wanted, load, now)) != self._wanted:
                self._change = history.UPSCALE if wanted > self._wanted else history.DOWNSCALE
                self._resize(wanted)
            if not load and wanted == config.min_replicas:
                return
            await asyncio.sleep(REPORT_SECONDS / 2)


def resources_of(spec: DeploymentSpec) -> dict[str, float]:
    return spec.options.actor_options().demand.amounts()
