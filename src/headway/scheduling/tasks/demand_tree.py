"""Lists tasks in order, and passes over those that cannot fit without visiting each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Any, Generic, TypeVar

from headway.scheduling.tasks.resources import ResourceDemand

T = TypeVar("T")
Rank = tuple[float, int]
"""A task's priority and arrival."""


@dataclass(slots=True, eq=False)
class _Node(Generic[T]):
    key: tuple[Any, ...]
    demand: ResourceDemand
    task: T
    rank: Rank
    weight: int
    """A hash, which balances the tree. No node is below a lighter one."""
    best: Rank
    """Of it and the nodes below it."""
    least: ResourceDemand
    """What it and every node below it ask for at least."""
    left: "_Node[T] | None" = None
    right: "_Node[T] | None" = None


class DemandTree(Generic[T]):
    """Holds one task for each demand. It is a treap, sorted so that like demands are neighbours."""

    def __init__(self) -> None:
        self._root: _Node[T] | None = None
        self._nodes: dict[ResourceDemand, _Node[T]] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def set(self, demand: ResourceDemand, task: T, rank: Rank) -> None:
        if node := self._nodes.get(demand):
            if (node.task, node.rank) == (task, rank):
                return
            self.discard(demand)
        node = self._nodes[demand] = _Node(
            _key(demand), demand, task, rank, hash(rank), rank, demand
        )
        self._root = _insert(self._root, node)

    def discard(self, demand: ResourceDemand) -> None:
        if node := self._nodes.pop(demand, None):
            self._root = _remove(self._root, node)

    def in_order(self, matters: Callable[[ResourceDemand], bool]) -> Iterator[T]:
        """By rank. It may leave out any task that asks for a demand that does not matter, or for
        more. `matters` may grow stricter between two tasks."""
        heap = [(self._root.best, True, self._root)] if self._root else []
        while heap:  # no two entries have one rank
            _, is_subtree, node = heappop(heap)
            if not is_subtree:
                yield node.task
            elif matters(node.least):
                heappush(heap, (node.rank, False, node))
                for child in filter(None, (node.left, node.right)):
                    heappush(heap, (child.best, True, child))


def _key(demand: ResourceDemand) -> tuple[Any, ...]:
    names = tuple(name for name, _ in demand.custom)
    kinds = demand.place or (), demand.cpus > 0, demand.gpus > 0, names
    return *kinds, demand.custom, demand.gpus, demand.cpus


def _insert(root: _Node[T] | None, node: _Node[T]) -> _Node[T]:
    if root is None or node.weight > root.weight:
        node.left, node.right = _split(root, node.key)
        return _summed(node)
    if node.key < root.key:
        root.left = _insert(root.left, node)
    else:
        root.right = _insert(root.right, node)
    root.best, root.least = min(root.best, node.rank), _lesser(root.least, node.demand)
    return root


def _remove(root: _Node[T] | None, node: _Node[T]) -> _Node[T] | None:
    assert root
    if root is node:
        return _join(node.left, node.right)
    if node.key < root.key:
        root.left = _remove(root.left, node)
    else:
        root.right = _remove(root.right, node)
    return _summed(root)


def _split(root: _Node[T] | None, key: tuple[Any, ...]) -> tuple[_Node[T] | None, _Node[T] | None]:
    if root is None:
        return None, None
    if root.key < key:
        root.right, right = _split(root.right, key)
        return _summed(root), right
    left, root.left = _split(root.left, key)
    return left, _summed(root)


def _join(left: _Node[T] | None, right: _Node[T] | None) -> _Node[T] | None:
    if left is None or right is None:
        return left or right
    if left.weight > right.weight:
        left.right = _join(left.right, right)
        return _summed(left)
    right.left = _join(left, right.left)
    return _summed(right)


def _summed(node: _Node[T]) -> _Node[T]:
    node.best, node.least = node.rank, node.demand
    for child in (node.left, node.right):
        if child:
            node.best, node.least = min(node.best, child.best), _lesser(node.least, child.least)
    return node


def _lesser(one: ResourceDemand, other: ResourceDemand) -> ResourceDemand:
    """What both ask for. It has a place only if they have the same."""
    custom = one.custom
    if custom != other.custom:
        amounts = dict(other.custom)
        custom = tuple([(name, min(n, amounts[name])) for name, n in custom if name in amounts])
    place = one.place if one.place == other.place else None
    least = min(one.cpus, other.cpus), min(one.gpus, other.gpus), custom, place
    return one if least == one else ResourceDemand(*least)
