"""The coordinator's side of tasks."""

import time
from collections import deque
from collections.abc import Callable, Container
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from math import inf
from typing import cast

from headway import exceptions
from headway.runtime.assignment import unpack_assignment
from headway.runtime.core.results import CANCELLED, EXPIRED, GROUP_REMOVED, overran, too_large
from headway.runtime.core.task_states import MAX_ENDED, STATE_NAMES, error_type
from headway.runtime.embedded.object_directory import ObjectDirectory, Peer
from headway.runtime.embedded.worker_pool import WorkerKind, WorkerPool, WorkerRecord
from headway.runtime.introspection import TaskReport
from headway.runtime.loop import Loop, Timer
from headway.runtime.placement import matches_labels, no_such_node
from headway.runtime.rpc.descriptors import PATIENCE_SECONDS, RETRY_SECONDS
from headway.runtime.rpc.messages import (
    ActorConcurrency,
    ActorInit,
    PackedTask,
    TaskSpec,
    TaskSubmission,
    pack_urgency,
    unpack_urgency,
)
from headway.runtime.rpc.serialization import SerializedError, SerializedObject, Value, free
from headway.scheduling.tasks.scheduler import Task, TaskScheduler, TaskState

FALSE_STARTS = round(PATIENCE_SECONDS / RETRY_SECONDS)
"""How many workers may be lost before they begin a task, at no cost to its retries."""
PREFETCH_SECONDS = 0.004
"""How much work a worker is sent ahead, estimated from the task that it last finished."""
MAX_PREFETCHED = 128
RECALL_SECONDS = 0.02
"""Tasks that have not started this long after they were sent go back to the scheduler."""

_INPUT_LOST = SerializedError.of(exceptions.ObjectLostError("an argument's object is gone"))


@dataclass(slots=True, eq=False)
class TaskRecord(Task):
    _: KW_ONLY
    spec: TaskSpec
    arguments: Value
    inputs: tuple[int, ...]
    """The ids of its function, and then of the refs among its arguments."""
    config_id: int
    assignment: bytes = b""
    submitter: Peer
    retries: int
    """How many are left. Below zero there is no limit."""
    false_starts: int = 0
    """How many workers in a row were lost before they could begin the task."""
    worker: WorkerRecord | None = None
    timer: Timer | None = None
    """For the deadline while the task waits, and for the time limit while it runs."""
    stop_error: SerializedError | None = None
    """Why the task is being stopped. Once this is set, it is not retried."""
    force: bool = False
    """Whether it is stopped by killing its worker."""
    recursive: bool = False
    """Whether the actor calls that it has made are cancelled with it."""
    children: dict["TaskRecord", None] | None = None
    parent: "TaskRecord | None" = None
    concurrency: ActorConcurrency | None = None  # of the actor that the task creates

    def pack(self, directory: ObjectDirectory) -> PackedTask:
        spec, entries = self.spec, directory.entries
        inputs = [entries[input].value for input in self.inputs]
        id, urgency, timed = self.outputs[0], pack_urgency(self.urgency), bool(spec.time_limit)
        returns, retry_on, assignment = spec.returns, spec.retry_on, self.assignment
        return id, spec.name, self.arguments, inputs, urgency, returns, retry_on, timed, assignment


