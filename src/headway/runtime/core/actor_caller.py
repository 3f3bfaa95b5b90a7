"""A client's side of actors: calls go straight to the actor's process."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any

from headway.exceptions import ActorUnavailableError, HeadwayError, RaySystemError
from headway.runtime.core.objects import ObjectTable, Ref
from headway.runtime.core.results import CANCELLED, EXPIRED
from headway.runtime.loop import Loop, Timer
from headway.runtime.routing import Route
from headway.runtime.rpc import serialization
from headway.runtime.rpc.descriptors import (
    PATIENCE_SECONDS,
    RETRY_SECONDS,
    is_shortage,
    out_of_descriptors,
)
from headway.runtime.rpc.links import Handlers, MessageLink, Transport
from headway.runtime.rpc.messages import STREAMING, pack_urgency
from headway.runtime.rpc.serialization import SerializedError, SerializedObject, Value
from headway.runtime.scope import Delays, Waited
from headway.scheduling.routing.affinity import PrefixHashes
from headway.scheduling.slots import CONTROL
from headway.urgency import Urgency


@dataclass(slots=True, eq=False)
class OutgoingCall:
    id: int
    method: str
    arguments: Value
    inputs: list[Ref]
    returns: int
    outputs: list[Ref]
    urgency: Urgency
    retries: int
    route: Route | None
    prefix_hashes: PrefixHashes
    actor: Ref | None = None
    """None while it waits for its route to choose."""
    offered: bool = False
    """Whether its route has been offered it, which is once its inputs are ready."""
    ticket: Any = None
    keeps: Ref | None = None
    """Owns the arguments' file and refs until the call has ended."""
    cleared: bool = True
    """False until the hub is known to have heard of the refs in its arguments."""
    cancelled: bool = False
    timer: Timer | None = None
    when_posted: Callable[[bytes], object] | None = None
    held_since: float | None = None
    delays: Delays | None = None
    """Those of the work that made it, if that wants to know how long it waits."""
    counted: tuple[float, float, float] = (0, 0, 0)
    """Until when `delays` has been told of it, and its two waits by then."""

    def report(self, waited: Waited) -> None:
        """Takes its waits so far. A stream's come with its first item, and again at its end."""
        (since, queue, device), now = self.counted, time.monotonic()
        if self.delays:
            self.delays.add(since, now, max(0, waited[0] - queue), max(0, waited[1] - device))
        self.counted = now, *waited

    @property
    def is_stream(self) -> bool:
        return self.returns == STREAMING

    @property
    def is_ready(self) -> bool:
        return self.cleared and all(ref.value is not None for ref in self.inputs)


class ActorChannel:
    def __init__(self) -> None:
        self.connection: MessageLink | None = None
        self.load: Sequence[int] = (0, 0, 0)
        self.held: dict[int, OutgoingCall] = {}  # not sent yet, in order
        self.sent: dict[int, OutgoingCall] = {}
        self.unreachable_since: float | None = None
        """While this process cannot connect, though the actor may be alive."""
        self._held_priorities = Counter[float]()
        self._lifted = 0, inf  # the calls up to this id have this priority or a better one

    def send(self, call: OutgoingCall) -> None:
        assert self.connection
        self.sent[call.id] = call
        inputs = [ref.value for ref in call.inputs] if call.inputs else []
        self.connection.send(
            "call",
            call.id,
            call.method,
            call.arguments,
            inputs,
            call.returns,
            pack_urgency(call.urgency),
            call.held_since and time.monotonic() - call.held_since,
            call.delays is not None,
        )

    def hold(self, call: OutgoingCall) -> None:
        self.held[call.id] = call
        self._held_priorities[call.urgency.priority] += 1

    def unhold(self, call: OutgoingCall) -> None:
        del self.held[call.id]
        self._held_priorities[call.urgency.priority] -= 1
        if not self._held_priorities[call.urgency.priority]:
            del self._held_priorities[call.urgency.priority]

    def sendable(self) -> list[OutgoingCall]:
        """A call whose inputs are not ready holds back later calls, but not better ones."""
        ready, barrier, best = [], inf, min(self._held_priorities, default=inf)
        for call in self.held.values():
            if call.urgency.priority >= barrier:
                continue
            if call.is_ready:
                ready.append(call)
            elif (barrier := call.urgency.priority) <= best:
                break
        return ready

    def lift(self, call: OutgoingCall, priority: float) -> list[Ref]:
        """Lifts a call, and the earlier ones unless it was routed. Returns the inputs they need."""
        if call.route:
            if self.connection:
                self.connection.send("donate", call.id, priority, False)
            lifted = [call] if call.id in self.held else []
        elif call.id <= self._lifted[0] and priority >= self._lifted[1]:
            return []
        else:
            self._lifted = call.id, priority
            if self.connection:
                sent = call.id if call.id in self.sent else next(reversed(self.sent), None)
                self.connection.send("donate", sent, priority, True)
            lifted = [each for each in self.held.values() if each.id <= call.id]
        inputs = []
        for each in lifted:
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


