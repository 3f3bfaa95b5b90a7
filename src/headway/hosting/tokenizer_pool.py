"""Prepares requests on threads, so that a long prompt delays neither streams nor urgent work."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from headway.engine.grammars.pool import CompileAttempt, SlowCompile, current_attempt
from headway.hosting.semaphore import PrioritySemaphore, until_deadline
from headway.runtime.scope import new_stopwatch
from headway.urgency import PriorityClass, Urgency

T = TypeVar("T")

INLINE_BYTES = 2 * 2**10
"""Up to this size, the work takes under a millisecond and is not worth a trip to a thread."""
LARGE_BYTES = 128 * 2**10


class _PoolThread:
    def __init__(self) -> None:
        self._semaphore = PrioritySemaphore(1)
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="headway-tokenize")

    async def run(self, work: Callable[[], T], urgency: Urgency, attempt: CompileAttempt) -> T:
        watch = new_stopwatch()

        def begin() -> T:
            watch.stop(time.monotonic())
            current_attempt.set(attempt)
            return work()

        try:
            async with self._semaphore.hold(urgency), until_deadline(urgency):
                return await asyncio.wrap_future(self._executor.submit(begin))
        finally:
            attempt.abandoned.set()


class TokenizerPool:
    """One thread for each priority class and kind of body, started when first needed.

    Tokenising cannot be interrupted, so a shared pool would let bulk work hold every thread. Having
    one thread each also bounds the cores and memory that tokenising and compiling take from the
    engine. A grammar that proves slow to compile starts again on its class's thread for slow ones.
    """

    def __init__(self) -> None:
        self._threads = defaultdict[tuple[PriorityClass, bool, str], _PoolThread](_PoolThread)

    async def run(
        self, work: Callable[[], T], urgency: Urgency, *, size: int, compiles: bool = False
    ) -> T:
        """Runs `work` for a body of `size` bytes. Work that is cancelled or expires is dropped if
        it has not started, and stopped if it is compiling."""
        if size <= INLINE_BYTES and not compiles:
            return work()
        kind = "grammar" if compiles else "plain"
        with suppress(SlowCompile):
            thread = self._threads[urgency.priority_class, size > LARGE_BYTES, kind]
            return await thread.run(work, urgency, CompileAttempt(is_quick=True))
        thread = self._threads[urgency.priority_class, False, "slow grammar"]
        return await thread.run(work, urgency, CompileAttempt(is_quick=False))
