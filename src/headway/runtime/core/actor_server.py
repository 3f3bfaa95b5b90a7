"""An actor's side of its connections: calls come in, and replies go out."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import inf

from headway.exceptions import DeadlineExceeded, InvalidRequest
from headway.runtime.core.batch_pool import BatchFunction
from headway.runtime.core.client import CoreClient
from headway.runtime.core.objects import unpack_arguments
from headway.runtime.core.results import CANCELLED, EXPIRED, pack_error, pack_results, split_results
from headway.runtime.loop import Timer
from headway.runtime.routing import DUCT, PlainItem
from headway.runtime.rpc import serialization
from headway.runtime.rpc.links import Accept, LoadReporter, MessageLink, handlers
from headway.runtime.rpc.messages import STREAMING, PackedUrgency, unpack_urgency
from headway.runtime.rpc.serialization import SerializedError, Value
from headway.runtime.scope import Delays, TaskScope, Waited
from headway.scheduling.slots import CONTROL, Slots
from headway.scheduling.starvation import Starvation
from headway.scheduling.tasks.mailbox import Mailbox, QueuedCall
from headway.telemetry.stats import RequestOutcome, StatsSnapshot, StatsTable
from headway.urgency import Urgency, has_expired


@dataclass(eq=False)
class Caller:
    id: int = 0
    connection: MessageLink = field(init=False)


@dataclass(slots=True, eq=False, kw_only=True)
class IncomingCall(QueuedCall):
    caller: Caller
    id: int
    method: str
    arguments: Value
    inputs: list[Value]
    returns: int
    via_hub: bool
    """Whether its reply must follow something that went to the hub."""
    arrival_priority: float
    scope: TaskScope = field(default_factory=TaskScope)
    timer: Timer | None = None
    when_told: Callable[[], object] | None = None
    """Set while it runs in an async actor. Called when it is cancelled or its stream is read."""
    cancelled: bool = False
    items_read: int = 0
    place: int = 0
    """In the ledger."""
    started_at: float | None = None


_Event = Callable[[IncomingCall], None]


class ActorServer:
    """Sizing a batch runs users' code, which must not hold the loop's lock. So the handlers only
    note what happened, and whoever takes the next call applies that to the mailbox first."""

    def __init__(
        self, client: CoreClient, pools: Mapping[str, BatchFunction], starvation: Starvation
    ) -> None:
        self.when_news: Callable[[], None] = client.loop.notify
        self.news = deque[tuple[_Event, IncomingCall]]()
        self.pools = pools
        self._client = client
        self._loop = client.loop
        self._unstarted: dict[int, IncomingCall] = {}  # whoever pops a call from here answers it
        self._started: dict[int, IncomingCall] = {}
        self._handlers = handlers(self)
        self._ledger: LoadReporter | None = None
        self._meter = Meter()  # of a served actor
        self._mailbox_lock = threading.Lock()
        self._mailbox = Mailbox[IncomingCall]({n: p.pool for n, p in pools.items()}, starvation)

    @property
    def seconds_until_due(self) -> float | None:
        """Until a batch that is waiting for more items should run anyway."""
        due = self._mailbox.next_due
        return None if due == inf else max(0, due - time.monotonic())

    @property
    def has_unstarted(self) -> bool:
        return bool(self._unstarted)

    def has_delivered(self) -> bool:
        return self._ledger is None or self._ledger.has_delivered()

    def read_stats(self) -> StatsSnapshot:
        with self._loop:
            return self._meter.read([*self._unstarted.values(), *self._started.values()])

    def open(self, *, served: bool) -> None:
        with self._loop:
            self._ledger = self._client.transport.listen(self._accept, served=served)

    def take(
        self, slots: Slots | None = None, *, batches: bool = True
    ) -> tuple[list[IncomingCall], list[IncomingCall]]:
        """The next turn, to give back to `finish`, and those of its calls that must be run."""
        with self._mailbox_lock:
            while self.news:
                event, call = self.news.popleft()
                event(call)
            turn = self._mailbox.take(now := time.monotonic(), slots, batches=batches)
        live = []
        for call in turn:
            self._started[call.id] = call
            if self._unstarted.pop(call.id, None) is None:
                del self._started[call.id]
            elif call.timer and has_expired(call.urgency):
                self.reply(call, [EXPIRED] * (call.returns or 1), "expired")
            else:
                call.place = self._ledger.started(call.id) if self._ledger else 0
                call.started_at = now
                live.append(call)
        return turn, live

    def finish(self, turn: list[IncomingCall], started: float) -> None:
        now = time.monotonic()
        with self._mailbox_lock:
            self._mailbox.finish(turn, now - started, now)

    def answer(self, call: IncomingCall, result: object) -> None:
        try:
            results = split_results(result, call.returns)
            is_message = self._ledger is not None or call.arrival_priority == CONTROL
            self.reply(call, pack_results(self._client.objects, results, is_message), "completed")
        except Exception as error:
            self.refuse(call, error)

    def refuse(self, call: IncomingCall, error: BaseException) -> None:
        if call.cancelled:
            self.reply(call, [CANCELLED] * (call.returns or 1), "cancelled")
        else:
            self.reply(call, pack_error(call.method, error, call.returns), outcome_of(error))

    def is_unanswered(self, call: IncomingCall) -> bool:
        return call.id in self._started

    def reply(self, call: IncomingCall, results: list[Value], outcome: RequestOutcome) -> None:
        client, waits = self._client, call.scope.delays and waited(call)
        with self._loop:
            self._started.pop(call.id, None)
            if call.timer:
                self._loop.cancel(call.timer)
            if call.via_hub or client.has_printed or any(map(serialization.needs_owner, results)):
                client.has_printed, link = False, client.hub
                link.send("reply_for", call.caller.id, call.id, results, waits)
            else:
                link = call.caller.connection
                link.send("reply", call.id, results, False, waits)
            if self._ledger:
                self._meter.ended(call, outcome)
                self._ledger.count(call.arrival_priority, -1)
                if call.place:
                    self._ledger.answered(call.place, link.is_drained)

    def pack_item(self, item: object) -> Value:
        if type(item) is PlainItem:
            return tuple(item)
        return self._client.objects.pack_or_explain(
            item, "a yielded value", is_result=True, is_message=self._ledger is not None
        )

    def send_item(self, call: IncomingCall, index: int, value: Value) -> None:
        """Hold the loop's lock, and keep the item alive."""
        call.via_hub |= serialization.needs_owner(value)
        waits = None if index else waited(call)
        if call.via_hub:
            id = self._client.objects.new_id()
            self._client.hub.send("item_for", call.caller.id, call.id, index, id, value, waits)
        else:
            call.caller.connection.send("item", call.id, index, None, value, waits)

    def on_hello(self, caller: Caller, peer_id: int) -> None:
        caller.id = peer_id

    def on_call(
        self,
        caller: Caller,
        id: int,
        method: str,
        arguments: Value,
        inputs: list[Value],
        returns: int,
        packed_urgency: PackedUrgency,
        held_seconds: float | None,
        is_timed: bool,
    ) -> None:
        urgency = unpack_urgency(packed_urgency)
        call = self._unstarted[id] = IncomingCall(
            caller=caller,
            urgency=urgency,
            pool=method if method in self.pools else None,
            id=id,
            method=method,
            arguments=arguments,
            inputs=inputs,
            returns=returns,
            # The hub must hear that this process holds such refs before the caller lets go of them.
            via_hub=bool(
                serialization.refs_in(arguments)
                or (inputs and any(map(serialization.refs_in, inputs)))
            ),
            arrival_priority=urgency.priority,
        )
        if method.startswith(DUCT):
            call.method, call.scope.post = (
                method.removeprefix(DUCT),
                partial(self._post, caller, id),
            )
        if urgency.deadline is not None:
            call.timer = self._loop.at(urgency.deadline, partial(self._drop, call, EXPIRED))
        if self._ledger:
            self._ledger.count(urgency.priority, +1)
            call.scope.asked_at = time.monotonic() - (held_seconds or 0)
            if is_timed:
                call.scope.delays = Delays(is_wanted=True)
        self._note(self._admit, call)

    def on_cancel(self, caller: Caller, id: int, recursive: bool = True) -> None:
        """A running batch goes on, and so does what it submitted, which its other items need."""
        if (call := self._unstarted.get(id)) and self._drop(call, CANCELLED):
            return
        if (call := self._started.get(id)) and not call.pool:
            call.cancelled = True
            if recursive:
                self._client.cancel_submitted(call.scope)
            if call.when_told:
                call.when_told()

    def on_post(self, caller: Caller, id: int, payload: bytes) -> None:
        if (call := self._started.get(id)) and call.scope.when_posted:
            call.scope.when_posted(payload)

    def on_ping(self, caller: Caller, id: int) -> None:
        self._post(caller, id, b"")

    def on_read(self, caller: Caller, id: int, position: int) -> None:
        if call := self._started.get(id):
            call.items_read = position
            if call.when_told:
                call.when_told()

    def on_donate(self, caller: Caller, id: int | None, priority: float, earlier: bool) -> None:
        for running in list(self._started.values()):
            if running.id == id or (
                earlier and running.caller is caller and running.id < (id or 0)
            ):
                self._client.waits.lift(running.scope, priority)

        def donate(call: IncomingCall) -> None:
            self._mailbox.donate(call, priority, time.monotonic(), earlier=earlier)

        if id and (call := self._unstarted.get(id)):
            self._note(donate, call)

    def _post(self, caller: Caller, id: int, payload: bytes) -> None:
        with self._loop:
            caller.connection.send("post", id, payload)

    def _accept(self, accept: Accept) -> None:
        caller = Caller()
        lost = partial(self._caller_lost, caller)
        caller.connection = accept(self._handlers, lost, caller)

    def _caller_lost(self, caller: Caller) -> None:
        """Nobody can read its streams now. A served actor works only for their answers."""
        for call in [*self._unstarted.values(), *self._started.values()]:
            if call.caller is caller and (self._ledger or call.returns == STREAMING):
                self.on_cancel(caller, call.id)

    def _note(self, event: _Event, call: IncomingCall) -> None:
        self.news.append((event, call))
        self.when_news()

    def _drop(self, call: IncomingCall, error: SerializedError) -> bool:
        if self._unstarted.pop(call.id, None) is None:
            return False
        self.reply(
            call, [error] * (call.returns or 1), "expired" if error is EXPIRED else "cancelled"
        )
        self._note(self._mailbox.discard, call)
        return True

    def _admit(self, call: IncomingCall) -> None:
        if call.pool:
            try:
                call.item = self.pools[call.pool].item(
                    *unpack_arguments(call.arguments, call.inputs)
                )
            except Exception as error:
                if self._unstarted.pop(call.id, None):
                    self.refuse(call, error)
                return
        self._mailbox.add(call, time.monotonic())


