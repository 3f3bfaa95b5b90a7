"""An actor's end of its exchanges with one caller."""

from collections.abc import Callable
from typing import Any

from headway.runtime.loop import Loop
from headway.runtime.ray.exchanges import CALL, REPLY, SOCKET_CALLER, Answer, Resequencer
from headway.runtime.ray.messages import ExchangeReply
from headway.runtime.ray.object_store import encode
from headway.runtime.rpc.links import Handlers, LinkMessage, MessageLink
from headway.runtime.rpc.messages import priority_of
from headway.runtime.rpc.sockets import SocketLink
from headway.scheduling.slots import class_index

MAX_SILENT_CHECKS = 4
"""A caller that is silent for this many checks is presumed dead. Checks are counted, not seconds,
since the actor itself may have been stalled."""


class ActorLink:
    """Implements `MessageLink`."""

    def __init__(self, loop: Loop, load: list[int]) -> None:
        self.priority_class = 0
        """That of the caller's latest call."""
        self.answer_with: Callable[[Answer], object] | None = None
        """Ends the exchange that is open."""
        self._loop, self._load = loop, load
        self._exchanges = Resequencer()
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
        self._socket, self._to_caller = link, SOCKET_CALLER.stub(link.send)
        self._answer()
        self._flush()

    def send(self, name: str, /, *arguments: Any) -> None:
        if not self._messages:
            self._loop.writes.append(self._flush)
        self._messages.append((name, arguments))
        self._unanswered -= name == REPLY

    def is_drained(self) -> bool:
        is_written = self._socket is None or self._socket.is_drained()
        return is_written and not (self._messages and self.is_busy)

    def receive(self, number: int, messages: list[LinkMessage]) -> None:
        self._silent_checks = 0
        for name, arguments in self._exchanges.put(number, messages):
            if name == CALL:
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
        return encode((self._next_number, self._messages, self._load[:]))

    def _send(self, send: Callable[[Any], object], encoded: bytes | ExchangeReply) -> None:
        self._next_number, self._messages = self._next_number + 1, []
        send(encoded)
