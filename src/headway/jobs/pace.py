"""Keeps long work on files from taking the cores and the GIL from urgent requests."""

import time
from collections.abc import Callable

SLICE_SECONDS = 0.002
SHARE = 0.1
"""The part of a core that paced work gets while urgent requests run."""
MAX_SLEEP_SECONDS = 0.1


class Stopped(Exception):
    """The server is stopping."""


class Pacer:
    """Limits the CPU time of one piece of work, by putting its thread to sleep."""

    def __init__(self, must_yield: Callable[[], bool]) -> None:
        """`must_yield` may raise `Stopped`."""
        self._must_yield = must_yield
        self._slice_ends = 0.0
        self._spent = time.process_time()  # not thread time: an upload uses several threads

    def yield_cpu(self) -> None:
        """Sleeps if the time slice is used up and urgent requests are running. Call it often."""
        if time.monotonic() < self._slice_ends:
            return
        if self._must_yield():
            time.sleep(min(MAX_SLEEP_SECONDS, (time.process_time() - self._spent) / SHARE))
        self._slice_ends, self._spent = time.monotonic() + SLICE_SECONDS, time.process_time()
