"""Runs an async actor's turns side by side on one event loop."""

import asyncio
import inspect
import threading
import time
from contextlib import aclosing
from functools import partial
from typing import Any, NoReturn

import uvloop

from headway.runtime.core.actor_host import Host
from headway.runtime.core.actor_server import IncomingCall
from headway.runtime.routing import STREAM_WINDOW
from headway.runtime.rpc.serialization import Value
from headway.scheduling.slots import Slots, class_index

CONCURRENCY = 1000
LEASE_SECONDS = 0.05
"""Longer than a program's, since no other process depends on an actor's background thread."""


class AsyncHost(Host):
    """Batches run one at a time, or the order that an actor's pools share would mean nothing."""

    def live(self, construct: Any, concurrency: int | None) -> NoReturn:
        self._events = uvloop.new_event_loop()
        self._thread = threading.get_ident()
        self._slots = Slots(concurrency or CONCURRENCY)
        self._running: dict[asyncio.Task[None], asyncio.Future[None] | None] = {}
        """Each turn, with what it waits on if its stream's reader is behind."""
        self._batch: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._keeping: asyncio.TimerHandle | None = None
        self._woken = False
        self._last_priority = 0.0
        self._outbox: list[tuple[IncomingCall, int, Value]] = []
        self._reception.when_news = self._wake
        self._loop.lease_seconds = LEASE_SECONDS
        asyncio.set_event_loop(self._events)
        self._events.run_until_complete(self._serve_async(construct))
        raise AssertionError("an actor's event loop ended")

    async def _serve_async(self, construct: Any) -> None:
        self._open(construct())  # on the loop, so that it can start tasks of its own
        if self._served:
            self._slots = self._instance.slots
        await asyncio.Event().wait()

    def _wake(self) -> None:
        if not self._woken:
            self._woken = True
            self._soon(self._start_turn)

    def _soon(self, callback: Any, *args: Any) -> None:
        if threading.get_ident() == self._thread:
            self._events.call_soon(callback, *args)
        else:
            self._events.call_soon_threadsafe(callback, *args)

    def _start_turn(self) -> None:
        """One in each round of the event loop, so that better work can come in between."""
        self._woken = False
        if self._dismissed:
            self._exit()
        self._loop.lend(self._events)
        reception = self._reception
        turn, calls = reception.take(self._slots, batches=self._batch is None)
        if calls:
            if (priority := turn[0].urgency.priority) != self._last_priority:
                self._last_priority = priority
                self._loop.uncork()  # better work's replies must not wait for this
            self._slots.change(priority, +1)
            task = self._events.create_task(self._run_turn(turn, calls))
            self._running[task] = None
            if turn[0].pool:
                self._batch = task
        elif turn:
            reception.finish(turn, time.monotonic())
        if turn and reception.has_unstarted:
            self._wake()
        elif reception.pools and (seconds := reception.seconds_until_due) is not None:
            if self._timer:
                self._timer.cancel()
            self._timer = self._events.call_later(max(seconds, 0.001), self._wake)

    async def _run_turn(self, turn: list[IncomingCall], calls: list[IncomingCall]) -> None:
        task, call, started = asyncio.current_task(), calls[0], time.monotonic()
        assert task
        call.when_told = partial(self._soon, self._told, call, task)
        if call.cancelled:
            self._reception.refuse(call, InterruptedError())
        else:
            await self._run(calls)
        call.when_told = None
        del self._running[task]
        if task is self._batch:
            self._batch = None
        priority = turn[0].urgency.priority
        if self._served and self._reception.has_unstarted and not self._slots.has_room(priority):
            self._keep_slot(class_index(priority))
        self._slots.change(priority, -1)
        self._reception.finish(turn, started)
        if self._reception.has_unstarted:
            self._wake()

    def _keep_slot(self, index: int) -> None:
        def give_up() -> None:
            self._slots.reserved_for = None
            self._wake()

        if self._slots.reserved_for is None or index <= self._slots.reserved_for:
            if self._keeping:
                self._keeping.cancel()
            self._slots.reserved_for = index
            self._keeping = self._events.call_later(self._client.refill_seconds, give_up)

    def _told(self, call: IncomingCall, task: asyncio.Task[None]) -> None:
        if call.cancelled:
            if not task.cancelling():
                task.cancel()
        elif (reader := self._running.get(task)) and not reader.done():
            reader.set_result(None)

    async def _stream(self, call: IncomingCall, items: Any) -> int:
        if not inspect.isasyncgen(items):
            return await super()._stream(call, items)
        count = 0
        async with aclosing(items):
            async for item in items:
                await self._yield(call, count, item)
                count += 1
        return count

    async def _yield(self, call: IncomingCall, index: int, item: object) -> None:
        """What all streams yield in one round goes out in one message."""
        if not self._outbox:
            self._events.call_soon(self._send_items)
        self._outbox.append((call, index, self._reception.pack_item(item)))
        await asyncio.sleep(0)
        while self._served and index >= call.items_read + STREAM_WINDOW:
            task = asyncio.current_task()
            assert task
            reader = self._running[task] = self._events.create_future()
            await reader

    def _send_items(self) -> None:
        with self._loop:
            for item in self._outbox:
                self._reception.send_item(*item)
        self._outbox.clear()
