"""An actor's side of its connections: calls come in, and replies go out."""

import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import inf

from headway.runtime.batching import BatchSettings
from headway.runtime.embedded import values
from headway.runtime.embedded.calls import CANCELLED, EXPIRED
from headway.runtime.embedded.client import Client
from headway.runtime.embedded.loop import Timer
from headway.runtime.embedded.messages import PackedUrgency, unpack_urgency
from headway.runtime.embedded.objects import unpack_arguments
from headway.runtime.embedded.results import pack_error, pack_results
from headway.runtime.embedded.values import Error, Value
from headway.runtime.embedded.wire import Connection, handlers, listen
from headway.scheduling.mailbox import Call, Mailbox
from headway.scheduling.starvation import Starvation


@dataclass(eq=False)
class Caller:
    id: int = 0
    connection: Connection = field(init=False)


@dataclass(slots=True, eq=False, kw_only=True)
class IncomingCall(Call):
    caller: Caller
    id: int
    method: str
    arguments: Value
    inputs: list[Value]
    returns: int
    timer: Timer | None = None
    interrupt: Callable[[], object] | None = None
    """Set while it runs, if it can be cancelled then."""
    cancelled: bool = False
    via_hub: bool = False
    """Whether its reply must follow something that went to the hub."""


_Event = Callable[[IncomingCall], None]


class Reception:
    """Sizing a batch runs users' code, which must not hold the loop's lock. So the handlers only
    note what happened, and whoever takes the next call applies that to the mailbox first."""

    def __init__(
        self, client: Client, pools: Mapping[str, BatchSettings], starvation: Starvation
    ) -> None:
        self.when_news: Callable[[], None] = client.loop.notify
        self.news = deque[tuple[_Event, IncomingCall]]()
        self._client = client
        self._loop = client.loop
        self._pools = pools
        self._unstarted: dict[int, IncomingCall] = {}  # whoever pops a call from here answers it
        self._started: dict[int, IncomingCall] = {}
        self._handlers = handlers(self)
        self._mailbox_lock = threading.Lock()
        self._mailbox = Mailbox[IncomingCall]({n: p.pool() for n, p in pools.items()}, starvation)

    @property
    def seconds_until_due(self) -> float | None:
        """Until a batch that is waiting for more items should run anyway."""
        due = self._mailbox.next_due
        return None if due == inf else max(0, due - time.monotonic())

    def open(
        self,
    ) -> None:
        with self._loop:
            address = f"{self._client.address}-{self._client.objects.new_id():x}"
            listen(self._loop, address, self._accept)
            self._client.hub.send("listening", address)

    def take(self, *, batches: bool = True) -> tuple[list[IncomingCall], list[IncomingCall]]:
        """The next turn, to give back to `finish`, and those of its calls that must be run."""
        with self._mailbox_lock:
            while self.news:
                event, call = self.news.popleft()
                event(call)
            turn = self._mailbox.take(time.monotonic(), batches=batches)
        live = []
        for call in turn:
            self._started[call.id] = call
            if self._unstarted.pop(call.id, None) is None:
                del self._started[call.id]
            elif call.urgency.deadline is not None and call.urgency.deadline <= time.monotonic():
                self.reply(call, [EXPIRED] * (call.returns or 1))
            else:
                live.append(call)
        return turn, live

    def finish(self, turn: list[IncomingCall], started: float) -> None:
        now = time.monotonic()
        with self._mailbox_lock:
            self._mailbox.finish(turn, now - started, now)

    def answer(self, call: IncomingCall, result: object) -> None:
        try:
            self.reply(call, pack_results(self._client.objects, result, call.returns))
        except Exception as error:
            self.refuse(call, error)

    def refuse(self, call: IncomingCall, error: BaseException) -> None:
        self.reply(call, pack_error(call.method, error, call.returns))

    def reply(self, call: IncomingCall, results: list[Value]) -> None:
        with self._loop:
            self._started.pop(call.id, None)
            if call.timer:
                self._loop.cancel(call.timer)
            if call.via_hub or any(map(values.needs_owner, results)):
                self._client.hub.send("reply_for", call.caller.id, call.id, results)
            else:
                call.caller.connection.send("reply", call.id, results)

    def send_item(self, call: IncomingCall, index: int, item: object) -> None:
        value = self._client.objects.pack_or_explain(item, "a yielded value")
        with self._loop:
            call.via_hub |= values.needs_owner(value)
            if call.via_hub:
                id = self._client.objects.new_id()
                self._client.hub.send("item_for", call.caller.id, call.id, index, id, value)
            else:
                call.caller.connection.send("item", call.id, index, None, value)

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
        urgency: PackedUrgency,
    ) -> None:
        call = self._unstarted[id] = IncomingCall(
            caller=caller,
            urgency=unpack_urgency(urgency),
            pool=method if method in self._pools else None,
            id=id,
            method=method,
            arguments=arguments,
            inputs=inputs,
            returns=returns,
            # The hub must hear that this process holds such refs before the caller lets go of them.
            via_hub=bool(
                values.refs_in(arguments) or (inputs and any(map(values.refs_in, inputs)))
            ),
        )
        if call.urgency.deadline is not None:
            call.timer = self._loop.at(call.urgency.deadline, partial(self._drop, call, EXPIRED))
        self._note(self._admit, call)

    def on_cancel(self, caller: Caller, id: int) -> None:
        if (call := self._unstarted.get(id)) and self._drop(call, CANCELLED):
            return
        if call := self._started.get(id):
            call.cancelled = True
            if call.interrupt:
                call.interrupt()

    def on_donate(self, caller: Caller, id: int, priority: float) -> None:
        if call := self._unstarted.get(id):
            self._note(lambda call: self._mailbox.donate(call, priority, time.monotonic()), call)

    def _accept(self, sock: socket.socket) -> None:
        caller = Caller()
        caller.connection = Connection(self._loop, sock, self._handlers, lambda: None, caller)

    def _note(self, event: _Event, call: IncomingCall) -> None:
        self.news.append((event, call))
        self.when_news()

    def _drop(self, call: IncomingCall, error: Error) -> bool:
        if self._unstarted.pop(call.id, None) is None:
            return False
        self.reply(call, [error] * (call.returns or 1))
        self._note(self._mailbox.discard, call)
        return True

    def _admit(self, call: IncomingCall) -> None:
        if call.pool:
            try:
                args, kwargs = unpack_arguments(call.arguments, call.inputs)
                (call.item,) = *args, *kwargs.values()
                self._pools[call.pool].check(call.item)
            except Exception as error:
                if self._unstarted.pop(call.id, None):
                    self.refuse(call, error)
                return
        self._mailbox.add(call, time.monotonic())
