"""The project's one priority queue: by priority, then the least served tenant, then arrival."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Any, Generic, TypeVar

T = TypeVar("T", bound=Hashable)

FEW_TENANTS = 16
"""With up to this many tenants at one priority, a scan is quicker than a heap."""
SLACK = 32
"""Heaps delete lazily. One is rebuilt when it exceeds twice its live entries by this many."""


class KeyedHeap(Generic[T]):
    """A min-heap in which an item's key can change."""

    def __init__(self) -> None:
        self._entries: dict[T, tuple[Any, int, T]] = {}
        self._heap: list[tuple[Any, int, T]] = []  # the live entries, and stale ones
        self._ties = count()

    def set(self, item: T, key: Any) -> None:
        if (entry := self._entries.get(item)) and entry[0] == key:
            return
        entry = self._entries[item] = key, next(self._ties), item
        heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._entries) + SLACK:
            self._heap = list(self._entries.values())
            heapify(self._heap)

    def discard(self, item: T) -> None:
        self._entries.pop(item, None)

    def first(self) -> T:
        """The item with the least key. The heap must not be empty."""
        heap = self._heap
        while self._entries.get(heap[0][2]) is not heap[0]:
            heappop(heap)
        return heap[0][2]


@dataclass(slots=True, eq=False)
class _Level:
    """The items of one priority. An empty level is deleted."""

    priority: float
    flows: dict[str, "_Flow"]
    waiting: int = 0
    order: "_FlowOrder | None" = None  # built once the level has more than `FEW_TENANTS` flows


@dataclass(slots=True, eq=False)
class _Flow:
    """One tenant's items at one priority: a flow, in fair queueing. An empty flow is deleted."""

    level: _Level
    tenant: str
    served: float
    arrivals: list[int]  # a heap whose first entry is always a waiting item's
    members: int = 0  # waiting or taken
    waiting: int = 0


class _FlowOrder:
    """Orders a level's flows by service. Flows in `changed` are sorted again at the next read."""

    def __init__(self, level: _Level) -> None:
        self.changed = set(level.flows.values())
        self._active = KeyedHeap[_Flow]()
        self._waiting = KeyedHeap[_Flow]()

    def least_served(self) -> float:
        self._update()
        return self._active.first().served

    def next_flow(self) -> _Flow:
        self._update()
        return self._waiting.first()

    def _update(self) -> None:
        for flow in self.changed:
            if flow.members:
                self._active.set(flow, flow.served)
            else:
                self._active.discard(flow)
            if flow.waiting:
                self._waiting.set(flow, (flow.served, flow.arrivals[0]))
            else:
                self._waiting.discard(flow)
        self.changed.clear()


