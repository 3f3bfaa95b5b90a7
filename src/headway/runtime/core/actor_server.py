"""An actor's side of its connections: calls come in, and replies go out."""

import pickle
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
from headway.runtime.core.task_states import RUNNING_CALLS
from headway.runtime.loop import Timer
from headway.runtime.routing import DUPLEX, PlainItem
from headway.runtime.rpc.links import Accept, LoadReporter, bind
from headway.runtime.rpc.messages import STREAMING, PackedCall, unpack_urgency
from headway.runtime.rpc.protocols import ACTOR_CALLER, ACTOR_SERVER
from headway.runtime.rpc.serialization import SerializedError, Value, needs_counting, refs_in
from headway.runtime.scope import Delays, TaskScope, Waited, current_scope
from headway.scheduling.slots import CONTROL, Slots
from headway.scheduling.starvation import Starvation
from headway.scheduling.tasks.mailbox import Mailbox, QueuedCall
from headway.telemetry.stats import RequestOutcome, StatsSnapshot, StatsTable
from headway.urgency import Urgency, has_expired

_STATS_BATCH = 64
_NO_GROUP = SerializedError.of(
    InvalidRequest("the concurrency_group is not among the actor's concurrency_groups")
)


class CallerConnection:
    """One caller's connection to this actor. Implements `ActorServerMessages`."""

    def __init__(self, server: "ActorServer", accept: Accept) -> None:
        self.peer_id = 0
        self.call = bind(server.on_call, self)
        self.cancel = server.on_cancel
        self.donate = bind(server.on_donate, self)
        self.items_read = server.on_items_read
        self.post = server.on_post
        self.link = accept(ACTOR_SERVER.handlers(self), partial(server.caller_lost, self))
        self.stub = ACTOR_CALLER.stub(self.link.send)

    def register_caller(self, peer_id: int) -> None:
        self.peer_id = peer_id

    def ping(self, id: int) -> None:
        self.stub.post(id, b"")


@dataclass(slots=True, eq=False, kw_only=True)
class IncomingCall(QueuedCall):
    caller: CallerConnection
    id: int
    group: "ConcurrencyGroup"
    method: str
    arguments: Value
    inputs: list[Value]
    returns: int
    via_coordinator: bool
    """Whether the reply must not overtake a message that went to the coordinator."""
    arrival_priority: float
    """Before any donation. The actor's load counts the call in this class."""
    scope: TaskScope = field(default_factory=TaskScope)
    timer: Timer | None = None
    retry: tuple[bytes, PackedCall] | None = None
    """The pickled classes of the exceptions after which to queue the call again, and that call."""
    when_updated: Callable[[], object] | None = None
    """Set while an async actor runs the call. Called when it is cancelled or its stream is read."""
    cancelled: bool = False
    items_read: int = 0
    record_offset: int = 0  # in the `LoadReporter`
    started_at: float | None = None


_CallHandler = Callable[[IncomingCall], None]


class ConcurrencyGroup:
    """The calls that wait for one set of threads, or one event loop.

    Sizing a batch runs user code, which must not hold the loop's lock. So the message handlers only
    append to `events`, and the thread that takes the next call first applies those to the mailbox.
    """

    def __init__(self, client: CoreClient, pools: Mapping[str, BatchFunction]) -> None:
        self.when_event: Callable[[], None] = client.loop.notify
        self.events = deque[tuple[_CallHandler, IncomingCall]]()
        limits = {name: pool.limits for name, pool in pools.items()}
        self.mailbox = Mailbox[IncomingCall](limits, Starvation(*client.starvation))
        self._lock = threading.Lock()

    @property
    def seconds_until_due(self) -> float | None:
        """Until a batch that is waiting for more items should run anyway."""
        due = self.mailbox.next_due
        return None if due == inf else max(0, due - time.monotonic())

    def defer(self, event: _CallHandler, call: IncomingCall) -> None:
        self.events.append((event, call))
        self.when_event()

    def take(self, slots: Slots | None, batches: bool) -> list[IncomingCall]:
        with self._lock:
            while self.events:
                event, call = self.events.popleft()
                event(call)
            return self.mailbox.take(time.monotonic(), slots, batches=batches)

    def finish(self, taken: list[IncomingCall], started: float) -> None:
        now = time.monotonic()
        with self._lock:
            self.mailbox.finish(taken, now - started, now)


