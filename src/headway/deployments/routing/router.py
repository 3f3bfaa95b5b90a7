"""One process's calls to one deployment."""

import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from headway.deployments.control.protocol import ControllerProtocol
from headway.deployments.control.system_actors import call_control
from headway.deployments.specs import DeploymentKey, DeploymentTarget
from headway.exceptions import (
    DeploymentUnavailableError,
    HeadwayError,
    Overloaded,
    ReplicaDiedError,
)
from headway.runtime.backend import RuntimeBackend
from headway.runtime.loop import Loop, Timer
from headway.runtime.refs import ObjectRef
from headway.runtime.routing import RoutedCall
from headway.scheduling.routing.balancing import Balancer, PendingCall
from headway.telemetry.stats import RequestOutcome, StatsSnapshot, StatsTable

BACKLOG_REPORT_SECONDS = 0.5


class Backlog:
    """The controller cannot call a router, so this speaks up, but only while calls are held.

    Hold the loop's lock.
    """

    def __init__(
        self,
        loop: Loop,
        depths: Callable[[], Mapping[tuple[str, float], int]],
        tell: Callable[[StatsSnapshot], None],
    ) -> None:
        """`depths` gives the held calls, by tenant and priority."""
        self._loop = loop
        self._depths = depths
        self._tell = tell
        self._sheet = StatsTable()
        self._is_ticking = False
        self._told_of_calls = False

    def held(self, call: RoutedCall) -> None:
        call.held_since = call.held_since or time.monotonic()
        self._tick_soon()

    def dropped(self, call: RoutedCall, outcome: RequestOutcome) -> None:
        row = self._sheet.row(call.urgency.tenant, call.urgency.priority)
        row.outcomes[outcome] += 1
        if call.held_since:
            row.queue_wait.observe(time.monotonic() - call.held_since)
        self._tick_soon()

    def tell(self) -> None:
        """If there is anything to tell."""
        reading = StatsSnapshot(self._sheet.increments())
        for (tenant, priority), depth in self._depths().items():
            reading.queued[self._sheet.labels(tenant, priority)] += depth
        if reading.increments or reading.queued or self._told_of_calls:
            self._tell(reading)
        self._told_of_calls = bool(reading.queued)
        if reading.queued:
            self._tick_soon()

    def _tick_soon(self) -> None:
        if not self._is_ticking:
            self._is_ticking = True
            self._loop.at(time.monotonic() + BACKLOG_REPORT_SECONDS, self._tick)

    def _tick(self) -> None:
        self._is_ticking = False
        self.tell()


REPORT_SECONDS = 0.2
OVERDUE_SECONDS = 0.5
"""How long past a call's deadline a deployment with its own queue may take to fail the call. After
that its replica may be frozen, so the router fails the call."""
_EXPECTED = object()


@dataclass(slots=True, eq=False)
class _Ticket(PendingCall):
    deaths: int = 0
    overdue: Timer | None = None


