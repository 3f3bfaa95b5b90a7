"""Holds one process's tasks in order of urgency, and submits them to Ray as its window allows."""

import time
from collections import deque
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from threading import Thread
from typing import Any, cast

import ray

from headway.runtime.core.objects import Ref
from headway.runtime.core.results import CANCELLED, EXPIRED, overran
from headway.runtime.core.task_states import MAX_ENDED, error_type
from headway.runtime.ray import worker
from headway.runtime.ray.cluster import CapacityPoller, ClusterCapacity, read_capacity
from headway.runtime.ray.internals import in_client_mode
from headway.runtime.ray.lending import CpuLending
from headway.runtime.ray.messages import TaskResult, TaskStarted
from headway.runtime.ray.object_store import RayObject, decode, encode
from headway.runtime.ray.placement import GroupWindows
from headway.runtime.ray.remote_calls import error_value
from headway.runtime.ray.submission import (
    RayTaskRecord,
    RemoteFunctionCache,
    TaskBatch,
    TaskCanceller,
    reserve_batch,
)
from headway.runtime.rpc.messages import STREAMING
from headway.runtime.rpc.serialization import SerializedError, Value
from headway.scheduling.starvation import Starvation
from headway.scheduling.tasks.autoscaler_demand import Bundles
from headway.scheduling.tasks.resources import ResourceDemand
from headway.scheduling.tasks.scheduler import TaskScheduler, TaskState
from headway.scheduling.tasks.window import SubmissionWindow

POLL_SECONDS = 0.25
"""How often the cluster's capacity is read while tasks are held, or bulk tasks run."""
LONG_SECONDS = 0.1
"""A bulk task that may take longer than this reports its node when it starts."""
LATE_SECONDS = 0.25
"""How long past a task's deadline to wait for the news that it started in time."""
MAX_TIMED_FUNCTIONS = 1000
SLOW_SECONDS = 1
"""The run time assumed for a function that is new or has large results, so it is not batched."""

Contents = ray.ObjectRef[list[Any]] | None
"""The second result of `run_large_task`."""


