"""Gathers the items that coroutines of one event loop send to batch functions."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass, field, replace
from math import inf
from operator import attrgetter
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from headway.exceptions import DeadlineExceeded, TaskCancelledError
from headway.runtime.core.batch_pool import BatchFunction, split
from headway.runtime.options import RuntimeOptions
from headway.runtime.routing import STREAM_WINDOW, current_model_id
from headway.runtime.scope import Delays, TaskScope, current_scope
from headway.scheduling.slots import Slots
from headway.scheduling.starvation import Starvation
from headway.scheduling.tasks.mailbox import Mailbox, QueuedCall
from headway.telemetry.stats import Stopwatch
from headway.telemetry.tracing import propagate
from headway.urgency import current_urgency, has_expired

_EXPIRED = "the deadline passed before the batch started"
_SETTLING_ROUNDS = 3
"""An actor starts one call a round of its event loop, and each takes a round to get here."""


@dataclass(slots=True, eq=False, kw_only=True)
class _Item(QueuedCall):
    future: asyncio.Future[Any]
    model_id: str
    watch: Stopwatch = field(default_factory=Stopwatch)
    delays: Delays | None = None
    """Of the call that sent the item."""
    batch: TaskScope | None = None

    def report(self) -> None:
        """An item waits for its batch to start, and then for all that the batch waits for."""
        if self.delays:
            now, watch = time.monotonic(), self.watch
            if self.batch and (batch := self.batch.delays):
                self.delays.settle(watch, self.batch.asked_at)
                self.delays.add_all(self.batch.asked_at, now, batch)
            else:
                self.delays.settle(watch, now)


@dataclass(slots=True, eq=False, kw_only=True)
class _StreamedItem(_Item):
    """Its future is done when its stream has ended, and cancelled if its reader left first."""

    unread: deque[Any] = field(default_factory=deque)
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def expire(self) -> None:
        if not self.batch:
            _fail(self, DeadlineExceeded(_EXPIRED))


class _LocalPools:
    """Batch functions of one event loop that share one order, and run one at a time."""

    item_class: ClassVar[type[_Item]] = _Item

    def __init__(self, key: "_PoolsKey") -> None:
        self._key = key
        self._slots: Slots | None = None
        self._mailbox = Mailbox[_Item]({}, Starvation(*RuntimeOptions().starvation))
        self._functions: dict[str, tuple[BatchFunction, tuple[Any, ...]]] = {}
        self._waiting: dict[_Item, TaskScope | None] = {}
        """Each unfinished item, with the scope of the work that sent it."""
        self._running: dict[asyncio.Task[None], list[_Item]] = {}  # only batches that overlap
        self._arrived = asyncio.Event()
        self._runner: asyncio.Task[None] | None = None

    def add(self, name: str, batch: BatchFunction, owner: tuple[Any, ...], item: Any) -> _Item:
        """Follow it with `remove`."""
        if name not in self._functions:
            adapted = replace(batch, function=BatchAdapter.adapt(batch.function))
            self._functions[name] = adapted, owner
            self._mailbox.add_pool(name, batch.limits)
            if batch.overlaps:  # a stream may last, so each class has slots of its own for them
                self._slots = Slots(batch.max_concurrent, by_class=batch.streams)
        event_loop = asyncio.get_running_loop()
        future, urgency = event_loop.create_future(), current_urgency()
        urgency = propagate(urgency) if urgency.origin else urgency
        call = self.item_class(
            None, urgency, name, item, future=future, model_id=current_model_id.get()
        )
        self._mailbox.add(call, time.monotonic())
        if scope := current_scope.get():
            scope.when_donated = lambda priority: event_loop.call_soon_threadsafe(
                self._donate_to_all, scope, priority
            )
            self._donate(call, scope.donated_priority)
            call.delays = scope.timed()
            call.delays.follow(call.watch)
        self._waiting[call] = scope
        self._arrived.set()
        # The runner has its own context, so it is not cancelled with the first item's caller.
        self._runner = self._runner or asyncio.create_task(self._serve(), context=Context())
        return call

    def remove(self, call: _Item) -> None:
        call.report()
        del self._waiting[call]
        self._mailbox.discard(call)
        self._arrived.set()

    def _donate_to_all(self, scope: TaskScope, priority: float) -> None:
        for call, sender in self._waiting.items():
            if sender is scope:
                self._donate(call, priority)

    def _donate(self, call: _Item, priority: float) -> None:
        self._mailbox.donate(call, priority, time.monotonic(), earlier=False)

    async def _serve(self) -> None:
        _depth.set(self._key[0] + 1)
        known = _POOLS[asyncio.get_running_loop()]
        try:
            await self._run_until_idle()
        finally:  # also if cancelled, or later items would wait for a runner that has ended
            del known[self._key]

    async def _run_until_idle(self) -> None:
        while self._waiting or self._running:
            await self._let_arrivals_settle()
            if taken := self._mailbox.take(now := time.monotonic(), self._slots):
                await self._start(taken)
            elif self._waiting or self._running:
                due = self._mailbox.next_due
                if self._running:  # nothing else marks the moment when an item begins to starve
                    due = min(due, now + 1)
                with suppress(TimeoutError):
                    async with asyncio.timeout(None if due == inf else due - now):
                        await self._arrived.wait()

    async def _let_arrivals_settle(self) -> None:
        quiet, until = 0, time.monotonic() + 0.01
        while quiet < _SETTLING_ROUNDS and time.monotonic() < until:
            self._arrived.clear()
            await asyncio.sleep(0)
            quiet = 0 if self._arrived.is_set() else quiet + 1

    async def _start(self, taken: list[_Item]) -> None:
        """Returns when the next batch may start."""
        started, priority = time.monotonic(), taken[0].urgency.priority

        def finish(task: asyncio.Task[None]) -> None:
            for call in taken:
                if not call.future.done():
                    _fail(call, TaskCancelledError("the batch was cancelled"))
            self._mailbox.finish(taken, time.monotonic() - started, time.monotonic())
            if self._slots:
                self._slots.change(priority, -1)
                del self._running[task]
                self._arrived.set()

        # In a task of its own, so that cancelling a batch does not end the runner.
        task = asyncio.create_task(self._run(taken))
        task.add_done_callback(finish)
        if self._slots:
            self._slots.change(priority, +1)
            self._running[task] = taken
        else:
            await asyncio.wait([task])

    async def _run(self, taken: list[_Item]) -> None:
        """The items of each multiplexed model run as a batch of their own."""
        batch, owner = self._functions[taken[0].pool or ""]
        for alike in split(taken, attrgetter("model_id")):
            for call in alike:
                if has_expired(call.urgency):
                    _fail(call, DeadlineExceeded(_EXPIRED))
            if calls := [call for call in alike if not call.future.done()]:
                current_scope.set(_batch_scope(calls))
                current_model_id.set(calls[0].model_id)
                await self._run_batch(batch, owner, calls)

    async def _run_batch(
        self, batch: BatchFunction, owner: tuple[Any, ...], calls: list[Any]
    ) -> None:
        await batch.run(owner, calls, _answer, _fail)


class _StreamPool(_LocalPools):
    """One generator's batches. A batch ends early once its last reader has left."""

    item_class = _StreamedItem

    def __init__(self, key: "_PoolsKey") -> None:
        super().__init__(key)
        self._progress = asyncio.Event()  # an item was added, read or removed

    def add(self, name: str, batch: BatchFunction, owner: tuple[Any, ...], item: Any) -> _Item:
        call: Any = super().add(name, batch, owner, item)
        call.future.add_done_callback(lambda _: call.changed.set())
        if (deadline := call.urgency.deadline) is not None:  # the stream ahead may never end
            timer = asyncio.get_running_loop().call_later(deadline - time.monotonic(), call.expire)
            call.future.add_done_callback(lambda _: timer.cancel())
        self._progress.set()
        return call  # type: ignore[no-any-return]

    def read(self, call: _StreamedItem) -> Any:
        self._progress.set()
        return call.unread.popleft()

    def remove(self, call: _Item) -> None:
        super().remove(call)
        self._progress.set()
        if not call.future.cancel():
            call.future.exception()  # or asyncio would log an error that the reader left unread
            return
        for task, taken in self._running.items():
            if call in taken and all(each.future.done() for each in taken):
                task.cancel()

    async def _run_batch(
        self, batch: BatchFunction, owner: tuple[Any, ...], calls: list[Any]
    ) -> None:
        await batch.run(owner, calls, _answer, _fail, self._send)

    async def _send(self, calls: list[_StreamedItem], elements: list[Any]) -> bool:
        for call, element in zip(calls, elements, strict=True):
            if element is StopIteration or element is StopAsyncIteration:
                _answer(call, None)
            elif not call.future.done():
                call.unread.append(element)
                call.changed.set()
        await asyncio.sleep(0)  # a generator that never awaits must not shut out its readers
        while self._should_pause(calls):
            self._progress.clear()
            await self._progress.wait()
        futures = [call.future for call in calls]
        return not (all(f.done() for f in futures) and any(f.cancelled() for f in futures))

    def _should_pause(self, calls: list[_StreamedItem]) -> bool:
        """A batch waits for its quickest reader, unless other items are waiting for it to end."""
        lags = [len(call.unread) for call in calls if not call.future.done()]
        return min(lags, default=0) >= STREAM_WINDOW and all(
            call.batch or call.future.done() for call in self._waiting
        )


