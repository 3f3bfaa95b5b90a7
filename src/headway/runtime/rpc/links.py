"""How messages travel between the parts of a runtime.

On a link, a message is a tuple of a name and arguments. Senders and receivers never see that form:
a `Service` gives them the typed methods of `protocols.py`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, cast

from headway.runtime.loop import Loop

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

LinkMessage = tuple[str, tuple[Any, ...]]
Handlers = dict[str, Callable[..., Any]]
"""A receiver's methods, by the names of their messages."""


class Service(Generic[T]):
    """Ties a protocol to links, so that mypy checks both ends of each message."""

    def __init__(self, protocol: Callable[..., T]) -> None:
        self._names = [name for name in dir(protocol) if not name.startswith("_")]

    def stub(self, send: Callable[..., object]) -> T:
        """The sender's end, on which `stub.name(*arguments)` is `send("name", *arguments)`."""
        return cast(T, SimpleNamespace(**{name: partial(send, name) for name in self._names}))

    def handlers(self, receiver: T) -> Handlers:
        return {name: getattr(receiver, name) for name in self._names}


def bind(handler: Callable[Concatenate[T, P], R], sender: T) -> Callable[P, R]:
    """Passes a link's sender as a handler's first argument. A `partial` would lose the types."""
    return MethodType(handler, sender)


class MessageLink(Protocol):
    """An ordered connection to one receiver."""

    def send(self, name: str, /, *arguments: Any) -> None:
        """Never blocks or raises. Call it with the loop's lock held."""

    def is_drained(self) -> bool:
        """Whether all that was sent has left this process."""


class LocalLink:
    """A link within one process. Nothing is copied, and handlers run before the lock is freed."""

    def __init__(self, loop: Loop, handlers: Handlers) -> None:
        self._post = loop.post
        self._handlers = handlers

    def send(self, name: str, /, *arguments: Any) -> None:
        self._post((self._handlers[name], arguments))

    def is_drained(self) -> bool:
        return True


class LoadReporter(Protocol):
    """Lets a `RoutedActor`'s callers see its load, and which of their calls it has started."""

    def count(self, priority: float, change: int) -> None:
        """Changes the number of unfinished calls in this priority's class."""

    def started(self, call_id: int) -> int:
        """Records that a call has started. Returns the record's offset, which is never 0."""

    def answered(self, offset: int, has_left: Callable[[], bool]) -> None:
        """Frees a record, once `has_left` says that the call's reply has left this process."""

    def has_delivered(self) -> bool:
        """Whether every reply has left this process."""


Accept = Callable[[Handlers, Callable[[], None]], MessageLink]
"""Opens a link, given the handlers for what arrives on it and what to call when it is lost."""


class Transport(Protocol):
    """Makes links between callers and actors. Hold the loop's lock."""

    def connect(
        self, actor_id: int, address: str, handlers: Handlers, lost: Callable[[], None]
    ) -> tuple[MessageLink, Sequence[int]]:
        """Returns a link, and a live view of the actor's load.

        Raises `ConnectionError` or `FileNotFoundError` if the actor is no longer there, and any
        other `OSError` if it is worth trying again.
        """

    def listen(self, called: Callable[[Accept], object], *, is_routed: bool) -> LoadReporter | None:
        """Makes this process's actor reachable. `is_routed` says that it is a `RoutedActor`."""