class ActorServer:
    """Receives an actor's calls, queues them in their groups, and sends their replies."""

    def __init__(
        self, client: CoreClient, pools: Mapping[str, BatchFunction], groups: Iterable[str]
    ) -> None:
        self.pools = pools
        self.groups = {name: ConcurrencyGroup(client, pools) for name in groups}
        self.death: SerializedError | None = None
        """Set once the actor has ended itself. It is then the reply to every new call."""
        self._client = client
        self._loop = client.loop
        self._unstarted: dict[int, IncomingCall] = {}  # whoever pops a call from here answers it
        self._started: dict[int, IncomingCall] = {}
        client.running_calls = self._started
        self._load: LoadReporter | None = None  # only a `RoutedActor` has one, and keeps stats
        self._stats = CallStats()

    @property
    def has_unstarted(self) -> bool:
        return bool(self._unstarted)

    @property
    def has_running(self) -> bool:
        return bool(self._started)

    def has_delivered(self) -> bool:
        return self._load is None or self._load.has_delivered()

    def read_stats(self) -> StatsSnapshot:
        with self._loop:
            return self._stats.read([*self._unstarted.values(), *self._started.values()])

    def open(self, *, is_routed: bool) -> None:
        with self._loop:
            connected = partial(CallerConnection, self)
            self._load = self._client.transport.listen(connected, is_routed=is_routed)

    def close(self, death: SerializedError) -> None:
        """Fails the current call, and all that have not started. As in Ray, the others finish."""
        with self._loop:
            for call in list(self._started.values()):
                if call.scope is current_scope.get():
                    self._stop(call, death)
            for call in list(self._unstarted.values()):
                self._drop(call, death)
            self.death = death

    def take(
        self, group: ConcurrencyGroup, slots: Slots | None = None, *, batches: bool = True
    ) -> tuple[list[IncomingCall], list[IncomingCall]]:
        """The next call or batch, for `group.finish`, and those of its calls that must run."""
        taken, now = group.take(slots, batches), time.monotonic()
        live = []
        for call in taken:
            self._started[call.id] = call
            if self._unstarted.pop(call.id, None) is None:
                del self._started[call.id]
            elif call.timer and has_expired(call.urgency):
                self._stop(call, EXPIRED)
            else:
                call.record_offset = self._load.started(call.id) if self._load else 0
                call.started_at = now
                live.append(call)
        return taken, live

    def answer(self, call: IncomingCall, result: object) -> None:
        try:
            results = split_results(result, call.returns)
            is_message = self._load is not None or call.arrival_priority == CONTROL
            self.reply(call, pack_results(self._client.objects, results, is_message), "completed")
        except Exception as error:
            self.fail(call, error)

    def fail(self, call: IncomingCall, error: BaseException) -> None:
        if call.cancelled:
            self._stop(call, CANCELLED)
        elif not self._retry(call, error):
            self.reply(call, pack_error(call.method, error, call.returns), _outcome_of(error))

    def is_unanswered(self, call: IncomingCall) -> bool:
        return call.id in self._started

    def reply(self, call: IncomingCall, results: list[Value], outcome: RequestOutcome) -> None:
        client, waits = self._client, _waited(call) if call.scope.delays else None
        with self._loop:
            if self.death and call.id not in self._started:  # `close` has answered it
                return
            self._started.pop(call.id, None)
            if call.timer:
                self._loop.cancel(call.timer)
            if call.via_coordinator or client.has_printed or any(map(needs_counting, results)):
                client.has_printed, link = False, client.link
                client.coordinator.forward_reply(call.caller.peer_id, call.id, results, waits)
            else:
                link = call.caller.link
                call.caller.stub.reply(call.id, results, False, waits)
            if self._load:
                self._stats.ended(call, outcome)
                self._load.count(call.arrival_priority, -1)
                if call.record_offset:
                    self._load.answered(call.record_offset, link.is_drained)

    def pack_item(self, item: object) -> Value:
        if type(item) is PlainItem:
            return tuple(item)
        objects, is_message = self._client.objects, self._load is not None
        return objects.pack(item, "a yielded value", is_result=True, is_message=is_message)

    def send_item(self, call: IncomingCall, index: int, value: Value) -> None:
        """Hold the loop's lock, and keep the item alive."""
        call.via_coordinator |= needs_counting(value)
        waits = None if index else _waited(call)
        if call.via_coordinator:
            caller_id, id = call.caller.peer_id, self._client.objects.new_id()
            self._client.coordinator.forward_item(caller_id, call.id, index, id, value, waits)
        else:
            call.caller.stub.stream_item(call.id, index, None, value, waits)

    def on_call(self, caller: CallerConnection, packed: PackedCall) -> None:
        id, method, arguments, inputs, returns, packed_urgency, held, report_waits, options = packed
        if method == RUNNING_CALLS:
            caller.stub.reply(id, [pickle.dumps(list(self._started))], False, None)
            return
        group = self.groups.get(options.group if options else "")
        if group is None or self.death:
            caller.stub.reply(id, [self.death or _NO_GROUP] * (returns or 1), False, None)
            return
        urgency = unpack_urgency(packed_urgency)
        call = self._unstarted[id] = IncomingCall(
            caller=caller,
            urgency=urgency,
            pool=method if method in self.pools else None,
            id=id,
            group=group,
            method=method,
            arguments=arguments,
            inputs=inputs,
            returns=returns,
            # The coordinator must count this borrower of nested refs before the caller drops them.
            via_coordinator=bool(refs_in(arguments) or (inputs and any(map(refs_in, inputs)))),
            arrival_priority=urgency.priority,
        )
        if options and options.retry_on and options.retries:
            again = options._replace(retries=options.retries - 1)
            call.retry = options.retry_on, (*packed[:-1], again)
        if method.startswith(DUPLEX):
            call.method = method.removeprefix(DUPLEX)
            call.scope.post = partial(self._post, caller, id)
        if urgency.deadline is not None:
            call.timer = self._loop.at(urgency.deadline, partial(self._drop, call, EXPIRED))
        if self._load:
            self._load.count(urgency.priority, +1)
            call.scope.asked_at = time.monotonic() - (held or 0)
            if report_waits:
                call.scope.delays = Delays(is_wanted=True)
        call.group.defer(self._admit, call)

    def on_cancel(self, id: int, recursive: bool) -> None:
        """A running batch goes on, with all that it submitted, because its other items need it."""
        if (call := self._unstarted.get(id)) and self._drop(call, CANCELLED):
            return
        if (call := self._started.get(id)) and not call.pool:
            call.cancelled = True
            if recursive:
                self._client.cancel_submitted(call.scope)
            if call.when_updated:
                call.when_updated()

    def on_post(self, id: int, payload: bytes) -> None:
        if (call := self._started.get(id)) and call.scope.when_posted:
            call.scope.when_posted(payload)

    def on_items_read(self, id: int, count: int) -> None:
        if call := self._started.get(id):
            call.items_read = count
            if call.when_updated:
                call.when_updated()

    def on_donate(
        self, caller: CallerConnection, id: int | None, priority: float, earlier: bool
    ) -> None:
        for running in list(self._started.values()):
            is_earlier = running.caller is caller and running.id < (id or 0)
            if running.id == id or (earlier and is_earlier):
                self._client.waits.donate_to_running(running.scope, priority)

        def donate(call: IncomingCall) -> None:
            call.group.mailbox.donate(call, priority, time.monotonic(), earlier=earlier)

        if id and (call := self._unstarted.get(id)):
            call.group.defer(donate, call)

    def caller_lost(self, caller: CallerConnection) -> None:
        """Cancels the caller's streams, which nobody can read now. A `RoutedActor`'s calls matter
        only for their replies, so all of those are cancelled."""
        for call in [*self._unstarted.values(), *self._started.values()]:
            if call.caller is caller and (self._load or call.returns == STREAMING):
                self.on_cancel(call.id, recursive=True)

    def _retry(self, call: IncomingCall, error: BaseException) -> bool:
        """Queues a call again, and returns true, if it ran and may be retried after `error`."""
        if not (call.retry and isinstance(error, pickle.loads(call.retry[0]))):
            return False
        with self._loop:
            if self._started.pop(call.id, None) is None:
                return False
            self._loop.cancel(call.timer)
            self.on_call(call.caller, call.retry[1])
        return True

    def _post(self, caller: CallerConnection, id: int, payload: bytes) -> None:
        with self._loop:
            caller.stub.post(id, payload)

    def _stop(self, call: IncomingCall, error: SerializedError) -> None:
        outcome: RequestOutcome = "expired" if error is EXPIRED else "cancelled"
        self.reply(call, [error] * (call.returns or 1), outcome)

    def _drop(self, call: IncomingCall, error: SerializedError) -> bool:
        """Ends a call, and returns true, if it has not started."""
        if self._unstarted.pop(call.id, None) is None:
            return False
        self._stop(call, error)
        call.group.defer(call.group.mailbox.discard, call)
        return True

    def _admit(self, call: IncomingCall) -> None:
        if call.pool:
            try:
                args, kwargs = unpack_arguments(call.arguments, call.inputs)
                call.item = self.pools[call.pool].item(args, kwargs)
            except Exception as error:
                if self._unstarted.pop(call.id, None):
                    self.fail(call, error)
                return
        call.group.mailbox.add(call, time.monotonic())


