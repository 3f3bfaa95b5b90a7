"""The coordinator's workers: which are idle, and when to start or retire one."""

import os
import signal
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from io import FileIO
from typing import NamedTuple

from headway.runtime.assignment import Variables
from headway.runtime.embedded.launcher import kill_group
from headway.runtime.embedded.object_directory import Peer
from headway.runtime.rpc.protocols import WORKER, WorkerMessages

RECENT_SECONDS = 0.1
"""A worker that was last taken longer ago may have been stopped or killed while it was idle."""
MAX_ENVIRONMENTS = 8
"""How many of the latest sets of `env_vars` keep their idle workers."""
_PIPE_BYTES = 4096  # the least that a pipe holds


class Permits:
    """Lets the coordinator recall prefetched tasks without their worker's help.

    The worker may be stuck in a call that holds the GIL. So each prefetched task has a permit, one
    byte in a pipe that both processes can read, and whoever reads the permit has the task.
    """

    def __init__(self) -> None:
        self.reader, writer = os.pipe()
        os.set_blocking(self.reader, False)
        self._reader, self._writer = FileIO(self.reader), FileIO(writer, "w")

    def grant(self, count: int) -> None:
        self._writer.write(bytes(count))

    def revoke(self) -> int:
        """Returns how many the worker had not claimed. They are the last ones granted."""
        return len(self._reader.read(_PIPE_BYTES) or b"")

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


class WorkerKind(NamedTuple):
    """What is fixed when a worker starts. A worker runs only tasks of its own kind."""

    config_id: int
    bulk: bool
    """Whether the worker runs at the lowest OS priority, which it cannot raise again."""
    gpus: tuple[int, ...]
    threads: int | None = 1
    variables: Variables = ()
    """These and `threads` are fixed because libraries read the environment only as they load."""


@dataclass(eq=False)
class WorkerRecord(Peer):
    kind: WorkerKind = field(kw_only=True)
    pid: int | None = None
    """Known once the worker has started."""
    executor: WorkerMessages = field(init=False)
    launcher_pid: int = 0
    launch_error: str | None = None
    """Why the launcher could not be asked. The worker then has no process, and no `permits`."""
    known_alive: bool = False
    """Whether the worker has been heard from since it was last taken. If not, it ran nothing."""
    taken_at: float = 0.0
    killed: bool = False
    calls: Counter[str] = field(default_factory=Counter)
    """How often the worker has run each function that has `max_calls`."""
    permits: Permits = field(init=False)
    prefetch_cooldown: int = 0
    """How many tasks the worker must finish before it has surely skipped all recalled tasks. Until
    then, a recalled task could claim a new task's permit."""

    def connect(self, send: Callable[..., None]) -> None:
        super().connect(send)
        self.executor = WORKER.stub(send)


class WorkerPool:
    """A worker can be given work before it has started: its messages wait in the socket."""

    def __init__(self, start: Callable[[WorkerKind], WorkerRecord], max_idle: int) -> None:
        self._start = start
        self._max_idle = max_idle
        self._idle = defaultdict[WorkerKind, list[WorkerRecord]](list)
        self._current: set[int] = set()  # the configs for which more tasks may come

    def add_config(self, config_id: int, prestart: int) -> None:
        self._current.add(config_id)
        kind = WorkerKind(config_id, bulk=False, gpus=())
        self._idle[kind] += [self._start(kind) for _ in range(prestart)]

    def remove_config(self, config_id: int) -> None:
        self._current.discard(config_id)
        for kind in [kind for kind in self._idle if kind.config_id == config_id]:
            for worker in self._idle.pop(kind):
                self.retire(worker)

    def take(self, kind: WorkerKind, now: float) -> WorkerRecord:
        idle = self._idle.get(kind)
        worker = idle.pop() if idle else self._start(kind)
        if now - worker.taken_at > RECENT_SECONDS and worker.known_alive:
            _wake(worker)
            worker.known_alive = False
            worker.executor.ping()
        worker.taken_at = now
        return worker

    def give_back(self, worker: WorkerRecord) -> None:
        self._idle[worker.kind].append(worker)

    def trim(self, kind: WorkerKind) -> None:
        """Retires idle workers past `max_idle`. Call it after queued tasks have taken theirs."""
        idle = self._idle.get(kind, [])
        while len(idle) > (self._max_idle if kind.config_id in self._current else 0):
            self.retire(idle.pop(0))
        if kind.variables:
            self._idle[kind] = self._idle.pop(kind, [])  # which makes it the latest
            for stale in [each for each in self._idle if each.variables][:-MAX_ENVIRONMENTS]:
                for worker in self._idle.pop(stale):
                    self.retire(worker)

    def retire(self, worker: WorkerRecord) -> None:
        _wake(worker)
        worker.executor.retire()

    def kill(self, worker: WorkerRecord) -> None:
        worker.killed = True
        if worker.pid and worker.alive:
            kill_group(worker.pid)

    def lost(self, worker: WorkerRecord) -> None:
        if worker in (idle := self._idle.get(worker.kind, [])):
            idle.remove(worker)

    def started(self, worker: WorkerRecord, pid: int) -> None:
        worker.pid, worker.known_alive = pid, True
        if worker.killed:
            self.kill(worker)

    def on_pong(self, worker: WorkerRecord) -> None:
        worker.known_alive = True


def _wake(worker: WorkerRecord) -> None:
    if worker.pid:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(worker.pid, signal.SIGCONT)
