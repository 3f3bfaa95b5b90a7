"""Sends short tasks ahead to busy workers, so that neither side waits for the other."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from headway.runtime.embedded.object_directory import ObjectDirectory
from headway.runtime.embedded.task_record import TaskRecord
from headway.runtime.embedded.worker_pool import WorkerRecord
from headway.runtime.loop import Loop, Timer
from headway.scheduling.tasks.scheduler import TaskScheduler

PREFETCH_SECONDS = 0.004
"""How much work a worker is sent ahead, estimated from the task that it last finished."""
MAX_PREFETCHED = 128
PATIENCE_SECONDS = 0.02
"""Tasks that have not started this long after they were sent go back to the scheduler."""


@dataclass(slots=True)
class _PrefetchQueue:
    priority: float
    tasks: deque[TaskRecord] = field(default_factory=deque)


class TaskPrefetcher:
    """Keeps a queue for each worker, of the tasks that it will run after its current task.

    A queue is recalled whenever the scheduler might now choose otherwise: when better work arrives,
    when the running task blocks, or after `PATIENCE_SECONDS`. `Permits` make that safe.
    """

    def __init__(
        self,
        loop: Loop,
        directory: ObjectDirectory,
        scheduler: TaskScheduler[TaskRecord],
        when_recalled: Callable[[], None],
        resend: Callable[[WorkerRecord], None],
    ) -> None:
        self.by_worker: dict[WorkerRecord, _PrefetchQueue] = {}
        self._loop = loop
        self._directory = directory
        self._scheduler = scheduler
        self._when_recalled = when_recalled
        self._resend = resend
        self._timer: Timer | None = None

    def extend(
        self, worker: WorkerRecord, running: TaskRecord, last_seconds: float, now: float
    ) -> None:
        if len(self._scheduler.producers) <= 1 or worker.prefetch_cooldown:
            return
        length = min(MAX_PREFETCHED, int(PREFETCH_SECONDS / (last_seconds or PREFETCH_SECONDS)))
        queue = self.by_worker.get(worker)
        room = length - len(queue.tasks) if queue else length
        if 2 * room <= length or worker.killed or not _can_prefetch(running):
            return

        def fits(task: TaskRecord) -> bool:
            return task.config_id == running.config_id and _can_prefetch(task)

        last = queue.tasks[-1] if queue else running
        if tasks := self._scheduler.reserve(running, last, room, fits, now):
            for task in tasks:
                task.started = now
            self.by_worker.setdefault(
                worker, _PrefetchQueue(running.urgency.priority)
            ).tasks += tasks
            worker.permits.grant(len(tasks))
            worker.executor.prefetch_tasks([task.pack(self._directory) for task in tasks])
            self._timer = self._timer or self._loop.at(now + PATIENCE_SECONDS, self._recall_slow)

    def advance(self, worker: WorkerRecord) -> TaskRecord | None:
        """Call it when a worker's task has ended. Returns the prefetched task that follows."""
        worker.prefetch_cooldown = worker.prefetch_cooldown and worker.prefetch_cooldown - 1
        if queue := self.by_worker.get(worker):
            if len(queue.tasks) == 1:
                del self.by_worker[worker]
            return queue.tasks.popleft()
        return None

    def recall(self, worker: WorkerRecord) -> None:
        """Takes back the unclaimed tasks. Those that stay have begun, and their reports are due."""
        queue = self.by_worker.pop(worker, None)
        if queue is None and (worker.alive or not worker.pid):
            return
        tasks, now = queue.tasks if queue else deque(), time.monotonic()
        for _ in range(revoked := worker.permits.revoke()):
            if tasks:
                self._scheduler.unreserve(tasks.pop(), now)
            else:  # the coordinator counts this task as running, but the worker never claimed it
                self._resend(worker)
        if revoked:
            worker.prefetch_cooldown = len(tasks) + 2
        if queue and tasks:
            self.by_worker[worker] = queue

    def recall_worse_than(self, priority: float) -> None:
        for worker in [w for w, queue in self.by_worker.items() if queue.priority > priority]:
            self.recall(worker)

    def _recall_slow(self) -> None:
        now = time.monotonic()
        for worker, queue in list(self.by_worker.items()):
            if now - queue.tasks[0].started >= PATIENCE_SECONDS:
                self.recall(worker)
        self._timer = None
        if self.by_worker:
            self._timer = self._loop.at(now + PATIENCE_SECONDS / 2, self._recall_slow)
        self._when_recalled()


def _can_prefetch(task: TaskRecord) -> bool:
    """False if the coordinator must act at the moment when the task starts or ends."""
    spec = task.spec
    timed = spec.time_limit or task.urgency.deadline is not None
    return not (timed or spec.max_calls or spec.retry_on or task.is_actor)