class CallStats:
    """Counts and times a `RoutedActor`'s calls. Hold the loop's lock.

    An actor that has just woken has cold CPU caches. So the end of a call only appends a tuple,
    and the histograms are updated for many calls at once.
    """

    def __init__(self) -> None:
        self._table = StatsTable()
        self._ended: list[tuple[Urgency, RequestOutcome, float, float, float]] = []

    def ended(self, call: IncomingCall, outcome: RequestOutcome) -> None:
        scope, now = call.scope, time.monotonic()
        later, device = scope.delays.own(now) if scope.delays else (0, 0)
        queue = (call.started_at or now) - scope.asked_at + later
        self._ended.append((call.urgency, outcome, now - scope.asked_at, queue, device))
        if len(self._ended) == _STATS_BATCH:
            self._record_ended()

    def read(self, unanswered: Iterable[IncomingCall]) -> StatsSnapshot:
        self._record_ended()
        snapshot = StatsSnapshot(self._table.increments())
        for call in unanswered:
            urgency, delays = call.urgency, call.scope.delays
            if urgency.priority != CONTROL:
                is_queued = not call.started_at or (delays and delays.is_queued)
                counts = snapshot.queued if is_queued else snapshot.running
                counts[self._table.labels(urgency.tenant, urgency.priority)] += 1
        return snapshot

    def _record_ended(self) -> None:
        for urgency, outcome, seconds, queue, device in self._ended:
            if urgency.priority != CONTROL:
                row = self._table.row(urgency.tenant, urgency.priority)
                row.outcomes[outcome] += 1
                row.queue_wait.observe(queue)
                row.device_wait_seconds += device
                if outcome == "completed":
                    row.duration.observe(seconds)
        self._ended.clear()


def _waited(call: IncomingCall) -> Waited | None:
    """The call's waits so far, if its caller asked for them."""
    scope = call.scope
    if not (scope.delays and scope.delays.is_wanted):
        return None
    queue, device = scope.delays.whole(now := time.monotonic())
    return queue + (call.started_at or now) - scope.asked_at, device


def _outcome_of(error: BaseException) -> RequestOutcome:
    if isinstance(error, DeadlineExceeded):
        return "expired"
    return "invalid" if isinstance(error, InvalidRequest) else "failed"
