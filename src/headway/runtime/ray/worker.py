"""What runs in Ray's worker processes: the wrappers around users' tasks and actors."""

import os
import pickle
import signal
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import lru_cache
from threading import Event, Lock, Thread, Timer, current_thread, main_thread
from typing import Any, NamedTuple, cast

import ray

from headway.runtime import session
from headway.runtime.core.actor_host import host_actor
from headway.runtime.core.client import CoreClient
from headway.runtime.core.objects import unpack_arguments
from headway.runtime.core.results import (
    EXPIRED,
    actor_failed,
    load_code,
    pack_error,
    pack_results,
    split_results,
)
from headway.runtime.ray.exchanges import Answer
from headway.runtime.ray.internals import KEEP_VISIBLE_GPUS_VARIABLE
from headway.runtime.ray.introspection import RayIntrospection
from headway.runtime.ray.messages import (
    ActorRequest,
    BatchRequest,
    BatchResult,
    Exchange,
    TaskRequest,
    TaskResult,
    TaskStarted,
)
from headway.runtime.ray.object_store import PromiseActor, RayObject, RayObjectStore, decode, encode
from headway.runtime.ray.remote_calls import RefWatcher, call_actor
from headway.runtime.ray.transport import RayTransport
from headway.runtime.rpc import serialization
from headway.runtime.rpc.descriptors import allow_many_files
from headway.runtime.rpc.messages import STREAMING, TelemetryConfig, unpack_urgency
from headway.runtime.rpc.serialization import SerializedError, Value
from headway.runtime.scope import TaskScope, current_scope
from headway.telemetry import logs, tracing
from headway.urgency import adopt_urgency, has_expired

BATCH_TIMEOUT_SECONDS = 0.25
"""How long a batch of tasks may take before its worker gives up the tasks that have not started."""
GRACE_SECONDS = 10
"""How long an actor's `__del__` may take."""

TaskEvent = TaskStarted | Value | TaskResult
"""A streamed task yields `TaskStarted`, then a generator's items, and then its `TaskResult`."""


class WorkerEnvironment(NamedTuple):
    setup: bytes  # a pickled `WorkerSetup`
    runtime_env: dict[str, Any]


class BaseRayClient(CoreClient, ABC):
    """What workers and the dispatcher use of `RayClient`, whose module imports them."""

    store: RayObjectStore
    watcher: RefWatcher
    introspection: RayIntrospection
    transport: RayTransport
    actor_started: Future[str | SerializedError]
    """In an actor's process: gets the actor's incarnation, or its constructor's error."""

    @property
    @abstractmethod
    def node(self) -> str: ...

    @abstractmethod
    def work_for(self, namespace: str, environment: WorkerEnvironment) -> None:
        """Makes what this worker submits belong to the driver whose code it runs."""


class WorkerSetup(NamedTuple):
    new_client: Callable[[], Any]
    namespace: str
    path: list[str]
    """The driver's `sys.path`, for nodes that share its files. Others need a `runtime_env`."""
    telemetry: TelemetryConfig


@lru_cache(maxsize=1)
def _set_up(pickled: bytes) -> BaseRayClient:
    """Prepares this process for a driver's code, and returns the process's client."""
    setup: WorkerSetup = pickle.loads(pickled)
    sys.path += [entry for entry in setup.path if entry not in sys.path]
    setup.telemetry.apply()
    logs.take_over("ray")
    # Ray cancels a task with SIGINT, which a node that was started in the background ignores.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN and current_thread() is main_thread():
        signal.signal(signal.SIGINT, signal.default_int_handler)
    _hide_other_gpus()
    allow_many_files()
    if not session.is_initialized():
        session.use_backend(setup.new_client())
    client = cast(BaseRayClient, session.current_backend())
    client.work_for(setup.namespace, WorkerEnvironment(pickled, {}))
    return client


def set_up(pickled: bytes) -> None:
    """A task that only prepares its worker."""
    _set_up(pickled)


def _hide_other_gpus() -> None:
    """A node can be started so that Ray assigns GPUs without hiding the others, and every worker
    would then use the first. With that setting removed, Ray hides them for later tasks itself."""
    was_off = os.environ.pop(KEEP_VISIBLE_GPUS_VARIABLE, None)
    if was_off and (gpus := ray.get_runtime_context().get_accelerator_ids()["GPU"]):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)


def run_task(request: bytes | TaskRequest, *stored_inputs: object) -> bytes | TaskResult:
    """`stored_inputs` are unused here. They make Ray place the task near its large inputs, and
    fetch them before it starts."""
    return encode(_run(decode(request)))


def run_large_task(
    request: bytes | TaskRequest, *stored_inputs: object
) -> tuple[TaskResult, list[Any]]:
    """Returns large values as a second object, which stays on this node until it is needed."""
    result, contents = _run(decode(request)), list[Any]()
    for position, value in enumerate(result.values):
        if isinstance(value, RayObject) and value.is_large:
            result.values[position] = replace(value, content=None, index=len(contents))
            contents.append(value.content)
    return result, contents


