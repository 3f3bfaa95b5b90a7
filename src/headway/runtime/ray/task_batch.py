"""Sends short tasks to Ray many at a time, since Ray's cost for a task is far above theirs.

If one of a line runs long after all, its worker posts the results so far on the board and gives up
the rest. If its worker dies, the line's tasks are sent again one by one.
"""

import secrets
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from headway.runtime.loop import Loop
from headway.runtime.ray.running import PATIENCE_SECONDS, Report
from headway.runtime.ray.sealing import unseal
from headway.runtime.ray.store import RayStore
from headway.runtime.ray.task_record import RayTaskRecord
from headway.runtime.ray.watcher import Watcher
from headway.runtime.rpc.messages import STREAMING
from headway.scheduling.tasks.scheduler import TaskScheduler

LINE_SECONDS = 0.004
"""How much work a line holds, judged by its function's last task."""
LONGEST_LINE = 64


def followers(
    scheduler: TaskScheduler[RayTaskRecord], leader: RayTaskRecord, last_seconds: float
) -> list[RayTaskRecord]:
    """Reserves the tasks that can go with one that is about to be sent."""
    spec, room = leader.spec, min(LONGEST_LINE, int(LINE_SECONDS / max(last_seconds, 1e-6)))
    needs_watching = spec.time_limit or spec.max_calls or spec.retry_on or spec.returns == STREAMING
    if room < 2 or needs_watching or not spec.max_retries or leader.demand.place:
        return []

    def fits(job: RayTaskRecord) -> bool:
        alike = job.spec is spec and job.environment is leader.environment
        return alike and job.urgency.deadline is None and not (job.alone or job.nearby())

    return scheduler.reserve(leader, leader, room, fits, time.monotonic()) if fits(leader) else []


class TaskBatch:
    """Its first task is running, and the rest are reserved. Hold the loop's lock."""

    def __init__(
        self,
        loop: Loop,
        watcher: Watcher,
        store: RayStore,
        scheduler: TaskScheduler[RayTaskRecord],
        jobs: list[RayTaskRecord],
        reported: Callable[[RayTaskRecord, Report], None],
        returned: Callable[[list[RayTaskRecord]], None],
    ) -> None:
        """`returned` gets the tasks that did not run, which are then out of the line."""
        self.id = secrets.randbits(96)
        self._loop = loop
        self._watcher = watcher
        self._store = store
        self._scheduler = scheduler
        self._jobs = deque(jobs)
        self._reported = reported
        self._returned = returned
        self._reports = 0  # that have been applied
        self._listening = False
        for job in jobs:
            job.line = self

    def follow(self, sent: Any) -> None:
        self._sent = sent
        self._timer = self._loop.at(time.monotonic() + PATIENCE_SECONDS, self._listen)
        self._watcher.watch(sent, self._ended)

    def stop(self, cancel: Callable[[Any], None]) -> None:
        """One of its tasks has a verdict. Unless that ends soon anyway, all are interrupted."""

        def interrupt() -> None:
            if any(job.verdict for job in self._jobs):
                cancel(self._sent)

        self._loop.at(time.monotonic() + 2 * PATIENCE_SECONDS * (len(self._jobs) > 1), interrupt)

    def _listen(self) -> None:
        self._listening = True
        self._watcher.watch(self._store.board.promise.remote(self.id), self._cut)

    def _cut(self, reports: list[Report] | None, error: BaseException | None) -> None:
        """The task after these is running long, and no other will follow it."""
        if reports is not None and self._jobs:
            self._apply(reports)
            self._returned(self._release(keep=1))

    def _ended(self, sealed: Any, error: BaseException | None) -> None:
        reports, was_cut = ([], False) if error else unseal(sealed)
        self._loop.cancel(self._timer)
        if was_cut and not self._listening:
            self._store.board.promise.remote(self.id)  # so that the board forgets it
        elif self._listening and not was_cut:
            self._store.board.keep.remote(self.id, None)
        self._apply(reports)
        for job in self._jobs if error else ():
            job.alone = True
        self._returned(self._release(keep=0))

    def _apply(self, reports: list[Report]) -> None:
        for report in reports[self._reports :]:
            job = self._jobs.popleft()
            job.line = None
            if self._jobs:
                self._scheduler.start_reserved(job, self._jobs[0], report.seconds, time.monotonic())
            self._reported(job, report)
        self._reports = len(reports)

    def _release(self, keep: int) -> list[RayTaskRecord]:
        released = []
        while len(self._jobs) > keep:
            released.append(job := self._jobs.pop())
            job.line = None
            if self._jobs:
                self._scheduler.unreserve(job, time.monotonic())
        return released