class FairQueue(Generic[T]):
    """Orders items, and counts what each tenant has been served.

    An item is *waiting* from `push`, and *taken* between `take` and `put_back`. Either way it
    keeps its place in the order of arrival, and keeps its tenant active, until `remove`.

    Service is counted apart at each priority, so a tenant's bulk work does not delay its chat.
    A tenant that arrives starts level with the least served active one, so nobody is shut out
    for what they were served long ago.
    """

    def __init__(self) -> None:
        self._arrivals = count()
        self._members: dict[T, tuple[_Flow, int]] = {}  # each item's flow and arrival
        self._waiting: dict[int, T] = {}  # by arrival
        self._levels: dict[float, _Level] = {}
        self._priorities: list[float] = []  # a heap; includes every priority with a waiting item

    def __len__(self) -> int:
        """The number of waiting items."""
        return len(self._waiting)

    @property
    def size(self) -> int:
        """The number of items, waiting or taken."""
        return len(self._members)

    def __iter__(self) -> Iterator[T]:
        """The waiting items, in no particular order."""
        return iter(self._waiting.values())

    def push(self, item: T, priority: float, tenant: str = "") -> None:
        level = self._levels.get(priority)
        if level is None:
            level = self._levels[priority] = _Level(priority, {})
        flow = level.flows.get(tenant)
        if flow is None:
            served = _least_served(level) if level.flows else 0.0
            flow = level.flows[tenant] = _Flow(level, tenant, served, [])
        flow.members += 1
        self._members[item] = (flow, next(self._arrivals))
        self.put_back(item)

    def peek(self, priority: float | None = None) -> T | None:
        """The waiting item that goes next: of all, or among those with this priority."""
        if not self._waiting:
            return None
        if priority is None:
            while not ((level := self._levels.get(self._priorities[0])) and level.waiting):
                heappop(self._priorities)
        elif not ((level := self._levels.get(priority)) and level.waiting):
            return None
        if len(level.flows) == 1:
            (flow,) = level.flows.values()
            return self._waiting[flow.arrivals[0]]
        if level.order:
            return self._waiting[level.order.next_flow().arrivals[0]]
        heads = [(flow.served, flow.arrivals[0]) for flow in level.flows.values() if flow.waiting]
        return self._waiting[min(heads)[1]]

    def take(self, item: T) -> None:
        flow, arrival = self._members[item]
        waiting, arrivals = self._waiting, flow.arrivals
        del waiting[arrival]
        flow.waiting -= 1
        level = flow.level
        level.waiting -= 1
        if level.order:
            level.order.changed.add(flow)
        while arrivals and arrivals[0] not in waiting:
            heappop(arrivals)
        if len(arrivals) > 2 * flow.waiting + SLACK:
            flow.arrivals = sorted({each for each in arrivals if each in waiting})

    def put_back(self, item: T) -> None:
        flow, arrival = self._members[item]
        self._waiting[arrival] = item
        heappush(flow.arrivals, arrival)
        flow.waiting += 1
        level = flow.level
        level.waiting += 1
        if level.order:
            level.order.changed.add(flow)
        if level.waiting == 1:
            heappush(self._priorities, level.priority)
            if len(self._priorities) > 2 * len(self._levels) + SLACK:
                self._priorities = sorted(self._levels)

    def remove(self, item: T) -> None:
        flow, arrival = self._members[item]
        if arrival in self._waiting:
            self.take(item)
        del self._members[item]
        flow.members -= 1
        if not flow.members:
            del flow.level.flows[flow.tenant]
            if not flow.level.flows:
                del self._levels[flow.level.priority]
            elif flow.level.order:
                flow.level.order.changed.add(flow)

    def promote(self, item: T) -> None:
        """Moves a waiting item to the front of its flow, unless it was promoted before."""
        flow, arrival = self._members[item]
        if arrival >= 0:
            self.take(item)
            self._members[item] = flow, -1 - next(self._arrivals)
            self.put_back(item)

    def charge(self, item: T, cost: float) -> None:
        """Counts `cost`, in the queue's own unit, against the item's tenant."""
        flow = self._members[item][0]
        flow.served += cost
        if flow.level.order:
            flow.level.order.changed.add(flow)

    def rank(self, item: T) -> tuple[float, float, int]:
        """A key that sorts waiting and taken items into the queue's order."""
        flow, arrival = self._members[item]
        return flow.level.priority, flow.served, arrival

    def seniority(self, item: T) -> tuple[float, int]:
        """A key that sorts the least urgent and newest last. Unlike `rank`, it never changes."""
        flow, arrival = self._members[item]
        return flow.level.priority, arrival

    def has(self, priority: float) -> bool:
        """Whether any item, waiting or taken, has this priority."""
        return priority in self._levels

    def count(self, priority: float) -> int:
        """The number of waiting items with this priority."""
        level = self._levels.get(priority)
        return level.waiting if level else 0


def _least_served(level: _Level) -> float:
    if level.order is None and len(level.flows) < FEW_TENANTS:
        return min(flow.served for flow in level.flows.values())
    level.order = level.order or _FlowOrder(level)
    return level.order.least_served()