class Calls:
    """Implements `Dispatch`. All methods need the loop's lock held.

    A call is with its route, or held in a channel, or sent.
    """

    def __init__(
        self,
        loop: Loop,
        hub: MessageLink,
        transport: Transport,
        objects: ObjectTable,
        peer_id: int,
        handlers: Handlers,
    ) -> None:
        self.unfinished: dict[int, OutgoingCall] = {}
        """By each of their outputs."""
        self._loop = loop
        self._hub = hub
        self._transport = transport
        self._objects = objects
        self._peer_id = peer_id
        self._handlers = handlers
        self._channels: dict[int, ActorChannel] = {}

    def submit(self, call: OutgoingCall, actor: Ref | None) -> None:
        for ref in call.outputs:
            self.unfinished[ref.id] = call
        if type(call.arguments) is SerializedObject and serialization.needs_owner(call.arguments):
            call.keeps = self._objects.put(call.arguments)
            if call.arguments.refs:
                call.cleared = False
                self._hub.send("echo", "cleared", call.id)
        for ref in call.inputs:
            if ref.value is None:
                self._objects.when_ready(ref, partial(self._loop.soon, self._advance, call))
        if actor:
            self.dispatch(call, actor)
        else:
            self._offer(call)

    def dispatch(self, call: OutgoingCall, actor: Any) -> None:
        call.actor = actor
        channel = self._channels.get(actor.id) or self._open(actor.id)
        is_ready = call.offered or (call.cleared and not call.inputs)
        if channel.connection and is_ready and not channel.held:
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
            self.tell(call, "cancel")
            self._finish(call, [EXPIRED] * len(call.outputs))

    def ping(self, call: Any) -> None:
        if unfinished := self.unfinished.get(call.id):
            self.tell(unfinished, "ping")

    def listen(self, call: Any, receiver: Callable[[bytes], object]) -> None:
        if unfinished := self.unfinished.get(call.id):
            unfinished.when_posted = receiver

    def post(self, call: Any, payload: bytes) -> None:
        if unfinished := self.unfinished.get(call.id):
            self.tell(unfinished, "post", payload)

    def on_post(self, call_id: int, payload: bytes) -> None:
        if (call := self.unfinished.get(call_id)) and call.when_posted:
            call.when_posted(payload)

    def load(self, actor: Any) -> Sequence[int]:
        return (self._channels.get(actor.id) or self._open(actor.id)).load

    def cancel(self, call: OutgoingCall, recursive: bool) -> None:
        call.retries, call.cancelled = 0, True
        if call.actor is None or call.id in self._channels[call.actor.id].held:
            self._drop(call, CANCELLED)
        else:
            self.tell(call, "cancel", recursive)

    def tell(self, call: OutgoingCall, name: str, *arguments: Any) -> None:
        """Sends the actor a message about a call, if it has been sent that call."""
        if call.actor and (connection := self._channels[call.actor.id].connection):
            connection.send(name, call.id, *arguments)

    def donate(self, call: OutgoingCall, priority: float) -> list[Ref]:
        """Returns the inputs that the lifted calls wait for."""
        if call.actor:
            channel = self._channels[call.actor.id]
            self._loop.soon(self._flush, channel)
            return channel.lift(call, priority)
        call.urgency = replace(call.urgency, priority=priority, is_set=True)
        if call.route and call.offered:
            call.route.lift(call)
        return call.inputs

    def fail_all(self, error: SerializedError) -> None:
        for call in list(self.unfinished.values()):
            if call.id in self.unfinished:
                call.route = None
                self._finish(call, [error] * len(call.outputs))
        for channel in self._channels.values():
            channel.held.clear()
            channel.sent.clear()

    def on_cleared(self, call_id: int) -> None:
        if call := self.unfinished.get(call_id):
            call.cleared = True
            self._advance(call)

    def on_reply(
        self, call_id: int, results: list[Value], shared: bool = False, waited: Waited | None = None
    ) -> None:
        """With `shared`, the reply came by way of the hub, which now holds it for this process."""
        call = self.unfinished.get(call_id)
        if call and call.actor and self._channels[call.actor.id].sent.pop(call_id, None):
            if waited:
                call.report(waited)
            self._finish(call, results, shared=shared)
        elif shared:
            self._hub.send("release", *range(call_id, call_id + len(results)))

    def on_actor_at(self, actor_id: int, address: object) -> None:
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
            channel.connection = None
            self._hub.send("locate", actor_id, address)

        try:
            channel.connection, channel.load = self._transport.connect(
                actor_id, address, self._handlers, relocate
            )
        except (ConnectionError, FileNotFoundError):
            relocate()
        except OSError as error:
            self._connect_later(actor_id, channel, error)
        else:
            channel.unreachable_since = None
            channel.connection.send("hello", self._peer_id)
            self._flush(channel)

    def on_actor_dead(
        self, actor_id: int, error: SerializedError, started: frozenset[int] | None
    ) -> None:
        """If it is not known which calls had `started`, all that were sent may have."""
        if (channel := self._channels.pop(actor_id, None)) is None:
            return
        started = frozenset(channel.sent) if started is None else started
        calls = [*channel.sent.values(), *channel.held.values()]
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
        self._hub.send("locate", actor_id, None)
        return channel

    def _connect_later(self, actor_id: int, channel: ActorChannel, error: OSError) -> None:
        """Control calls wait for as long as it takes, since their failure means a death."""
        now = time.monotonic()
        channel.unreachable_since = channel.unreachable_since or now
        if now - channel.unreachable_since >= PATIENCE_SECONDS:
            channel.unreachable_since = None
            failure = SerializedError.of(
                out_of_descriptors("connect to an actor")
                if is_shortage(error)
                else RaySystemError(f"an actor cannot be reached: {error.strerror}")
            )
            for call in list(channel.held.values()):
                if call.id in channel.held and call.urgency.priority != CONTROL:
                    self._drop(call, failure)
        self._loop.at(now + RETRY_SECONDS, partial(self._hub.send, "locate", actor_id, None))

    def _advance(self, call: OutgoingCall) -> None:
        """Something that the call was waiting for has come."""
        if call.id not in self.unfinished:
            return
        if call.actor:
            self._flush(self._channels[call.actor.id])
        elif not call.offered:
            self._offer(call)

    def _offer(self, call: OutgoingCall) -> None:
        assert call.route
        is_ready = call.cleared
        for ref in call.inputs:
            if type(ref.value) is SerializedError:
                self._drop(call, ref.value)
                return
            is_ready = is_ready and ref.value is not None
        if is_ready:
            call.offered = True
            if call.delays:
                call.counted = time.monotonic(), 0, 0
            call.route.offer(call)
        elif call.ticket is None:
            call.route.expect(call)
        if call.actor is None and call.id in self.unfinished:
            self._start_timer(call)

    def _flush(self, channel: ActorChannel) -> None:
        if not (channel.connection and channel.held):
            return
        for call in channel.sendable():
            if call.id not in channel.held:
                continue  # dropping an earlier one made its route send another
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
        elif call.route and call.ticket is not None:
            call.route.withdraw(call)
        _report_hold(call)
        self._finish(call, [error] * len(call.outputs))

    def _finish(self, call: OutgoingCall, results: list[Value], *, shared: bool = False) -> None:
        if call.timer:
            self._stop_timer(call)
        for ref, value in zip(call.outputs, results, strict=True):
            del self.unfinished[ref.id]
            if ref.shared:  # it was exported before it had a value
                if shared:
                    self._hub.send("release", ref.id)
                else:
                    self._hub.send("fulfil", ref.id, value)
            elif shared:
                self._objects.adopt(ref)
            self._objects.settle(ref, value)
        if call.route and call.actor:
            call.route.ended(call)


def _report_hold(call: OutgoingCall) -> None:
    """For a call that no actor will answer."""
    if call.delays and call.held_since:
        call.report((time.monotonic() - call.held_since, 0))


def _first_error(call: OutgoingCall) -> SerializedError | None:
    return next((ref.value for ref in call.inputs if type(ref.value) is SerializedError), None)
