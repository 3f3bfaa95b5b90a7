"""Keeps long work on files from taking the cores and the GIL from urgent requests."""

import time
from collections.abc import Callable

SLICE_SECONDS = 0.002
SHARE = 0.1
"""The part of a core that it gets beside urgent work."""
LONGEST_REST = 0.1


class Stopped(Exception):
    """The server is stopping."""


class Pacer:
    """For one piece of work, on a thread that may sleep."""

    def __init__(self, must_yield: Callable[[], bool]) -> None:
        """`must_yield` may raise `Stopped`."""
        self._must_yield = must_yield
        self._slice_ends = 0.0
        self._spent = time.process_time()  # since an upload's cost falls on several threads

    def yield_cpu(self) -> None:
        """Call it often."""
        if time.monotonic() < self._slice_ends:
            return
        if self._must_yield():
            time.sleep(min(LONGEST_REST, (time.process_time() - self._spent) / SHARE))
        self._slice_ends, self._spent = time.monotonic() + SLICE_SECONDS, time.process_time()
