"""How the dispatcher hands a task to Ray, alone or in a batch, and cancels it there."""

import secrets
import time
from collections import deque
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cache
from operator import is_
from typing import Any, ParamSpec, TypeAlias, TypeVar

import ray

from headway.runtime.assignment import merge_runtime_envs
from headway.runtime.core.objects import Ref
from headway.runtime.loop import Timer
from headway.runtime.options import TaskOptions
from headway.runtime.ray import internals, worker
from headway.runtime.ray.messages import BatchRequest, BatchResult, TaskRequest, TaskResult
from headway.runtime.ray.object_store import PromiseActor, RayObject, decode, encode
from headway.runtime.ray.placement import ray_options
from headway.runtime.ray.remote_calls import RefWatcher, call_actor
from headway.runtime.ray.worker import BATCH_TIMEOUT_SECONDS, WorkerEnvironment
from headway.runtime.rpc.messages import STREAMING, TaskSpec, pack_urgency
from headway.runtime.rpc.serialization import SerializedError, Value
from headway.scheduling.tasks.scheduler import Task, TaskScheduler

P = ParamSpec("P")
R = TypeVar("R")
Submitted: TypeAlias = ray.ObjectRef[Any] | ray.ObjectRefGenerator

BATCH_SECONDS = 0.004
"""How much work a batch holds, judged by the last task of the same function."""
MAX_BATCH_TASKS = 64
MAX_REMOTE_FUNCTIONS = 256


@dataclass(slots=True, eq=False)
class RayTaskRecord(Task):
    _: KW_ONLY
    spec: TaskSpec
    options: TaskOptions
    environment: WorkerEnvironment
    arguments: Value
    inputs: list[Ref]
    """The task's code, then the refs among its arguments."""
    refs: list[Ref]
    retries: int
    """The retries left for exceptions. Ray itself retries a task whose process died."""
    submitted: Submitted | None = None
    """Set while the task is inside Ray, unless it is in a batch."""
    batch: "TaskBatch | None" = None
    may_batch: bool = True
    """False once the task has been in a batch that failed, since it may have been the cause."""
    lender: str | None = None
    """The node on which the task borrows a bulk task's CPUs, and so asks Ray for none."""
    timer: Timer | None = None
    stop_error: SerializedError | None = None
    """Why the task was told to stop. It replaces any error that the task then ends with."""

    def request(self) -> TaskRequest:
        spec, inputs = self.spec, [ref.value for ref in self.inputs]
        setup, urgency = self.environment.setup, pack_urgency(self.urgency)
        return TaskRequest(
            setup,
            spec.name,
            self.arguments,
            inputs,
            urgency,
            spec.returns,
            spec.retry_on,
            self.outputs[0],
            self.options.assignment,
        )

    def stored_inputs(self) -> list[ray.ObjectRef[Any]]:
        values = self.arguments, *(ref.value for ref in self.inputs)
        return [value.content for value in values if type(value) is RayObject and value.is_stored]


class RemoteFunctionCache:
    """Ray's remote functions around the runners in `worker`. They depend on a task's options and
    not on the user's function, so that all functions share their leased workers."""

    def __init__(self) -> None:
        self._functions: dict[str, Any] = {}
        # Each worker fetches a remote function from the head once, so options share functions.
        self._shared: Callable[..., Any] = cache(lambda runner: ray.remote(max_calls=0)(runner))
        self._last_key: tuple[object, ...] = (None,)
        self._last: Callable[..., Any]

    def remote(self, runner: Callable[P, R], task: RayTaskRecord) -> Callable[P, ray.ObjectRef[R]]:
        """`runner.remote` with the task's options. Consecutive alike tasks need no lookup."""
        key = runner, task.options, task.spec, task.environment, task.lender
        if not all(map(is_, key, self._last_key)):
            self._last_key, self._last = key, self._function(runner, task)
        return self._last

    def _function(self, runner: Callable[..., Any], task: RayTaskRecord) -> Any:
        max_calls = task.spec.max_calls
        settings: dict[str, Any] = ray_options(task.options) | {
            "max_retries": 0 if runner is worker.run_batch else task.options.max_retries,
        }
        if runtime_env := merge_runtime_envs(
            task.environment.runtime_env, task.options.runtime_env
        ):
            settings["runtime_env"] = runtime_env
        if runner is worker.run_large_task:
            settings["num_returns"] = 2
        # Ray counts calls by function, so a user's function with `max_calls` needs its own.
        key = repr(
            (runner.__name__, max_calls, max_calls and task.spec.name, task.lender, settings)
        )
        if key not in self._functions:
            if len(self._functions) > MAX_REMOTE_FUNCTIONS:
                self._functions.clear()
            if task.lender:
                settings.update(num_cpus=0, scheduling_strategy=internals.prefer_node(task.lender))
            if max_calls:
                function = ray.remote(max_calls=max_calls)(_distinct(runner, key))
            else:
                function = self._shared(runner)
            self._functions[key] = internals.task_submitter(function, settings)
        return self._functions[key]


def _distinct(runner: Callable[..., Any], key: str) -> Callable[..., Any]:
    """A wrapper that pickles differently for each `key`, so Ray takes it for another function."""

    def run(*args: Any, _key: str = key) -> Any:
        return runner(*args)

    def stream(*args: Any, _key: str = key) -> Any:
        yield from runner(*args)

    return stream if runner is worker.stream_task else run


