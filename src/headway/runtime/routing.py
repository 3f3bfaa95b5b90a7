"""What `deployments/` needs of the runtime to route calls over interchangeable actors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

from headway.exceptions import HeadwayError
from headway.runtime.options import MethodOptions
from headway.runtime.refs import ObjectRef
from headway.scheduling.routing.affinity import PrefixHashes
from headway.scheduling.slots import CONTROL, Slots
from headway.telemetry.stats import StatsSnapshot
from headway.urgency import Urgency

DUPLEX = "duplex:"
"""Goes before the name of the method that a `DuplexStream` calls."""
MULTIPLEXED = " (multiplexed)"
"""Goes after the name of a method that is called for one model. The model's id is then the call's
first argument, and the id's hash is its only prefix hash."""
current_model_id = ContextVar("model_id", default="")
"""The model that the running call or batch is for. The calls that it makes do not inherit this."""
STREAM_WINDOW = 64
"""How many items a `RoutedActor`'s generator may run ahead of its reader."""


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
    """Set by the runtime: whether all of the actor's replies have left the process."""
    read_stats: Callable[[], StatsSnapshot]
    """Set by the runtime: the stats of the actor's calls."""

    @abstractmethod
    def resolve(self, name: str, streaming: bool) -> Callable[..., Any]:
        """The function that a call runs. A control call runs the method of that name instead."""

    @abstractmethod
    def label(self, name: str) -> str:
        """The name of a routed call's span."""


class RoutedCall(Protocol):
    """A call whose arguments are captured, and whose actor is for a `Route` to choose."""

    method: str
    urgency: Urgency
    prefix_hashes: PrefixHashes
    route_state: Any
    """The route's own state for the call."""
    held_since: float | None
    """The route sets it if the call has to wait. That wait counts as part of the actor's queue."""
    cancelled: bool

    @property
    def is_stream(self) -> bool: ...


class Route(Protocol):
    """Chooses an actor for each call. Its methods run under the loop's lock, and must not block."""

    def expect(self, call: RoutedCall) -> None:
        """A call is waiting for its inputs. It will be offered, or withdrawn."""

    def offer(self, call: RoutedCall) -> None:
        """The route now has the call, until it gives it to `dispatch` or `reject`."""

    def withdraw(self, call: RoutedCall) -> None:
        """A call that the route has or expects was cancelled, has expired, or lost an input."""

    def reprioritize(self, call: RoutedCall) -> None:
        """A call that the route has was given a better priority."""

    def ended(self, call: RoutedCall) -> None:
        """A dispatched call has its reply."""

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
        """Receives what the actor posts, for a call made under the same hold of the lock."""

    def post(self, call: ObjectRef, payload: bytes) -> None:
        """Sends the running call a message of its duplex stream."""

    def load(self, actor: ObjectRef) -> Sequence[int]:
        """All callers' unfinished calls at a `RoutedActor`, by class, as last known."""


_CONTROL_URGENCY = Urgency(CONTROL)


@dataclass(frozen=True, kw_only=True)
class ControlOptions(MethodOptions):
    """For the system's own calls. They inherit no urgency, and no cancellation."""

    def urgency(self) -> Urgency:
        return _CONTROL_URGENCY
