"""A caller's end of its exchanges with one actor."""

import secrets
import socket
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import ray

from headway.runtime.core.objects import ObjectTable
from headway.runtime.ray import internals
from headway.runtime.ray.exchanges import (
    CALL,
    REPLY,
    SOCKET_ACTOR,
    SOCKET_CALLER,
    Answer,
    Resequencer,
)
from headway.runtime.ray.messages import ExchangeReply
from headway.runtime.ray.object_store import decode, encode
from headway.runtime.ray.remote_calls import RefWatcher
from headway.runtime.rpc.links import Handlers, LinkMessage
from headway.runtime.rpc.protocols import ActorCallerMessages
from headway.runtime.rpc.sockets import SocketLink

MAX_IN_FLIGHT = 2
"""The most exchanges that one caller has open. Later messages gather for the next exchange."""

_EXCHANGE = "exchange"
_UNDELIVERED = ActorCallerMessages.undelivered.__name__


class CallerLink:
    """Implements `MessageLink` and `SocketCallerMessages`."""

    def __init__(
        self,
        objects: ObjectTable,
        watcher: RefWatcher,
        actor_id: int,
        incarnation: str,
        handlers: Handlers,
    ) -> None:
        self.load = [0, 0, 0]
        self.lost: Callable[[], None] = lambda: None
        self._loop, self._objects, self._watcher = objects.loop, objects, watcher
        self._actor_id = actor_id  # not Ray's handle, which would keep the actor alive
        self._incarnation = incarnation
        self._caller = secrets.token_hex(8)
        self._handlers = handlers
        self._numbers = count()
        self._replies = Resequencer()
        self._messages: list[LinkMessage] = []
        self._in_flight = self._unanswered = 0
        self._broken = False
        self._socket: SocketLink | None = None

    @property
    def is_idle(self) -> bool:
        return not (self._broken or self._unanswered or self._in_flight or self._messages)

    def use_socket(self, sock: socket.socket) -> None:
        handlers = SOCKET_CALLER.handlers(self)
        self._socket = SocketLink(self._loop, sock, handlers, self.close_socket)
        self._to_actor = SOCKET_ACTOR.stub(self._socket.send)
        self._to_actor.hello(self._caller)

    def close_socket(self) -> None:
        """An idle link goes on through Ray, which tells its next call if the actor has died."""
        if self._socket:
            self._socket.close()
            self._socket = None
            if self.is_idle:  # the actor forgets a caller with its socket
                self._caller, self._numbers = secrets.token_hex(8), count()
                self._replies = Resequencer()
            elif not self._broken:
                self._broken = True
                self._go_on()

    def send(self, name: str, /, *arguments: Any) -> None:
        if not self._messages:
            self._loop.writes.append(self._flush)
        self._messages.append((name, arguments))
        self._unanswered += name == CALL

    def is_drained(self) -> bool:
        return not self._messages and (self._socket is None or self._socket.is_drained())

    def reply(self, encoded: bytes | ExchangeReply) -> None:
        number, messages, load = decode(encoded)
        self._loop.traffic += len(messages)
        for name, arguments in self._replies.put(number, messages):
            self._unanswered -= name == REPLY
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
        actor = self._objects.find(self._actor_id)
        if actor is None or self._broken:
            return
        messages, self._messages = self._messages, []
        encoded = encode((self._incarnation, self._caller, next(self._numbers), messages))
        if type(encoded) is bytes and not through_ray:
            self._to_actor.exchange(encoded)
        else:
            self._in_flight += 1
            answer = internals.submit_call(actor.serialized_ref, _EXCHANGE, encoded)
            self._watcher.watch(answer, partial(self._answered, messages))

    def _answered(self, sent: list[LinkMessage], outcome: "Answer | BaseException") -> None:
        if isinstance(outcome, ray.ObjectRef):  # the actor owns it, so it fails if the actor dies
            self._watcher.watch(outcome, partial(self._answered, []))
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
            self._loop.writes.append(self._flush)
        elif not self._in_flight:
            undelivered, self._messages = self._messages, []
            for name, arguments in undelivered:
                if name == CALL:
                    self._handlers[_UNDELIVERED](arguments[0][0])
            self.lost()
