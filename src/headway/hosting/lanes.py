"""Where requests are prepared, so that a long one holds up neither streams nor its betters."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from headway.exceptions import DeadlineExceeded
from headway.runtime.scope import new_stopwatch
from headway.urgency import PriorityClass, Urgency

T = TypeVar("T")

INLINE_BYTES = 2 * 2**10
"""Up to this size, the work takes under a millisecond and is not worth a trip to a thread."""
LARGE_BYTES = 128 * 2**10


class Lanes:
    """One thread for each priority class and kind of body, started when first needed.

    Tokenising cannot be interrupted, so a shared pool would let bulk work hold every thread. One
    thread a lane also bounds the cores and memory that tokenising can take from the engine.
    """

    def __init__(self) -> None:
        self._lanes: defaultdict[tuple[PriorityClass, bool, bool], ThreadPoolExecutor] = (
            defaultdict(
                lambda: ThreadPoolExecutor(max_workers=1, thread_name_prefix="headway-tokenize")
            )
        )

    async def run(
        self, work: Callable[[], T], urgency: Urgency, *, size: int, compiles: bool = False
    ) -> T:
        """Runs `work` for a body of `size` bytes. Work that is cancelled or expires before its turn
        is dropped."""
        if size <= INLINE_BYTES and not compiles:
            return work()
        lane = self._lanes[urgency.priority_class, size > LARGE_BYTES, compiles]
        seconds = None if urgency.deadline is None else urgency.deadline - time.monotonic()
        watch = new_stopwatch()

        def begin() -> T:
            watch.stop(time.monotonic())
            return work()

        try:
            return await asyncio.wait_for(asyncio.wrap_future(lane.submit(begin)), seconds)
        except TimeoutError:
            raise DeadlineExceeded("the deadline passed before the prompt was tokenised") from None
