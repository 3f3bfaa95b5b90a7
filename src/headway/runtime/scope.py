"""What the runtime tracks for each running task or call, so that it can pass on cancellation and
donation, and report how long the work waited."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from math import inf

from headway.telemetry.stats import Stopwatch

Waited = tuple[float, float]
"""Seconds in queues, and seconds waiting for devices."""


class PendingIds(list[int]):
    """Ids of objects. Those that have their values are pruned whenever the list has doubled."""

    __slots__ = ("_prune_at",)

    def __init__(self) -> None:
        self._prune_at = 64

    def add(self, ids: list[int], is_pending: Callable[[int], bool]) -> None:
        if len(self) > self._prune_at:
            self[:] = filter(is_pending, dict.fromkeys(self))
            self._prune_at = 2 * len(self) + 64
        self += ids


class TaskScope:
    """The state of one running task or actor call. Most use none of it, so it is made lazily."""

    donated_priority: float = inf
    """The best priority that has been donated to the work since it started."""
    when_donated: Callable[[float], object] | None = None
    """Set by work that has a queue of its own. It runs on any thread, and must not block."""
    post: Callable[[bytes], None] | None = None
    when_posted: Callable[[bytes], object] | None = None
    """`post` and `when_posted` are the actor's end of a duplex stream."""
    submitted: PendingIds | None = None
    awaited: PendingIds | None = None
    asked_at = 0.0
    """For a `RoutedActor`'s call: when it arrived, less the time in its caller's router."""
    delays: "Delays | None" = None

    def timed(self) -> "Delays":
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
"""Set by work that holds a device's turn, to release it while blocked in `get` or `wait`."""


@dataclass(slots=True)
class _WaitTotals:
    """Adds up the waits within intervals of time, given in order of their ends.

    An interval counts only by the share that no earlier interval covers, so that concurrent work
    does not add up to more time than has passed.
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
        totals = _WaitTotals(self.queue, self.device, self.covered_until)
        for watch in sorted(watches, key=lambda watch: watch.ended or now):
            totals.add(watch.began, watch.ended or now, watch.queue(now), watch.device)
        return totals.queue, totals.device


class Delays:
    """How long a call has waited: `own` for its own work, and `whole` with the calls it made."""

    __slots__ = ("_own", "_watches", "_whole", "is_wanted")

    def __init__(self, *, is_wanted: bool = False) -> None:
        self.is_wanted = is_wanted
        """Whether the caller asked for the delays. Only then do the nested calls report theirs."""
        self._own, self._whole = _WaitTotals(), _WaitTotals()
        self._watches: set[Stopwatch] = set()

    @property
    def is_queued(self) -> bool:
        """Whether the call has work in a queue, and none that is running."""
        states = [watch.is_queued for watch in self._watches.copy() if watch.ended is None]
        return bool(states) and all(states)

    def follow(self, watch: Stopwatch) -> None:
        """Starts counting a piece of the call's own work."""
        self._watches.add(watch)

    def settle(self, watch: Stopwatch, now: float) -> None:
        """Adds ended work to the totals and drops its stopwatch, which would otherwise pile up."""
        self._watches.discard(watch)
        self.add_own(watch.began, now, watch.queue(now), watch.device)

    def add_own(self, began: float, ended: float, queue: float, device: float) -> None:
        self._own.add(began, ended, queue, device)
        self._whole.add(began, ended, queue, device)

    def add(self, began: float, ended: float, queue: float, device: float) -> None:
        """Counts the waits of a nested call."""
        self._whole.add(began, ended, queue, device)

    def add_all(self, began: float, ended: float, other: "Delays") -> None:
        """Counts the waits of a batch in which the call had an item."""
        self._own.add(began, ended, *other.own(ended))
        self._whole.add(began, ended, *other.whole(ended))

    def own(self, now: float) -> Waited:
        return self._own.with_watches(self._watches.copy(), now)

    def whole(self, now: float) -> Waited:
        return self._whole.with_watches(self._watches.copy(), now)
