"""What one running task or call has submitted and waits for, so that cancellation and donation
can be passed on."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from math import inf

from headway.runtime.delays import Delays
from headway.telemetry.stats import Stopwatch


class Trail(list[int]):
    """Ids of objects, from which those that have their values are dropped now and then."""

    __slots__ = ("_prune_at",)

    def __init__(self) -> None:
        self._prune_at = 64

    def add(self, ids: list[int], is_pending: Callable[[int], bool]) -> None:
        if len(self) > self._prune_at:
            self[:] = filter(is_pending, dict.fromkeys(self))
            self._prune_at = 2 * len(self) + 64
        self += ids


class Scope:
    """Most work submits nothing, so the trails are made on first use."""

    lifted: float = inf
    """The best priority that has been donated to the work since it started."""
    when_lifted: Callable[[float], object] | None = None
    """For work that has a queue of its own. It runs on any thread, and must not block."""
    post: Callable[[bytes], None] | None = None
    when_posted: Callable[[bytes], object] | None = None
    """These two are the actor's end of a duct."""
    submitted: Trail | None = None
    awaited: Trail | None = None
    asked_at = 0.0
    """For a served call, when it came, less the time that its caller had held it."""
    delays: Delays | None = None

    def timed(self) -> Delays:
        if self.delays is None:
            self.delays = Delays()
        return self.delays


current_scope = ContextVar[Scope | None]("scope", default=None)


def new_stopwatch() -> Stopwatch:
    """For work that the current call gives to an engine. Its waits count as the call's."""
    watch = Stopwatch()
    if scope := current_scope.get():
        watch.asked_at = scope.asked_at
        scope.timed().follow(watch)
    return watch


while_blocked = ContextVar[Callable[[], AbstractContextManager[None]] | None](
    "blocked", default=None
)
"""For work that holds something that it must lend while it is blocked in `get` or `wait`."""
