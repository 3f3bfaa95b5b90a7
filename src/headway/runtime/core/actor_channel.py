"""One process's calls to one actor."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any

from headway.runtime.core.objects import Ref
from headway.runtime.core.values import Value
from headway.runtime.delays import Delays, Waited
from headway.runtime.loop import Timer
from headway.runtime.routing import Route
from headway.runtime.rpc.links import Link
from headway.runtime.rpc.messages import STREAMING, pack_urgency
from headway.scheduling.routing.affinity import PrefixHashes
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
        self.connection: Link | None = None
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