class TaskDispatcher:
    """Sends workers the tasks that the `TaskScheduler` chooses, and retries those that are lost.

    An actor is a task that runs for the actor's whole life, and so is a placement group, though it
    has no worker. `ActorManager` and `PlacementGroupTable` set the hooks for those.
    """

    def __init__(
        self,
        loop: Loop,
        pool: WorkerPool,
        scheduler: TaskScheduler[TaskRecord],
        labels: dict[str, str],
    ) -> None:
        self.loop = loop
        self.labels = labels
        """The node's."""
        self.pool = pool
        self.scheduler = scheduler
        self.directory = ObjectDirectory(self._object_settled)
        self.running: dict[Peer, TaskRecord] = {}
        self.when_actor_ends: Callable[[TaskRecord, SerializedError], None] = lambda *_: None
        self.groups: Container[int] = ()
        """The ids of the live placement groups. A group's task has that id as its output."""
        self.when_reserved: Callable[[TaskRecord], None] = lambda task: None
        self._ended = deque[tuple[int, str, int, str | None, bytes]](maxlen=MAX_ENDED)
        """Each task's id, name, config, type of error and assignment, in a tuple for speed."""
        self._prefetcher = TaskPrefetcher(self)
        self._start_is_due = False  # whether `start_ready` is due before the lock is released
        self._just_finished: dict[WorkerRecord, float] = {}  # each with its last task's seconds

    def create(
        self, peer: Peer, submission: TaskSubmission, *, is_actor: bool = False
    ) -> TaskRecord:
        """Creates the objects for a task's results, and pins its inputs until it has ended."""
        first_id, spec, arguments, inputs, urgency, config_id, assignment = submission
        task = TaskRecord(
            range(first_id, first_id + (spec.returns or 1)),
            spec.demand,
            unpack_urgency(urgency),
            is_actor,
            spec=spec,
            arguments=arguments,
            inputs=inputs,
            config_id=config_id,
            assignment=assignment,
            submitter=peer,
            retries=spec.max_retries,
        )
        for output in task.outputs:
            self.directory.create(output, peer, notify=not is_actor)
        self.directory.pin(inputs)
        if type(arguments) is SerializedObject:
            self.directory.pin(arguments.refs)
        return task

    def enqueue(self, task: TaskRecord) -> None:
        """Gives a task to the scheduler, which holds it until its missing inputs are ready."""
        missing: dict[int, None] = {}
        for input in task.inputs:
            entry = self.directory.entries.get(input)
            if entry is None:
                return self.fail(task, _INPUT_LOST)
            if entry.value is None:
                missing[input] = None
            elif type(entry.value) is SerializedError:
                return self.fail(task, entry.value)
        selector = unpack_assignment(task.assignment).selector
        if selector and not matches_labels(selector, self.labels):
            return self.fail(
                task,
                SerializedError.of(no_such_node(_unschedulable(task), task.spec.name, selector)),
            )
        if place := task.demand.place:
            if place.group not in self.groups:
                return self.fail(task, GROUP_REMOVED)
            if place.group not in self.scheduler.bundles:
                missing[place.group] = None
        elif not self.scheduler.resources.could_fit(task.demand):
            total = self.scheduler.resources.total.amounts()
            total = {name: n for name, n in total.items() if not name.startswith("node:")}
            return self.fail(
                task, too_large(_unschedulable(task), task.spec.name, task.demand, total)
            )

        self.scheduler.add(task, tuple(missing), time.monotonic())
        if task.urgency.deadline is not None:
            task.timer = self.loop.at(task.urgency.deadline, partial(self.stop, task, EXPIRED))
        return self.start_soon() if self.scheduler.is_next(task) else None

    def stop(self, task: TaskRecord, error: SerializedError, *, force: bool = True) -> None:
        """Ends a task: at once if it is waiting, or else once its worker has stopped it."""
        task.stop_error = task.stop_error or error
        if task.worker or task.state is TaskState.RESERVED:
            self._prefetcher.recall_worse_than(-inf)
        task.force |= force
        if task.worker and force:
            self.pool.kill(task.worker)
        elif task.worker:
            task.worker.executor.interrupt_task(task.outputs[0], task.recursive)
        elif task.state in (TaskState.PENDING, TaskState.QUEUED):
            self.fail(task, error)
        self.start_soon()

    def fail(self, task: TaskRecord, error: SerializedError) -> None:
        self._finish(task, [error] * len(task.outputs))

    def worker_lost(self, worker: WorkerRecord) -> None:
        self._prefetcher.recall(worker)
        while task := self.running.get(worker):
            self._start_prefetched(worker, task, 0)
            task.false_starts = 0 if worker.known_alive else task.false_starts + 1
            if 0 < task.false_starts <= FALSE_STARTS:
                task.retries += task.retries >= 0  # gives back the retry that comes next
            if not self._retry(task):
                self.fail(task, task.stop_error or SerializedError.of(_crash_error(task, worker)))
        self.start_soon()

    def on_submit_task(self, peer: Peer, submission: TaskSubmission) -> None:
        task = self.create(peer, submission)
        if (parent := self.running.get(peer)) and not parent.is_actor:
            task.parent, parent.children = parent, parent.children or {}
            parent.children[task] = None
        self.enqueue(task)

    def on_task_done(
        self, worker: WorkerRecord, results: list[Value], may_retry: bool, seconds: float
    ) -> None:
        task = self.running[worker]
        if not self._start_prefetched(worker, task, seconds):
            self._release(worker, task.spec)
        if not (may_retry and self._retry(task)):
            self._finish(task, results)
        self._just_finished[worker] = seconds
        self.start_soon()

    def on_task_began(self, worker: WorkerRecord) -> None:
        task = self.running[worker]
        when = time.monotonic() + (task.spec.time_limit or 0)
        task.timer = self.loop.at(when, partial(self.stop, task, overran(task.spec)))

    def on_task_yielded(self, worker: WorkerRecord, index: int, id: int, value: Value) -> None:
        task = self.running[worker]
        if task.submitter.alive:
            self.directory.put(task.submitter, id, value)
            task.submitter.client.stream_item(task.outputs[0], index, id, value, None)
        else:
            free(value)

    def on_task_blocked(self, peer: Peer, awaited: list[int], awaits_calls: bool) -> None:
        must_wait = awaits_calls or not all(map(self.directory.has_value, awaited))
        if must_wait and (task := self.running.get(peer)) and task.worker:
            self._prefetcher.recall(task.worker)
            self.scheduler.block(task, awaited)
            self.start_soon()

    def on_task_unblocked(self, peer: Peer) -> None:
        if task := self.running.get(peer):
            self.scheduler.unblock(task)

    def on_donate(self, ids: list[int], priority: float) -> None:
        self._prefetcher.recall_worse_than(priority)
        started, elsewhere = self.scheduler.donate(ids, priority, time.monotonic())
        for task in started:
            if task.worker and not task.is_actor:
                task.worker.executor.donate_to_task(task.outputs[0], priority)
        for id in elsewhere:
            if (entry := self.directory.entries.get(id)) and entry.owner:
                entry.owner.client.donate_to_call(id, priority)
        self.start_soon()

    def on_cancel(self, id: int, force: bool, recursive: bool) -> None:
        if (entry := self.directory.entries.get(id)) and entry.owner:
            entry.owner.client.cancel_call(id, recursive)
        tasks = [task] if (task := self.scheduler.producers.get(id)) else []
        for task in tasks if recursive else ():
            task.recursive = True
            tasks += task.children or ()
        # Stop the waiting tasks first, or they would start on what the running ones free.
        for task in sorted(tasks, key=lambda task: task.worker is not None):
            self.stop(task, CANCELLED, force=force)

    def reports(self, job_of: Callable[[int], str]) -> list[TaskReport]:
        """`job_of` takes the id of a `DriverConfig`."""
        return [
            TaskReport(id, name, "FAILED" if error else "FINISHED", job_of(config), error, packed)
            for id, name, config, error, packed in self._ended
        ] + [
            TaskReport(
                id, t.spec.name, STATE_NAMES[t.state], job_of(t.config_id), None, t.assignment
            )
            for id, t in self.scheduler.producers.items()
            if id == t.outputs[0] and not t.is_actor
        ]

    def start_soon(self) -> None:
        """Starts the tasks that can start, after all messages that came together are handled."""
        if not self._start_is_due:
            self._start_is_due = True
            self.loop.post((self.start_ready, ()))

    def start_ready(self) -> None:
        self._start_is_due = False
        scheduler, now = self.scheduler, time.monotonic()
        if self._prefetcher.by_worker and scheduler.queued:
            self._prefetcher.recall_worse_than(scheduler.best_priority())
        while scheduler.queued and (task := scheduler.start_next(now)):
            if task.urgency.deadline is not None and task.urgency.deadline <= now:
                self.fail(task, EXPIRED)
            elif task.is_actor and task.outputs[0] in self.groups:
                self.when_reserved(task)
            else:
                self._start(task, now)
        while self._just_finished:
            worker, seconds = self._just_finished.popitem()
            if worker not in self.running:
                self.pool.trim(worker.kind)
            elif (task := self.running[worker]).state is TaskState.RUNNING:
                self._prefetcher.extend(worker, task, seconds, now)

    def _start(self, task: TaskRecord, now: float) -> None:
        given = unpack_assignment(task.assignment)
        kind = WorkerKind(task.config_id, task.bulk, task.gpus, given.threads, given.variables)
        worker = task.worker = self.pool.take(kind, now)
        self.running[worker] = task
        self.loop.cancel(task.timer)
        if task.is_actor:
            id, name, arguments, inputs, urgency, *_ = task.pack(self.directory)
            init = ActorInit(name, arguments, urgency, task.concurrency or {})
            values = cast(list[Value], inputs)  # none is missing by now
            worker.executor.host_actor(id, init, values, task.assignment)
        else:
            worker.executor.run_task(task.pack(self.directory))

    def resend(self, worker: WorkerRecord) -> None:
        task = self.running[worker]
        if worker.alive:
            worker.executor.run_task(task.pack(self.directory))
        else:
            task.retries += task.retries >= 0  # the task never started, so this retry is free

    def _start_prefetched(self, worker: WorkerRecord, ended: TaskRecord, seconds: float) -> bool:
        """Returns whether the worker has gone on to a prefetched task."""
        task = self._prefetcher.advance(worker)
        if task is None:
            return False
        self.scheduler.start_reserved(ended, task, seconds, time.monotonic())
        ended.worker, task.worker, self.running[worker] = None, worker, task
        if task.stop_error:
            self.stop(task, task.stop_error, force=task.force)
        return True

    def _release(self, worker: WorkerRecord, ran: TaskSpec) -> None:
        if ran.max_calls:
            worker.calls[ran.name] += 1
        if worker.killed or (ran.max_calls and worker.calls[ran.name] >= ran.max_calls):
            self.pool.retire(worker)
        else:
            self.pool.give_back(worker)

    def _object_settled(self, id: int, value: Value) -> None:
        if type(value) is SerializedError:
            for task in self.scheduler.consumers(id):
                self._withdraw(task)
                self.loop.soon(self.fail, task, value)  # a long chain must not recurse
        else:
            self.scheduler.resolve(id, time.monotonic())
            self.start_soon()

    def _retry(self, task: TaskRecord) -> bool:
        if task.stop_error or not task.retries:
            return False
        task.retries -= 1
        self._withdraw(task)
        self.enqueue(task)
        return True

    def _withdraw(self, task: TaskRecord) -> None:
        if task.timer:
            self.loop.cancel(task.timer)
        if task.worker:
            del self.running[task.worker]
            task.worker = None
        if task.state is not TaskState.IDLE:
            self.scheduler.remove(task, time.monotonic())

    def _finish(self, task: TaskRecord, results: list[Value]) -> None:
        self._withdraw(task)
        if task.parent and task.parent.children:
            del task.parent.children[task]
        if task.is_actor:
            assert isinstance(results[0], SerializedError)
            self.when_actor_ends(task, results[0])
        else:
            error = error_type(results[0])
            self._ended.append(
                (task.outputs[0], task.spec.name, task.config_id, error, task.assignment)
            )
            for output, value in zip(task.outputs, results, strict=True):
                self.directory.settle(output, value)
        self.directory.unpin(task.inputs)
        if type(task.arguments) is SerializedObject:
            self.directory.unpin(task.arguments.refs)
            free(task.arguments)


