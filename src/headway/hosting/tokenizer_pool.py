"""Where requests are prepared, so that a long one holds up neither streams nor its betters."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from enum import Enum, auto
from typing import TypeVar

from headway.engine.grammars import CompileAttempt, SlowCompile, current_attempt
from headway.hosting.semaphore import PrioritySemaphore, until_deadline
from headway.runtime.scope import new_stopwatch
from headway.urgency import PriorityClass, Urgency

T = TypeVar("T")

INLINE_BYTES = 2 * 2**10
"""Up to this size, the work takes under a millisecond and is not worth a trip to a thread."""
LARGE_BYTES = 128 * 2**10


class _Kind(Enum):
    PLAIN = auto()
    QUICK_GRAMMAR = auto()
    SLOW_GRAMMAR = auto()


class _Lane:
    def __init__(self) -> None:
        self._gate = PrioritySemaphore(1)
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="headway-tokenize")

    async def run(self, work: Callable[[], T], urgency: Urgency, attempt: CompileAttempt) -> T:
        watch = new_stopwatch()

        def begin() -> T:
            watch.stop(time.monotonic())
            current_attempt.set(attempt)
            return work()

        try:
            async with self._gate.hold(urgency), until_deadline(urgency):
                return await asyncio.wrap_future(self._thread.submit(begin))
        finally:
            attempt.abandoned.set()


class TokenizerPool:
    """One thread for each priority class and kind of body, started when first needed.

    Tokenising cannot be interrupted, so a shared pool would let bulk work hold every thread. One
    thread a lane also bounds the cores and memory that tokenising and compiling can take from the
    engine. A grammar that proves slow to compile starts again in its class's lane for those.
    """

    def __init__(self) -> None:
        self._lanes = defaultdict[tuple[PriorityClass, bool, _Kind], _Lane](_Lane)

    async def run(
        self, work: Callable[[], T], urgency: Urgency, *, size: int, compiles: bool = False
    ) -> T:
        """Runs `work` for a body of `size` bytes. Work that is cancelled or expires is dropped if
        it has not had its turn, and stopped if it is compiling."""
        if size <= INLINE_BYTES and not compiles:
            return work()
        kind = _Kind.QUICK_GRAMMAR if compiles else _Kind.PLAIN
        with suppress(SlowCompile):
            lane = self._lanes[urgency.priority_class, size > LARGE_BYTES, kind]
            return await lane.run(work, urgency, CompileAttempt(is_quick=True))
        lane = self._lanes[urgency.priority_class, False, _Kind.SLOW_GRAMMAR]
        return await lane.run(work, urgency, CompileAttempt(is_quick=False))
