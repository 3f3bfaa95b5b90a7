"""Sends short tasks ahead to busy workers, so that neither side waits for the other."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from headway.runtime.embedded.object_directory import Directory
from headway.runtime.embedded.task_record import TaskRecord
from headway.runtime.embedded.worker_pool import Worker
from headway.runtime.loop import Loop, Timer
from headway.scheduling.tasks.scheduler import TaskScheduler

LINE_SECONDS = 0.004
"""How much work a line holds, judged by the task that its worker last finished."""
LONGEST_LINE = 128
PATIENCE_SECONDS = 0.02
"""Tasks that have not started this long after they were sent go back to the queue."""


@dataclass(slots=True)
class _Line:
    priority: float
    jobs: deque[TaskRecord] = field(default_factory=deque)


class TaskPrefetcher:
    """A worker's line is the tasks that it will run after the one that it is running.

    A line is recalled whenever the scheduler might now choose otherwise.
    """

    def __init__(
        self,
        loop: Loop,
        directory: Directory,
        scheduler: TaskScheduler[TaskRecord],
        when_recalled: Callable[[], None],
        resend: Callable[[Worker], None],
    ) -> None:
        self.by_worker: dict[Worker, _Line] = {}
        self._loop = loop
        self._directory = directory
        self._scheduler = scheduler
        self._when_recalled = when_recalled
        self._resend = resend
        self._timer: Timer | None = None

    def extend(self, worker: Worker, leader: TaskRecord, last_seconds: float, now: float) -> None:
        if len(self._scheduler.producers) <= 1 or worker.stale_for:
            return
        length = min(LONGEST_LINE, int(LINE_SECONDS / (last_seconds or LINE_SECONDS)))
        line = self.by_worker.get(worker)
        room = length - len(line.jobs) if line else length
        if 2 * room <= length or worker.doomed or not _can_line_up(leader):
            return

        def fits(job: TaskRecord) -> bool:
            return job.program == leader.program and _can_line_up(job)

        last = line.jobs[-1] if line else leader
        if jobs := self._scheduler.reserve(leader, last, room, fits, now):
            for job in jobs:
                job.started = now
            self.by_worker.setdefault(worker, _Line(leader.urgency.priority)).jobs += jobs
            worker.permits.grant(len(jobs))
            worker.link.send("line", [job.order(self._directory) for job in jobs])
            self._timer = self._timer or self._loop.at(now + PATIENCE_SECONDS, self._recall_slow)

    def advance(self, worker: Worker) -> TaskRecord | None:
        """The task that follows the one that has just ended."""
        worker.stale_for = worker.stale_for and worker.stale_for - 1
        if line := self.by_worker.get(worker):
            if len(line.jobs) == 1:
                del self.by_worker[worker]
            return line.jobs.popleft()
        return None

    def recall(self, worker: Worker) -> None:
        """What stays in the line has started already: the hub has yet to read that it has."""
        line = self.by_worker.pop(worker, None)
        if line is None and (worker.alive or not worker.pid):
            return
        jobs, now = line.jobs if line else deque(), time.monotonic()
        for _ in range(revoked := worker.permits.revoke()):
            if jobs:
                self._scheduler.unreserve(jobs.pop(), now)
            else:  # the hub counts this one as running, but the worker had not come to it yet
                self._resend(worker)
        if revoked:
            worker.stale_for = len(jobs) + 2
        if line and jobs:
            self.by_worker[worker] = line

    def recall_worse_than(self, priority: float) -> None:
        for worker in [w for w, line in self.by_worker.items() if line.priority > priority]:
            self.recall(worker)

    def _recall_slow(self) -> None:
        now = time.monotonic()
        for worker, line in list(self.by_worker.items()):
            if now - line.jobs[0].started >= PATIENCE_SECONDS:
                self.recall(worker)
        self._timer = None
        if self.by_worker:
            self._timer = self._loop.at(now + PATIENCE_SECONDS / 2, self._recall_slow)
        self._when_recalled()


def _can_line_up(job: TaskRecord) -> bool:
    """Not if the hub must act at the moment that it starts or ends."""
    spec = job.spec
    timed = spec.time_limit or job.urgency.deadline is not None
    return not (timed or spec.max_calls or spec.retry_on or job.is_actor)