def stream_task(request: bytes | TaskRequest, *stored_inputs: object) -> Iterator[TaskEvent]:
    """For a generator, and for any task whose submitter must learn when it starts."""
    yield from _execute(decode(request))


def run_batch(request: bytes | BatchRequest) -> bytes | BatchResult:
    """Runs a `TaskBatch`'s tasks in order, until they end or the batch times out."""
    batch = decode(request)
    results, lock, was_cut = list[TaskResult](), Lock(), Event()
    store = _set_up(batch.tasks[0].setup).store  # before the timer: the first call is slow

    def cut() -> None:
        with lock:
            if len(results) < len(batch.tasks):
                was_cut.set()
                post = PromiseActor.post_partial_results
                call_actor(store.promise_actor, post, batch.id, results[:])

    (watchdog := Timer(BATCH_TIMEOUT_SECONDS, cut)).start()
    try:
        for task in batch.tasks:
            result = _run_after(task, results[-1].values[0]) if results else _run(task)
            with lock:
                results.append(result)
                if was_cut.is_set():
                    break
    finally:
        watchdog.cancel()
    return encode(BatchResult(results, was_cut.is_set()))


def _run_after(task: TaskRequest, previous: Value) -> TaskResult:
    """Runs a task of a batch, whose missing input is the result of the task before."""
    if type(previous) is SerializedError and None in task.inputs:
        return TaskResult([previous] * task.returns)
    return _run(task._replace(inputs=[previous if each is None else each for each in task.inputs]))


def _run(task: TaskRequest) -> TaskResult:
    *_, result = _execute(task)
    assert isinstance(result, TaskResult)
    return result


def _execute(task: TaskRequest) -> Iterator[TaskEvent]:
    client, urgency = _set_up(task.setup), unpack_urgency(task.urgency)
    started, may_retry, span = time.monotonic(), False, None
    if has_expired(urgency):
        yield TaskResult([EXPIRED] * (task.returns or 1))
        return
    adopt_urgency(urgency)
    scope = TaskScope()
    current_scope.set(scope)
    try:
        code, *inputs = cast("list[Value]", task.inputs)
        args, kwargs = unpack_arguments(task.arguments, inputs)
        function = load_code(code)
        yield TaskStarted(client.node)
        client.waits.task = scope
        client.introspection.task = task.id, task.name, function
        client.introspection.assignment = task.assignment
        if urgency.origin:
            span = tracing.begin(f"task {task.name}", urgency)
        result = function(*args, **kwargs)
        if task.returns == STREAMING:
            items, result = result, 0
            for item in items:
                yield client.objects.pack(item, "a yielded value", is_result=True)
                result += 1
        values = pack_results(client.objects, split_results(result, task.returns))
    except SystemExit:
        os._exit(1)
    except BaseException as error:
        if span:
            span.fail(error)
        # Ray cancels the children that it knows of, and such a child's error may arrive before
        # this task's own interrupt. The children that are held here must be cancelled either way.
        interrupted = isinstance(error, KeyboardInterrupt | GeneratorExit)
        if interrupted or ray.get_runtime_context().is_canceled():
            with client.loop:
                client.cancel_submitted(scope)
        if interrupted:
            raise
        values = pack_error(task.name, error, task.returns)
        may_retry = task.retry_on is not None and isinstance(error, pickle.loads(task.retry_on))
    finally:
        client.waits.task = client.introspection.task = None
        if span:
            span.end()
    yield TaskResult(values, may_retry, time.monotonic() - started, client.node)


class RayActor:
    """The threaded Ray actor around a user's actor.

    The user's code runs on other threads, so an arriving call always reaches the mailbox at once.
    """

    def __init__(self, request: ActorRequest) -> None:
        self._client = client = _set_up(request.setup)
        client.introspection.host(request)
        client.transport.uses_sockets = True
        self._name = request.init.class_name
        client.actor_started = Future()
        client.actor_started.set_running_or_notify_cancel()

        def host() -> None:
            refs = serialization.unpack(request.inputs)
            client.wait(refs, len(refs), None)
            host_actor(client, request.init, [ref.value for ref in refs])

        Thread(target=host, name="headway-actor", daemon=True).start()

    def incarnation(self) -> str | SerializedError:
        """Names this life of the actor once it takes calls, or says why its constructor failed."""
        outcome = self._client.actor_started.result()
        return outcome if isinstance(outcome, str) else actor_failed(self._name, outcome)

    def exchange(self, encoded: bytes | Exchange) -> Answer:
        incarnation, caller, number, messages = decode(encoded)
        if incarnation != self._client.transport.incarnation:
            return None
        return self._client.transport.exchange(caller, number, messages)

    def __ray_shutdown__(self) -> None:
        if dismiss := self._client.when_dismissed:
            with self._client.loop:
                dismiss()
            time.sleep(GRACE_SECONDS)  # the actor's own thread ends the process
