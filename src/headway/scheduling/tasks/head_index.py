"""Which task starts next, among the heads of the queues for each demand, and in which pool.

`first_to_start` is the rule. `HeadIndex` applies it without visiting every head, for programs whose
tasks ask for many different amounts.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from headway.scheduling.queue import FairQueue, KeyedHeap
from headway.scheduling.tasks.resources import ResourceDemand, ResourcePool
from headway.urgency import Urgency


class QueueHead(Hashable, Protocol):
    demand: ResourceDemand
    urgency: Urgency
    is_actor: bool
    arrival: int


Rank = tuple[float, int]
"""A task's priority and arrival."""
H = TypeVar("H", bound=QueueHead)
PoolsFor = Callable[[ResourceDemand], Sequence[ResourcePool]]
"""Gives the pools that can meet a demand: the machine's, or those of a group's bundles."""
GroupKey = int | None
"""A placement group, or None for the rest of the machine."""


def is_bulk(task: QueueHead) -> bool:
    return task.urgency.priority > 0 and not task.is_actor


def first_to_start(
    heads: Iterable[H], pools_for: PoolsFor, gathering: set[ResourcePool]
) -> tuple[H, ResourcePool] | None:
    """The first head that fits now, with its pool.

    Small tasks must not keep taking the CPUs that an earlier, larger task is waiting for. So that
    task's pool joins `gathering`, and then starts only tasks that need no CPU.
    """
    for task in heads:
        demand = task.demand
        for pool in pools_for(demand):
            if (pool in gathering and demand.cpus) or not pool.has_non_cpu(demand):
                continue
            if pool.has_cpus(demand, bulk=is_bulk(task)):
                return task, pool
            if pool.could_gather(demand):
                gathering.add(pool)
    return None


class _RankedStart(NamedTuple, Generic[H]):
    order: tuple[bool, float, int]
    start: tuple[H, ResourcePool]


class HeadIndex(Generic[H]):
    """Gives the answer of `first_to_start` over all the heads, when there are many.

    Placement groups share no resources, so a group's choice is cached until `changed` names it.
    """

    def __init__(self, queues: dict[ResourceDemand, FairQueue[H]], pools_for: PoolsFor) -> None:
        """The index deletes entries of `queues` that become empty."""
        self._queues = queues
        self._pools_for = pools_for
        self.changed = {
            (demand, task.urgency.priority) for demand, queue in queues.items() for task in queue
        }
        """The queues, each with a priority, whose heads or whose resources may have changed."""
        self.build_cost = sum(map(len, queues.values()))
        """The tasks visited to build the index, less the choices made since. The index is kept
        while this is above 0, so that the cost of building it is amortised."""
        self._heads: dict[float | None, dict[GroupKey, DemandTree[H]]] = {}
        """By priority: the first task of it in each queue. Under None, the first of any."""
        self._choices: dict[GroupKey, _RankedStart[H]] = {}
        self._order = KeyedHeap[GroupKey]()  # orders `_choices`

    def choose(self, starved: float | None) -> tuple[H, ResourcePool] | None:
        """The heads among the tasks of the `starved` priority go before all others."""
        self.build_cost -= 1
        for group in self._update_heads() | {None}:  # the machine's pool can be resized unseen
            if choice := self._choose_in(group, [None]):
                self._choices[group] = choice
                self._order.set(group, choice.order)
            else:
                self._choices.pop(group, None)
                self._order.discard(group)
        if starved is None:
            return self._choices[self._order.first()].start if self._choices else None
        groups = self._heads.get(starved, ())
        choices = self._choices | {each: self._choose_in(each, [starved, None]) for each in groups}
        best = min(filter(None, choices.values()), key=lambda choice: choice.order, default=None)
        return best.start if best else None

    def _choose_in(self, group: GroupKey, priorities: list[float | None]) -> _RankedStart[H] | None:
        gathering: set[ResourcePool] = set()

        def may_fit(least: ResourceDemand) -> bool:
            if group is not None and not least.place:
                return True  # the subtree's demands are for different bundles
            return any(
                not (least.cpus and pool in gathering)
                and pool.has_non_cpu(least)
                and (pool.could_gather(least) or pool.has_cpus(least, bulk=False))
                for pool in self._pools_for(least)
            )

        for priority in priorities:
            trees = self._heads.get(priority, {})
            heads = trees[group].in_order(may_fit) if group in trees else ()
            if start := first_to_start(heads, self._pools_for, gathering):
                task = start[0]
                return _RankedStart((priority is None, task.urgency.priority, task.arrival), start)
        return None

    def _update_heads(self) -> set[GroupKey]:
        """Returns the groups that have changed."""
        groups: set[GroupKey] = set()
        for demand, priority in self.changed:
            groups.add(group := demand.place.group if demand.place else None)
            queue = self._queues.get(demand)
            for at in (None, priority):
                trees = self._heads.setdefault(at, {})
                if queue and (task := queue.peek(at)):
                    if group not in trees:
                        trees[group] = DemandTree()
                    trees[group].set(demand, task)
                elif group in trees:
                    trees[group].discard(demand)
                    if not trees[group]:
                        del trees[group]
                if not trees:
                    del self._heads[at]
            if queue is not None and not queue.size:
                del self._queues[demand]
        self.changed = set()
        return groups


