"""Carries the messages between a caller and an actor in Ray's actor calls, many to a call.

Each *exchange* takes the caller's new messages there, and its result brings the actor's back. While
a caller has unanswered calls, the actor keeps its latest exchange open to answer with. Ray may
reorder calls to a threaded actor, so both directions are numbered.

An open exchange holds one of Ray's threads, whose number is fixed. When few are left, an exchange
returns a promise of its answer instead. An async Ray actor would have no such limit, but takes half
as long again for each call.

On one node, the same exchanges go through a socket, and none stays open. Those that hold refs or
large values still go through Ray, which must count and store them.
"""

import pickle
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from queue import SimpleQueue
from typing import Any, Protocol, TypeAlias

import ray

from headway.runtime.core.client import CoreClient
from headway.runtime.loop import Timer
from headway.runtime.ray import internals, local_sockets
from headway.runtime.ray.messages import ExchangeReply
from headway.runtime.ray.object_store import PromiseActor, RayObjectStore, decode, encode
from headway.runtime.ray.remote_calls import RefWatcher, call_actor
from headway.runtime.rpc.links import Accept, Handlers, LinkMessage, MessageLink, Service
from headway.runtime.rpc.messages import priority_of
from headway.runtime.rpc.protocols import ActorCallerMessages, ActorServerMessages
from headway.runtime.rpc.sockets import SocketLink
from headway.scheduling.slots import CONTROL, class_index

THREADS = 64
"""The threads on which Ray runs an actor's exchanges."""
MAX_HELD_THREADS = 60, 48, 32
"""For each priority class: with this many threads held, its exchanges get promises."""
MAX_IN_FLIGHT = 2
"""The most exchanges that one caller has open. Later messages gather for the next exchange."""
CHECK_SECONDS = 10
"""How often an actor checks its callers. It answers exchanges that have stayed open, so that a
living caller must send another."""
MAX_SILENT_CHECKS = 4
"""A caller that is silent for this many checks is presumed dead. Checks are counted, not seconds,
since the actor itself may have been stalled."""
MAX_LINKS = 256
"""How many links a process keeps for reuse, so that an actor has only one link for each process."""

_EXCHANGE = "exchange"
_UNDELIVERED = ActorCallerMessages.undelivered.__name__
_CALL, _REPLY = ActorServerMessages.call.__name__, ActorCallerMessages.reply.__name__
Answer: TypeAlias = "bytes | ExchangeReply | ray.ObjectRef[Any] | None"
"""A reply or a promise of one. None means that the actor has restarted, and must be found again."""


class SocketCallerMessages(Protocol):
    """From an actor to a caller on its node."""

    def reply(self, encoded: bytes) -> None: ...

    def collect(self) -> None:
        """Asks for an exchange through Ray, since the next reply cannot go through the socket."""


class SocketActorMessages(Protocol):
    def hello(self, caller: str) -> None: ...

    def exchange(self, encoded: bytes) -> None: ...


_SOCKET_CALLER = Service(SocketCallerMessages)
_SOCKET_ACTOR = Service(SocketActorMessages)


class _Resequencer:
    def __init__(self) -> None:
        self.early: dict[int, list[LinkMessage]] = {}
        self._next = 0

    def put(self, number: int, messages: list[LinkMessage]) -> list[LinkMessage]:
        """Returns the messages that are now in order."""
        self.early[number] = messages
        ready: list[LinkMessage] = []
        while self._next in self.early:
            ready += self.early.pop(self._next)
            self._next += 1
        return ready