def _unschedulable(task: TaskRecord) -> type[exceptions.RayError]:
    return (
        exceptions.ActorUnschedulableError if task.is_actor else exceptions.TaskUnschedulableError
    )


def _crash_error(task: TaskRecord, worker: WorkerRecord) -> exceptions.HeadwayError:
    if worker.launch_error:
        return exceptions.RaySystemError(f"{task.spec.name} could not start: {worker.launch_error}")
    return exceptions.WorkerCrashedError(
        f"the process of {task.spec.name} died, and no retry is left; it may have crashed, "
        "exited, or been killed for want of memory"
    )


@dataclass(slots=True)
class _PrefetchQueue:
    priority: float
    tasks: deque[TaskRecord] = field(default_factory=deque)


class TaskPrefetcher:
    """Sends short tasks ahead to busy workers, so that neither side waits for the other.

    A worker's queue is recalled whenever the scheduler might now choose otherwise: when better work
    arrives, when the running task blocks, or after `RECALL_SECONDS`. `Permits` make that safe.
    """

    def __init__(self, dispatcher: TaskDispatcher) -> None:
        self.by_worker: dict[WorkerRecord, _PrefetchQueue] = {}
        self._dispatcher = dispatcher
        self._loop, self._directory = dispatcher.loop, dispatcher.directory
        self._scheduler = dispatcher.scheduler
        self._timer: Timer | None = None

    def extend(
        self, worker: WorkerRecord, running: TaskRecord, last_seconds: float, now: float
    ) -> None:
        """Tops up a worker's queue, once it is less than half full."""
        if len(self._scheduler.producers) <= 1 or worker.prefetch_cooldown:
            return
        length = min(MAX_PREFETCHED, int(PREFETCH_SECONDS / (last_seconds or PREFETCH_SECONDS)))
        queue = self.by_worker.get(worker)
        room = length - len(queue.tasks) if queue else length
        if 2 * room <= length or worker.killed or not _can_prefetch(running):
            return

        def fits(task: TaskRecord) -> bool:
            is_alike = task.config_id == running.config_id and task.assignment == running.assignment
            return is_alike and _can_prefetch(task)

        last = queue.tasks[-1] if queue else running
        if tasks := self._scheduler.reserve(running, last, room, fits, now):
            for task in tasks:
                task.started = now
            queue = self.by_worker.setdefault(worker, _PrefetchQueue(running.urgency.priority))
            queue.tasks += tasks
            worker.permits.grant(len(tasks))
            worker.executor.prefetch_tasks([task.pack(self._directory) for task in tasks])
            self._timer = self._timer or self._loop.at(now + RECALL_SECONDS, self._recall_slow)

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
                self._dispatcher.resend(worker)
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
            if now - queue.tasks[0].started >= RECALL_SECONDS:
                self.recall(worker)
        self._timer = None
        if self.by_worker:
            self._timer = self._loop.at(now + RECALL_SECONDS / 2, self._recall_slow)
        self._dispatcher.start_ready()


def _can_prefetch(task: TaskRecord) -> bool:
    """False if the coordinator must act at the moment when the task starts or ends."""
    spec = task.spec
    timed = spec.time_limit or task.urgency.deadline is not None
    return not (timed or spec.max_calls or spec.retry_on or task.is_actor)