@dataclass(slots=True, eq=False)
class _TreapNode(Generic[H]):
    key: tuple[Any, ...]
    demand: ResourceDemand
    task: H
    rank: Rank
    weight: int  # the heap key: a hash, which balances the tree. A parent is never lighter.
    best: Rank  # the lowest rank in this subtree
    least: ResourceDemand  # the least of each resource that any demand in this subtree asks for
    left: "_TreapNode[H] | None" = None
    right: "_TreapNode[H] | None" = None


class DemandTree(Generic[H]):
    """Lists one task for each demand in order, and skips whole subtrees that cannot fit.

    The tree is a treap, sorted so that similar demands are neighbours.
    """

    def __init__(self) -> None:
        self._root: _TreapNode[H] | None = None
        self._nodes: dict[ResourceDemand, _TreapNode[H]] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def set(self, demand: ResourceDemand, task: H) -> None:
        rank = task.urgency.priority, task.arrival
        if node := self._nodes.get(demand):
            if (node.task, node.rank) == (task, rank):
                return
            self.discard(demand)
        node = _TreapNode(_key(demand), demand, task, rank, hash(rank), rank, demand)
        self._nodes[demand] = node
        self._root = _insert(self._root, node)

    def discard(self, demand: ResourceDemand) -> None:
        if node := self._nodes.pop(demand, None):
            self._root = _remove(self._root, node)

    def in_order(self, may_fit: Callable[[ResourceDemand], bool]) -> Iterator[H]:
        """Yields tasks by rank. A subtree is skipped if `may_fit` refuses its least demand.
        `may_fit` may grow stricter between two tasks."""
        heap = [(self._root.best, True, self._root)] if self._root else []
        while heap:  # no two entries have one rank
            _, is_subtree, node = heappop(heap)
            if not is_subtree:
                yield node.task
            elif may_fit(node.least):
                heappush(heap, (node.rank, False, node))
                for child in filter(None, (node.left, node.right)):
                    heappush(heap, (child.best, True, child))


def _key(demand: ResourceDemand) -> tuple[Any, ...]:
    names = tuple(name for name, _ in demand.custom)
    kinds = demand.place or (), demand.cpus > 0, demand.gpus > 0, names
    return *kinds, demand.custom, demand.gpus, demand.cpus


def _insert(root: _TreapNode[H] | None, node: _TreapNode[H]) -> _TreapNode[H]:
    if root is None or node.weight > root.weight:
        node.left, node.right = _split(root, node.key)
        return _refresh(node)
    if node.key < root.key:
        root.left = _insert(root.left, node)
    else:
        root.right = _insert(root.right, node)
    root.best, root.least = min(root.best, node.rank), _lesser(root.least, node.demand)
    return root


def _remove(root: _TreapNode[H] | None, node: _TreapNode[H]) -> _TreapNode[H] | None:
    assert root
    if root is node:
        return _join(node.left, node.right)
    if node.key < root.key:
        root.left = _remove(root.left, node)
    else:
        root.right = _remove(root.right, node)
    return _refresh(root)


def _split(
    root: _TreapNode[H] | None, key: tuple[Any, ...]
) -> tuple[_TreapNode[H] | None, _TreapNode[H] | None]:
    if root is None:
        return None, None
    if root.key < key:
        root.right, right = _split(root.right, key)
        return _refresh(root), right
    left, root.left = _split(root.left, key)
    return left, _refresh(root)


def _join(left: _TreapNode[H] | None, right: _TreapNode[H] | None) -> _TreapNode[H] | None:
    if left is None or right is None:
        return left or right
    if left.weight > right.weight:
        left.right = _join(left.right, right)
        return _refresh(left)
    right.left = _join(left, right.left)
    return _refresh(right)


def _refresh(node: _TreapNode[H]) -> _TreapNode[H]:
    node.best, node.least = node.rank, node.demand
    for child in (node.left, node.right):
        if child:
            node.best, node.least = min(node.best, child.best), _lesser(node.least, child.least)
    return node


def _lesser(one: ResourceDemand, other: ResourceDemand) -> ResourceDemand:
    """The lesser amount of each resource. The bundle is kept only if both demands name it."""
    custom = one.custom
    if custom != other.custom:
        amounts = dict(other.custom)
        custom = tuple([(name, min(n, amounts[name])) for name, n in custom if name in amounts])
    place = one.place if one.place == other.place else None
    least = min(one.cpus, other.cpus), min(one.gpus, other.gpus), custom, place
    return one if least == one else ResourceDemand(*least)