def reserve_batch(
    scheduler: TaskScheduler[RayTaskRecord], leader: RayTaskRecord, last_seconds: float
) -> list[RayTaskRecord]:
    """Reserves the tasks that can share a batch with `leader`, which is about to be submitted."""
    spec, room = leader.spec, min(MAX_BATCH_TASKS, int(BATCH_SECONDS / max(last_seconds, 1e-6)))
    needs_own_call = spec.time_limit or spec.max_calls or spec.retry_on or spec.returns == STREAMING
    if room < 2 or needs_own_call or not spec.max_retries or leader.demand.place:
        return []

    def fits(task: RayTaskRecord) -> bool:
        alike = task.spec is spec and task.environment is leader.environment and task.may_batch
        return alike and task.urgency.deadline is None and not task.stored_inputs()

    return scheduler.reserve(leader, leader, room, fits, time.monotonic()) if fits(leader) else []


class TaskBatch:
    """Short tasks that share one Ray task, since Ray's overhead for a task is far above their cost.

    In the scheduler, the first task is running and the rest are reserved. If a task runs long after
    all, the worker *cuts* the batch: it posts the results so far to the `PromiseActor` and gives up
    the rest. If the worker dies, the tasks are submitted again one by one. Hold the loop's lock.
    """

    def __init__(
        self,
        client: worker.BaseRayClient,
        scheduler: TaskScheduler[RayTaskRecord],
        on_result: Callable[[RayTaskRecord, TaskResult], None],
        on_released: Callable[[list[RayTaskRecord]], None],
    ) -> None:
        """`on_released` gets the tasks that left the batch without a result."""
        self._id = secrets.randbits(96)
        self._loop, self._watcher, self._store = client.loop, client.watcher, client.store
        self._scheduler = scheduler
        self._on_result = on_result
        self._on_released = on_released
        self._applied = 0  # how many results `on_result` has had
        self._is_late = False

    def submit(self, tasks: list[RayTaskRecord], functions: RemoteFunctionCache) -> None:
        self._tasks = deque(tasks)
        for task in tasks:
            task.batch = self
        request = encode(BatchRequest(self._id, [task.request() for task in tasks]))
        self._submitted = functions.remote(worker.run_batch, tasks[0])(request)
        self._timer = self._loop.at(time.monotonic() + BATCH_TIMEOUT_SECONDS, self._await_cut)
        self._watcher.watch(self._submitted, self._ended)

    def stop(self, cancel: Callable[[Submitted], None]) -> None:
        """For when a task has a `stop_error`. Cancelling would interrupt the other tasks too, so a
        batch of several first gets the time to end or be cut."""

        def interrupt() -> None:
            if any(task.stop_error for task in self._tasks):
                cancel(self._submitted)

        delay = 2 * BATCH_TIMEOUT_SECONDS if len(self._tasks) > 1 else 0
        self._loop.at(time.monotonic() + delay, interrupt)

    def _await_cut(self) -> None:
        self._is_late = True
        results = call_actor(self._store.promise_actor, PromiseActor.partial_results, self._id)
        self._watcher.watch(results, self._cut)

    def _cut(self, results: list[TaskResult] | BaseException | None) -> None:
        """The task after these results is running long, and the worker will start no other."""
        if isinstance(results, list) and self._tasks:
            self._apply(results)
            self._release(keep=1)

    def _ended(self, outcome: bytes | BatchResult | BaseException) -> None:
        results, was_cut = ([], False) if isinstance(outcome, BaseException) else decode(outcome)
        self._loop.cancel(self._timer)
        # The promise actor forgets a batch once both of its calls have been made.
        if was_cut and not self._is_late:
            call_actor(self._store.promise_actor, PromiseActor.partial_results, self._id)
        elif self._is_late and not was_cut:
            call_actor(self._store.promise_actor, PromiseActor.post_partial_results, self._id, None)
        self._apply(results)
        if isinstance(outcome, BaseException):
            for task in self._tasks:
                task.may_batch = False
        self._release(keep=0)

    def _apply(self, results: list[TaskResult]) -> None:
        for result in results[self._applied :]:
            task = self._tasks.popleft()
            task.batch = None
            if self._tasks:
                now = time.monotonic()
                self._scheduler.start_reserved(task, self._tasks[0], result.seconds, now)
            self._on_result(task, result)
        self._applied = len(results)

    def _release(self, keep: int) -> None:
        released = []
        while len(self._tasks) > keep:
            released.append(task := self._tasks.pop())
            task.batch = None
            if self._tasks:
                self._scheduler.unreserve(task, time.monotonic())
        self._on_released(released)


class TaskCanceller:
    """Cancels tasks in Ray, and tells their workers whether to cancel their children too.

    Ray knows nothing of the children that a worker holds, and does not tell a task whether its
    cancellation is recursive. So a cancellation that is not recursive leaves a key in Ray's
    key-value store, until the task ends. Hold the loop's lock.
    """

    def __init__(self, watcher: RefWatcher) -> None:
        self._watcher = watcher
        self._keys: set[str] = set()

    def cancel(self, submitted: Submitted, *, force: bool, recursive: bool) -> None:
        ref = submitted.completed() if isinstance(submitted, ray.ObjectRefGenerator) else submitted
        key = _spare_children_key(internals.task_id(ref))
        if recursive:
            self._erase(key)
        elif not (force or key in self._keys):
            self._keys.add(key)
            internals.kv_put(key, b"1")
            self._watcher.watch(ref, lambda _: self._erase(key))
        ray.cancel(submitted, force=force, recursive=recursive)

    def _erase(self, key: str) -> None:
        if key in self._keys:
            self._keys.remove(key)
            internals.kv_delete(key)


def spares_children() -> bool:
    """In a cancelled task: whether the cancellation was not recursive."""
    key = _spare_children_key(ray.get_runtime_context().get_task_id())
    return internals.kv_get(key) is not None


def _spare_children_key(task_id: str | None) -> str:
    return f"spare-children:{task_id}"
