"""How much of its work one process submits to Ray at a time, since Ray has no priorities."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from headway.scheduling.tasks.resources import UNIT, ResourceDemand

ROUND_TRIP_SECONDS = 0.003
MAX_AHEAD = 2
"""The most short tasks that are submitted for each CPU, beyond the task that it runs."""
TOLERATED_WAIT_SECONDS = 0.1

Amounts = Mapping[str, float]


class SubmissionWindow:
    """The resources that a process's submitted tasks may add up to. Its other tasks are held.

    The window starts as wide as the cluster, and is a little wider for short tasks, to hide a round
    trip. It narrows when tasks wait inside Ray, which happens when other processes hold the
    resources. It widens when a held task would fit on a node, which happens when tasks block.
    """

    def __init__(self, nodes: Sequence[Amounts]) -> None:
        self.nodes = nodes
        self._ahead = 0
        self._change = Counter[str]()  # the window less the cluster's total
        self._least = Counter[str]()  # a floor, so that one task of any shape can be submitted

    @property
    def depth(self) -> int:
        """How many tasks are submitted for each CPU."""
        return 1 + self._ahead

    def fits(self, amounts: Amounts) -> bool:
        return any(_room(amounts, node) for node in self.nodes)

    def demand(self, amounts: Amounts) -> ResourceDemand:
        """A task's share of the window. A task with more CPUs than any node takes no share, or it
        would block the tasks behind it."""
        cpus = amounts.get("CPU", 0)
        if cpus > 1 and not self.fits({"CPU": cpus}):
            return ResourceDemand()
        self._least |= Counter(_units(amounts))
        return ResourceDemand.of(cpus, 0, {name: n for name, n in amounts.items() if name != "CPU"})

    def expect(self, seconds: float) -> bool:
        """Notes how long tasks now take. Returns whether the window's size has changed."""
        before = self._ahead
        self._ahead = min(MAX_AHEAD, round(ROUND_TRIP_SECONDS / max(seconds, 1e-6)))
        return self._ahead != before

    def waited(self, demand: ResourceDemand, waited: float, ran: float) -> bool:
        """Narrows the window if an ended task waited long in Ray. Returns whether it did."""
        if self._ahead or waited < max(TOLERATED_WAIT_SECONDS, ran / 2):
            return False
        sizes = self._sizes()
        for name, amount in _units(demand.amounts()).items():
            self._change[name] -= min(amount, sizes[name] - self._least[name])
        return True

    def widen(self, held: Iterable[ResourceDemand], idle: Sequence[Amounts]) -> None:
        """Adds room for as many held tasks as the nodes' `idle` resources could run."""
        more = Counter[str]()
        for amounts in filter(None, (demand.amounts() for demand in held)):
            count = sum(_room(amounts, node) for node in idle)
            more |= Counter({name: count * each for name, each in _units(amounts).items()})
        self._change.update(more)

    def undo_widening(self) -> None:
        """For when no task is held. Narrowing stays, since other processes may still be busy."""
        self._change = Counter({name: each for name, each in self._change.items() if each < 0})

    def size(self) -> ResourceDemand:
        sizes = self._sizes()
        cpus = sizes.pop("CPU", 0) * self.depth
        return ResourceDemand(cpus, 0, tuple(sorted(sizes.items())))

    def _sizes(self) -> Counter[str]:
        sizes = Counter(self._change)
        for node in self.nodes:
            sizes.update(_units(node))
        return sizes | self._least


def _units(amounts: Amounts) -> dict[str, int]:
    return {name: round(amount * UNIT) for name, amount in amounts.items()}


def _room(amounts: Amounts, node: Amounts) -> int:
    free = _units(node)
    return min((free.get(name, 0) // each for name, each in _units(amounts).items()), default=1)
