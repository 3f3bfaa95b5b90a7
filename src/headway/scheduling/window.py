"""How much of its work one process keeps inside a cluster's own scheduler, which has no priorities.

The window is as wide as the cluster, so tasks rarely wait out of reach. It is a little wider for
short tasks, to hide a round trip, and widens further while resources stay idle, as they do when
tasks block.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from headway.scheduling.resources import UNIT, Demand

ROUND_TRIP_SECONDS = 0.003
MOST_AHEAD = 2
"""Tasks for each CPU, beyond the one that it runs."""

Amounts = Mapping[str, float]


class Window:
    def __init__(self, nodes: Sequence[Amounts]) -> None:
        self.nodes = nodes
        self._seconds = 1.0  # a task's usual length
        self._widened: dict[str, float] = {}

    def demand(self, amounts: Amounts) -> Demand:
        """What a task counts for. One that no node could run now waits in the cluster, not here."""
        if not self.fits(amounts):
            return Demand()
        return Demand.of(amounts.get("CPU", 0), 0, {k: n for k, n in amounts.items() if k != "CPU"})

    def fits(self, amounts: Amounts) -> bool:
        return any(all(node.get(k, 0) >= n for k, n in amounts.items()) for node in self.nodes)

    def finished(self, seconds: float) -> bool:
        """Returns whether the size has changed. A long task narrows it at once."""
        before = self._ahead()
        self._seconds = max(seconds, (self._seconds + seconds) / 2 if before else seconds)
        return self._ahead() != before

    def widen(self, idle: Amounts) -> None:
        for name, amount in idle.items():
            self._widened[name] = self._widened.get(name, 0) + amount

    def rest(self) -> None:
        """Nothing is held any more."""
        self._widened.clear()

    def size(self) -> Demand:
        total = Counter[str]()
        for node in self.nodes:
            total.update({name: round(amount * UNIT) for name, amount in node.items()})
        total["CPU"] *= 1 + self._ahead()
        total.update({name: round(amount * UNIT) for name, amount in self._widened.items()})
        return Demand(total.pop("CPU"), 0, tuple(sorted(total.items())))

    def _ahead(self) -> int:
        return min(MOST_AHEAD, round(ROUND_TRIP_SECONDS / max(self._seconds, 1e-6)))
