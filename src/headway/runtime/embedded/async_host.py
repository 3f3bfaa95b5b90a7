"""Runs an async actor's turns side by side on one event loop."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from headway.runtime.embedded.calls import CANCELLED
from headway.runtime.embedded.host import Host
from headway.runtime.embedded.reception import IncomingCall


def serve_async(host: Host, construct: Callable[[], None], concurrency: int) -> NoReturn:
    asyncio.run(_AsyncHost(host, concurrency).serve(construct))
    raise AssertionError("an actor's event loop ended")


class _AsyncHost:
    """Batches run one at a time, or the order that an actor's pools share would mean nothing."""

    def __init__(self, host: Host, concurrency: int) -> None:
        self._host = host
        self._reception = host.reception
        self._concurrency = concurrency
        self._running: set[asyncio.Task[None]] = set()
        self._batch: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._woken = False

    async def serve(self, construct: Callable[[], None]) -> None:
        self._events = asyncio.get_running_loop()
        self._reception.when_news = self._wake
        construct()  # on the loop, so that it can start tasks of its own
        await asyncio.Event().wait()

    def _wake(self) -> None:
        if not self._woken:
            self._woken = True
            self._events.call_soon_threadsafe(self._start_turns)

    def _start_turns(self) -> None:
        self._woken = False
        while len(self._running) < self._concurrency:
            turn, calls = self._reception.take(batches=self._batch is None)
            if not turn:
                break
            if not calls:
                self._reception.finish(turn, time.monotonic())
                continue
            task = asyncio.create_task(self._host.run(calls))
            task.add_done_callback(partial(self._ended, turn, calls, time.monotonic()))
            self._running.add(task)
            if turn[0].pool:
                self._batch = task
            else:
                calls[0].interrupt = partial(self._events.call_soon_threadsafe, task.cancel)
                if calls[0].cancelled:
                    task.cancel()
        if self._timer:
            self._timer.cancel()
        if (seconds := self._reception.seconds_until_due) is not None:
            self._timer = self._events.call_later(max(seconds, 0.001), self._start_turns)

    def _ended(
        self,
        turn: list[IncomingCall],
        calls: list[IncomingCall],
        started: float,
        task: asyncio.Task[None],
    ) -> None:
        self._running.remove(task)
        if task is self._batch:
            self._batch = None
        for call in calls:
            call.interrupt = None
            if task.cancelled():
                self._reception.reply(call, [CANCELLED] * (call.returns or 1))
        self._reception.finish(turn, started)
        self._start_turns()
