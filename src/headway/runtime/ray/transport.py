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
from typing import Any, NamedTuple

from headway.runtime.core.objects import ObjectTable
from headway.runtime.loop import Loop, Timer
from headway.runtime.ray.sealing import seal, unseal
from headway.runtime.ray.watcher import Watcher
from headway.runtime.rpc.links import Accept, Handlers, Message, MessageLink
from headway.scheduling.slots import CONTROL, class_index

IN_FLIGHT = 2
"""The most exchanges of one caller. What it sends meanwhile goes together in the next."""
OPEN_SECONDS = 10
"""How often an actor looks at its callers, and closes exchanges that have stayed open."""
PATIENCE = 4
"""A caller that is silent for this many looks is taken for dead. Looks are counted, not seconds,
since the actor itself may have been stalled."""
REMEMBERED = 256
"""How many actors a process keeps its links to, so that each has only one for this process."""


class Answer(NamedTuple):
    number: int
    messages: list[Message]
    load: list[int]


class _Resequencer:
    def __init__(self) -> None:
        self.early: dict[int, list[Message]] = {}
        self._next = 0

    def put(self, number: int, messages: list[Message]) -> list[Message]:
        """Returns the messages that are now in order."""
        self.early[number] = messages
        ready: list[Message] = []
        while self._next in self.early:
            ready += self.early.pop(self._next)
            self._next += 1
        return ready


class Outbound:
    """A caller's end."""

    def __init__(
        self,
        transport: "Exchanges",
        actor_id: int,
        incarnation: str,
        handlers: Handlers,
    ) -> None:
        self.load = [0, 0, 0]
        self.lost: Callable[[], None] = lambda: None
        self._transport = transport
        self._actor_id = actor_id  # not Ray's handle, which would keep the actor alive
        self._names = incarnation, secrets.token_hex(8)
        self._handlers = handlers
        self._numbers = count()
        self._answers = _Resequencer()
        self._messages: list[Message] = []
        self._in_flight = self._unanswered = 0
        self._broken = False

    @property
    def is_sound(self) -> bool:
        """Whether a new channel to the same actor can go on with it."""
        return not (self._broken or self._unanswered or self._in_flight or self._messages)

    def send(self, name: str, /, *arguments: Any) -> None:
        if not self._messages:
            self._transport.loop.writes.append(self._flush)
        self._messages.append((name, arguments))
        self._unanswered += name == "call"

    def is_drained(self) -> bool:
        return not self._messages

    def _flush(self) -> None:
        wanted = self._messages or (self._unanswered and not self._in_flight)
        actor = self._transport.objects.find(self._actor_id)
        if wanted and actor and self._in_flight < IN_FLIGHT and not self._broken:
            messages, self._messages = self._messages, []
            self._in_flight += 1
            exchange = actor.serialized_ref.exchange.remote(
                seal((*self._names, next(self._numbers), messages))
            )
            self._transport.watcher.watch(exchange, self._answered)

    def _answered(self, sealed: Any, error: BaseException | None) -> None:
        answer: Answer | None = unseal(sealed)
        self._in_flight -= 1
        self._broken |= answer is None
        if answer:
            self._transport.loop.traffic += len(answer.messages)
            for name, arguments in self._answers.put(answer.number, answer.messages):
                self._unanswered -= name == "reply"
                self._handlers[name](*arguments)
            self.load[:] = answer.load if self._unanswered else (0, 0, 0)  # it would go stale
        if not self._broken:
            self._transport.loop.writes.append(self._flush)
        elif not self._in_flight:
            self.lost()


class Inbound:
    """An actor's end."""

    def __init__(self, transport: "Exchanges", events: asyncio.AbstractEventLoop) -> None:
        self._transport = transport
        self._events = events
        self._exchanges = _Resequencer()
        self._numbers = count()
        self._messages: list[Message] = []
        self._open: asyncio.Future[Any] | None = None
        self._unanswered = 0
        self._silent_looks = 0

    def accept(self, handlers: Handlers, lost: Callable[[], None], caller: object) -> MessageLink:
        self._handlers, self.lost, self._caller = handlers, lost, caller
        return self

    def send(self, name: str, /, *arguments: Any) -> None:
        if not self._messages:
            self._transport.loop.writes.append(self._flush)
        self._messages.append((name, arguments))
        self._unanswered -= name == "reply"

    def is_drained(self) -> bool:
        return not (self._messages and self.is_busy)

    def receive(self, number: int, messages: list[Message]) -> "asyncio.Future[Any]":
        self._answer()
        answer = self._open = self._events.create_future()
        self._silent_looks = 0
        for name, arguments in self._exchanges.put(number, messages):
            self._unanswered += name == "call"
            self._handlers[name](self._caller, *arguments)
        if self._messages or not (self._unanswered or self._exchanges.early):
            self._answer()
        return answer

    def look(self) -> None:
        """A caller that is taken for dead keeps its link, in case it was only stalled."""
        if self.is_busy:
            self._silent_looks += 1
            if self._silent_looks == PATIENCE:
                self.lost()
            elif self._silent_looks > 1:
                self._answer()

    @property
    def is_busy(self) -> bool:
        return bool(self._unanswered or self._messages) and self._silent_looks < PATIENCE

    def _flush(self) -> None:
        if self._messages:
            self._answer()

    def _answer(self) -> None:
        if future := self._open:
            answer = Answer(next(self._numbers), self._messages, self._transport.load[:])
            self._open, self._messages = None, []
            self._events.call_soon_threadsafe(future.set_result, seal(answer))


class Exchanges:
    """Implements `Transport`, and for a served actor `Ledger`: it has only the load to tell."""

    objects: ObjectTable

    def __init__(self, loop: Loop, watcher: Watcher, hub: MessageLink) -> None:
        self.loop = loop
        self.watcher = watcher
        self.load = [0, 0, 0]
        self._hub = hub
        self._links: dict[str, Outbound] = {}  # by incarnation, the latest last
        self._callers: dict[str, Inbound] = {}
        self._timer: Timer | None = None

    def connect(
        self, actor_id: int, address: str, handlers: Handlers, lost: Callable[[], None]
    ) -> tuple[MessageLink, Sequence[int]]:
        link = self._links.pop(address, None)
        if link is None or not link.is_sound:
            link = Outbound(self, actor_id, address, handlers)
        link.lost, self._links[address] = lost, link
        if len(self._links) > REMEMBERED:
            del self._links[next(iter(self._links))]
        return link, link.load

    def listen(self, called: Callable[[Accept], None], *, served: bool) -> "Exchanges | None":
        self._called = called
        self._hub.send("listening")
        return self if served else None

    def receive(self, caller: str, number: int, messages: list[Message]) -> "asyncio.Future[Any]":
        with self.loop:
            if (link := self._callers.get(caller)) is None:
                link = self._callers[caller] = Inbound(self, asyncio.get_running_loop())
                self._called(link.accept)
            self._timer = self._timer or self.loop.at(time.monotonic() + OPEN_SECONDS, self._check)
            return link.receive(number, messages)

    def count(self, priority: float, change: int) -> None:
        if priority != CONTROL:
            self.load[class_index(priority)] += change

    def started(self, call_id: int) -> int:
        return 1

    def answered(self, place: int, has_left: Callable[[], bool]) -> None:
        pass

    def has_delivered(self) -> bool:
        return all(link.is_drained() for link in list(self._callers.values()))

    def _check(self) -> None:
        for link in list(self._callers.values()):
            link.look()
        busy = any(link.is_busy for link in self._callers.values())
        self._timer = self.loop.at(time.monotonic() + OPEN_SECONDS, self._check) if busy else None