def _batch_scope(calls: list[_Item]) -> TaskScope:
    scope = TaskScope()
    scope.asked_at = time.monotonic()
    for call in calls:
        call.batch = scope
        call.watch.admit(scope.asked_at)
        if call.delays and call.delays.is_wanted:
            scope.timed().is_wanted = True
    return scope


def _answer(call: _Item, result: Any) -> None:
    if not call.future.done():
        call.future.set_result(result)


def _fail(call: _Item, error: BaseException) -> None:
    if not call.future.done():
        is_refused = type(error) is StopIteration  # a future cannot hold one
        call.future.set_exception(RuntimeError(repr(error)) if is_refused else error)


_PoolsKey = tuple[int, str | None]
"""A `_depth`, and the name of a function whose batches overlap, which shares no order."""
_POOLS = WeakKeyDictionary[asyncio.AbstractEventLoop, dict[_PoolsKey, _LocalPools]]()
_depth = ContextVar("depth", default=0)
"""How many batches this code is inside. What a batch submits cannot wait for that batch to end."""


class BatchAdapter:
    """A replica sets `adapt`, to run sync functions on threads and to take its device's turns."""

    adapt: ClassVar[Callable[[Any], Any]] = staticmethod(lambda function: function)


async def submit(
    batch: BatchFunction, owner: tuple[Any, ...], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    pools, call = _add(batch, owner, batch.item(args, kwargs))
    try:
        return await call.future
    finally:
        pools.remove(call)


def stream(
    batch: BatchFunction, owner: tuple[Any, ...], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> AsyncIterator[Any]:
    """On an event loop it queues the item at once, so that streams which are read one after
    another still share a batch."""

    async def read(*, pauses: bool) -> AsyncGenerator[Any, None]:
        pools, call = _add(batch, owner, item)
        try:
            if pauses:
                yield None
            while call.unread or not call.future.done():
                if call.unread:
                    yield pools.read(call)
                else:
                    call.changed.clear()
                    await call.changed.wait()
            call.future.result()
        finally:
            pools.remove(call)

    item = batch.item(args, kwargs)
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return read(pauses=False)
    elements = read(pauses=True)
    with suppress(StopIteration):  # a generator that has started is closed when it is dropped
        elements.asend(None).send(None)
    return elements


def _add(batch: BatchFunction, owner: tuple[Any, ...], item: Any) -> tuple[Any, Any]:
    name = f"{id(batch)} {owner and id(owner[0])}"
    key = _depth.get(), name if batch.overlaps else None
    known = _POOLS.setdefault(asyncio.get_running_loop(), {})
    if key not in known:
        known[key] = _StreamPool(key) if batch.streams else _LocalPools(key)
    return known[key], known[key].add(name, batch, owner, item)
