"""What a layer above needs to spread calls over interchangeable actors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from headway.exceptions import HeadwayError
from headway.runtime.options import MethodOptions
from headway.runtime.refs import ObjectRef
from headway.scheduling.routing.affinity import PrefixHashes
from headway.scheduling.slots import CONTROL, Slots
from headway.telemetry.stats import StatsSnapshot
from headway.urgency import Urgency

DUCT = "duct:"
"""Goes before the name of the method that a duct calls."""
STREAM_WINDOW = 64
"""How many items a `RoutedActor` actor's generator may run ahead of its reader."""


class PlainItem(tuple[Any, ...]):
    """A stream's item that holds only built-in values, which its generator never changes again.

    It is pickled only once, as part of the message that carries it. The reader gets a tuple.
    """

    __slots__ = ()


class RoutedActor(ABC):
    """The base of an async actor that routed calls go to.

    Its callers can read its load, and learn after its death which of their calls had started. Its
    streams wait for their readers, and are cancelled when those are dropped.
    """

    slots: Slots
    has_delivered: Callable[[], bool]
    """Set by the runtime: whether all of its answers have left the process."""
    read_stats: Callable[[], StatsSnapshot]
    """Set by the runtime: the figures of its calls."""

    @abstractmethod
    def resolve(self, name: str, streaming: bool) -> Callable[..., Any]:
        """What a call runs, unless it is a control call."""

    @abstractmethod
    def label(self, name: str) -> str:
        """What such a call is named in a trace."""


class RoutedCall(Protocol):
    """A call whose arguments are captured, and whose actor is for a `Route` to choose."""

    urgency: Urgency
    prefix_hashes: PrefixHashes
    ticket: Any
    """The route's own note."""
    held_since: float | None
    """The route sets it if the call has to wait. That wait counts as part of the actor's queue."""
    cancelled: bool

    @property
    def is_stream(self) -> bool: ...


class Route(Protocol):
    """Its methods run under the loop's lock, on any thread, and must not block."""

    def expect(self, call: RoutedCall) -> None:
        """A call is waiting for its inputs. It will be offered, or withdrawn."""

    def offer(self, call: RoutedCall) -> None:
        """The route now has the call, until it gives it to `dispatch` or `reject`."""

    def withdraw(self, call: RoutedCall) -> None:
        """A call that the route has or expects was cancelled, has expired, or lost an input."""

    def lift(self, call: RoutedCall) -> None:
        """A call that the route has was given a better priority."""

    def ended(self, call: RoutedCall) -> None:
        """A dispatched call has its answer."""

    def lost(self, call: RoutedCall, *, started: bool) -> None:
        """A dispatched call's actor died. The route has the call again."""


class CallDispatcher(Protocol):
    """A backend's side of routing. Hold the loop's lock."""

    def dispatch(self, call: Any, actor: ObjectRef) -> None: ...

    def reject(self, call: Any, error: HeadwayError) -> None: ...

    def expire(self, call: Any) -> None:
        """Fails a dispatched call with `DeadlineExceeded`, without waiting for its actor."""

    def ping(self, call: ObjectRef) -> None:
        """Has the call's actor post an empty message to `listen`'s receiver. The runtime answers
        from its own thread, so silence means a frozen process, not a busy method."""

    def listen(self, call: ObjectRef, receiver: Callable[[bytes], object]) -> None:
        """Makes a duct of a call that was made under the same hold of the lock."""

    def post(self, call: ObjectRef, payload: bytes) -> None: ...

    def load(self, actor: ObjectRef) -> Sequence[int]:
        """All callers' unfinished calls at a `RoutedActor` actor, by class, as last known."""


_CONTROL_URGENCY = Urgency(CONTROL)


@dataclass(frozen=True, kw_only=True)
class ControlOptions(MethodOptions):
    """For the system's own calls. They inherit nothing, and are not cancelled with their maker."""

    def urgency(self) -> Urgency:
        return _CONTROL_URGENCY
