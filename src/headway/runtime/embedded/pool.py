"""The hub's workers: which are idle, and when to start or retire one."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from headway.runtime.embedded.directory import Peer
from headway.runtime.embedded.launcher import kill_group
from headway.runtime.embedded.permits import Permits


class Kind(NamedTuple):
    """What is fixed when a worker starts."""

    program: int
    bulk: bool
    """Whether it runs at the lowest OS priority, which it could not raise again."""
    gpus: tuple[int, ...]


@dataclass(eq=False)
class Worker(Peer):
    kind: Kind = field(kw_only=True)
    pid: int | None = None
    """Known once it has started."""
    doomed: bool = False
    calls: Counter[str] = field(default_factory=Counter)
    """Of the functions that have `max_calls`."""
    permits: Permits = field(default_factory=Permits)
    stale_for: int = 0
    """How many tasks it must finish before it is surely past those that were recalled from it."""


class WorkerPool:
    """A worker can be given work before it has started: its messages wait in the socket."""

    def __init__(self, start: Callable[[Kind], Worker], spares: int) -> None:
        self._start = start
        self._spares = spares
        self._idle = defaultdict[Kind, list[Worker]](list)
        self._current: set[int] = set()  # the programs that may submit more

    def add_program(self, program: int, ready: int) -> None:
        self._current.add(program)
        kind = Kind(program, bulk=False, gpus=())
        self._idle[kind] += [self._start(kind) for _ in range(ready)]

    def remove_program(self, program: int) -> None:
        self._current.discard(program)
        for kind in [kind for kind in self._idle if kind.program == program]:
            for worker in self._idle.pop(kind):
                self.retire(worker)

    def take(self, kind: Kind) -> Worker:
        idle = self._idle.get(kind)
        return idle.pop() if idle else self._start(kind)

    def give_back(self, worker: Worker) -> None:
        self._idle[worker.kind].append(worker)

    def trim(self, kind: Kind) -> None:
        """Retires idle workers past the spares. Call it once waiting tasks have had their pick."""
        idle, spares = self._idle.get(kind, []), self._spares * (kind.program in self._current)
        while len(idle) > spares:
            self.retire(idle.pop(0))

    def retire(self, worker: Worker) -> None:
        worker.link.send("retire")

    def kill(self, worker: Worker) -> None:
        worker.doomed = True
        if worker.pid and worker.alive:
            kill_group(worker.pid)

    def lost(self, worker: Worker) -> None:
        if worker in (idle := self._idle.get(worker.kind, [])):
            idle.remove(worker)

    def on_started(self, worker: Worker, pid: int) -> None:
        worker.pid = pid
        if worker.doomed:
            self.kill(worker)
