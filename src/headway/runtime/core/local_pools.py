"""Gathers the items that coroutines of one event loop send to batch functions."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from headway.exceptions import DeadlineExceeded, TaskCancelledError
from headway.runtime.core.batch_pool import BatchFunction
from headway.runtime.options import RuntimeOptions
from headway.runtime.scope import Delays, TaskScope, current_scope
from headway.scheduling.starvation import Starvation
from headway.scheduling.tasks.mailbox import Mailbox, QueuedCall
from headway.telemetry.stats import Stopwatch
from headway.telemetry.tracing import propagate
from headway.urgency import current_urgency, has_expired

_SETTLING_ROUNDS = 3
"""An actor starts one call a round of its event loop, and each takes a round to get here."""


@dataclass(slots=True, eq=False, kw_only=True)
class _Item(QueuedCall):
    future: asyncio.Future[Any]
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


class _LocalPools:
    """The batch functions of one event loop. They share one order, and run one at a time."""

    def __init__(self, depth: int) -> None:
        self._depth = depth
        self._mailbox = Mailbox[_Item]({}, Starvation(*RuntimeOptions().starvation))
        self._functions: dict[str, tuple[BatchFunction, tuple[Any, ...]]] = {}
        self._waiting: dict[_Item, TaskScope | None] = {}
        """Each unfinished item, with the scope of the work that sent it."""
        self._arrived = asyncio.Event()
        self._runner: asyncio.Task[None] | None = None

    async def submit(self, batch: BatchFunction, owner: tuple[Any, ...], item: Any) -> Any:
        name = f"{id(batch)} {owner and id(owner[0])}"
        if name not in self._functions:
            adapted = replace(batch, function=BatchAdapter.adapt(batch.function))
            self._functions[name] = adapted, owner
            self._mailbox.add_pool(name, batch.limits)
        event_loop = asyncio.get_running_loop()
        future, urgency = event_loop.create_future(), current_urgency()
        urgency = propagate(urgency) if urgency.origin else urgency
        call = _Item(None, urgency, name, item, future=future)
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
        try:
            return await future
        finally:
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
        _depth.set(self._depth + 1)
        levels = _POOLS[asyncio.get_running_loop()]
        try:
            await self._run_until_idle()
        finally:  # also if cancelled, or later items would wait for a runner that has ended
            del levels[self._depth]

    async def _run_until_idle(self) -> None:
        while self._waiting:
            await self._let_arrivals_settle()
            if taken := self._mailbox.take(started := time.monotonic()):
                await self._run(taken)
                self._mailbox.finish(taken, time.monotonic() - started, time.monotonic())
            elif self._waiting:
                due = self._mailbox.next_due
                with suppress(TimeoutError):
                    seconds = None if due == inf else due - started
                    await asyncio.wait_for(self._arrived.wait(), seconds)

    async def _let_arrivals_settle(self) -> None:
        quiet, until = 0, time.monotonic() + 0.01
        while quiet < _SETTLING_ROUNDS and time.monotonic() < until:
            self._arrived.clear()
            await asyncio.sleep(0)
            quiet = 0 if self._arrived.is_set() else quiet + 1

    async def _run(self, taken: list[_Item]) -> None:
        for call in taken:
            if has_expired(call.urgency):
                _fail(call, DeadlineExceeded("the deadline passed before the batch started"))
        if calls := [call for call in taken if not call.future.done()]:
            batch, owner = self._functions[calls[0].pool or ""]
            current_scope.set(_batch_scope(calls))
            # In a task of its own, so that cancelling a batch does not end the runner.
            await asyncio.wait([asyncio.create_task(batch.run(owner, calls, _answer, _fail))])
            for call in calls:
                _fail(call, TaskCancelledError("the batch was cancelled"))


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


_POOLS = WeakKeyDictionary[asyncio.AbstractEventLoop, dict[int, _LocalPools]]()
_depth = ContextVar("depth", default=0)
"""How many batches this code is inside. What a batch submits cannot wait for that batch to end."""


class BatchAdapter:
    """A replica sets `adapt`, to run sync functions on threads and to take its device's turns."""

    adapt: ClassVar[Callable[[Any], Any]] = staticmethod(lambda function: function)


async def submit(
    batch: BatchFunction, owner: tuple[Any, ...], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    item, event_loop = batch.item(args, kwargs), asyncio.get_running_loop()
    levels, depth = _POOLS.setdefault(event_loop, {}), _depth.get()
    if depth not in levels:
        levels[depth] = _LocalPools(depth)
    return await levels[depth].submit(batch, owner, item)
