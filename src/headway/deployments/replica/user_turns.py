"""Gives a user's code turns on a device: it holds one while it runs, and not while it waits."""

import asyncio
import select
import time
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import get_ident
from types import coroutine
from typing import Any

from headway.deployments.replica.context import timeline_tag
from headway.device.lock import DeviceLock
from headway.runtime.scope import current_scope, while_blocked
from headway.urgency import current_urgency


class UserTurns:
    """Each call has its own `DeviceLock`, so one replica's calls are ordered like any others."""

    def __init__(self, folder: Path, device: str) -> None:
        self._new_lock = partial(DeviceLock, folder, device, tag=timeline_tag())
        self._spare: list[DeviceLock] = []

    def run(self, function: Callable[[], Any]) -> Any:
        """Calls a sync function within a turn. Blocks until the turn comes."""
        with self._borrow_lock() as lock:
            _acquire(lock)
            with _holding(lock):
                return function()

    @coroutine
    def drive(self, work: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Awaits `work`, with a turn for each stretch between two of its own awaits."""
        resume: Callable[[], Any] = partial(work.send, None)
        with self._borrow_lock() as lock:
            while True:
                try:
                    yield from _acquire_async(lock).__await__()
                except asyncio.CancelledError as cancelled:
                    resume = partial(work.throw, cancelled)
                    continue
                with _holding(lock):
                    try:
                        awaited = resume()
                    except StopIteration as done:
                        return done.value
                resume = partial(work.send, None)
                try:
                    yield awaited
                except BaseException as error:
                    resume = partial(work.throw, error)

    @contextmanager
    def _borrow_lock(self) -> Iterator[DeviceLock]:
        try:
            lock = self._spare.pop()
        except IndexError:
            lock = self._new_lock()
        try:
            yield lock
        finally:
            self._spare.append(lock)


@contextmanager
def _holding(lock: DeviceLock) -> Iterator[None]:
    """Releases the turn after the block, and while the block waits in `get` or `wait`."""
    holder: int | None = get_ident()

    @contextmanager
    def yield_turn() -> Iterator[None]:
        if get_ident() != holder:  # a thread or task that the holder started
            yield
            return
        lock.release()
        try:
            yield
        finally:
            _acquire(lock)

    previous = while_blocked.set(yield_turn)
    try:
        yield
    finally:
        holder = None
        while_blocked.reset(previous)
        lock.release()


@contextmanager
def _waiting() -> Iterator[None]:
    """Counts the block as the current call's wait for the device."""
    began = time.monotonic()
    try:
        yield
    finally:
        if scope := current_scope.get():
            scope.timed().add_own(began, now := time.monotonic(), 0, now - began)


def _acquire(lock: DeviceLock) -> None:
    poller = select.poll()
    poller.register(lock, select.POLLIN)
    while (seconds := lock.ask(current_urgency().priority)) is not None:
        with _waiting():
            poller.poll(seconds * 1000)


async def _acquire_async(lock: DeviceLock) -> None:
    events, woken = asyncio.get_running_loop(), asyncio.Event()
    while (seconds := lock.ask(current_urgency().priority)) is not None:
        woken.clear()
        events.add_reader(lock.fileno(), woken.set)
        try:
            with suppress(TimeoutError), _waiting():
                async with asyncio.timeout(seconds):  # Python 3.11's `wait_for` can lose a cancel
                    await woken.wait()
        except asyncio.CancelledError:
            lock.withdraw()
            raise
        finally:
            events.remove_reader(lock.fileno())
