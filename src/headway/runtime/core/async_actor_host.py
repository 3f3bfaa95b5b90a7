"""Runs an async actor's calls concurrently, on one event loop."""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import aclosing
from functools import partial
from typing import Any

import uvloop

from headway.runtime.core.actor_host import ActorHost, HostedActor
from headway.runtime.core.actor_server import IncomingCall
from headway.runtime.routing import STREAM_WINDOW
from headway.runtime.rpc.serialization import Value
from headway.scheduling.slots import Slots, class_index

DEFAULT_CONCURRENCY = 1000
STANDBY_SECONDS = 0.05
"""Longer than a driver's, since no other process depends on an actor's standby thread."""


class AsyncActorHost(ActorHost):
    """Batches run one at a time, or the order that an actor's pools share would mean nothing."""

    def __init__(self, actor: HostedActor, group: str, limit: int | None) -> None:
        super().__init__(actor, group, limit)
        self._event_loop = uvloop.new_event_loop()
        self._thread: int | None = None
        self._ends_actor = False
        self._slots = Slots(limit or DEFAULT_CONCURRENCY)
        self._running: dict[asyncio.Task[None], asyncio.Future[None] | None] = {}
        """Each running call or batch, with the future that it awaits while its reader is behind."""
        self._batch: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._reservation: asyncio.TimerHandle | None = None
        self._woken = False
        self._last_priority = 0.0
        self._outbox: list[tuple[IncomingCall, int, Value]] = []
        self._group.when_event = self._wake
        self._loop.standby_seconds = STANDBY_SECONDS

    def run(self, open_actor: Callable[[], Coroutine[Any, Any, None]] | None = None) -> None:
        self._thread = threading.get_ident()
        asyncio.set_event_loop(self._event_loop)
        serving = self._event_loop.create_task(self._serve_async(open_actor))
        while True:
            try:
                self._event_loop.run_until_complete(serving)
            except SystemExit as request:  # from a task that the actor's code has started
                if serving.done():
                    raise
                self._actor.exit(request)

    async def _serve_async(self, open_actor: Callable[[], Awaitable[None]] | None) -> None:
        if open_actor:
            await open_actor()  # on the event loop, so the constructor can start tasks
            self._ends_actor = True
            self._wake()
        if self._actor.is_routed:
            self._slots = self._actor.instance.slots
        await asyncio.Event().wait()

    def _wake(self) -> None:
        if not self._woken:
            self._woken = True
            self._soon(self._start_next)

    def _soon(self, callback: Any, *args: Any) -> None:
        if threading.get_ident() == self._thread:
            self._event_loop.call_soon(callback, *args)
        else:
            self._event_loop.call_soon_threadsafe(callback, *args)

    def _start_next(self) -> None:
        """Starts one call or batch in each round of the event loop, so better work can overtake."""
        self._woken = False
        if self._actor.is_ending and self._ends_actor:
            self._actor.end()
        self._loop.attach_asyncio(self._event_loop)
        server = self._server
        taken, calls = server.take(self._group, self._slots, batches=self._batch is None)
        if calls:
            if (priority := taken[0].urgency.priority) != self._last_priority:
                self._last_priority = priority
                self._loop.uncork()  # better work's replies must not wait for this
            self._slots.change(priority, +1)
            task = self._event_loop.create_task(self._run_taken(taken, calls))
            self._running[task] = None
            if taken[0].pool:
                self._batch = task
        elif taken:
            self._group.finish(taken, time.monotonic())
        if taken and server.has_unstarted:
            self._wake()
        elif server.pools and (seconds := self._group.seconds_until_due) is not None:
            if self._timer:
                self._timer.cancel()
            self._timer = self._event_loop.call_later(max(seconds, 0.001), self._wake)

    async def _run_taken(self, taken: list[IncomingCall], calls: list[IncomingCall]) -> None:
        task, call, started = asyncio.current_task(), calls[0], time.monotonic()
        assert task
        call.when_updated = partial(self._soon, self._call_updated, call, task)
        if call.cancelled:
            self._server.fail(call, InterruptedError())
        else:
            await self._run(calls)
        call.when_updated = None
        del self._running[task]
        if task is self._batch:
            self._batch = None
        priority = taken[0].urgency.priority
        if (
            self._actor.is_routed
            and self._server.has_unstarted
            and not self._slots.has_room(priority)
        ):
            self._reserve_slot(class_index(priority))
        self._slots.change(priority, -1)
        self._group.finish(taken, started)
        if self._server.has_unstarted:
            self._wake()

    def _reserve_slot(self, index: int) -> None:
        """Holds a freed slot briefly for the class that freed it, whose next call may be queued in
        a router. Worse calls in the mailbox would take it first otherwise."""

        def give_up() -> None:
            self._slots.reserved_for = None
            self._wake()

        if self._slots.reserved_for is None or index <= self._slots.reserved_for:
            if self._reservation:
                self._reservation.cancel()
            self._slots.reserved_for = index
            self._reservation = self._event_loop.call_later(
                self._actor.client.refill_seconds, give_up
            )

    def _call_updated(self, call: IncomingCall, task: asyncio.Task[None]) -> None:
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
        """What all streams yield in one round goes out in one message. A routed stream waits here
        while it is `STREAM_WINDOW` items ahead of its reader."""
        if not self._outbox:
            self._event_loop.call_soon(self._send_items)
        self._outbox.append((call, index, self._server.pack_item(item)))
        await asyncio.sleep(0)
        while self._actor.is_routed and index >= call.items_read + STREAM_WINDOW:
            task = asyncio.current_task()
            assert task
            reader = self._running[task] = self._event_loop.create_future()
            await reader

    def _send_items(self) -> None:
        with self._loop:
            for item in self._outbox:
                self._server.send_item(*item)
        self._outbox.clear()
