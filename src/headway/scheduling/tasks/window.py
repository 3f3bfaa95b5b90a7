"""How much of its work one process keeps inside a cluster's own scheduler, which has no priorities.

The window starts as wide as the cluster, and is a little wider for short tasks, to hide a round
trip. It narrows when tasks wait inside the cluster, as they do when others hold its resources, and
widens when a held task would fit on a node, as one does when running tasks block.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from headway.scheduling.tasks.resources import UNIT, ResourceDemand

ROUND_TRIP_SECONDS = 0.003
MOST_AHEAD = 2
"""Tasks for each CPU, beyond the one that it runs."""
TOLERATED_WAIT_SECONDS = 0.1

Amounts = Mapping[str, float]


class Window:
    def __init__(self, nodes: Sequence[Amounts]) -> None:
        self.nodes = nodes
        self._ahead = 0
        self._change = Counter[str]()  # from the cluster's own size
        self._least = Counter[str]()  # so that one task of any shape can always go

    def fits(self, amounts: Amounts) -> bool:
        return any(_room(amounts, node) for node in self.nodes)

    def demand(self, amounts: Amounts) -> ResourceDemand:
        """What a task counts for. One wider than any node must not hold up the CPUs' queue."""
        cpus = amounts.get("CPU", 0)
        if cpus > 1 and not self.fits({"CPU": cpus}):
            return ResourceDemand()
        self._least |= Counter(_units(amounts))
        return ResourceDemand.of(cpus, 0, {name: n for name, n in amounts.items() if name != "CPU"})

    def expect(self, seconds: float) -> bool:
        """Tasks now take about this long. Returns whether the size has changed."""
        before = self._ahead
        self._ahead = min(MOST_AHEAD, round(ROUND_TRIP_SECONDS / max(seconds, 1e-6)))
        return self._ahead != before

    def waited(self, demand: ResourceDemand, waited: float, ran: float) -> bool:
        """A task has ended. Returns whether the size has changed."""
        if self._ahead or waited < max(TOLERATED_WAIT_SECONDS, ran / 2):
            return False
        sizes = self._sizes()
        for name, amount in _units(demand.amounts()).items():
            self._change[name] -= min(amount, sizes[name] - self._least[name])
        return True

    def widen(self, held: Iterable[ResourceDemand], idle: Sequence[Amounts]) -> None:
        """By as many of a held shape as the nodes' `idle` resources could run."""
        more = Counter[str]()
        for amounts in filter(None, (demand.amounts() for demand in held)):
            count = sum(_room(amounts, node) for node in idle)
            more |= Counter({name: count * each for name, each in _units(amounts).items()})
        self._change.update(more)

    def rest(self) -> None:
        """Nothing is held any more. What others hold, they may well go on holding."""
        self._change = Counter({name: each for name, each in self._change.items() if each < 0})

    def size(self) -> ResourceDemand:
        sizes = self._sizes()
        cpus = sizes.pop("CPU", 0) * (1 + self._ahead)
        return ResourceDemand(cpus, 0, tuple(sorted(sizes.items())))

    def _sizes(self) -> Counter[str]:
        sizes = Counter(self._change)
        for node in self.nodes:
            sizes.update(_units(node))
        return sizes | self._least


def _units(amounts: Amounts) -> dict[str, int]:
    return {name: round(amount * UNIT) for name, amount in amounts.items()}


def _room(amounts: Amounts, node: Amounts) -> int:
    """How many such tasks fit."""
    free = _units(node)
    return min((free.get(name, 0) // each for name, each in _units(amounts).items()), default=1)
