"""A client's side of actors: calls go straight to the actor's process."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from math import inf

from headway.exceptions import ActorUnavailableError, DeadlineExceeded, TaskCancelledError
from headway.runtime.embedded import values
from headway.runtime.embedded.loop import Loop, Timer
from headway.runtime.embedded.messages import pack_urgency
from headway.runtime.embedded.objects import ObjectTable, Ref
from headway.runtime.embedded.values import Error, Parcel, Value
from headway.runtime.embedded.wire import Connection, Handlers, Link, connect
from headway.urgency import Urgency

CANCELLED = Error.of(TaskCancelledError("the work was cancelled"))
EXPIRED = Error.of(DeadlineExceeded("the deadline passed before the work started"))
_RESTARTED = Error.of(
    ActorUnavailableError("the actor died during the call; set max_task_retries to send it again")
)


@dataclass(slots=True, eq=False)
class OutgoingCall:
    actor: Ref
    method: str
    arguments: Value
    inputs: list[Ref]
    returns: int
    outputs: list[Ref]
    urgency: Urgency
    retries: int
    keeps: Ref | None = None
    """Owns the arguments' file and refs until the call has ended."""
    cleared: bool = True
    """False until the hub is known to have heard of the refs in its arguments."""
    timer: Timer | None = None

    @property
    def id(self) -> int:
        return self.outputs[0].id


class Channel:
    """This process's calls to one actor."""

    def __init__(self) -> None:
        self.connection: Connection | None = None
        self.held: dict[int, OutgoingCall] = {}  # not sent yet, in order
        self.held_priorities = Counter[float]()
        self.sent: dict[int, OutgoingCall] = {}

    def hold(self, call: OutgoingCall) -> None:
        self.held[call.id] = call
        self.held_priorities[call.urgency.priority] += 1

    def unhold(self, call: OutgoingCall) -> None:
        del self.held[call.id]
        self.held_priorities[call.urgency.priority] -= 1
        if not self.held_priorities[call.urgency.priority]:
            del self.held_priorities[call.urgency.priority]

    def sendable(self) -> list[OutgoingCall]:
        """A call whose inputs are not ready holds back later calls, but not better ones."""
        ready, barrier, best = [], inf, min(self.held_priorities, default=inf)
        for call in self.held.values():
            if call.urgency.priority >= barrier:
                continue
            if call.cleared and all(ref.value is not None for ref in call.inputs):
                ready.append(call)
            elif (barrier := call.urgency.priority) <= best:
                break
        return ready


class Calls:
    """All methods need the loop's lock held."""

    def __init__(
        self,
        loop: Loop,
        hub: Link,
        objects: ObjectTable,
        peer_id: int,
        handlers: Handlers,
    ) -> None:
        self.unfinished: dict[int, OutgoingCall] = {}
        """By each of their outputs."""
        self._loop = loop
        self._hub = hub
        self._objects = objects
        self._peer_id = peer_id
        self._handlers = handlers
        self._channels: dict[int, Channel] = {}

    def submit(self, call: OutgoingCall) -> None:
        for ref in call.outputs:
            self.unfinished[ref.id] = call
        actor_id = call.actor.id
        channel = self._channels.get(actor_id)
        if channel is None:
            channel = self._channels[actor_id] = Channel()
            self._hub.send("locate", actor_id, None)
        if type(call.arguments) is Parcel and values.needs_owner(call.arguments):
            call.keeps = self._objects.put(call.arguments)
            if values.refs_in(call.arguments):
                call.cleared = False
                self._hub.send("echo", "cleared", call.id)
        if channel.connection and not channel.held and call.cleared and not call.inputs:
            self._send(channel, channel.connection, call)
            return

        channel.hold(call)
        if call.urgency.deadline is not None:
            call.timer = self._loop.at(call.urgency.deadline, partial(self._drop, call, EXPIRED))
        for ref in call.inputs:
            self._objects.when_ready(ref, partial(self._loop.soon, self._flush, channel))
        self._flush(channel)

    def cancel(self, call: OutgoingCall) -> None:
        channel = self._channels[call.actor.id]
        call.retries = 0
        if call.id in channel.held:
            self._drop(call, CANCELLED)
        elif channel.connection:
            channel.connection.send("cancel", call.id)

    def donate(self, call: OutgoingCall, priority: float) -> list[Ref]:
        """Lifts a call and this process's earlier ones. Returns the inputs that they wait for."""
        channel, inputs = self._channels[call.actor.id], []
        for earlier in channel.held.values():
            if earlier.id > call.id:
                break
            if priority < earlier.urgency.priority:
                channel.held_priorities[earlier.urgency.priority] -= 1
                channel.held_priorities[priority] += 1
                earlier.urgency = replace(earlier.urgency, priority=priority, is_set=True)
                inputs += earlier.inputs
        channel.held_priorities = +channel.held_priorities
        if channel.connection:
            sent = call.id if call.id in channel.sent else next(reversed(channel.sent), None)
            channel.connection.send("donate", sent, priority)
        self._loop.soon(self._flush, channel)
        return inputs

    def fail_all(self, error: Error) -> None:
        for actor_id in list(self._channels):
            self.on_actor_dead(actor_id, error)

    def on_cleared(self, call_id: int) -> None:
        if call := self.unfinished.get(call_id):
            call.cleared = True
            self._flush(self._channels[call.actor.id])

    def on_reply(self, call_id: int, results: list[Value], shared: bool = False) -> None:
        """With `shared`, the reply came by way of the hub, which now holds it for this process."""
        call = self.unfinished.get(call_id)
        if call and self._channels[call.actor.id].sent.pop(call_id, None):
            self._finish(call, results, shared=shared)
        elif shared:
            self._hub.send("release", *range(call_id, call_id + len(results)))

    def on_actor_at(self, actor_id: int, address: str) -> None:
        channel = self._channels[actor_id]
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
            channel.connection = Connection(self._loop, connect(address), self._handlers, relocate)
        except OSError:
            relocate()
            return
        channel.connection.send("hello", self._peer_id)
        self._flush(channel)

    def on_actor_dead(self, actor_id: int, error: Error) -> None:
        channel = self._channels.pop(actor_id)
        for call in [*channel.sent.values(), *channel.held.values()]:
            self._finish(call, [error] * len(call.outputs))
        channel.held.clear()
        if channel.connection:
            channel.connection.close()

    def _flush(self, channel: Channel) -> None:
        if not (channel.connection and channel.held):
            return
        for call in channel.sendable():
            if error := next((r.value for r in call.inputs if isinstance(r.value, Error)), None):
                self._drop(call, error)
            else:
                channel.unhold(call)
                self._loop.cancel(call.timer)
                self._send(channel, channel.connection, call)

    def _send(self, channel: Channel, connection: Connection, call: OutgoingCall) -> None:
        channel.sent[call.id] = call
        inputs = [ref.value for ref in call.inputs] if call.inputs else []
        urgency = pack_urgency(call.urgency)
        connection.send("call", call.id, call.method, call.arguments, inputs, call.returns, urgency)

    def _drop(self, call: OutgoingCall, error: Error) -> None:
        channel = self._channels[call.actor.id]
        channel.unhold(call)
        self._finish(call, [error] * len(call.outputs))
        self._loop.soon(self._flush, channel)

    def _finish(self, call: OutgoingCall, results: list[Value], *, shared: bool = False) -> None:
        if call.timer:
            self._loop.cancel(call.timer)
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
