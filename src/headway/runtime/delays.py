"""How much of a call's time goes on waiting: its own, and that of the calls that it makes."""

from collections.abc import Iterable
from dataclasses import dataclass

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
