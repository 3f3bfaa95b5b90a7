"""The replicas of one version of a deployment: it starts, replaces, scales and drains them."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from headway.deployments.control import supervision
from headway.deployments.control.metrics import MetricsAggregator
from headway.deployments.control.system_actors import NAMESPACE, control, find_actor, start_actor
from headway.deployments.replica.replica import Replica, ReplicaInfo
from headway.deployments.routing.router import REPORT_SECONDS
from headway.deployments.specs import DeploymentKey, DeploymentSpec, DeploymentTarget, Metadata
from headway.exceptions import DeploymentUnavailableError, HeadwayError, RayError, RayTaskError
from headway.runtime.refs import ObjectRef
from headway.runtime.session import current_backend
from headway.scheduling.routing.scaling import Autoscaler
from headway.urgency import parse_priority

logger = logging.getLogger("headway.serve")

PATIENCE = 3
"""How many starts may fail in a row before calls stop waiting for a replica."""
LONGEST_BACKOFF_SECONDS = 30
HEARING_SECONDS = {False: 0.1, True: 0.5}
"""How long callers get to hear of a change and answer, on one machine and on a cluster."""
RECONNECT_SECONDS = 2
"""How long they get to find a restarted controller."""


@dataclass(eq=False)
class _Member:
    serial: int
    home: str | None
    """The node that the replica was planned for."""
    state: Literal["starting", "ready", "unresponsive", "stopping"] = "starting"
    actor: ObjectRef | None = None
    greeting: ReplicaInfo | None = None
    life: asyncio.Task[None] = field(init=False)

    @property
    def actor_name(self) -> str:
        """By which a restarted controller finds it."""
        return f"replica-{self.serial}"


class SavedReplicaSet(NamedTuple):
    spec: DeploymentSpec
    environment: Any
    spread_as: str
    wanted: int
    metadata: Metadata | None
    in_service: bool
    members: list[tuple[int, str | None, ReplicaInfo | None, bool]]
    """Each one's serial, home and greeting, and whether it is stopping."""


