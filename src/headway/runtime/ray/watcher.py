"""Brings the results of Ray's calls into the loop."""

import time
from collections.abc import Callable
from functools import partial
from math import inf
from threading import current_thread, main_thread
from typing import Any

import ray

from headway.runtime.loop import Loop

Outcome = Callable[[Any, BaseException | None], None]
"""Gets a value, or else an error. It runs under the loop's lock."""

_LOOK_SECONDS = 0.1


class Watcher:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._watched: dict[Any, None] = {}

    def watch(self, ref: Any, outcome: Outcome) -> None:
        self._watched[ref] = None
        # What `ref.future()` is built on, at half the cost. It gives an error as a value.
        ref._on_completed(partial(self.post, self._deliver, ref, outcome))

    def post(self, callback: Callable[..., object], *args: Any) -> None:
        """From a thread that must not wait for the lock, since its holder may be waiting on Ray."""
        self._loop.soon(callback, *args)
        self._loop.waker.wake()

    def wait_as_task(self, ready: Callable[[], object], timeout: float | None = None) -> bool:
        """Ray frees a task's CPUs only while its main thread is blocked in Ray."""
        if current_thread() is not main_thread():
            return self._loop.wait(ready, timeout)
        deadline = inf if timeout is None else time.monotonic() + timeout
        while not self._loop.wait(ready, 0):
            if (left := min(deadline - time.monotonic(), _LOOK_SECONDS)) <= 0 or self._loop.closed:
                return False
            with self._loop:
                watched = list(self._watched)
            if not watched:
                self._loop.wait(lambda: self._watched or ready(), left)
            elif done := ray.wait(watched, timeout=left, fetch_local=False)[0]:
                self._loop.wait(lambda: done[0] not in self._watched, left)
        return True

    def _deliver(self, ref: Any, outcome: Outcome, result: Any) -> None:
        self._watched.pop(ref, None)
        self._loop.notify()
        failed = isinstance(result, BaseException)
        outcome(None if failed else result, result if failed else None)
