"""Which node lends a CPU to a task that would otherwise wait behind bulk tasks on a cluster."""

from collections import Counter, deque
from collections.abc import Iterable


class CpuLenders:
    """Where one process's bulk tasks hold CPUs. Amounts are in `UNIT`s.

    Ray does not say where a task is running. So each bulk task reports its node when it starts or
    ends, and the latest reports stand for the tasks that are inside Ray now.
    """

    def __init__(self) -> None:
        self._reports = deque[tuple[str, int]]()  # the latest last
        self.reported_cpus = 0

    def report(self, node: str, cpus: int, bulk_cpus: int) -> None:
        """A bulk task had `cpus` on `node`. All those inside Ray ask for `bulk_cpus`."""
        self._reports.append((node, cpus))
        self.reported_cpus += cpus
        self.keep(bulk_cpus)

    def keep(self, bulk_cpus: int) -> None:
        """Forgets the oldest reports, past what the bulk tasks inside Ray ask for."""
        while self.reported_cpus > bulk_cpus:
            self.reported_cpus -= self._reports.popleft()[1]

    def choose(self, cpus: int, borrowed: Iterable[tuple[str, int]]) -> str | None:
        """A node with `cpus` to lend besides those `borrowed`. The choice is stable, so that one
        node's spare worker serves most borrowers."""
        left = Counter[str]()
        for node, amount in self._reports:
            left[node] += amount
        for node, amount in borrowed:
            left[node] -= amount
        return min((node for node, amount in left.items() if amount >= cpus), default=None)
