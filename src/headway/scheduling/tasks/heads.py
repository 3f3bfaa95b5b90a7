"""Which of the tasks at the heads of the demands' queues starts next, and on whose resources."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from headway.scheduling.queue import FairQueue
from headway.scheduling.ranking import Ranking
from headway.scheduling.tasks.demand_tree import DemandTree
from headway.scheduling.tasks.resources import ResourceDemand, ResourcePool
from headway.urgency import Urgency


class QueueHead(Hashable, Protocol):
    demand: ResourceDemand
    urgency: Urgency
    is_actor: bool
    arrival: int


H = TypeVar("H", bound=QueueHead)
Sources = Callable[[ResourceDemand], Sequence[ResourcePool]]
"""Gives the resources that a demand may be met from: the machine's, or some bundles'."""
Group = int | None
"""A placement group, or None for the rest of the machine."""


def is_bulk(task: QueueHead) -> bool:
    return task.urgency.priority > 0 and not task.is_actor


def first_to_start(
    heads: Iterable[H], sources: Sources, gathering: set[ResourcePool]
) -> tuple[H, ResourcePool] | None:
    """Smaller tasks must not keep taking the CPUs that an earlier one is waiting to gather. So the
    source that it waits for joins `gathering`, and then starts only tasks that need no CPU."""
    for task in heads:
        demand = task.demand
        for source in sources(demand):
            if (source in gathering and demand.cpus) or not source.has_others(demand):
                continue
            if source.has_cpus(demand, bulk=is_bulk(task)):
                return task, source
            if source.could_gather(demand):
                gathering.add(source)
    return None


class _Choice(NamedTuple, Generic[H]):
    order: tuple[bool, float, int]
    start: tuple[H, ResourcePool]


class HeadIndex(Generic[H]):
    """Gives the answer of `first_to_start` over all the heads, for when they are many.

    Groups share no resources, so each one's choice stands until it is told of a change there.
    """

    def __init__(self, queues: dict[ResourceDemand, FairQueue[H]], sources: Sources) -> None:
        """It removes the queues that become empty."""
        self._queues = queues
        self._sources = sources
        self.changed = {
            (demand, task.urgency.priority) for demand, queue in queues.items() for task in queue
        }
        """The queues, each with a priority, whose heads or whose resources may have changed."""
        self.unpaid = sum(map(len, queues.values()))
        """The tasks that it took to build, less the choices made since. Dropping it while this is
        above 0 could mean building it again and again."""
        self._heads: dict[Group, DemandTree[H]] = {}
        self._heads_at: dict[float, dict[Group, DemandTree[H]]] = {}  # those of each priority
        self._choices: dict[Group, _Choice[H]] = {}
        self._ranking = Ranking[Group]()  # of those

    def choose(self, starved: float | None) -> tuple[H, ResourcePool] | None:
        """The heads among the tasks of the `starved` priority go before all others."""
        self.unpaid -= 1
        for group in self._update_heads() | {None}:  # the machine's can change from outside
            if choice := self._choose_in(group, {}):
                self._choices[group] = choice
                self._ranking.set(group, choice.order)
            else:
                self._choices.pop(group, None)
                self._ranking.discard(group)
        if starved is None:
            return self._choices[self._ranking.first()].start if self._choices else None
        relieved = self._heads_at.get(starved, {})
        choices = self._choices | {group: self._choose_in(group, relieved) for group in relieved}
        best = min(filter(None, choices.values()), key=lambda choice: choice.order, default=None)
        return best.start if best else None

    def _choose_in(
        self, group: Group, relieved: Mapping[Group, DemandTree[H]]
    ) -> _Choice[H] | None:
        gathering: set[ResourcePool] = set()

        def matters(least: ResourceDemand) -> bool:
            if group is not None and not least.place:  # they are for different bundles
                return True
            return any(
                not (least.cpus and source in gathering)
                and source.has_others(least)
                and (source.could_gather(least) or source.has_cpus(least, bulk=False))
                for source in self._sources(least)
            )

        for trees in (relieved, self._heads):
            heads = trees[group].in_order(matters) if group in trees else ()
            if start := first_to_start(heads, self._sources, gathering):
                task = start[0]
                return _Choice((trees is self._heads, task.urgency.priority, task.arrival), start)
        return None

    def _update_heads(self) -> set[Group]:
        """Returns the groups that have changed."""
        groups: set[Group] = set()
        for demand, priority in self.changed:
            groups.add(group := demand.place.group if demand.place else None)
            queue = self._queues.get(demand)
            _set_head(self._heads, group, demand, queue.peek() if queue else None)
            trees = self._heads_at.setdefault(priority, {})
            _set_head(trees, group, demand, queue.peek(priority) if queue else None)
            if not trees:
                del self._heads_at[priority]
            if queue is not None and not queue.size:
                del self._queues[demand]
        self.changed = set()
        return groups


def _set_head(
    trees: dict[Group, DemandTree[H]], group: Group, demand: ResourceDemand, task: H | None
) -> None:
    if task:
        if group not in trees:
            trees[group] = DemandTree()
        trees[group].set(demand, task, (task.urgency.priority, task.arrival))
    elif group in trees:
        trees[group].discard(demand)
        if not trees[group]:
            del trees[group]
