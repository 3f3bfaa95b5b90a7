"""The hub's side of tasks: it carries out the scheduler's decisions, and retries what is lost."""

import time
from collections.abc import Callable, Container
from functools import partial
from math import inf
from typing import Any

from headway.exceptions import (
    ObjectLostError,
    RaySystemError,
    TaskUnschedulableError,
    WorkerCrashedError,
)
from headway.runtime.core.results import (
    CANCELLED,
    EXPIRED,
    GROUP_REMOVED,
    overran,
    too_large,
)
from headway.runtime.embedded.object_directory import Directory, Peer
from headway.runtime.embedded.prefetcher import TaskPrefetcher
from headway.runtime.embedded.task_record import TaskRecord
from headway.runtime.embedded.worker_pool import Kind, Worker, WorkerPool
from headway.runtime.loop import Loop
from headway.runtime.rpc import serialization
from headway.runtime.rpc.descriptors import PATIENCE_SECONDS, RETRY_SECONDS
from headway.runtime.rpc.messages import PackedUrgency, TaskSpec, unpack_urgency
from headway.runtime.rpc.serialization import SerializedError, SerializedObject, Value
from headway.scheduling.tasks.scheduler import TaskScheduler, TaskState

FALSE_STARTS = round(PATIENCE_SECONDS / RETRY_SECONDS)
"""How many workers may be lost before they begin a job, at no cost to its retries."""