class _CallerLink:
    """Implements `MessageLink` and `SocketCallerMessages`."""

    def __init__(
        self, transport: "RayTransport", actor_id: int, incarnation: str, handlers: Handlers
    ) -> None:
        self.load = [0, 0, 0]
        self.lost: Callable[[], None] = lambda: None
        self._transport = transport
        self._actor_id = actor_id  # not Ray's handle, which would keep the actor alive
        self._incarnation = incarnation
        self._caller = secrets.token_hex(8)
        self._handlers = handlers
        self._numbers = count()
        self._replies = _Resequencer()
        self._messages: list[LinkMessage] = []
        self._in_flight = self._unanswered = 0
        self._broken = False
        self._socket: SocketLink | None = None

    @property
    def is_idle(self) -> bool:
        return not (self._broken or self._unanswered or self._in_flight or self._messages)

    def use_socket(self, sock: socket.socket) -> None:
        handlers = _SOCKET_CALLER.handlers(self)
        self._socket = SocketLink(self._transport.loop, sock, handlers, self.close_socket)
        self._to_actor = _SOCKET_ACTOR.stub(self._socket.send)
        self._to_actor.hello(self._caller)

    def close_socket(self) -> None:
        """An idle link goes on through Ray, which tells its next call if the actor has died."""
        if self._socket:
            self._socket.close()
            self._socket = None
            if self.is_idle:  # the actor forgets a caller with its socket
                self._caller, self._numbers = secrets.token_hex(8), count()
                self._replies = _Resequencer()
            elif not self._broken:
                self._broken = True
                self._go_on()

    def send(self, name: str, /, *arguments: Any) -> None:
        if not self._messages:
            self._transport.loop.writes.append(self._flush)
        self._messages.append((name, arguments))
        self._unanswered += name == _CALL

    def is_drained(self) -> bool:
        return not self._messages and (self._socket is None or self._socket.is_drained())

    def reply(self, encoded: bytes | ExchangeReply) -> None:
        number, messages, load = decode(encoded)
        self._transport.loop.traffic += len(messages)
        for name, arguments in self._replies.put(number, messages):
            self._unanswered -= name == _REPLY
            self._handlers[name](*arguments)
        # With no call open, no reply would come to keep the load up to date.
        self.load[:] = load if self._unanswered else (0, 0, 0)

    def collect(self) -> None:
        self._exchange(through_ray=True)

    def _flush(self) -> None:
        if self._socket:
            if self._messages:
                self._exchange(through_ray=False)
        elif self._in_flight < (MAX_IN_FLIGHT if self._messages else min(1, self._unanswered)):
            self._exchange(through_ray=True)

    def _exchange(self, *, through_ray: bool) -> None:
        actor = self._transport.client.objects.find(self._actor_id)
        if actor is None or self._broken:
            return
        messages, self._messages = self._messages, []
        encoded = encode((self._incarnation, self._caller, next(self._numbers), messages))
        if type(encoded) is bytes and not through_ray:
            self._to_actor.exchange(encoded)
        else:
            self._in_flight += 1
            answer = internals.submit_call(actor.serialized_ref, _EXCHANGE, encoded)
            self._transport.watcher.watch(answer, partial(self._answered, messages))

    def _answered(self, sent: list[LinkMessage], outcome: "Answer | BaseException") -> None:
        if isinstance(outcome, ray.ObjectRef):  # the actor owns it, so it fails if the actor dies
            self._transport.watcher.watch(outcome, partial(self._answered, []))
            return
        self._in_flight -= 1
        if outcome is None:
            self._messages += sent
        if outcome is None or isinstance(outcome, BaseException):
            self._broken = True
            self.close_socket()
        else:
            self.reply(outcome)
        self._go_on()

    def _go_on(self) -> None:
        if not self._broken:
            self._transport.loop.writes.append(self._flush)
        elif not self._in_flight:
            undelivered, self._messages = self._messages, []
            for name, arguments in undelivered:
                if name == _CALL:
                    self._handlers[_UNDELIVERED](arguments[0][0])
            self.lost()


class _ActorLink:
    """Implements `MessageLink`."""

    def __init__(self, transport: "RayTransport") -> None:
        self.priority_class = 0
        """That of the caller's latest call."""
        self.answer_with: Callable[[Answer], object] | None = None
        """Ends the exchange that is open."""
        self._transport = transport
        self._exchanges = _Resequencer()
        self._next_number = 0
        self._messages: list[LinkMessage] = []
        self._unanswered = 0
        self._silent_checks = 0
        self._socket: SocketLink | None = None
        self._awaits_collection = False

    def accept(self, handlers: Handlers, lost: Callable[[], None]) -> MessageLink:
        self._handlers, self.lost = handlers, lost
        return self

    def use_socket(self, link: SocketLink) -> None:
        self._socket, self._to_caller = link, _SOCKET_CALLER.stub(link.send)
        self._answer()
        self._flush()

    def send(self, name: str, /, *arguments: Any) -> None:
        if not self._messages:
            self._transport.loop.writes.append(self._flush)
        self._messages.append((name, arguments))
        self._unanswered -= name == _REPLY

    def is_drained(self) -> bool:
        is_written = self._socket is None or self._socket.is_drained()
        return is_written and not (self._messages and self.is_busy)

    def receive(self, number: int, messages: list[LinkMessage]) -> None:
        self._silent_checks = 0
        for name, arguments in self._exchanges.put(number, messages):
            if name == _CALL:
                self._unanswered += 1
                self.priority_class = class_index(priority_of(arguments[0]))
            self._handlers[name](*arguments)

    def open_exchange(self, answer_with: Callable[[Answer], object]) -> None:
        """Keeps it open only if there is nothing to send now, and something will come."""
        self._answer()
        self.answer_with, self._awaits_collection = answer_with, False
        if self._messages or self._socket or not (self._unanswered or self._exchanges.early):
            self._answer()

    def check_caller(self) -> None:
        """A caller that is presumed dead keeps its link, in case it was only stalled."""
        if self.is_busy and not self._socket:
            self._silent_checks += 1
            if self._silent_checks == MAX_SILENT_CHECKS:
                self.lost()
            elif self._silent_checks > 1:
                self._answer()

    @property
    def is_busy(self) -> bool:
        has_work = bool(self._unanswered or self._messages or self._exchanges.early)
        return has_work and self._silent_checks < MAX_SILENT_CHECKS

    def _flush(self) -> None:
        if not self._messages or self._awaits_collection:
            return
        if not self._socket:
            self._answer()
        elif type(encoded := self._encode()) is bytes:
            self._send(self._to_caller.reply, encoded)
        else:
            self._awaits_collection = True
            self._to_caller.collect()

    def _answer(self) -> None:
        if answer_with := self.answer_with:
            self.answer_with = None
            self._send(answer_with, self._encode())

    def _encode(self) -> bytes | ExchangeReply:
        return encode((self._next_number, self._messages, self._transport.load[:]))

    def _send(self, send: Callable[[Any], object], encoded: bytes | ExchangeReply) -> None:
        self._next_number, self._messages = self._next_number + 1, []
        send(encoded)


