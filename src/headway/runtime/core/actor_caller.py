"""A client's side of actors. Calls go straight to the actor's process."""

import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any

from headway.exceptions import ActorUnavailableError, HeadwayError, RaySystemError
from headway.runtime.core.objects import ObjectTable, Ref
from headway.runtime.core.results import CANCELLED, EXPIRED
from headway.runtime.core.task_states import MAX_ENDED, error_type
from headway.runtime.loop import Timer
from headway.runtime.routing import Route
from headway.runtime.rpc import descriptors
from headway.runtime.rpc.links import Handlers, Transport
from headway.runtime.rpc.messages import STREAMING, CallOptions, pack_urgency
from headway.runtime.rpc.protocols import ACTOR_SERVER, ActorServerMessages
from headway.runtime.rpc.serialization import (
    SerializedError,
    SerializedObject,
    Value,
    needs_counting,
)
from headway.runtime.scope import Delays, Waited
from headway.scheduling.routing.affinity import PrefixHashes
from headway.scheduling.slots import CONTROL
from headway.urgency import Urgency


@dataclass(slots=True, eq=False)
class OutgoingCall:
    """An unfinished call to an actor, which this process owns. Implements `RoutedCall`."""

    id: int
    method: str
    arguments: Value
    inputs: list[Ref]
    """The refs among its arguments, whose values the call waits for."""
    returns: int
    outputs: list[Ref]
    urgency: Urgency
    retries: int
    route: Route | None
    prefix_hashes: PrefixHashes
    actor: Ref | None = None
    """None until the call's route has chosen an actor."""
    destination: Ref | None = None
    """The actor of a call that is parked in its channel."""
    options: CallOptions | None = None
    offered: bool = False
    """Whether the route has been offered the call, which happens once its inputs are ready."""
    route_state: Any = None
    arguments_ref: Ref | None = None
    """Keeps the arguments' file and nested refs alive until the call has ended."""
    refs_confirmed: bool = True
    """False until the coordinator knows the nested refs, which the actor is going to borrow."""
    cancelled: bool = False
    timer: Timer | None = None
    when_posted: Callable[[bytes], object] | None = None
    held_since: float | None = None
    delays: Delays | None = None
    """The delays of the work that made the call, if that work wants them."""
    reported: tuple[float, float, float] = (0, 0, 0)
    """When `delays` was last updated, and the call's queue and device waits by then."""

    def report(self, waited: Waited) -> None:
        """Takes the call's waits so far. A stream reports with its first item, and at its end."""
        (since, queue, device), now = self.reported, time.monotonic()
        if self.delays:
            self.delays.add(since, now, max(0, waited[0] - queue), max(0, waited[1] - device))
        self.reported = now, *waited

    @property
    def is_stream(self) -> bool:
        return self.returns == STREAMING

    @property
    def is_ready(self) -> bool:
        return self.refs_confirmed and all(ref.value is not None for ref in self.inputs)


class ActorChannel:
    """This process's calls to one actor, kept in the order in which they must start."""

    def __init__(self) -> None:
        self.server: ActorServerMessages | None = None
        """None until the actor has been located and connected to."""
        self.load: Sequence[int] = (0, 0, 0)
        self.held: dict[int, OutgoingCall] = {}  # not sent yet, in order
        self.sent: dict[int, OutgoingCall] = {}
        self.parked: dict[int, OutgoingCall] = {}
        """The calls that wait for their inputs out of order, so that later calls pass them."""
        self.unreachable_since: float | None = None
        """Set while this process cannot connect to the actor, which may still be alive."""
        self._held_priorities = Counter[float]()
        self._has_groups = False
        self._donated = 0, inf  # the calls up to this id have this priority or a better one

    def send(self, call: OutgoingCall) -> None:
        assert self.server
        self.sent[call.id] = call
        inputs: list[Any] = [ref.value for ref in call.inputs] if call.inputs else []
        id, urgency, report_waits = call.id, pack_urgency(call.urgency), call.delays is not None
        held = call.held_since and time.monotonic() - call.held_since
        method, arguments, returns = call.method, call.arguments, call.returns
        self.server.call(
            (id, method, arguments, inputs, returns, urgency, held, report_waits, call.options)
        )

    def hold(self, call: OutgoingCall) -> None:
        self.held[call.id] = call
        self._has_groups |= bool(call.options and call.options.group)
        if call.id < self._donated[0]:
            self._donated = 0, inf
        self._held_priorities[call.urgency.priority] += 1

    def unhold(self, call: OutgoingCall) -> None:
        del self.held[call.id]
        self._held_priorities[call.urgency.priority] -= 1
        if not self._held_priorities[call.urgency.priority]:
            del self._held_priorities[call.urgency.priority]

    def sendable(self) -> list[OutgoingCall]:
        """A call that is not ready holds back its group's later calls, but not better ones."""
        ready, barriers, best = [], dict[str, float](), min(self._held_priorities, default=inf)
        for call in self.held.values():
            group, priority = call.options.group if call.options else "", call.urgency.priority
            if priority >= barriers.get(group, inf):
                continue
            if call.is_ready:
                ready.append(call)
            elif priority <= best and not self._has_groups:
                break
            else:
                barriers[group] = priority
        return ready

    def donate(self, call: OutgoingCall, priority: float) -> list[Ref]:
        """Raises a call, and unless it was routed the earlier calls too. Returns their inputs."""
        if call.route:
            if self.server:
                self.server.donate(call.id, priority, False)
            raised = [call] if call.id in self.held else []
        elif call.id <= self._donated[0] and priority >= self._donated[1]:
            return []
        else:
            self._donated = call.id, priority
            if self.server:
                sent = call.id if call.id in self.sent else next(reversed(self.sent), None)
                self.server.donate(sent, priority, True)
            raised = [each for each in self.held.values() if each.id <= call.id]
        inputs = []
        for each in raised:
            if priority < each.urgency.priority:
                self._held_priorities[each.urgency.priority] -= 1
                self._held_priorities[priority] += 1
                each.urgency = replace(each.urgency, priority=priority, is_set=True)
                inputs += each.inputs
        self._held_priorities = +self._held_priorities
        return inputs


