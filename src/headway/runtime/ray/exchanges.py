"""How the messages between a caller and an actor travel in Ray's actor calls, many to a call.

Each *exchange* takes the caller's new messages there, and its result brings the actor's back. While
a caller has unanswered calls, the actor keeps its latest exchange open to answer with. Ray may
reorder calls to a threaded actor, so both directions are numbered.

An open exchange holds one of Ray's threads, whose number is fixed. When few are left, an exchange
returns a promise of its answer instead. An async Ray actor would have no such limit, but each of
its calls switches threads several more times.

On one node, the same exchanges go through a socket, and none stays open. Those that hold refs or
large values still go through Ray, which must count and store them.
"""

from typing import Any, Protocol, TypeAlias

import ray

from headway.runtime.ray.messages import ExchangeReply
from headway.runtime.rpc.links import LinkMessage, Service
from headway.runtime.rpc.protocols import ActorCallerMessages, ActorServerMessages

CALL, REPLY = ActorServerMessages.call.__name__, ActorCallerMessages.reply.__name__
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


SOCKET_CALLER = Service(SocketCallerMessages)
SOCKET_ACTOR = Service(SocketActorMessages)


class Resequencer:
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
