"""What one running task or call has submitted and waits for, so that cancellation and donation
can be passed on."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from math import inf

from headway.telemetry.stats import Stopwatch

Waited = tuple[float, float]
"""Seconds in queues, and seconds waiting for devices."""


@dataclass(slots=True)
class _Path:
    """Adds up the waits of stretches of time, given in order of their ends.

    A stretch counts only by the share of it that no earlier one covers, so that work that is done
    side by side does not add up to more time than has passed.
    """

    queue: float = 0.0
    device: float = 0.0
    covered_until: float = 0.0

    def add(self, began: float, ended: float, queue: float, device: float) -> None:
        if ended > began and ended > self.covered_until:
            share = min(1.0, (ended - self.covered_until) / (ended - began))
            self.queue += share * queue
            self.device += share * device
            self.covered_until = ended

    def with_watches(self, watches: Iterable[Stopwatch], now: float) -> Waited:
        path = _Path(self.queue, self.device, self.covered_until)
        for watch in sorted(watches, key=lambda watch: watch.ended or now):
            path.add(watch.began, watch.ended or now, watch.queue(now), watch.device)
        return path.queue, path.device


class Delays:
    __slots__ = ("_own", "_watches", "_whole", "is_wanted")

    def __init__(self, *, is_wanted: bool = False) -> None:
        self.is_wanted = is_wanted
        """Whether its caller asked for them. Only then are those of its own calls asked for."""
        self._own, self._whole = _Path(), _Path()
        self._watches: set[Stopwatch] = set()

    @property
    def is_queued(self) -> bool:
        """Whether it has work in a queue, and none that is running."""
        states = [watch.is_queued for watch in self._watches.copy() if watch.ended is None]
        return bool(states) and all(states)

    def follow(self, watch: Stopwatch) -> None:
        """Counts work of its own, as that goes on."""
        self._watches.add(watch)

    def settle(self, watch: Stopwatch, now: float) -> None:
        """Lets go of work that has ended, for a call that may have any amount of it."""
        self._watches.discard(watch)
        self.add_own(watch.began, now, watch.queue(now), watch.device)

    def add_own(self, began: float, ended: float, queue: float, device: float) -> None:
        self._own.add(began, ended, queue, device)
        self._whole.add(began, ended, queue, device)

    def add(self, began: float, ended: float, queue: float, device: float) -> None:
        """Counts the waits of a call that it made."""
        self._whole.add(began, ended, queue, device)

    def add_all(self, began: float, ended: float, other: "Delays") -> None:
        """Counts the waits of a batch that it had an item in."""
        self._own.add(began, ended, *other.own(ended))
        self._whole.add(began, ended, *other.whole(ended))

    def own(self, now: float) -> Waited:
        return self._own.with_watches(self._watches.copy(), now)

    def whole(self, now: float) -> Waited:
        return self._whole.with_watches(self._watches.copy(), now)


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


class TaskScope:
    """Most work submits nothing, so the trails are made on first use."""

    lifted: float = inf
    """The best priority that has been donated to the work since it started."""
    when_donated: Callable[[float], object] | None = None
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


current_scope = ContextVar[TaskScope | None]("scope", default=None)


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