class Router:
    """Implements `Route`, so all of it runs under the loop's lock."""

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
        self._id = secrets.token_hex(8)
        self.backlog = Backlog(self._loop, self._balancer.depths, self._report_backlog)
        self._expected = 0  # calls that are waiting for their inputs
        self._reporting = False
        self._was_called = False  # since the last report

    @property
    def has_choice(self) -> bool:
        """It needs no lock."""
        return len(self._replicas) > 1

    @property
    def has_urgent_calls(self) -> bool:
        """Of the classes above bulk."""
        return any(any(replica.sent[:-1]) for replica in self._balancer.replicas.values())

    def update(self, target: DeploymentTarget | None, *, is_fresh: bool) -> None:
        """Only a table that `is_fresh` can show that the deployment does not exist."""
        was_known, self._target = self._target is not None, target
        listed = target.replicas if target else {}
        self._dead &= listed.keys()
        self._replicas = {id: ref for id, ref in listed.items() if id not in self._dead}
        self._balancer.set_replicas(self._replicas)
        if target:
            self._balancer.window = target.window
            self._release()
            if self._balancer.held or self._expected:
                self._note_demand(target)
        if (is_fresh or was_known or target) and (error := self._refusal()):
            for ticket in self._balancer.held_calls():
                self._reject(ticket, error)

    def expect(self, call: RoutedCall) -> None:
        call.ticket = _EXPECTED
        self._expected += 1

    def offer(self, call: RoutedCall) -> None:
        if call.ticket is _EXPECTED:
            self._expected -= 1
        elif self._target and self._target.closing:
            self.backlog.dropped(call, "failed")
            self._calls.reject(call, self._missing())
            return
        ticket = call.ticket = _Ticket(None, call.urgency, None, call)
        ticket.prefix_hashes = call.prefix_hashes
        self._enter(ticket)
        if self._balancer.held and (target := self._target):
            limit = target.max_queued or self._queue_limit
            if limit and self._balancer.held > limit:
                full = Overloaded("the queue is full; send the request again later")
                self._reject(self._balancer.to_shed(), full)

    def withdraw(self, call: RoutedCall) -> None:
        if call.ticket is _EXPECTED:
            self._expected -= 1
        else:
            self._balancer.remove(call.ticket, time.monotonic())
            self.backlog.dropped(call, "cancelled" if call.cancelled else "expired")
        call.ticket = None

    def reprioritize(self, call: RoutedCall) -> None:
        self._balancer.remove(call.ticket, time.monotonic())
        call.ticket.urgency = call.urgency
        self._enter(call.ticket)

    def ended(self, call: RoutedCall) -> None:
        ticket, call.ticket = call.ticket, None
        if ticket.overdue:
            self._loop.cancel(ticket.overdue)
        self._balancer.remove(ticket, time.monotonic())
        if self._balancer.held:
            self._release(ticket)

    def lost(self, call: RoutedCall, *, started: bool) -> None:
        ticket = call.ticket
        if ticket.overdue:
            self._loop.cancel(ticket.overdue)
            ticket.overdue = None
        if (id := ticket.replica.id) in self._replicas:
            self._dead.add(id)
            del self._replicas[id]
            self._balancer.set_replicas(self._replicas)
        ticket.deaths += started
        if started:  # or the lost attempt would count as time in the queue
            call.held_since = None
        # Only its reader knows how far a stream had come, so only the reader can resume it.
        attempts = self._target.traits.max_attempts if self._target and not call.is_stream else 1
        if started and ticket.deaths >= attempts:
            died = f"a replica of {self._key.deployment} died during the call"
            self._reject(ticket, ReplicaDiedError(died))
        else:
            self.reprioritize(call)

    def _enter(self, ticket: PendingCall) -> None:
        target = self._target
        if self._balancer.add(ticket, time.monotonic()):
            self._send(ticket)
        elif target is None:
            self.backlog.held(ticket.item)
            self._refresh()
        elif error := self._refusal():
            self._reject(ticket, error)
        else:
            self.backlog.held(ticket.item)
            self._release(ticket)  # it may be better than those that hold it up
        if target and target.autoscaled:
            self._note_demand(target)

    def _release(self, like: PendingCall | None = None) -> None:
        for ticket in list(self._balancer.release(time.monotonic(), like)):
            self._send(ticket)

    def _send(self, ticket: Any) -> None:
        deadline = ticket.urgency.deadline
        if deadline is not None and self._target and self._target.traits.has_own_queue:
            expire = partial(self._calls.expire, ticket.item)
            ticket.overdue = self._loop.at(deadline + OVERDUE_SECONDS, expire)
        self._calls.dispatch(ticket.item, self._replicas[ticket.replica.id])

    def _reject(self, ticket: PendingCall, error: HeadwayError) -> None:
        call = ticket.item
        call.ticket = None
        self._balancer.remove(ticket, time.monotonic())
        self.backlog.dropped(call, "shed" if isinstance(error, Overloaded) else "failed")
        self._calls.reject(call, error)

    def _refusal(self) -> HeadwayError | None:
        if self._target is None:
            return self._missing()
        if self._target.problem and not self._replicas:
            name, problem = self._key.deployment, self._target.problem
            return DeploymentUnavailableError(f"{name} has no replica: {problem}")
        return None

    def _missing(self) -> HeadwayError:
        app, name, _ = self._key
        return DeploymentUnavailableError(f"the app {app!r} has no deployment {name} running")

    def _load(self, id: int) -> Sequence[int]:
        return self._calls.load(self._replicas[id])

    def _note_demand(self, target: DeploymentTarget) -> None:
        self._was_called = True
        if (target.autoscaled or target.closing) and not self._reporting:
            self._report()

    def _report_backlog(self, stats: StatsSnapshot) -> None:
        if controller := self._controller():
            call_control(controller, ControllerProtocol.record_backlog, self._key, self._id, stats)

    def _report(self) -> None:
        """Goes on while there are calls. One that came and went unseen counts for a little."""
        if self._target and self._target.closing:  # its replicas can see to the rest
            load: float = self._balancer.held + self._expected
        else:
            load = max(self._balancer.unfinished, 0.01 * self._was_called)
        if controller := self._controller():
            call_control(controller, ControllerProtocol.record_load, self._key, self._id, load)
        self._was_called, self._reporting = False, load > 0
        if self._reporting:
            self._loop.at(time.monotonic() + REPORT_SECONDS, self._report)
