"""Lets a bounded amount of work through at a time, in order of urgency."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from headway.exceptions import DeadlineExceeded
from headway.scheduling.queue import FairQueue
from headway.urgency import Urgency


class PrioritySemaphore:
    """A weighted semaphore for one event loop, whose waiters go by priority and then by tenant.

    A tenant is charged the seconds for which it holds the semaphore.
    """

    def __init__(self, capacity: int) -> None:
        self._free = capacity
        self._queue = FairQueue[asyncio.Event]()
        self._amounts: dict[asyncio.Event, int] = {}

    @asynccontextmanager
    async def hold(self, urgency: Urgency, amount: int = 1) -> AsyncIterator[None]:
        """`amount` must be within the capacity. The wait may raise `DeadlineExceeded`."""
        waiter, began = asyncio.Event(), None
        self._amounts[waiter] = amount
        self._queue.push(waiter, urgency.priority, urgency.tenant)
        self._admit()
        try:
            async with until_deadline(urgency):
                await waiter.wait()
            began = time.monotonic()
            yield
        finally:
            self._queue.charge(waiter, time.monotonic() - began if began else 0)
            self._queue.remove(waiter)
            self._free += self._amounts.pop(waiter) * waiter.is_set()
            self._admit()

    def _admit(self) -> None:
        while (waiter := self._queue.peek()) and self._amounts[waiter] <= self._free:
            self._queue.take(waiter)
            self._free -= self._amounts[waiter]
            waiter.set()


@asynccontextmanager
async def until_deadline(
    urgency: Urgency, awaited: str = "the request reached the model"
) -> AsyncIterator[None]:
    """Cancels the block at the deadline, and raises `DeadlineExceeded` about `awaited`."""
    seconds = None if urgency.deadline is None else urgency.deadline - time.monotonic()
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise DeadlineExceeded(f"the deadline passed before {awaited}") from None