class ReplicaSet:
    def __init__(
        self,
        spec: DeploymentSpec,
        environment: Any,
        serials: Iterator[int],
        census: MetricsAggregator,
        changed: Callable[[], None],
        died: Callable[[DeploymentKey, ReplicaInfo | None, str], None],
    ) -> None:
        self.spec = spec
        self._environment = environment
        self._serials = serials
        self._spread_as = f"replicas-{next(serials)}"
        self._census = census
        self._publish = changed
        self._note_death = died
        self._members: list[_Member] = []
        self._wanted = self._initial = 0
        self._closing = False
        self.metadata: Metadata | None = None
        self._in_service = False
        self._reconnected_at = 0.0  # when callers can be expected to have found this controller
        self._scaling_from_zero = False  # from when no replica is wanted until one is ready again
        self._failures = 0  # starts, in a row
        self._problem = ""  # why the last of them failed, in one line
        self._error: Exception | None = None  # the same in full, until the options change
        self._changed = asyncio.Event()
        self._reports: dict[str, tuple[float, float]] = {}  # each router's load, and its time
        self._scaling: asyncio.Task[None] | None = None

    async def start(self, predecessor: "ReplicaSet | None", *, patient: bool) -> None:
        """Waits for all replicas, or unless `patient` for one. Raises why one could not start."""
        options = self.spec.options
        self._initial = options.initial_replicas
        if predecessor and options.autoscaling_config:
            self._initial = options.autoscaling_config._clamp(predecessor._wanted)
        self._resize(max(1, self._initial))  # one at least, so that broken code is refused now
        await self._until_ready(self._wanted if patient else 1)

    def saved(self) -> SavedReplicaSet:
        members = [(m.serial, m.home, m.greeting, m.state == "stopping") for m in self._members]
        fields = self.spec, self._environment, self._spread_as, self._wanted, self.metadata
        return SavedReplicaSet(*fields, self._in_service, members)

    def recover(self, saved: SavedReplicaSet, *, is_current: bool) -> None:
        """Takes over the replicas that an earlier controller left."""
        self._spread_as, self.metadata = saved.spread_as, saved.metadata
        self._in_service = saved.in_service
        self._reconnected_at = time.monotonic() + RECONNECT_SECONDS
        wanted = self._within_options(saved.wanted)
        for serial, home, greeting, is_stopping in saved.members:
            is_kept = greeting and not is_stopping and len(self._ready()) < wanted
            member = _Member(serial, home, "ready" if is_kept else "stopping", None, greeting)
            if actor := find_actor(member.actor_name):
                member.actor = actor
                self._run(member, self._supervise(member, actor, self._adopt))
            elif greeting and not is_stopping:
                self._note_death(self.spec.key, greeting, supervision.DIED)
        self._resize(wanted if is_current else len(self._ready()))
        if is_current:
            self._follow_load()

    def keep(self) -> None:
        """Once the version is in service."""
        self._in_service = True
        self._resize(self._initial)
        self._follow_load()

    async def reconfigure(self, spec: DeploymentSpec) -> None:
        """Takes options that need no new replicas. If a replica refuses them, it raises."""
        if spec == self.spec:
            return
        self.spec, self._error = spec, None
        self._census.rename(self.serials(), spec.key)
        started = [each for each in self._members if each.greeting and each.state != "stopping"]
        actors = [member.actor for member in started if member.actor]
        try:
            await asyncio.gather(*(control(actor, "configure", spec) for actor in actors))
        except RayTaskError as error:
            raise supervision.explained(error, spec, "could not be reconfigured") from None
        except RayError:
            pass  # it has died, and its replacement will have the new options
        self._resize(self._within_options(self._wanted))
        await self._until_ready(self._wanted)
        self._follow_load()

    async def close(self) -> None:
        """Waits until no caller holds a call that only this group can take."""
        self._closing, self._reports = True, {}
        self._note_change()
        deadline = time.monotonic() + self.spec.options.graceful_shutdown_timeout_s
        if self._in_service:
            hearing = HEARING_SECONDS[current_backend().is_cluster]
            await asyncio.sleep(max(hearing, self._reconnected_at - time.monotonic()))
        while self._load() and time.monotonic() < deadline:
            await asyncio.sleep(REPORT_SECONDS / 4)

    async def drain(self) -> None:
        if self._scaling:
            self._scaling.cancel()
        self._resize(0)
        while self._members:
            await self._changed.wait()

    def report(self, router: str, load: float) -> None:
        self._reports[router] = load, time.monotonic()
        self._follow_load()

    def target(self) -> DeploymentTarget:
        options = self.spec.options
        return DeploymentTarget(
            {member.serial: member.actor for member in self._ready() if member.actor},
            nodes={m.serial: m.greeting.node for m in self._ready() if m.greeting},
            window=options.max_ongoing_requests or 0,
            max_queued=options.max_queued_requests if options.max_queued_requests > 0 else None,
            traits=self.spec.traits,
            autoscaled=options.autoscaling_config is not None,
            in_service=self._in_service and not self._closing,
            closing=self._closing,
            asleep=self._scaling_from_zero and not self._failures,
            problem=self._problem if self._failures >= PATIENCE else None,
            priority=None if options.priority is None else parse_priority(options.priority),
            metadata=self.metadata,
        )

    def serials(self) -> list[int]:
        return [member.serial for member in self._members]

    def status(self) -> dict[str, Any]:
        replicas = [
            {
                "pid": member.greeting and member.greeting.pid,
                "node": member.greeting and member.greeting.node,
                "state": member.state,
            }
            for member in self._members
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

    def _ready(self) -> list[_Member]:
        return [member for member in self._members if member.state == "ready"]

    def _within_options(self, count: int) -> int:
        scaling = self.spec.options.autoscaling_config
        return scaling._clamp(count) if scaling else self.spec.options.num_replicas

    async def _until_ready(self, count: int) -> None:
        while len(self._ready()) < min(count, self._wanted):
            if self._error:
                raise self._error
            await self._changed.wait()

    def _note_change(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
        self._publish()

    def _resize(self, wanted: int) -> None:
        self._note_change()  # first, so that new members are saved before their actors start
        self._wanted = wanted
        self._scaling_from_zero |= not wanted
        active = [member for member in self._members if member.state != "stopping"]
        for _ in range(wanted - len(active)):
            member = _Member(next(self._serials), self._vacant_home())
            self._run(member, self._live(member))
        for member in sorted(active, key=lambda member: member.state != "ready")[wanted:]:
            member.state = "stopping"
            member.life.cancel()

    def _run(self, member: _Member, life: Coroutine[Any, Any, None]) -> None:
        member.life = asyncio.create_task(life)
        member.life.add_done_callback(lambda _: self._ended(member))
        self._members.append(member)

    def _vacant_home(self) -> str | None:
        taken = Counter(member.home for member in self._members if member.state != "stopping")
        return next(iter(Counter[str | None](self.spec.traits.nodes) - taken), None)

    async def _live(self, member: _Member) -> None:
        options = replace(
            self.spec.options.actor_options(),
            name=member.actor_name,
            namespace=NAMESPACE,
            lifetime="detached",
            environment=self._environment,
            spread=(self._spread_as, self.spec.options.max_replicas_per_node),
            near=member.home,
            memory=self.spec.traits.memory,
        )
        if self._failures:
            await asyncio.sleep(min(0.1 * 2 ** min(self._failures, 20), LONGEST_BACKOFF_SECONDS))
        try:
            actor = member.actor = start_actor(Replica, (), options, self.spec.key.deployment)
        except (HeadwayError, ValueError) as error:  # such as a runtime_env that is refused
            self._note_failure(error)
            self._replace(member)
            return
        await self._supervise(member, actor, self._start)

    async def _supervise(
        self,
        member: _Member,
        actor: ObjectRef,
        begin: Callable[[_Member, ObjectRef], Awaitable[bool]],
    ) -> None:
        try:
            if await begin(member, actor):
                self._census.enrol(member.serial, self.spec.key, actor)
                fate = await supervision.watch(
                    actor, lambda: self.spec, partial(self._heard, member)
                )
                self._note_death(self.spec.key, member.greeting, fate.cause)
                if fate.can_drain:
                    self._replace(member)
                    await self._stop(member, actor)
        except asyncio.CancelledError:
            if member.greeting:
                await self._stop(member, actor)
        finally:
            self._replace(member)
            await asyncio.to_thread(current_backend().kill, actor, no_restart=True)

    async def _start(self, member: _Member, actor: ObjectRef) -> bool:
        try:
            greeting = await supervision.start(actor, spec := self.spec, member.serial)
            while spec is not self.spec:  # `reconfigure` tells only those that are ready
                await control(actor, "configure", spec := self.spec)
        except RayError as error:
            self._note_failure(supervision.explained(error, self.spec, "could not start"))
            if self._in_service:
                logger.warning("%s", self._error)
            return False
        member.state, member.greeting, self.metadata = "ready", greeting, greeting.metadata
        self._failures, self._scaling_from_zero = 0, False
        self._note_change()
        return True

    async def _adopt(self, member: _Member, actor: ObjectRef) -> bool:
        """One that was still starting has no calls to finish, so it is killed at once."""
        if member.state == "ready":
            control(actor, "configure", self.spec)  # an unfinished update may have changed it
            return True
        if member.greeting:
            await self._stop(member, actor)
        return False

    def _heard(self, member: _Member, is_answering: bool) -> None:
        """New calls avoid a replica from its first unanswered ping until it answers one."""
        if member.state == ("unresponsive" if is_answering else "ready"):
            member.state = "ready" if is_answering else "unresponsive"
            self._note_change()

    def _note_failure(self, error: Exception) -> None:
        self._failures += 1
        if isinstance(error, DeploymentUnavailableError):  # it has waited long enough
            self._failures = max(self._failures, PATIENCE)
        self._error, self._problem = error, str(error).strip().rpartition("\n")[2]

    def _replace(self, member: _Member) -> None:
        """Takes it out of service, and starts another if one is still wanted."""
        member.state = "stopping"
        self._resize(self._wanted)

    async def _stop(self, member: _Member, actor: ObjectRef) -> None:
        await supervision.stop(actor, self.spec)
        await self._census.hear_replicas([member.serial])

    def _ended(self, member: _Member) -> None:
        self._members.remove(member)
        self._census.strike_off(member.serial)
        self._note_change()

    def _load(self) -> float:
        fresh_from = time.monotonic() - 10 * REPORT_SECONDS  # a silent router is taken for dead
        self._reports = {id: each for id, each in self._reports.items() if each[1] > fresh_from}
        return sum(load for load, _ in self._reports.values())

    def _follow_load(self) -> None:
        if self._scaling is None or (self._scaling.done() and not self._scaling.cancelled()):
            self._scaling = asyncio.create_task(self._scale())

    async def _scale(self) -> None:
        """Runs until the deployment is at rest."""
        scaler = Autoscaler()
        while config := self.spec.options.autoscaling_config:
            now, load = time.monotonic(), self._load()
            if (wanted := scaler.decide(config, self._wanted, load, now)) != self._wanted:
                self._resize(wanted)
            if not load and wanted == config.min_replicas:
                return
            await asyncio.sleep(REPORT_SECONDS / 2)
