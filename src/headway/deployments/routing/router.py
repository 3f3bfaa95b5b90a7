"""Routes one process's calls to one deployment's replicas."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from headway.deployments.control.protocol import ControllerProtocol
from headway.deployments.control.system_actors import call_control
from headway.deployments.routing.model_watch import ModelWatch
from headway.deployments.specs import DeploymentKey, DeploymentTarget
from headway.exceptions import (
    DeploymentUnavailableError,
    HeadwayError,
    Overloaded,
    ReplicaDiedError,
)
from headway.runtime.backend import RuntimeBackend
from headway.runtime.loop import Timer
from headway.runtime.refs import ObjectRef
from headway.runtime.routing import MULTIPLEXED, RoutedCall
from headway.scheduling.routing.balancing import HOLDER_SECONDS, Balancer, PendingCall
from headway.telemetry.stats import RequestOutcome, StatsSnapshot, StatsTable

REPORT_SECONDS = 0.2
"""How often a router reports its load, for autoscaling and draining."""
BACKLOG_REPORT_SECONDS = 0.5
OVERDUE_SECONDS = 0.5
"""How long past a call's deadline a deployment with its own queue may take to fail the call. After
that its replica may be frozen, so the router fails the call."""
_EXPECTED = object()
"""The state of a call that is still waiting for its inputs."""


@dataclass(slots=True, eq=False)
class _RouterCall(PendingCall):
    deaths: int = 0
    """How many replicas have died while running the call."""
    overdue: Timer | None = None


class Router:
    """Sends each call to the replica that `Balancer` picks, or holds it until one has room.

    The runtime calls it as a `Route`, from `offer` to `ended`, always under the loop's lock.
    """

    def __init__(
        self,
        backend: RuntimeBackend,
        key: DeploymentKey,
        controller: Callable[[], ObjectRef | None],
        refresh: Callable[[], None],
        queue_limit: int | None,
    ) -> None:
        self._key = key
        self._loop = backend.loop
        self._calls = backend.calls
        self._controller = controller
        self._refresh = refresh
        self._queue_limit = queue_limit
        self._target: DeploymentTarget | None = None
        self._replicas: dict[int, ObjectRef] = {}
        self._dead: set[int] = set()  # of those that the controller still lists
        self._balancer = Balancer[int](self._load)
        self._models: ModelWatch | None = None  # made for the first call that names a model
        self._holder_timer: Timer | None = None
        self._id = secrets.token_hex(8)
        self._backlog_stats = StatsTable()
        self._backlog_timer: Timer | None = None
        self._reported_held_calls = False
        self._expected = 0  # calls that are waiting for their inputs
        self._reporting = False
        self._was_called = False  # since the last report

    @property
    def has_several_replicas(self) -> bool:
        return len(self._replicas) > 1  # safe without the lock

    @property
    def has_urgent_calls(self) -> bool:
        """Whether any interactive or normal call is at a replica."""
        return any(any(replica.sent[:-1]) for replica in self._balancer.replicas.values())

    def update(self, target: DeploymentTarget | None, *, is_fresh: bool) -> None:
        """Only a table that `is_fresh` can show that the deployment does not exist."""
        was_known, self._target = self._target is not None, target
        listed = target.replicas if target else {}
        self._dead &= listed.keys()
        self._replicas = {id: ref for id, ref in listed.items() if id not in self._dead}
        self._balancer.set_replicas(self._replicas)
        if self._models:
            self._models.follow(self._replicas)
        if target:
            self._balancer.window = target.max_ongoing_requests
            self._send_held()
            if self._balancer.held or self._expected:
                self._record_demand(target)
        if (is_fresh or was_known or target) and (error := self._unavailable_error()):
            for pending in self._balancer.held_calls():
                self._reject(pending, error)

    def expect(self, call: RoutedCall) -> None:
        call.route_state = _EXPECTED
        self._expected += 1

    def offer(self, call: RoutedCall) -> None:
        if call.route_state is _EXPECTED:
            self._expected -= 1
        elif self._target and self._target.closing:
            self._record_dropped(call, "failed")
            self._calls.reject(call, self._missing_error())
            return
        pending = call.route_state = _RouterCall(None, call.urgency, None, call)
        if call.prefix_hashes and call.method.endswith(MULTIPLEXED):
            (pending.model,) = call.prefix_hashes
            self._watch_models()
        else:
            pending.prefix_hashes = call.prefix_hashes
        self._enqueue(pending)
        if self._balancer.held and (target := self._target):
            limit = target.max_queued or self._queue_limit
            if limit and self._balancer.held > limit:
                full = Overloaded("the queue is full; send the request again later")
                self._reject(self._balancer.to_shed(), full)

    def withdraw(self, call: RoutedCall) -> None:
        if call.route_state is _EXPECTED:
            self._expected -= 1
        else:
            self._balancer.remove(call.route_state, time.monotonic())
            self._record_dropped(call, "cancelled" if call.cancelled else "expired")
        call.route_state = None

    def reprioritize(self, call: RoutedCall) -> None:
        self._balancer.remove(call.route_state, time.monotonic())
        call.route_state.urgency = call.urgency
        self._enqueue(call.route_state)

    def ended(self, call: RoutedCall) -> None:
        pending, call.route_state = call.route_state, None
        if pending.overdue:
            self._loop.cancel(pending.overdue)
        self._balancer.remove(pending, time.monotonic())
        if self._balancer.held:
            self._send_held(pending)

    def lost(self, call: RoutedCall, *, started: bool) -> None:
        pending = call.route_state
        self._loop.cancel(pending.overdue)
        pending.overdue = None
        if (id := pending.replica.id) in self._replicas:
            self._dead.add(id)
            del self._replicas[id]
            self._balancer.set_replicas(self._replicas)
        pending.deaths += started
        if started:  # the lost attempt must not count as time in the queue
            call.held_since = None
        # Only its reader knows how far a stream had come, so only the reader can resume it.
        attempts = self._target.traits.max_attempts if self._target and not call.is_stream else 1
        if started and pending.deaths >= attempts:
            died = f"a replica of {self._key.deployment} died during the call"
            self._reject(pending, ReplicaDiedError(died))
        else:
            self.reprioritize(call)

    def report_backlog(self) -> None:
        """Tells the controller of the calls that are held here or were dropped, if any.

        No replica knows of them, and the controller cannot call a router to ask.
        """
        self._loop.cancel(self._backlog_timer)
        self._backlog_timer = None
        stats = StatsSnapshot(self._backlog_stats.increments())
        for (tenant, priority), depth in self._balancer.depths().items():
            stats.queued[self._backlog_stats.labels(tenant, priority)] += depth
        has_news = stats.increments or stats.queued or self._reported_held_calls
        if has_news and (controller := self._controller()):
            call_control(controller, ControllerProtocol.record_backlog, self._key, self._id, stats)
        self._reported_held_calls = bool(stats.queued)
        if stats.queued:
            self._report_backlog_soon()

    def _enqueue(self, pending: PendingCall) -> None:
        target = self._target
        if self._balancer.add(pending, time.monotonic()):
            self._send(pending)
        elif target is None:
            self._record_held(pending.item)
            self._refresh()
        elif error := self._unavailable_error():
            self._reject(pending, error)
        else:
            self._record_held(pending.item)
            self._send_held(pending)  # it may be more urgent than the calls that are ahead of it
        if target and target.autoscaled:
            self._record_demand(target)

    def _send_held(self, like: PendingCall | None = None) -> None:
        for pending in list(self._balancer.release(time.monotonic(), like)):
            self._send(pending)
        if self._models and self._balancer.held and not self._holder_timer:
            when = time.monotonic() + HOLDER_SECONDS / 4
            self._holder_timer = self._loop.at(when, self._send_overdue)

    def _send_overdue(self) -> None:
        """No event marks the end of a call's wait for the replica that has its model."""
        self._holder_timer = None
        self._send_held()

    def _watch_models(self) -> None:
        if self._models is None:
            self._models = ModelWatch(self._balancer.models, self._send_held)
            self._models.follow(self._replicas)

    def _send(self, pending: Any) -> None:
        deadline = pending.urgency.deadline
        if deadline is not None and self._target and self._target.traits.has_own_queue:
            expire = partial(self._calls.expire, pending.item)
            pending.overdue = self._loop.at(deadline + OVERDUE_SECONDS, expire)
        self._calls.dispatch(pending.item, self._replicas[pending.replica.id])

    def _reject(self, pending: PendingCall, error: HeadwayError) -> None:
        call = pending.item
        call.route_state = None
        self._balancer.remove(pending, time.monotonic())
        self._record_dropped(call, "shed" if isinstance(error, Overloaded) else "failed")
        self._calls.reject(call, error)

    def _unavailable_error(self) -> HeadwayError | None:
        if self._target is None:
            return self._missing_error()
        if self._target.problem and not self._replicas:
            name, problem = self._key.deployment, self._target.problem
            return DeploymentUnavailableError(f"{name} has no replica: {problem}")
        return None

    def _missing_error(self) -> HeadwayError:
        app, name, _ = self._key
        return DeploymentUnavailableError(f"the app {app!r} has no deployment {name} running")

    def _load(self, id: int) -> Sequence[int]:
        return self._calls.load(self._replicas[id])

    def _record_demand(self, target: DeploymentTarget) -> None:
        self._was_called = True
        if (target.autoscaled or target.closing) and not self._reporting:
            self._report_load()

    def _record_held(self, call: RoutedCall) -> None:
        call.held_since = call.held_since or time.monotonic()
        self._report_backlog_soon()

    def _record_dropped(self, call: RoutedCall, outcome: RequestOutcome) -> None:
        row = self._backlog_stats.row(call.urgency.tenant, call.urgency.priority)
        row.outcomes[outcome] += 1
        if call.held_since:
            row.queue_wait.observe(time.monotonic() - call.held_since)
        self._report_backlog_soon()

    def _report_backlog_soon(self) -> None:
        if self._backlog_timer is None:
            when = time.monotonic() + BACKLOG_REPORT_SECONDS
            self._backlog_timer = self._loop.at(when, self.report_backlog)

    def _report_load(self) -> None:
        """Repeats while there is load. A call that ended between two reports counts as 0.01."""
        if self._target and self._target.closing:  # replicas drain the calls they have
            load: float = self._balancer.held + self._expected
        else:
            load = max(self._balancer.unfinished, 0.01 * self._was_called)
        if controller := self._controller():
            call_control(controller, ControllerProtocol.record_load, self._key, self._id, load)
        self._was_called, self._reporting = False, load > 0
        if self._reporting:
            self._loop.at(time.monotonic() + REPORT_SECONDS, self._report_load)
