"""The hub's workers: which are idle, and when to start or retire one."""

import os
import signal
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from io import FileIO
from typing import NamedTuple

from headway.runtime.embedded.launcher import kill_group
from headway.runtime.embedded.object_directory import Peer

_CAPACITY = 4096  # the least that a pipe holds


class Permits:
    """The hub's end."""

    def __init__(self) -> None:
        self.reader, writer = os.pipe()
        os.set_blocking(self.reader, False)
        self._reader, self._writer = FileIO(self.reader), FileIO(writer, "w")

    def grant(self, count: int) -> None:
        self._writer.write(bytes(count))

    def revoke(self) -> int:
        """Returns how many the worker had not claimed. They are the last ones granted."""
        return len(self._reader.read(_CAPACITY) or b"")

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


def claim(reader: int) -> bool:
    """Whether the worker may run the next task in its line, and now must."""
    try:
        return bool(os.read(reader, 1))
    except BlockingIOError:
        return False


RECENT_SECONDS = 0.1
"""A worker that was last taken longer ago may have been stopped or killed while it was idle."""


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
    launcher: int = 0
    """The pid of the process that was asked to fork it."""
    failure: str | None = None
    """Why none could be asked. It then has no process, and no `permits`."""
    has_answered: bool = False
    """Whether it is known to have been alive since it was last taken. If not, it ran nothing."""
    taken_at: float = 0.0
    doomed: bool = False
    calls: Counter[str] = field(default_factory=Counter)
    """Of the functions that have `max_calls`."""
    permits: Permits = field(init=False)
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

    def take(self, kind: Kind, now: float) -> Worker:
        idle = self._idle.get(kind)
        worker = idle.pop() if idle else self._start(kind)
        if now - worker.taken_at > RECENT_SECONDS and worker.has_answered:
            _wake(worker)
            worker.has_answered = False
            worker.link.send("ping")
        worker.taken_at = now
        return worker

    def give_back(self, worker: Worker) -> None:
        self._idle[worker.kind].append(worker)

    def trim(self, kind: Kind) -> None:
        """Retires idle workers past the spares. Call it once waiting tasks have had their pick."""
        idle, spares = self._idle.get(kind, []), self._spares * (kind.program in self._current)
        while len(idle) > spares:
            self.retire(idle.pop(0))

    def retire(self, worker: Worker) -> None:
        _wake(worker)
        worker.link.send("retire")

    def kill(self, worker: Worker) -> None:
        worker.doomed = True
        if worker.pid and worker.alive:
            kill_group(worker.pid)

    def lost(self, worker: Worker) -> None:
        if worker in (idle := self._idle.get(worker.kind, [])):
            idle.remove(worker)

    def started(self, worker: Worker, pid: int) -> None:
        worker.pid, worker.has_answered = pid, True
        if worker.doomed:
            self.kill(worker)

    def on_pong(self, worker: Worker) -> None:
        worker.has_answered = True


def _wake(worker: Worker) -> None:
    if worker.pid:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(worker.pid, signal.SIGCONT)
