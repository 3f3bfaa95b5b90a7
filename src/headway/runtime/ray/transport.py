"""Carries the messages between a caller and an actor in Ray's actor calls, many to a call.

Each *exchange* takes the caller's new messages there, and its result brings the actor's back. While
a caller has unanswered calls, the actor keeps its latest exchange open to answer with. Ray may
reorder calls to an async actor, so both directions are numbered.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, Protocol

from headway.runtime.core.client import CoreClient
from headway.runtime.loop import Timer
from headway.runtime.ray.messages import Exchange, ExchangeReply
from headway.runtime.ray.object_store import decode, encode
from headway.runtime.ray.remote_calls import RefWatcher, call_actor
from headway.runtime.rpc.links import Accept, Handlers, LinkMessage, MessageLink
from headway.runtime.rpc.protocols import ActorCallerMessages, ActorServerMessages
from headway.runtime.rpc.serialization import SerializedError
from headway.scheduling.slots import CONTROL, class_index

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

_CALL, _REPLY = ActorServerMessages.call.__name__, ActorCallerMessages.reply.__name__
PendingReply = asyncio.Future[bytes | ExchangeReply]


class ActorEndpoint(Protocol):
    """The methods that Ray calls on an actor's process. `RayActor` implements them."""

    async def incarnation(self) -> str | SerializedError:
        """Names this life of the actor once it takes calls, or says why its constructor failed."""

    async def exchange(self, encoded: bytes | Exchange) -> bytes | ExchangeReply | None:
        """Returns None if the actor has restarted, and the caller must find it again."""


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

    @property
    def is_reusable(self) -> bool:
        return not (self._broken or self._unanswered or self._in_flight or self._messages)

    def send(self, name: str, /, *arguments: Any) -> None:
        if not self._messages:
            self._transport.loop.writes.append(self._flush)
        self._messages.append((name, arguments))
        self._unanswered += name == _CALL

    def is_drained(self) -> bool:
        return not self._messages

    def _flush(self) -> None:
        wanted = self._messages or (self._unanswered and not self._in_flight)
        actor = self._transport.client.objects.find(self._actor_id)
        if wanted and actor and self._in_flight < MAX_IN_FLIGHT and not self._broken:
            messages, self._messages = self._messages, []
            self._in_flight += 1
            exchange = self._incarnation, self._caller, next(self._numbers), messages
            reply = call_actor(actor.serialized_ref, ActorEndpoint.exchange, encode(exchange))
            self._transport.watcher.watch(reply, self._answered)

    def _answered(self, outcome: bytes | ExchangeReply | BaseException | None) -> None:
        self._in_flight -= 1
        if outcome is None or isinstance(outcome, BaseException):
            self._broken = True
        else:
            reply = decode(outcome)
            self._transport.loop.traffic += len(reply.messages)
            for name, arguments in self._replies.put(reply.number, reply.messages):
                self._unanswered -= name == _REPLY
                self._handlers[name](*arguments)
            # With no call open, no reply would come to keep the load up to date.
            self.load[:] = reply.load if self._unanswered else (0, 0, 0)
        if not self._broken:
            self._transport.loop.writes.append(self._flush)
        elif not self._in_flight:
            self.lost()


class _ActorLink:
    def __init__(self, transport: "RayTransport", events: asyncio.AbstractEventLoop) -> None:
        self._transport = transport
        self._events = events
        self._exchanges = _Resequencer()
        self._numbers = count()
        self._messages: list[LinkMessage] = []
        self._open: PendingReply | None = None  # the exchange that is kept to answer with
        self._unanswered = 0
        self._silent_checks = 0

    def accept(self, handlers: Handlers, lost: Callable[[], None]) -> MessageLink:
        self._handlers, self.lost = handlers, lost
        return self

    def send(self, name: str, /, *arguments: Any) -> None:
        if not self._messages:
            self._transport.loop.writes.append(self._flush)
        self._messages.append((name, arguments))
        self._unanswered -= name == _REPLY

    def is_drained(self) -> bool:
        return not (self._messages and self.is_busy)

    def receive(self, number: int, messages: list[LinkMessage]) -> PendingReply:
        self._answer()
        answer = self._open = self._events.create_future()
        self._silent_checks = 0
        for name, arguments in self._exchanges.put(number, messages):
            self._unanswered += name == _CALL
            self._handlers[name](*arguments)
        # Keep the exchange open only if there is nothing to send now, and something will come.
        if self._messages or not (self._unanswered or self._exchanges.early):
            self._answer()
        return answer

    def check_caller(self) -> None:
        """A caller that is presumed dead keeps its link, in case it was only stalled."""
        if self.is_busy:
            self._silent_checks += 1
            if self._silent_checks == MAX_SILENT_CHECKS:
                self.lost()
            elif self._silent_checks > 1:
                self._answer()

    @property
    def is_busy(self) -> bool:
        return bool(self._unanswered or self._messages) and self._silent_checks < MAX_SILENT_CHECKS

    def _flush(self) -> None:
        if self._messages:
            self._answer()

    def _answer(self) -> None:
        if future := self._open:
            answer = ExchangeReply(next(self._numbers), self._messages, self._transport.load[:])
            self._open, self._messages = None, []
            self._events.call_soon_threadsafe(future.set_result, encode(answer))


class RayTransport:
    """Implements `Transport`. For a replica it is also the `LoadReporter`, which on Ray reports
    only the load, and not which calls have started."""

    def __init__(self, client: CoreClient, watcher: RefWatcher) -> None:
        self.client = client
        self.loop = watcher.loop
        self.watcher = watcher
        self.load = [0, 0, 0]
        self.incarnation = secrets.token_hex(8)
        """The address of the actor in this process, if there is one. A restart changes it."""
        self._links: dict[str, _CallerLink] = {}  # by incarnation, the latest last
        self._callers: dict[str, _ActorLink] = {}
        self._timer: Timer | None = None

    def connect(
        self, actor_id: int, address: str, handlers: Handlers, lost: Callable[[], None]
    ) -> tuple[MessageLink, Sequence[int]]:
        link = self._links.pop(address, None)
        if link is None or not link.is_reusable:
            link = _CallerLink(self, actor_id, address, handlers)
        link.lost, self._links[address] = lost, link
        if len(self._links) > MAX_LINKS:
            del self._links[next(iter(self._links))]
        return link, link.load

    def listen(
        self, called: Callable[[Accept], object], *, is_routed: bool
    ) -> "RayTransport | None":
        self._called = called
        self.client.coordinator.actor_listening(self.incarnation)
        return self if is_routed else None

    def receive(self, caller: str, number: int, messages: list[LinkMessage]) -> PendingReply:
        with self.loop:
            if (link := self._callers.get(caller)) is None:
                link = self._callers[caller] = _ActorLink(self, asyncio.get_running_loop())
                self._called(link.accept)
            self._timer = self._timer or self.loop.at(time.monotonic() + CHECK_SECONDS, self._check)
            return link.receive(number, messages)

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