class Dispatcher:
    def __init__(
        self,
        loop: Loop,
        directory: Directory,
        pool: WorkerPool,
        scheduler: TaskScheduler[TaskRecord],
    ) -> None:
        self.scheduler = scheduler
        self.running: dict[Peer, TaskRecord] = {}
        self.when_actor_ends: Callable[[TaskRecord, SerializedError], None] = lambda job, error: (
            None
        )
        self.groups: Container[int] = ()
        """The placement groups that exist. The job of each has the group's id as its output."""
        self.when_reserved: Callable[[TaskRecord], None] = lambda job: None
        self._loop = loop
        self._directory = directory
        self._pool = pool
        self._lines = TaskPrefetcher(loop, directory, scheduler, self._start_ready, self._resend)
        self._stale = False  # whether `_start_ready` is due before the lock is released
        self._just_ran: dict[Worker, float] = {}  # since then, for how many seconds
        directory.when_settled = self._settled

    def create(
        self,
        peer: Peer,
        first_id: int,
        spec: TaskSpec,
        arguments: Value,
        inputs: tuple[int, ...],
        urgency: PackedUrgency,
        program: int,
        *,
        is_actor: bool = False,
    ) -> TaskRecord:
        job = TaskRecord(
            range(first_id, first_id + (spec.returns or 1)),
            spec.demand,
            unpack_urgency(urgency),
            is_actor,
            spec=spec,
            arguments=arguments,
            inputs=inputs,
            program=program,
            submitter=peer,
            retries=spec.max_retries,
        )
        for output in job.outputs:
            self._directory.create(output, peer, notify=not is_actor)
        self._directory.pin(
            inputs + arguments.refs if type(arguments) is SerializedObject else inputs
        )
        return job

    def enqueue(self, job: TaskRecord) -> None:
        missing: dict[int, None] = {}
        for input in job.inputs:
            entry = self._directory.entries.get(input)
            if entry is None:
                return self.fail(
                    job, SerializedError.of(ObjectLostError("an argument's object is gone"))
                )
            if entry.value is None:
                missing[input] = None
            elif type(entry.value) is SerializedError:
                return self.fail(job, entry.value)
        if place := job.demand.place:
            if place.group not in self.groups:
                return self.fail(job, GROUP_REMOVED)
            if place.group not in self.scheduler.bundles:
                missing[place.group] = None
        elif not self.scheduler.resources.could_fit(job.demand):
            return self.fail(job, self._unschedulable(job))

        self.scheduler.add(job, tuple(missing), time.monotonic())
        if job.urgency.deadline is not None:
            job.timer = self._loop.at(job.urgency.deadline, partial(self.stop, job, EXPIRED))
        return self.start_soon() if self.scheduler.is_next(job) else None

    def stop(self, job: TaskRecord, verdict: SerializedError, *, force: bool = True) -> None:
        """Ends a job: at once if it is waiting, else when its worker has stopped."""
        job.verdict = job.verdict or verdict
        if job.worker or job.state is TaskState.RESERVED:
            self._lines.recall_worse_than(-inf)
        job.force |= force
        if job.worker and force:
            self._pool.kill(job.worker)
        elif job.worker:
            job.worker.link.send("interrupt", job.outputs[0], job.recursive)
        elif job.state in (TaskState.PENDING, TaskState.QUEUED):
            self.fail(job, verdict)
        self.start_soon()

    def fail(self, job: TaskRecord, error: SerializedError) -> None:
        self._finish(job, [error] * len(job.outputs))

    def worker_lost(self, worker: Worker) -> None:
        self._lines.recall(worker)
        while job := self.running.get(worker):
            self._take_next(worker, job, 0)
            job.false_starts = 0 if worker.has_answered else job.false_starts + 1
            if 0 < job.false_starts <= FALSE_STARTS:
                job.retries += job.retries >= 0
            if not self._retry(job):
                self.fail(job, job.verdict or _crashed(job, worker))
        self.start_soon()

    def on_submit(self, peer: Peer, first_id: int, *task: Any) -> None:
        job = self.create(peer, first_id, *task)
        if (parent := self.running.get(peer)) and not parent.is_actor:
            job.parent, parent.children = parent, parent.children or {}
            parent.children[job] = None
        self.enqueue(job)

    def on_done(
        self, worker: Worker, results: list[Value], may_retry: bool, seconds: float
    ) -> None:
        job = self.running[worker]
        if not self._take_next(worker, job, seconds):
            self._release(worker, job.spec)
        if not (may_retry and self._retry(job)):
            self._finish(job, results)
        self._just_ran[worker] = seconds
        self.start_soon()

    def on_began(self, worker: Worker) -> None:
        """The code of a task with a time limit is about to run."""
        job = self.running[worker]
        when = time.monotonic() + (job.spec.time_limit or 0)
        job.timer = self._loop.at(when, partial(self.stop, job, overran(job.spec)))

    def on_yielded(self, worker: Worker, index: int, id: int, value: Value) -> None:
        job = self.running[worker]
        if job.submitter.alive:
            self._directory.on_put(job.submitter, id, value)
            job.submitter.link.send("item", job.outputs[0], index, id, value)
        else:
            serialization.free(value)

    def on_blocked(self, worker: Worker, awaited: list[int]) -> None:
        if job := self.running.get(worker):
            self._lines.recall(worker)
            self.scheduler.block(job, awaited)
            self.start_soon()

    def on_unblocked(self, worker: Worker) -> None:
        if job := self.running.get(worker):
            self.scheduler.unblock(job)

    def on_donate(self, peer: Peer, ids: list[int], priority: float) -> None:
        self._lines.recall_worse_than(priority)
        started, elsewhere = self.scheduler.donate(ids, priority, time.monotonic())
        for job in started:
            if job.worker and not job.is_actor:
                job.worker.link.send("lift", job.outputs[0], priority)
        for id in elsewhere:
            if (entry := self._directory.entries.get(id)) and entry.debtor:
                entry.debtor.link.send("donate", id, priority)
        self.start_soon()

    def on_cancel(self, peer: Peer, id: int, force: bool, recursive: bool) -> None:
        if (entry := self._directory.entries.get(id)) and entry.debtor:
            entry.debtor.link.send("cancel_call", id, recursive)
        jobs = [job] if (job := self.scheduler.producers.get(id)) else []
        for job in jobs if recursive else ():
            job.recursive = True
            jobs += job.children or ()
        # Those that wait go first, or they would start on what the running ones free.
        for job in sorted(jobs, key=lambda job: job.worker is not None):
            self.stop(job, CANCELLED, force=force)

    def start_soon(self) -> None:
        """Once, after all the messages that came together have been handled."""
        if not self._stale:
            self._stale = True
            self._loop.post((self._start_ready, ()))

    def _start_ready(self) -> None:
        self._stale = False
        scheduler, now = self.scheduler, time.monotonic()
        if self._lines.by_worker and scheduler.queued:
            self._lines.recall_worse_than(scheduler.best_priority())
        while scheduler.queued and (job := scheduler.start_next(now)):
            if job.urgency.deadline is not None and job.urgency.deadline <= now:
                self.fail(job, EXPIRED)
            elif job.is_actor and job.outputs[0] in self.groups:
                self.when_reserved(job)
            else:
                self._start(job, now)
        while self._just_ran:
            worker, seconds = self._just_ran.popitem()
            if worker not in self.running:
                self._pool.trim(worker.kind)
            elif (job := self.running[worker]).state is TaskState.RUNNING:
                self._lines.extend(worker, job, seconds, now)

    def _start(self, job: TaskRecord, now: float) -> None:
        worker = job.worker = self._pool.take(Kind(job.program, job.bulk, job.gpus), now)
        self.running[worker] = job
        self._loop.cancel(job.timer)
        worker.link.send("host" if job.is_actor else "run", *job.order(self._directory))

    def _resend(self, worker: Worker) -> None:
        job = self.running[worker]
        if worker.alive:
            worker.link.send("run", *job.order(self._directory))
        else:
            job.retries += job.retries >= 0  # it never started, so its retry is free

    def _take_next(self, worker: Worker, ended: TaskRecord, seconds: float) -> bool:
        """Returns whether the worker has gone on to the next task in its line."""
        job = self._lines.advance(worker)
        if job is None:
            return False
        self.scheduler.start_reserved(ended, job, seconds, time.monotonic())
        ended.worker, job.worker, self.running[worker] = None, worker, job
        if job.verdict:
            self.stop(job, job.verdict, force=job.force)
        return True

    def _release(self, worker: Worker, ran: TaskSpec) -> None:
        if ran.max_calls:
            worker.calls[ran.name] += 1
        if worker.doomed or (ran.max_calls and worker.calls[ran.name] >= ran.max_calls):
            self._pool.retire(worker)
        else:
            self._pool.give_back(worker)

    def _settled(self, id: int, value: Value) -> None:
        if type(value) is SerializedError:
            for job in self.scheduler.consumers(id):
                self._withdraw(job)
                self._loop.soon(self.fail, job, value)  # a long chain must not recurse
        else:
            self.scheduler.resolve(id, time.monotonic())
            self.start_soon()

    def _retry(self, job: TaskRecord) -> bool:
        if job.verdict or not job.retries:
            return False
        job.retries -= 1
        self._withdraw(job)
        self.enqueue(job)
        return True

    def _withdraw(self, job: TaskRecord) -> None:
        if job.timer:
            self._loop.cancel(job.timer)
        if job.worker:
            del self.running[job.worker]
            job.worker = None
        if job.state is not TaskState.IDLE:
            self.scheduler.remove(job, time.monotonic())

    def _finish(self, job: TaskRecord, results: list[Value]) -> None:
        self._withdraw(job)
        if job.parent and job.parent.children:
            del job.parent.children[job]
        if job.is_actor:
            assert isinstance(results[0], SerializedError)
            self.when_actor_ends(job, results[0])
        else:
            for output, value in zip(job.outputs, results, strict=True):
                self._directory.settle(output, value)
        self._directory.unpin(job.inputs)
        if type(job.arguments) is SerializedObject:
            self._directory.unpin(job.arguments.refs)
            serialization.free(job.arguments)

    def _unschedulable(self, job: TaskRecord) -> SerializedError:
        total = self.scheduler.resources.total.amounts()
        return too_large(TaskUnschedulableError, job.spec.name, job.demand, total)


def _crashed(job: TaskRecord, worker: Worker) -> SerializedError:
    if worker.failure:
        return SerializedError.of(
            RaySystemError(f"{job.spec.name} could not start: {worker.failure}")
        )
    return SerializedError.of(
        WorkerCrashedError(
            f"the process of {job.spec.name} died, and no retry is left; it may have crashed, "
            "exited, or been killed for want of memory"
        )
    )
