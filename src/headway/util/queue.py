"""A queue that tasks and actors share, like `ray.util.queue`."""

import asyncio
import queue
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from math import inf
from typing import Any, cast

from headway.exceptions import ActorDiedError, DeadlineExceeded, RayTaskError
from headway.runtime import api
from headway.runtime.core.client import CoreClient
from headway.runtime.refs import ObjectRef
from headway.runtime.session import current_backend
from headway.scheduling.backlog import Backlog
from headway.scheduling.starvation import Starvation
from headway.urgency import Urgency, current_urgency
from headway.validation.values import int_rule, number_rule

__all__ = ["Empty", "Full", "Queue"]

_TIMEOUT = number_rule("None or seconds, 0 or more")


class Empty(queue.Empty):
    """The queue had too few items, for as long as the caller would wait."""


class Full(queue.Full):
    """The queue had too little room, for as long as the caller would wait."""


class Queue:
    """Can be passed to tasks and actors, and ends with its last copy.

    An item has the urgency of its `put`, and the most urgent goes first, in the order of arrival
    among equals. So does the most urgent of the callers that are waiting. A deadline ends a wait
    with `DeadlineExceeded`, and never drops an item.
    """

    def __init__(self, maxsize: int = 0, actor_options: Mapping[str, Any] | None = None) -> None:
        """A `maxsize` of 0 or less sets no limit. `actor_options` are for the queue's actor."""
        int_rule("a whole number", -(2**63)).check("maxsize", maxsize)
        self.maxsize = maxsize
        # A waiting caller takes a slot, and must never keep out the call that would release it.
        options = {"max_concurrency": 10**9, **(actor_options or {})}
        self.actor = _ACTOR_CLASS.options(**options).remote(maxsize)

    def qsize(self) -> int:
        return cast(int, self._call("qsize"))

    __len__ = size = qsize

    def empty(self) -> bool:
        return not self.qsize()

    def full(self) -> bool:
        return 0 < self.maxsize <= self.qsize()

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """Waits for room, for up to `timeout` seconds if `block` is true, or raises `Full`."""
        self._call("put", item, _patience(block, timeout))

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Waits for an item, for up to `timeout` seconds if `block` is true, or raises `Empty`."""
        return self._call("get", _patience(block, timeout))

    async def put_async(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        await self._call_async("put", item, _patience(block, timeout))

    async def get_async(self, block: bool = True, timeout: float | None = None) -> Any:
        return await self._call_async("get", _patience(block, timeout))

    def put_nowait(self, item: Any) -> None:
        self.put(item, block=False)

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def put_nowait_batch(self, items: Iterable[Any]) -> None:
        """Puts all the items, or none and raises `Full`."""
        self._call("put_batch", list(items))

    def get_nowait_batch(self, num_items: int) -> list[Any]:
        """Takes exactly that many items, or none and raises `Empty`."""
        if not isinstance(num_items, int):
            raise TypeError(f"num_items must be a whole number; got {num_items!r:.60}")
        int_rule("0 or more", 0).check("num_items", num_items)
        return cast(list[Any], self._call("get_batch", num_items))

    def shutdown(self, force: bool = False, grace_period_s: float = 5) -> None:
        """Ends the queue, and drops its items. Those who wait on it get a `RayActorError`.

        Without `force`, the calls that have reached the queue get `grace_period_s` to start.
        """
        if self.actor is not None:
            if not force:
                api.wait([self.actor.qsize.remote()], timeout=grace_period_s)
            api.kill(self.actor)
            self.actor = None

    def _send(self, method: str, args: tuple[Any, ...]) -> Any:
        if self.actor is None:
            raise ActorDiedError("the queue has been shut down")
        return getattr(self.actor, method).remote(*args)

    def _call(self, method: str, *args: Any) -> Any:
        with _awaiting(self._send(method, args)) as ref:
            return api.get(ref)

    async def _call_async(self, method: str, *args: Any) -> Any:
        with _awaiting(self._send(method, args)) as ref:
            return await ref


@contextmanager
def _awaiting(ref: ObjectRef) -> Iterator[ObjectRef]:
    """Raises the queue's own errors bare, and withdraws a call whose caller has been interrupted,
    which would otherwise take an item that nobody reads."""
    try:
        yield ref
    except RayTaskError as error:
        if isinstance(error.cause, Empty | Full | DeadlineExceeded):
            raise error.cause from None
        raise
    except (KeyboardInterrupt, asyncio.CancelledError):
        api.cancel(ref)
        raise


def _patience(block: bool, timeout: float | None) -> float | None:
    if block and timeout is not None:
        _TIMEOUT.check("timeout", timeout)
    return timeout if block else 0


@dataclass(eq=False)
class _Entry:
    """An item, or a caller that waits to put or get one."""

    value: Any = None
    """For a caller that gets, the entry of the item that it has been served."""
    urgency: Urgency = field(default_factory=current_urgency)
    served: asyncio.Event = field(default_factory=asyncio.Event)


class _QueueActor:
    """Callers wait to get only while there are no items, and to put only while there is no room."""

    def __init__(self, maxsize: int) -> None:
        self._capacity = maxsize if maxsize > 0 else inf
        starvation = cast(CoreClient, current_backend()).starvation
        self._items, self._getters, self._putters = (
            Backlog[_Entry](Starvation(*starvation)) for _ in range(3)
        )

    async def qsize(self) -> int:
        return len(self._items)

    async def put(self, item: Any, timeout: float | None) -> None:
        if len(self._items) < self._capacity:
            _push(self._items, _Entry(item))
            self._serve_waiters()
        elif not await _wait(self._putters, _Entry(item), timeout):
            raise Full(f"the queue has its maxsize of {self._capacity} items")

    async def get(self, timeout: float | None) -> Any:
        if self._items:
            return (await self.get_batch(1))[0]
        getter = _Entry()
        try:
            if not await _wait(self._getters, getter, timeout):
                raise Empty("the queue is empty")
        except asyncio.CancelledError:
            if getter.served.is_set():  # it was cancelled before it could wake
                _push(self._items, getter.value)
                self._serve_waiters()
            raise
        return getter.value.value

    async def put_batch(self, items: list[Any]) -> None:
        if len(items) > (room := self._capacity - len(self._items)):
            raise Full(f"the queue has room for {room} items, and was given {len(items)}")
        for item in items:
            _push(self._items, _Entry(item))
        self._serve_waiters()

    async def get_batch(self, count: int) -> list[Any]:
        if count > len(self._items):
            raise Empty(f"the queue has {len(self._items)} items, and was asked for {count}")
        items = [self._items.pop(time.monotonic()).value for _ in range(count)]
        self._serve_waiters()
        return items

    def _serve_waiters(self) -> None:
        now = time.monotonic()
        while self._putters and len(self._items) < self._capacity:
            putter = self._putters.pop(now)
            _push(self._items, putter)
            putter.served.set()
        while self._getters and self._items:
            getter = self._getters.pop(now)
            getter.value = self._items.pop(now)
            getter.served.set()


def _push(backlog: Backlog[_Entry], entry: _Entry) -> None:
    backlog.push(entry, entry.urgency.priority, entry.urgency.tenant, time.monotonic())


async def _wait(waiters: Backlog[_Entry], waiter: _Entry, timeout: float | None) -> bool:
    """Whether the waiter was served in time. One that is served as its time runs out was."""
    deadline = waiter.urgency.deadline
    left = inf if deadline is None else deadline - time.monotonic()
    seconds = min(left, inf if timeout is None else timeout)
    _push(waiters, waiter)
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(None if seconds == inf else seconds):
                await waiter.served.wait()
    finally:
        if not waiter.served.is_set():
            waiters.remove(waiter)
    if seconds == left and not waiter.served.is_set():
        raise DeadlineExceeded("the deadline passed during a wait on the queue")
    return waiter.served.is_set()


_ACTOR_CLASS = api.remote(_QueueActor)
