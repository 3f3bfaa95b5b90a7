"""A queue of things that each cost the same, such as a shared queue's items or a pool's calls."""

from collections.abc import Hashable
from typing import Generic, TypeVar

from headway.scheduling.queue import FairQueue
from headway.scheduling.starvation import Starvation

T = TypeVar("T", bound=Hashable)


class Backlog(Generic[T]):
    """Gives out items in order of urgency, and a share of them to starved priorities."""

    def __init__(self, starvation: Starvation) -> None:
        self._queue = FairQueue[T]()
        self._starvation = starvation

    def __len__(self) -> int:
        return len(self._queue)

    def push(self, item: T, priority: float, tenant: str, now: float) -> None:
        self._queue.push(item, priority, tenant)
        self._starvation.arrived(priority, now)

    def pop(self, now: float) -> T:
        """The backlog must not be empty."""
        first, starved = self._queue.peek(), self._starvation.due(now)
        item = first if starved is None else self._queue.peek(starved)
        assert item is not None
        if item is first:
            self._starvation.served([self.priority_of(item)], 1, now)
        else:
            self._starvation.served_starved([self.priority_of(item)], 1)
        self._queue.charge(item, 1)
        self.remove(item)
        return item

    def remove(self, item: T) -> None:
        priority = self.priority_of(item)
        self._queue.remove(item)
        if not self._queue.has(priority):
            self._starvation.left(priority)

    def priority_of(self, item: T) -> float:
        return self._queue.rank(item)[0]