_RESTARTED = SerializedError.of(
    ActorUnavailableError("the actor died during the call; set max_task_retries to send it again")
)


class ActorCaller:
    """Sends this process's actor calls, and settles their refs. Implements `CallDispatcher`.

    An unfinished call is waiting in its route, parked or held in an `ActorChannel`, or sent. All
    methods need the loop's lock held.
    """

    def __init__(self, objects: ObjectTable, transport: Transport, peer_id: int) -> None:
        self.unfinished: dict[int, OutgoingCall] = {}
        """By the id of each of their results."""
        self.handlers: Handlers = {}
        """For what actors send back. The client sets them."""
        self.ended = deque[tuple[int, str, int, str | None]](maxlen=MAX_ENDED)
        """For `util.state`: the latest calls' ids, methods, actors and types of error."""
        self._loop = objects.loop
        self._coordinator = objects.coordinator
        self._transport = transport
        self._objects = objects
        self._peer_id = peer_id
        self._channels: dict[int, ActorChannel] = {}

    def submit(self, call: OutgoingCall, actor: Ref | None, *, in_order: bool) -> None:
        """With no `actor`, the call goes to its route, which will `dispatch` it."""
        for ref in call.outputs:
            self.unfinished[ref.id] = call
        if type(call.arguments) is SerializedObject and needs_counting(call.arguments):
            call.arguments_ref = self._objects.put(call.arguments)
            if call.arguments.refs:
                call.refs_confirmed = False
                self._coordinator.confirm_refs(call.id)
        for ref in call.inputs:
            if ref.value is None:
                self._objects.when_ready(ref, partial(self._loop.soon, self._advance, call))
        if actor and not in_order and any(ref.value is None for ref in call.inputs):
            call.destination = actor
            (self._channels.get(actor.id) or self._open(actor.id)).parked[call.id] = call
            self._start_timer(call)
        elif actor:
            self.dispatch(call, actor)
        else:
            self._offer(call)

    def dispatch(self, call: OutgoingCall, actor: Any) -> None:
        call.actor = actor
        channel = self._channels.get(actor.id) or self._open(actor.id)
        is_ready = call.offered or (call.refs_confirmed and not call.inputs)
        if channel.server and is_ready and not channel.held:
            if call.timer:
                self._stop_timer(call)
            channel.send(call)
        else:
            channel.hold(call)
            self._start_timer(call)
            self._flush(channel)

    def reject(self, call: OutgoingCall, error: HeadwayError) -> None:
        _report_hold(call)
        self._finish(call, [SerializedError.of(error)] * len(call.outputs))

    def expire(self, call: OutgoingCall) -> None:
        if call.actor and self._channels[call.actor.id].sent.pop(call.id, None):
            if server := self.actor_of(call):
                server.cancel(call.id, True)
            self._finish(call, [EXPIRED] * len(call.outputs))

    def ping(self, call: Any) -> None:
        if server := self.actor_of(self.unfinished.get(call.id)):
            server.ping(call.id)

    def listen(self, call: Any, receiver: Callable[[bytes], object]) -> None:
        if unfinished := self.unfinished.get(call.id):
            unfinished.when_posted = receiver

    def post(self, call: Any, payload: bytes) -> None:
        if server := self.actor_of(self.unfinished.get(call.id)):
            server.post(call.id, payload)

    def on_post(self, call_id: int, payload: bytes) -> None:
        if (call := self.unfinished.get(call_id)) and call.when_posted:
            call.when_posted(payload)

    def on_undelivered(self, call_id: int) -> None:
        """Sending the call again will use up none of its retries."""
        if (call := self.unfinished.get(call_id)) and call.retries >= 0 and not call.cancelled:
            call.retries += 1

    def load(self, actor: Any) -> Sequence[int]:
        return (self._channels.get(actor.id) or self._open(actor.id)).load

    def cancel(self, object_id: int, recursive: bool) -> bool:
        """Returns whether the object is the result of one of this process's unfinished calls."""
        if (call := self.unfinished.get(object_id)) is None:
            return False
        call.retries, call.cancelled = 0, True
        if call.actor is None or call.id in self._channels[call.actor.id].held:
            self._drop(call, CANCELLED)
        elif server := self.actor_of(call):
            server.cancel(call.id, recursive)
        return True

    def actor_of(self, call: OutgoingCall | None) -> ActorServerMessages | None:
        """Where to send a message about a call, if it has an actor that is connected."""
        return self._channels[call.actor.id].server if call and call.actor else None

    def donate(self, call: OutgoingCall, priority: float) -> list[Ref]:
        """Raises a call's priority. Returns the inputs that must be raised in turn."""
        if call.actor:
            channel = self._channels[call.actor.id]
            self._loop.soon(self._flush, channel)
            return channel.donate(call, priority)
        call.urgency = replace(call.urgency, priority=priority, is_set=True)
        if call.route and call.offered:
            call.route.reprioritize(call)
        return call.inputs

    def fail_all(self, error: SerializedError) -> None:
        for call in list(self.unfinished.values()):
            if call.id in self.unfinished:
                call.route = None
                self._finish(call, [error] * len(call.outputs))
        for channel in self._channels.values():
            channel.held.clear()
            channel.sent.clear()
            channel.parked.clear()

    def on_refs_confirmed(self, call_id: int) -> None:
        if call := self.unfinished.get(call_id):
            call.refs_confirmed = True
            self._advance(call)

    def on_reply(
        self, call_id: int, results: list[Value], forwarded: bool, waited: Waited | None
    ) -> None:
        call = self.unfinished.get(call_id)
        if call and call.actor and self._channels[call.actor.id].sent.pop(call_id, None):
            if waited:
                call.report(waited)
            self._finish(call, results, forwarded=forwarded)
        elif forwarded:
            self._coordinator.remove_refs(list(range(call_id, call_id + len(results))))

    def on_actor_located(self, actor_id: int, address: str) -> None:
        """Calls that are still in flight were lost in a restart, and are retried or fail."""
        if (channel := self._channels.get(actor_id)) is None:
            return
        lost, later = list(channel.sent.values()), list(channel.held.values())
        channel.sent.clear()
        for call in later:
            channel.unhold(call)
        for call in sorted(lost + later, key=lambda call: call.id):
            channel.hold(call)
        for call in lost:
            if call.retries:
                call.retries -= 1
            else:
                self._drop(call, _RESTARTED)

        def relocate() -> None:
            channel.server = None
            self._coordinator.locate_actor(actor_id, address)

        try:
            link, channel.load = self._transport.connect(actor_id, address, self.handlers, relocate)
        except (ConnectionError, FileNotFoundError):
            relocate()
        except OSError as error:
            self._connect_later(actor_id, channel, error)
        else:
            channel.unreachable_since = None
            channel.server = ACTOR_SERVER.stub(link.send)
            channel.server.register_caller(self._peer_id)
            self._flush(channel)

    def on_actor_died(
        self, actor_id: int, error: SerializedError, started: frozenset[int] | None
    ) -> None:
        """If it is not known which calls had `started`, all that were sent may have."""
        if (channel := self._channels.pop(actor_id, None)) is None:
            return
        started = frozenset(channel.sent) if started is None else started
        calls = [*channel.sent.values(), *channel.held.values(), *channel.parked.values()]
        channel.held.clear()
        for call in calls:
            if call.route and not call.cancelled:
                call.actor = None
                self._start_timer(call)
                call.route.lost(call, started=call.id in started)
            else:
                self._finish(call, [CANCELLED if call.route else error] * len(call.outputs))

    def _open(self, actor_id: int) -> ActorChannel:
        channel = self._channels[actor_id] = ActorChannel()
        self._coordinator.locate_actor(actor_id, None)
        return channel

    def _connect_later(self, actor_id: int, channel: ActorChannel, error: OSError) -> None:
        """Control calls never time out, because their failure is taken for the actor's death."""
        now = time.monotonic()
        channel.unreachable_since = channel.unreachable_since or now
        if now - channel.unreachable_since >= descriptors.PATIENCE_SECONDS:
            channel.unreachable_since = None
            failure = SerializedError.of(
                descriptors.out_of_descriptors("connect to an actor")
                if descriptors.is_shortage(error)
                else RaySystemError(f"an actor cannot be reached: {error.strerror}")
            )
            for call in list(channel.held.values()):
                if call.id in channel.held and call.urgency.priority != CONTROL:
                    self._drop(call, failure)
        retry = partial(self._coordinator.locate_actor, actor_id, None)
        self._loop.at(now + descriptors.RETRY_SECONDS, retry)

    def _advance(self, call: OutgoingCall) -> None:
        """Moves a call on, after one of its inputs or its `refs_confirmed` has arrived."""
        if call.id not in self.unfinished:
            return
        if call.actor:
            self._flush(self._channels[call.actor.id])
        elif call.destination:
            if error := _first_error(call):
                self._drop(call, error)
            elif call.is_ready:
                del self._channels[call.destination.id].parked[call.id]
                self.dispatch(call, call.destination)
        elif not call.offered:
            self._offer(call)

    def _offer(self, call: OutgoingCall) -> None:
        assert call.route
        is_ready = call.refs_confirmed
        for ref in call.inputs:
            if type(ref.value) is SerializedError:
                self._drop(call, ref.value)
                return
            is_ready = is_ready and ref.value is not None
        if is_ready:
            call.offered = True
            if call.delays:
                call.reported = time.monotonic(), 0, 0
            call.route.offer(call)
        elif call.route_state is None:
            call.route.expect(call)
        if call.actor is None and call.id in self.unfinished:
            self._start_timer(call)

    def _flush(self, channel: ActorChannel) -> None:
        if not (channel.server and channel.held):
            return
        for call in channel.sendable():
            if call.id not in channel.held:
                continue  # dropping an earlier call made the route send this one
            if error := _first_error(call):
                self._drop(call, error)
            else:
                channel.unhold(call)
                self._stop_timer(call)
                channel.send(call)

    def _start_timer(self, call: OutgoingCall) -> None:
        if call.urgency.deadline is not None and not call.timer:
            call.timer = self._loop.at(call.urgency.deadline, partial(self._drop, call, EXPIRED))

    def _stop_timer(self, call: OutgoingCall) -> None:
        if call.timer:
            self._loop.cancel(call.timer)
            call.timer = None

    def _drop(self, call: OutgoingCall, error: SerializedError) -> None:
        """Ends a call that has not been sent."""
        if call.actor:
            channel = self._channels[call.actor.id]
            channel.unhold(call)
            self._loop.soon(self._flush, channel)
        elif call.destination:
            del self._channels[call.destination.id].parked[call.id]
        elif call.route and call.route_state is not None:
            call.route.withdraw(call)
        _report_hold(call)
        self._finish(call, [error] * len(call.outputs))

    def _finish(self, call: OutgoingCall, results: list[Value], *, forwarded: bool = False) -> None:
        if call.timer:
            self._stop_timer(call)
        for ref, value in zip(call.outputs, results, strict=True):
            del self.unfinished[ref.id]
            if ref.shared:  # the ref was exported before it had a value
                if forwarded:  # which counted a second reference
                    self._coordinator.remove_refs([ref.id])
                else:
                    self._coordinator.fulfil_object(ref.id, value)
            elif forwarded:
                self._objects.adopt(ref)
            self._objects.settle(ref, value)
        if call.route and call.actor:
            call.route.ended(call)
        elif call.actor and call.urgency.priority != CONTROL:
            self.ended.append((call.id, call.method, call.actor.id, error_type(results[0])))


def _report_hold(call: OutgoingCall) -> None:
    """Reports the time in the router's queue of a call that no actor will answer."""
    if call.delays and call.held_since:
        call.report((time.monotonic() - call.held_since, 0))


def _first_error(call: OutgoingCall) -> SerializedError | None:
    return next((ref.value for ref in call.inputs if type(ref.value) is SerializedError), None)
