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
    """Each call has a seat, so that the calls of one replica are ordered like any others."""

    def __init__(self, folder: Path, device: str) -> None:
        self._new_seat = partial(DeviceLock, folder, device, tag=timeline_tag())
        self._spare: list[DeviceLock] = []

    def run(self, function: Callable[[], Any]) -> Any:
        """Blocks."""
        with self._seat() as seat:
            _take(seat)
            with _holding(seat):
                return function()

    @coroutine
    def drive(self, work: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Awaits `work`, with a turn for each stretch between two of its own awaits."""
        resume: Callable[[], Any] = partial(work.send, None)
        with self._seat() as seat:
            while True:
                try:
                    yield from _take_async(seat).__await__()
                except asyncio.CancelledError as cancelled:
                    resume = partial(work.throw, cancelled)
                    continue
                with _holding(seat):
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
    def _seat(self) -> Iterator[DeviceLock]:
        try:
            seat = self._spare.pop()
        except IndexError:
            seat = self._new_seat()
        try:
            yield seat
        finally:
            self._spare.append(seat)


@contextmanager
def _holding(seat: DeviceLock) -> Iterator[None]:
    holder: int | None = get_ident()

    @contextmanager
    def lend() -> Iterator[None]:
        if get_ident() != holder:  # a thread or task that the holder started
            yield
            return
        seat.release()
        try:
            yield
        finally:
            _take(seat)

    token = while_blocked.set(lend)
    try:
        yield
    finally:
        holder = None
        while_blocked.reset(token)
        seat.release()


@contextmanager
def _waiting() -> Iterator[None]:
    began = time.monotonic()
    try:
        yield
    finally:
        if scope := current_scope.get():
            scope.timed().add_own(began, now := time.monotonic(), 0, now - began)


def _take(seat: DeviceLock) -> None:
    poller = select.poll()
    poller.register(seat, select.POLLIN)
    while (seconds := seat.ask(current_urgency().priority)) is not None:
        with _waiting():
            poller.poll(seconds * 1000)


async def _take_async(seat: DeviceLock) -> None:
    events, woken = asyncio.get_running_loop(), asyncio.Event()
    while (seconds := seat.ask(current_urgency().priority)) is not None:
        woken.clear()
        events.add_reader(seat.fileno(), woken.set)
        try:
            with suppress(TimeoutError), _waiting():
                await asyncio.wait_for(woken.wait(), seconds)
        except asyncio.CancelledError:
            seat.withdraw()
            raise
        finally:
            events.remove_reader(seat.fileno())
