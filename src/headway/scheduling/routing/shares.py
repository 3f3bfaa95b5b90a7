"""Which batch job's line goes to a model next."""

from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

from headway.scheduling.queue import FairQueue

T = TypeVar("T", bound=Hashable)


def lines_in_flight(room: int) -> int:
    """How many job lines a model is sent at a time. `room` is twice what it runs at once, so some
    lines wait at its engine to fill a free slot, and room remains for other bulk requests."""
    return max(1, room * 3 // 4)


class JobShares(Generic[T]):
    """Shares a model fairly among jobs: the job that has had the fewest tokens goes first.

    A line's cost is known only when it ends. Until then it counts as what was expected of it, or
    one job would take every slot that comes free in the meantime.
    """

    def __init__(self) -> None:
        self._queue = FairQueue[T]()
        self._expected: dict[T, float] = {}

    def add(self, line: T, job: str, expected: float) -> None:
        self._queue.push(line, 0, job)
        self._expected[line] = expected

    def release(self, room: int) -> Iterator[T]:
        """The lines to send now."""
        queue = self._queue
        while queue.size - len(queue) < lines_in_flight(room) and (line := queue.peek()):
            queue.take(line)
            queue.charge(line, self._expected[line])
            yield line

    def remove(self, line: T, cost: float | None = None) -> None:
        """`cost` is the actual cost, if the line was answered."""
        expected = self._expected.pop(line)
        if cost is not None:
            self._queue.charge(line, cost - expected)
        self._queue.remove(line)