class RayDispatcher:
    """Runs a `TaskScheduler` whose resources are a `SubmissionWindow`, not a machine. To start a
    task is to submit it to Ray. All methods need the loop's lock held."""

    def __init__(self, client: worker.BaseRayClient) -> None:
        capacity = read_capacity()
        self.window = SubmissionWindow(capacity.nodes)
        starvation = Starvation(*client.starvation)
        self.scheduler = TaskScheduler[RayTaskRecord](self.window.size(), starvation)
        self.poller = CapacityPoller()
        self.ended = deque[tuple[int, str, str | None, bytes]](maxlen=MAX_ENDED)
        """For `util.state`: the latest tasks' ids, names, types of error and assignments."""
        self._client = client
        self._loop, self._watcher, self._objects = client.loop, client.watcher, client.objects
        self._functions = RemoteFunctionCache()
        self._canceller = TaskCanceller(self._watcher)
        self._groups = GroupWindows(self._watcher, self.scheduler, self.stop)
        self._lending = CpuLending(self._watcher, self.window, self.scheduler.resources)
        self._lending.most_idle_cpus = capacity.most_idle_cpus
        self._last_seconds: dict[int, float] = {}  # each function's last run, by its code's id
        self._returning_large: set[str] = set()  # functions that have returned a large value
        self._window_demands: dict[ResourceDemand, ResourceDemand] = {}
        self._fitting: dict[ResourceDemand, bool] = {}
        self._awaited: set[int] = set()  # the inputs whose arrival will call `_input_ready`
        self._will_submit = self._polling = False
        self._progressed = False  # whether a task has ended since the last poll

    def window_demand(self, demand: ResourceDemand) -> ResourceDemand:
        """What a task counts for in the window. A placement group has a window of its own."""
        if demand.place:
            return demand
        if demand not in self._window_demands:
            self._window_demands[demand] = self.window.demand(demand.amounts())
            self._resize()
        if any(demand) and not any(self._window_demands[demand]):
            self._poll_soon()  # a node that could run the task may have joined
        return self._window_demands[demand]

    def fits(self, demand: ResourceDemand) -> bool:
        """Whether any node of the last poll could meet the demand."""
        if demand not in self._fitting:
            self._fitting[demand] = bool(demand.place) or self.window.fits(demand.amounts())
        return self._fitting[demand]

    def add(self, task: RayTaskRecord) -> None:
        for ref in task.inputs:
            if type(ref.value) is SerializedError:
                self._fail(task, ref.value)
                return
        if group := task.options.group:
            self._groups.add(task, group)
        is_long = self._last_seconds.get(task.inputs[0].id, SLOW_SECONDS) > LONG_SECONDS
        if is_long and self.window.expect(SLOW_SECONDS):
            self._resize()
        missing = {ref.id: ref for ref in task.inputs if ref.value is None}
        self.scheduler.add(task, tuple(missing), time.monotonic())
        for id in filterfalse(self._awaited.__contains__, missing):
            self._awaited.add(id)
            ref = missing[id]
            self._objects.when_ready(ref, partial(self._loop.soon, self._input_ready, ref))
        if task.urgency.deadline is not None:
            task.timer = self._loop.at(task.urgency.deadline, partial(self.stop, task, EXPIRED))
        self.submit_ready()

    def stop(
        self,
        task: RayTaskRecord,
        error: SerializedError = CANCELLED,
        *,
        force: bool = True,
        recursive: bool = True,
    ) -> None:
        """Fails a held task with `error`, or cancels a submitted task in Ray."""
        task.stop_error = task.stop_error or error
        if task.batch:
            task.batch.stop(partial(self._canceller.cancel, force=force, recursive=recursive))
        elif task.submitted is not None:
            self._canceller.cancel(task.submitted, force=force, recursive=recursive)
        elif task.state is not TaskState.IDLE:
            self._fail(task, error)

    def _submit_soon(self) -> None:
        """Submits after the results in hand have let their consumers join the queue, so that those
        can share batches."""
        if not self._will_submit:
            self._will_submit = True
            self._loop.soon(self.submit_ready)

    def submit_ready(self) -> None:
        self._will_submit, now = False, time.monotonic()
        while task := self.scheduler.start_next(now):
            self._loop.cancel(task.timer)
            self._lending.choose(task)
            last_seconds = self._last_seconds.get(task.inputs[0].id, SLOW_SECONDS)
            if rest := reserve_batch(self.scheduler, task, last_seconds):
                batch = TaskBatch(self._client, self.scheduler, self._handle_result, self._requeue)
                batch.submit([task, *rest], self._functions)
            else:
                try:
                    self._submit(task, last_seconds)
                except Exception as error:  # Ray refuses some options only at this point
                    self._fail(task, error_value(error))
        self._lending.forget_ended()
        if self.scheduler.queued or self.scheduler.resources.bulk_cpus:
            self._poll_soon()

    def _input_ready(self, ref: Ref) -> None:
        self._awaited.remove(ref.id)
        if type(ref.value) is SerializedError:
            for task in self.scheduler.consumers(ref.id):
                self._fail(task, ref.value)
        else:
            self.scheduler.resolve(ref.id, time.monotonic())
            self._submit_soon()

    def _submit(self, task: RayTaskRecord, last_seconds: float) -> None:
        spec, remote = task.spec, self._functions.remote
        is_streamed = spec.returns == STREAMING or bool(spec.time_limit)
        is_large = spec.name in self._returning_large
        if task.bulk and last_seconds > LONG_SECONDS and not (is_large or in_client_mode()):
            is_streamed = True  # to learn its node
        if (deadline := task.urgency.deadline) is not None and not in_client_mode():
            expire = partial(self.stop, task, EXPIRED, force=False)
            task.timer = self._loop.at(deadline + LATE_SECONDS, expire)
            is_streamed = True
        request, inputs = encode(task.request()), task.stored_inputs()
        if is_streamed:
            task.submitted = remote(worker.stream_task, task)(request, *inputs)
            Thread(target=self._read_stream, args=(task, task.submitted), daemon=True).start()
            return
        if is_large:
            refs = remote(worker.run_large_task, task)(request, *inputs)
            result, contents = cast("tuple[ray.ObjectRef[bytes | TaskResult], Contents]", refs)
        else:
            result, contents = remote(worker.run_task, task)(request, *inputs), None
        task.submitted = result
        self._watcher.watch(result, partial(self._ended, task, contents))

    def _read_stream(self, task: RayTaskRecord, events: ray.ObjectRefGenerator) -> None:
        """Runs on a thread of its own, since Ray's generators have no callbacks."""
        post, on_item, index = self._watcher.post, self._client.streams.on_stream_item, 0
        try:
            for ref in events:
                event: worker.TaskEvent = ray.get(ref)
                if isinstance(event, TaskResult):
                    post(self._ended, task, None, event)
                    return
                if isinstance(event, TaskStarted):
                    post(self._started, task, event.node)
                else:
                    post(on_item, task.refs[0].id, index, None, event, None)
                    index += 1
            raise ray.exceptions.WorkerCrashedError
        except Exception as error:
            post(self._ended, task, None, error)

    def _started(self, task: RayTaskRecord, node: str) -> None:
        self._lending.report(task, node)
        self._submit_soon()
        self._loop.cancel(task.timer)
        if limit := task.spec.time_limit:
            stop = partial(self.stop, task, overran(task.spec))
            task.timer = self._loop.at(time.monotonic() + limit, stop)

    def _ended(
        self, task: RayTaskRecord, contents: Contents, outcome: bytes | TaskResult | BaseException
    ) -> None:
        task.submitted, self._progressed = None, True
        if isinstance(outcome, BaseException):
            self._fail(task, task.stop_error or error_value(outcome))
        else:
            self._handle_result(task, decode(outcome), contents)
        self._submit_soon()

    def _handle_result(
        self, task: RayTaskRecord, result: TaskResult, contents: Contents = None
    ) -> None:
        self._progressed = True
        if result.node:
            self._lending.report(task, result.node)
        if task.stop_error and type(result.values[0]) is SerializedError:
            self._fail(task, task.stop_error)
        elif result.may_retry and task.retries:
            task.retries -= 1
            self._remove(task)
            self.add(task)
        else:
            waited = time.monotonic() - task.started - result.seconds
            changed = self.window.expect(result.seconds)
            if not task.demand.place:
                changed |= self.window.waited(task.demand, waited, result.seconds)
            if changed:
                self._resize()
            self._finish(task, [self._with_content(task, each, contents) for each in result.values])
            if len(self._last_seconds) > MAX_TIMED_FUNCTIONS:
                self._last_seconds.clear()
            is_large = task.spec.name in self._returning_large
            self._last_seconds[task.inputs[0].id] = SLOW_SECONDS if is_large else result.seconds

    def _with_content(self, task: RayTaskRecord, value: Value, contents: Contents) -> Value:
        """Points a large value at `contents`, and has the function's next tasks return those."""
        if type(value) is RayObject and value.is_large:
            self._returning_large.add(task.spec.name)
            return replace(value, content=contents) if value.content is None else value
        return value

    def _requeue(self, tasks: list[RayTaskRecord]) -> None:
        """Takes back the tasks that left a batch without a result."""
        for task in tasks:
            if task.stop_error and task.state is not TaskState.IDLE:
                self._fail(task, task.stop_error)
            elif task.state is TaskState.RUNNING:
                self._remove(task)
                self.add(task)
        self._submit_soon()

    def _fail(self, task: RayTaskRecord, error: SerializedError) -> None:
        self._finish(task, [error] * len(task.refs))

    def _finish(self, task: RayTaskRecord, values: list[Value]) -> None:
        self._remove(task)
        error = error_type(values[0])
        self.ended.append((task.outputs[0], task.spec.name, error, task.options.assignment))
        for ref, value in zip(task.refs, values, strict=True):
            self._objects.settle(ref, value)

    def _remove(self, task: RayTaskRecord) -> None:
        self._loop.cancel(task.timer)
        if task.state is not TaskState.IDLE:
            self.scheduler.remove(task, time.monotonic())

    def _poll_soon(self) -> None:
        if not self._polling:
            self._polling, self._progressed = True, False
            self._loop.at(time.monotonic() + POLL_SECONDS, self._poll)

    def _poll(self) -> None:
        post = self._watcher.post
        load = self.scheduler.load() if self.scheduler.queued else {}
        wanted = Bundles({each: n for each, n in load.items() if any(each) and not each.place})
        self.poller.poll(wanted, lambda found: post(self._polled, bool(wanted), found))

    def _polled(self, had_demand: bool, capacity: ClusterCapacity | None) -> None:
        if capacity:
            self._lending.most_idle_cpus = capacity.most_idle_cpus
            self._lending.keep_spare_worker()
            if capacity.nodes != self.window.nodes:
                self.window.nodes, self._window_demands, self._fitting = capacity.nodes, {}, {}
            else:
                held = [demand for demand in self.scheduler.backlog() if not demand.place]
                self.window.widen(held, capacity.idle)
        if not self._progressed:
            self._release_promised()
        if not self.scheduler.queued:
            self.window.undo_widening()
        self._resize()
        self._polling = self._progressed = False
        self.submit_ready()
        if had_demand and not self._polling:  # once more, to withdraw the autoscaler's demand
            self._polling = True
            self._poll()

    def _release_promised(self) -> None:
        """Lets a group's held tasks bypass its window if another process has their refs. That
        window cannot widen, and the tasks in it may be blocked on the held ones."""
        promised = list(self._client.store.promised)
        for task in filter(None, map(self.scheduler.producers.get, promised)):
            if task.state is TaskState.QUEUED and task.demand.place:
                self.scheduler.remove(task, time.monotonic())
                task.demand = ResourceDemand()
                self.scheduler.add(task, (), time.monotonic())

    def _resize(self) -> None:
        self.scheduler.resources.resize(self.window.size())