_NOTES = 64


class Meter:
    """Hold the loop's lock.

    An actor that has just been woken finds little in the CPU's caches. So a call only leaves a
    note, and the notes go into the buckets many at a time.
    """

    def __init__(self) -> None:
        self._sheet = StatsTable()
        self._notes: list[tuple[Urgency, RequestOutcome, float, float, float]] = []

    def ended(self, call: IncomingCall, outcome: RequestOutcome) -> None:
        scope, now = call.scope, time.monotonic()
        later, device = scope.delays.own(now) if scope.delays else (0, 0)
        queue = (call.started_at or now) - scope.asked_at + later
        self._notes.append((call.urgency, outcome, now - scope.asked_at, queue, device))
        if len(self._notes) == _NOTES:
            self._enter_notes()

    def read(self, unanswered: Iterable[IncomingCall]) -> StatsSnapshot:
        self._enter_notes()
        reading = StatsSnapshot(self._sheet.increments())
        for call in unanswered:
            urgency, delays = call.urgency, call.scope.delays
            if urgency.priority != CONTROL:
                is_queued = not call.started_at or (delays and delays.is_queued)
                counts = reading.queued if is_queued else reading.running
                counts[self._sheet.labels(urgency.tenant, urgency.priority)] += 1
        return reading

    def _enter_notes(self) -> None:
        for urgency, outcome, seconds, queue, device in self._notes:
            if urgency.priority != CONTROL:
                row = self._sheet.row(urgency.tenant, urgency.priority)
                row.outcomes[outcome] += 1
                row.queue_wait.observe(queue)
                row.device_wait_seconds += device
                if outcome == "completed":
                    row.duration.observe(seconds)
        self._notes.clear()


def waited(call: IncomingCall) -> Waited | None:
    """So far, if the caller wants to know."""
    scope = call.scope
    if not (scope.delays and scope.delays.is_wanted):
        return None
    queue, device = scope.delays.whole(now := time.monotonic())
    return queue + (call.started_at or now) - scope.asked_at, device


def outcome_of(error: BaseException) -> RequestOutcome:
    if isinstance(error, DeadlineExceeded):
        return "expired"
    return "invalid" if isinstance(error, InvalidRequest) else "failed"
