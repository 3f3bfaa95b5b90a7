"""Messages between the parts of a runtime.

A message is a name and arguments. The receiver's method `on_<name>` handles it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, cast

from headway.runtime.loop import Loop

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

Message = tuple[str, tuple[Any, ...]]
Handlers = dict[str, Callable[..., None]]


class MessageLink(Protocol):
    def send(self, name: str, /, *arguments: Any) -> None:
        """Never blocks or raises. Call it with the loop's lock held."""

    def is_drained(self) -> bool:
        """Whether all that was sent has left this process."""


class LoadReporter(Protocol):
    """What a served actor lets its callers know: its load, and the calls that it has started."""

    def count(self, priority: float, change: int) -> None: ...

    def started(self, call_id: int) -> int:
        """Returns the place of its entry, which is never 0."""

    def answered(self, place: int, has_left: Callable[[], bool]) -> None:
        """The entry stays until the answer has left this process."""

    def has_delivered(self) -> bool: ...


Accept = Callable[[Handlers, Callable[[], None], object], MessageLink]
"""Takes a new caller's link, given its handlers, what to call when it is lost, and the first
argument of each handler."""


class Transport(Protocol):
    """Carries messages between callers and actors, in order. Hold the loop's lock."""

    def connect(
        self, actor_id: int, address: Any, handlers: Handlers, lost: Callable[[], None]
    ) -> tuple[MessageLink, Sequence[int]]:
        """Returns a link, and a live view of the actor's load.

        Raises `ConnectionError` or `FileNotFoundError` if the actor is no longer there, and any
        other `OSError` if it is worth trying again.
        """

    def listen(self, called: Callable[[Accept], None], *, served: bool) -> LoadReporter | None:
        """Makes this process's actor reachable."""


def handlers(*receivers: object) -> Handlers:
    return {
        name.removeprefix("on_"): getattr(receiver, name)
        for receiver in receivers
        for name in dir(type(receiver))
        if name.startswith("on_")
    }


class Service(Generic[T]):
    """Ties a protocol of `protocols.py` to links, so that mypy checks both ends of a message."""

    def __init__(self, protocol: Callable[..., T]) -> None:
        self._names = [name for name in dir(protocol) if not name.startswith("_")]

    def stub(self, send: Callable[..., object]) -> T:
        """The sender's end, on which `stub.name(*arguments)` is `send("name", *arguments)`."""
        return cast(T, SimpleNamespace(**{name: partial(send, name) for name in self._names}))

    def handlers(self, receiver: T) -> Handlers:
        """The receiver's end, for a link to dispatch to."""
        return {name: getattr(receiver, name) for name in self._names}


def bind(handler: Callable[Concatenate[T, P], R], sender: T) -> Callable[P, R]:
    """Gives a handler its link's sender as the first argument. mypy cannot check `partial` so."""
    return MethodType(handler, sender)


class LocalLink:
    """Within one process. Nothing is copied."""

    def __init__(self, loop: Loop, handlers: Handlers, *sender: object) -> None:
        self._post = loop.post
        self._handlers = handlers
        self._sender = sender

    def send(self, name: str, /, *arguments: Any) -> None:
        self._post((self._handlers[name], self._sender + arguments))

    def is_drained(self) -> bool:
        return True