class _SocketCaller:
    """An actor's end of a socket. Implements `SocketActorMessages`."""

    def __init__(self, transport: "RayTransport", sock: socket.socket) -> None:
        self._transport = transport
        self._caller = ""
        self._socket = SocketLink(transport.loop, sock, _SOCKET_ACTOR.handlers(self), self._lost)

    def hello(self, caller: str) -> None:
        self._caller, self._link = caller, self._transport.link_to(caller)
        self._link.use_socket(self._socket)

    def exchange(self, encoded: bytes) -> None:
        self._link.receive(*pickle.loads(encoded)[2:])

    def _lost(self) -> None:
        self._transport.forget(self._caller)


class RayTransport:
    """Implements `Transport`. For a replica it is also the `LoadReporter`, which on Ray reports
    only the load, and not which calls have started."""

    def __init__(self, client: CoreClient, watcher: RefWatcher, store: RayObjectStore) -> None:
        self.client = client
        self.loop = watcher.loop
        self.watcher = watcher
        self.load = [0, 0, 0]
        self.incarnation = ""
        """The address of the actor in this process, if there is one. A restart changes it."""
        self.uses_sockets = False
        """Off in a task, since Ray frees its CPUs only while it waits for a call of Ray's."""
        self._links: dict[str, _CallerLink] = {}  # by incarnation, the latest last
        self._callers: dict[str, _ActorLink] = {}
        self._store = store
        self._held: set[SimpleQueue[Answer]] = set()  # one for each thread that awaits its answer
        self._timer: Timer | None = None

    def connect(
        self, actor_id: int, address: str, handlers: Handlers, lost: Callable[[], None]
    ) -> tuple[MessageLink, Sequence[int]]:
        link = self._links.pop(address, None)
        if link is None or not link.is_idle:
            link = _CallerLink(self, actor_id, address, handlers)
            is_local = self.uses_sockets and address.endswith(_own_node())
            if is_local and (sock := local_sockets.connect(address)):
                link.use_socket(sock)
        link.lost, self._links[address] = lost, link
        if len(self._links) > MAX_LINKS:
            oldest = self._links.pop(next(iter(self._links)))
            if oldest.is_idle:
                oldest.close_socket()
        return link, link.load

    def listen(
        self, called: Callable[[Accept], object], *, is_routed: bool
    ) -> "RayTransport | None":
        self._called, self.incarnation = called, f"{secrets.token_hex(8)}-{_own_node()}"
        local_sockets.listen(self.loop, self.incarnation, partial(_SocketCaller, self))
        self.client.coordinator.actor_listening(self.incarnation)
        return self if is_routed else None

    def link_to(self, caller: str) -> _ActorLink:
        if (link := self._callers.get(caller)) is None:
            link = self._callers[caller] = _ActorLink(self)
            self._called(link.accept)
        return link

    def forget(self, caller: str) -> None:
        if link := self._callers.pop(caller, None):
            link.lost()

    def exchange(self, caller: str, number: int, messages: list[LinkMessage]) -> Answer:
        """Runs on one of Ray's threads, without the loop's lock."""
        answer = SimpleQueue[Answer]()
        with self.loop:
            link = self.link_to(caller)
            self._timer = self._timer or self.loop.at(time.monotonic() + CHECK_SECONDS, self._check)
            link.receive(number, messages)
            link.open_exchange(answer.put)
            if link.answer_with and len(self._held) >= MAX_HELD_THREADS[link.priority_class]:
                promises, id = self._store.promise_actor, self.client.objects.new_id()
                link.answer_with = lambda reply: call_actor(
                    promises, PromiseActor.resolve, id, reply
                )
                return call_actor(promises, PromiseActor.promise, id)
            self._held.add(answer)
        try:
            return answer.get()
        finally:
            self._held.remove(answer)

    def count(self, priority: float, change: int) -> None:
        if priority != CONTROL:
            self.load[class_index(priority)] += change

    def started(self, call_id: int) -> int:
        return 1

    def answered(self, offset: int, has_left: Callable[[], bool]) -> None:
        pass

    def has_delivered(self) -> bool:
        return all(link.is_drained() for link in list(self._callers.values()))

    def _check(self) -> None:
        for link in list(self._callers.values()):
            link.check_caller()
        busy = any(link.is_busy for link in self._callers.values())
        self._timer = self.loop.at(time.monotonic() + CHECK_SECONDS, self._check) if busy else None


def _own_node() -> str:
    return ray.get_runtime_context().get_node_id()
