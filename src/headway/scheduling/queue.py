"""The project's one priority queue: by priority, then the least served tenant, then arrival."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from typing import Generic, TypeVar

from headway.scheduling.ranking import SLACK, Ranking

T = TypeVar("T", bound=Hashable)

FEW_TENANTS = 16
"""Up to this many at one priority, looking at each is quicker than keeping them in order."""


@dataclass(slots=True, eq=False)
class _Level:
    """The items of one priority. It exists for as long as it has any."""

    priority: float
    lanes: dict[str, "_Lane"]
    waiting: int = 0
    order: "_LaneOrder | None" = None
    """Once it has had more than a few lanes."""


@dataclass(slots=True, eq=False)
class _Lane:
    """One tenant's items at one priority. It exists for as long as it has any."""

    level: _Level
    tenant: str
    served: float
    arrivals: list[int]  # a heap, whose first entry is always a waiting item's
    members: int = 0  # waiting or taken
    waiting: int = 0


class _LaneOrder:
    """Keeps a level's lanes in order. A lane that changes is put in its place when next needed."""

    def __init__(self, level: _Level) -> None:
        self.changed = set(level.lanes.values())
        self._active = Ranking[_Lane]()
        self._waiting = Ranking[_Lane]()

    def least_served(self) -> float:
        self._update()
        return self._active.first().served

    def next_lane(self) -> _Lane:
        self._update()
        return self._waiting.first()

    def _update(self) -> None:
        for lane in self.changed:
            if lane.members:
                self._active.set(lane, lane.served)
            else:
                self._active.discard(lane)
            if lane.waiting:
                self._waiting.set(lane, (lane.served, lane.arrivals[0]))
            else:
                self._waiting.discard(lane)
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
        self._members: dict[T, tuple[_Lane, int]] = {}  # each item's lane and arrival
        self._waiting: dict[int, T] = {}  # by arrival
        self._levels: dict[float, _Level] = {}
        self._priorities: list[float] = []  # a heap that has all those with a waiting item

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
        lane = level.lanes.get(tenant)
        if lane is None:
            served = _least_served(level) if level.lanes else 0.0
            lane = level.lanes[tenant] = _Lane(level, tenant, served, [])
        lane.members += 1
        self._members[item] = (lane, next(self._arrivals))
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
        if len(level.lanes) == 1:
            (lane,) = level.lanes.values()
            return self._waiting[lane.arrivals[0]]
        if level.order:
            return self._waiting[level.order.next_lane().arrivals[0]]
        heads = [(lane.served, lane.arrivals[0]) for lane in level.lanes.values() if lane.waiting]
        return self._waiting[min(heads)[1]]

    def take(self, item: T) -> None:
        lane, arrival = self._members[item]
        waiting, arrivals = self._waiting, lane.arrivals
        del waiting[arrival]
        lane.waiting -= 1
        level = lane.level
        level.waiting -= 1
        if level.order:
            level.order.changed.add(lane)
        while arrivals and arrivals[0] not in waiting:
            heappop(arrivals)
        if len(arrivals) > 2 * lane.waiting + SLACK:
            lane.arrivals = sorted({each for each in arrivals if each in waiting})

    def put_back(self, item: T) -> None:
        lane, arrival = self._members[item]
        self._waiting[arrival] = item
        heappush(lane.arrivals, arrival)
        lane.waiting += 1
        level = lane.level
        level.waiting += 1
        if level.order:
            level.order.changed.add(lane)
        if level.waiting == 1:
            heappush(self._priorities, level.priority)
            if len(self._priorities) > 2 * len(self._levels) + SLACK:
                self._priorities = sorted(self._levels)

    def remove(self, item: T) -> None:
        lane, arrival = self._members[item]
        if arrival in self._waiting:
            self.take(item)
        del self._members[item]
        lane.members -= 1
        if not lane.members:
            del lane.level.lanes[lane.tenant]
            if not lane.level.lanes:
                del self._levels[lane.level.priority]
            elif lane.level.order:
                lane.level.order.changed.add(lane)

    def promote(self, item: T) -> None:
        """Puts a waiting item first among those of its priority and tenant, unless it has been."""
        lane, arrival = self._members[item]
        if arrival >= 0:
            self.take(item)
            self._members[item] = lane, -1 - next(self._arrivals)
            self.put_back(item)

    def charge(self, item: T, cost: float) -> None:
        """Counts `cost`, in the queue's own unit, against the item's tenant."""
        lane = self._members[item][0]
        lane.served += cost
        if lane.level.order:
            lane.level.order.changed.add(lane)

    def rank(self, item: T) -> tuple[float, float, int]:
        """A key that sorts waiting and taken items into the queue's order."""
        lane, arrival = self._members[item]
        return lane.level.priority, lane.served, arrival

    def seniority(self, item: T) -> tuple[float, int]:
        """A key that sorts the least urgent and newest last. Unlike `rank`, it never changes."""
        lane, arrival = self._members[item]
        return lane.level.priority, arrival

    def has(self, priority: float) -> bool:
        """Whether any item, waiting or taken, has this priority."""
        return priority in self._levels

    def count(self, priority: float) -> int:
        """The number of waiting items with this priority."""
        level = self._levels.get(priority)
        return level.waiting if level else 0


def _least_served(level: _Level) -> float:
    if level.order is None and len(level.lanes) < FEW_TENANTS:
        return min(lane.served for lane in level.lanes.values())
    level.order = level.order or _LaneOrder(level)
    return level.order.least_served()
