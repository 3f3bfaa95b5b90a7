"""An actor's queue of calls: one order across its plain methods and all of its batch pools."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from math import inf
from operator import attrgetter
from typing import Any, Generic, Protocol, TypeVar

from headway.scheduling.queue import FairQueue
from headway.scheduling.starvation import Starvation
from headway.urgency import PriorityClass, Urgency


@dataclass
class BatchLimits:
    max_size: float
    wait_seconds: float
    """How long a batch that is not full waits for more."""
    size: Callable[[list[Any]], float]
    """Measures a list of items. It must never fall as the list grows, and never raise."""


@dataclass(slots=True, eq=False)
class QueuedCall:
    caller: Hashable
    urgency: Urgency
    pool: str | None
    """The batch pool that the call is for, or None for a plain call."""
    item: Any = None
    arrived: float = 0.0
    is_ranked: bool = False
    """Whether the call has left the mailbox's FIFO fast path for its priority queue."""
    is_waiting: bool = False
    """Whether the call is ranked and has not started. `earlier` and `later` then link it to its
    caller's other waiting calls."""
    earlier: Any = field(default=None, repr=False)
    later: Any = field(default=None, repr=False)
    donated: float = inf
    """This call and its caller's earlier calls all have this priority or a more urgent one."""


class ConcurrencyLimit(Protocol):
    def has_room(self, priority: float, *, starved: bool = False) -> bool: ...


C = TypeVar("C", bound=QueuedCall)
_priority = attrgetter("urgency.priority")
_flow = attrgetter("urgency.priority", "urgency.tenant")


