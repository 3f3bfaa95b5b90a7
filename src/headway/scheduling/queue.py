"""The project's one priority queue: by priority, then the least served tenant, then arrival."""

import heapq
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)
K = TypeVar("K", float, int)


class _LazyHeap(Generic[K]):
    """A set of keys that can name its smallest. Removed keys leave the heap when they surface."""

    __slots__ = ("_heap", "_keys")

    def __init__(self) -> None:
        self._heap: list[K] = []
        self._keys: set[K] = set()

    def __len__(self) -> int:
        return len(self._keys)

    def add(self, key: K) -> None:
        if key not in self._keys:
            self._keys.add(key)
            heapq.heappush(self._heap, key)

    def discard(self, key: K) -> None:
        self._keys.discard(key)
        if len(self._heap) > 2 * len(self._keys) + 32:
            self._heap = sorted(self._keys)

    def smallest(self) -> K:
        while self._heap[0] not in self._keys:
            heapq.heappop(self._heap)
        return self._heap[0]


@dataclass(slots=True, eq=False)
class _Lane:
    """One tenant's items at one priority. It exists for as long as it has any."""

    priority: float
    tenant: str
    served: float
    members: int = 0  # waiting or taken
    waiting: _LazyHeap[int] = field(default_factory=_LazyHeap[int])  # by arrival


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
        self._members: dict[T, tuple[_Lane, int]] = {}  # each item's lane and arrival
        self._waiting: dict[int, T] = {}  # by arrival
        self._lanes: dict[float, dict[str, _Lane]] = {}
        self._priorities = _LazyHeap[float]()  # those with a waiting item

    def __len__(self) -> int:
        """The number of waiting items."""
        return len(self._waiting)

    def __iter__(self) -> Iterator[T]:
        """The waiting items, in no particular order."""
        return iter(self._waiting.values())

    def push(self, item: T, priority: float, tenant: str = "") -> None:
        lanes = self._lanes.setdefault(priority, {})
        if tenant not in lanes:
            level = min((lane.served for lane in lanes.values()), default=0.0)
            lanes[tenant] = _Lane(priority, tenant, level)
        lanes[tenant].members += 1
        self._members[item] = (lanes[tenant], next(self._arrivals))
        self.put_back(item)

    def peek(self, priority: float | None = None) -> T | None:
        """The waiting item that goes next: of all, or among those with this priority."""
        if not self._waiting:
            return None
        lanes = self._lanes.get(self._priorities.smallest() if priority is None else priority, {})
        heads = [(lane.served, lane.waiting.smallest()) for lane in lanes.values() if lane.waiting]
        return self._waiting[min(heads)[1]] if heads else None

    def take(self, item: T) -> None:
        lane, arrival = self._members[item]
        del self._waiting[arrival]
        lane.waiting.discard(arrival)
        if not any(other.waiting for other in self._lanes[lane.priority].values()):
            self._priorities.discard(lane.priority)

    def put_back(self, item: T) -> None:
        lane, arrival = self._members[item]
        self._waiting[arrival] = item
        lane.waiting.add(arrival)
        self._priorities.add(lane.priority)

    def remove(self, item: T) -> None:
        lane, arrival = self._members[item]
        if arrival in self._waiting:
            self.take(item)
        del self._members[item]
        lane.members -= 1
        if not lane.members:
            del self._lanes[lane.priority][lane.tenant]
            if not self._lanes[lane.priority]:
                del self._lanes[lane.priority]

    def charge(self, item: T, cost: float) -> None:
        """Counts `cost`, in the queue's own unit, against the item's tenant."""
        self._members[item][0].served += cost

    def rank(self, item: T) -> tuple[float, float, int]:
        """A key that sorts waiting and taken items into the queue's order."""
        lane, arrival = self._members[item]
        return lane.priority, lane.served, arrival

    def seniority(self, item: T) -> tuple[float, int]:
        """A key that sorts the least urgent and newest last. Unlike `rank`, it never changes."""
        lane, arrival = self._members[item]
        return lane.priority, arrival

    def has(self, priority: float) -> bool:
        """Whether any item, waiting or taken, has this priority."""
        return priority in self._lanes