class Mailbox(Generic[C]):
    def __init__(self, pools: Mapping[str, BatchLimits], starvation: Starvation) -> None:
        self.next_due = inf
        """After `take` gave nothing: when a batch that is waiting for more will be due."""
        self._pools = dict(pools)
        self._all = FairQueue[C]()  # running calls are its taken items
        # Only an actor with pools has to look past the head of the queue.
        self._by_pool = {name: FairQueue[C]() for name in (None, *pools) if pools}
        self._latest: dict[Hashable, C] = {}  # the last waiting call of each caller
        # The fast path: while all waiting calls share a priority and a tenant, FIFO is the order.
        self._fifo = deque[C]()
        self._starvation = starvation
        self._starved_call: C | None = None  # the first call of the running starvation turn

    def add_pool(self, name: str, pool: BatchLimits) -> None:
        """The first pool must come before any call."""
        self._by_pool.setdefault(None, FairQueue())
        self._pools[name], self._by_pool[name] = pool, FairQueue()

    def add(self, call: C, now: float) -> None:
        call.arrived, call.is_ranked, fifo = now, False, self._fifo
        fifo.append(call)
        if self._by_pool or self._latest or _flow(fifo[0]) != _flow(call):
            self._rank_all()

    def discard(self, call: C) -> None:
        self._rank_all()
        if call.is_waiting:
            self._stop_waiting(call)
            self._remove(call)
            self._note_if_last(call)

    def donate(self, call: C, priority: float, now: float, *, earlier: bool = True) -> None:
        """Gives `priority` to a waiting call, and to its caller's earlier calls, whose effects the
        call may rely on."""
        self._rank_all()
        if not call.is_waiting:
            return
        calls = [call]
        while earlier and calls[-1].donated > priority:
            calls[-1].donated = priority
            if calls[-1].earlier:
                calls.append(calls[-1].earlier)
        for each in reversed(calls):
            if priority < each.urgency.priority:
                self._remove(each)
                self._note_if_last(each)
                each.urgency = replace(each.urgency, priority=priority, is_set=True)
                self._push(each, now)

    def take(
        self, now: float, slots: ConcurrencyLimit | None = None, *, batches: bool = True
    ) -> list[C]:
        """The next plain call or batch, or nothing. Give it back to `finish` when it has run."""
        if self._fifo:
            if slots is None or slots.has_room(self._fifo[0].urgency.priority):
                return [self._fifo.popleft()]
            self._rank_all()
        self.next_due = inf
        head = self._all.peek()
        if head is None:
            return []
        starved = None if self._starved_call else self._starvation.due(now)
        starved_head = None if starved is None else self._all.peek(starved)
        has_room = slots is None or slots.has_room(head.urgency.priority)
        if starved_head is head and has_room:
            starved_head = None
        if starved is not None and slots and not slots.has_room(starved, starved=True):
            starved_head = None
        if starved_head and (calls := self._take_from(starved_head, now, batches)):
            self._starved_call = calls[0]
        elif has_room:
            calls = self._take_from(head, now, batches) or self._take_past(head, now, batches)
            self._starvation.served(map(_priority, calls), 0, now)
        else:
            return []
        for call in calls:
            self._stop_waiting(call)
            self._all.take(call)
            self._note_if_last(call)
        return calls

    def finish(self, calls: list[C], seconds: float, now: float) -> None:
        if not calls[0].is_ranked:
            return
        if calls[0] is self._starved_call:
            self._starved_call = None
            self._starvation.served_starved([calls[0].urgency.priority], seconds)
        else:
            self._starvation.served((), seconds, now)
        for call in calls:
            self._all.charge(call, seconds / len(calls))
            self._remove(call)

    def _rank_all(self) -> None:
        while self._fifo:
            call = self._fifo.popleft()
            call.is_ranked, call.is_waiting, call.donated = True, True, inf
            call.earlier, self._latest[call.caller] = self._latest.get(call.caller), call
            if call.earlier:
                call.earlier.later = call
            self._push(call, call.arrived)

    def _take_past(self, head: C, now: float, batches: bool) -> list[C]:
        """Finds other work while the head cannot run. A less urgent class never passes a batch
        that is filling."""
        others = [call for queue in self._by_pool.values() if (call := queue.peek())]
        for call in sorted(others, key=self._all.rank):
            if batches and call.urgency.priority_class > head.urgency.priority_class:
                break
            if call.pool != head.pool and (calls := self._take_from(call, now, batches)):
                return calls
        return []

    def _take_from(self, first: C, now: float, batches: bool) -> list[C]:
        """`first` alone if it is a plain call, or else its batch if that is full or due."""
        if first.pool is None:
            if self._by_pool:
                self._by_pool[None].take(first)
            return [first]
        if not batches:
            return []
        limits, queue = self._pools[first.pool], self._by_pool[first.pool]
        calls, full = self._fill(first, limits, queue)
        due = min(call.arrived for call in calls) + limits.wait_seconds
        if full or due <= now:
            return calls
        self.next_due = min(self.next_due, due)
        for call in calls:
            queue.charge(call, -1)
            queue.put_back(call)
        return []

    def _fill(self, first: C, limits: BatchLimits, queue: FairQueue[C]) -> tuple[list[C], bool]:
        """Takes the longest run of one class that fits, and says whether it fills the batch.

        The run doubles and is then cut back, so a large batch calls `size` only a few times.
        """
        calls: list[C] = []
        own_class = first.urgency.priority_class

        def size(count: int) -> float:
            return limits.size([call.item for call in calls[:count]])

        following: C | None = first
        while following and (not calls or size(len(calls)) <= limits.max_size):
            for _ in range(len(calls) or 1):
                queue.take(following)
                queue.charge(following, 1)  # so that tenants alternate within a batch
                calls.append(following)
                following = queue.peek()
                if not following or PriorityClass.of(following.urgency.priority) is not own_class:
                    following = None
                    break
        fits = max(1, bisect_right(range(1, len(calls) + 1), limits.max_size, key=size))
        for call in calls[fits:]:
            queue.charge(call, -1)
            queue.put_back(call)
        return calls[:fits], fits < len(calls) or size(fits) >= limits.max_size

    def _push(self, call: C, now: float) -> None:
        priority, tenant = call.urgency.priority, call.urgency.tenant
        self._all.push(call, priority, tenant)
        if self._by_pool:
            self._by_pool[call.pool].push(call, priority, tenant)
        self._starvation.arrived(priority, now)

    def _remove(self, call: C) -> None:
        self._all.remove(call)
        if self._by_pool:
            self._by_pool[call.pool].remove(call)

    def _note_if_last(self, call: C) -> None:
        """A priority whose calls are all running is not starving."""
        if not self._all.count(call.urgency.priority):
            self._starvation.left(call.urgency.priority)

    def _stop_waiting(self, call: C) -> None:
        earlier, later = call.earlier, call.later
        call.is_waiting, call.earlier, call.later = False, None, None
        if earlier:
            earlier.later = later
        if later:
            later.earlier = earlier
        elif earlier:
            self._latest[call.caller] = earlier
        else:
            del self._latest[call.caller]
