"""A worker's process: it runs tasks one at a time, or becomes an actor."""

import io
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from headway.runtime.assignment import THREADS_VARIABLE
from headway.runtime.core.actor_host import host_actor
from headway.runtime.core.client import CoreClient
from headway.runtime.core.driver_config import apply_config
from headway.runtime.core.objects import unpack_arguments
from headway.runtime.core.results import (
    CANCELLED,
    load_code,
    pack_error,
    pack_results,
    split_results,
)
from headway.runtime.embedded.client import EmbeddedClient
from headway.runtime.introspection import ActorIdentity
from headway.runtime.loop import Loop
from headway.runtime.options import ProgramOptions
from headway.runtime.rpc.messages import STREAMING, ActorInit, PackedTask, unpack_urgency
from headway.runtime.rpc.protocols import WORKER, WORKER_REPORTS, WorkerMessages, WorkerReports
from headway.runtime.rpc.serialization import SerializedError, Value
from headway.runtime.rpc.sockets import SocketLink, read_handshake
from headway.runtime.scope import TaskScope, current_scope
from headway.runtime.session import use_backend
from headway.telemetry import tracing
from headway.urgency import adopt_urgency

LOWEST_PRIORITY = 19


def main(sock: socket.socket, permits: int) -> NoReturn:
    """Runs in a fresh fork of the launcher. `sock` goes to the coordinator."""
    try:
        peer_id, config = read_handshake(sock)
    except (EOFError, OSError):
        os._exit(0)  # the driver ended first
    assert config
    if config.bulk:
        os.nice(LOWEST_PRIORITY)
    loop, driver = Loop(), config.driver
    with loop:
        die = partial(os.killpg, os.getpid(), signal.SIGKILL)  # with any subprocesses
        client = EmbeddedClient(
            loop,
            lambda handlers, lost: SocketLink(loop, sock, handlers, die),
            config.runtime_address,
            peer_id,
            ProgramOptions(namespace=driver.namespace),
            driver,
        )
        client.starvation = config.starvation
        reports = WORKER_REPORTS.stub(client.link.send)
        executor = TaskExecutor(client, reports, permits)
        client.handlers |= WORKER.handlers(executor)
        loop.when_broken = lambda error: die()
        reports.worker_started(os.getpid())
    use_backend(client)
    sys.stdout, sys.stderr = (_forwarded(client, reports, name) for name in ("stdout", "stderr"))
    apply_config(driver, dict(config.variables))
    if config.threads:
        os.environ.setdefault(THREADS_VARIABLE, str(config.threads))
    if config.gpus:
        are_named = (
            "CUDA_VISIBLE_DEVICES" in driver.environment or not "".join(config.gpus).isdigit()
        )
        client.introspection.gpus = config.gpus if are_named else list(map(int, config.gpus))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(config.gpus)
    executor.serve()


class TaskExecutor(WorkerMessages):
    """Runs user code on the main thread. Handlers hold the loop's lock, so they only queue it."""

    def __init__(self, client: EmbeddedClient, reports: WorkerReports, permits: int) -> None:
        self._client = client
        self._reports = reports
        self._permits = permits
        self._queue = deque[Callable[[], object]]()
        self._last_result: Value = b""  # which may be an input of the next, prefetched task
        self._running: int | None = None  # the task whose code may be interrupted now
        self._cancelled: int | None = None
        self._recursive = False  # whether the cancelled task's actor calls are cancelled too
        self._donations: dict[int, float] = {}  # by task, in case it has not begun

    def serve(self) -> NoReturn:
        # Not under the loop's lock, whose release restores the SIGINT handler that it found.
        signal.signal(signal.SIGINT, self._raise_if_cancelled)
        queue = self._queue
        while queue or self._client.loop.wait(queue.__len__):
            queue.popleft()()
        os._exit(0)

    def run_task(self, task: PackedTask) -> None:
        self._enqueue(partial(self._run, task))

    def prefetch_tasks(self, tasks: list[PackedTask]) -> None:
        self._queue += [partial(self._run_if_permitted, task) for task in tasks]
        self._client.loop.notify()

    def donate_to_task(self, task_id: int, priority: float) -> None:
        self._donations[task_id] = priority
        if task_id == self._running and (scope := self._client.waits.task):
            self._client.waits.donate_to_running(scope, priority)

    def interrupt_task(self, task_id: int, recursive: bool) -> None:
        self._cancelled, self._recursive = task_id, recursive
        self._client.introspection.cancelled = task_id
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def host_actor(self, id: int, init: ActorInit, inputs: list[Value], assignment: bytes) -> None:
        introspection = self._client.introspection
        introspection.actor, introspection.assignment = (
            ActorIdentity(id, init.class_name),
            assignment,
        )
        self._enqueue(self._client.loop.stop_deferring_interrupts)  # an actor gets none
        self._enqueue(partial(host_actor, self._client, init, inputs))

    def dismiss_actor(self) -> None:
        if self._client.when_dismissed:
            self._client.when_dismissed()

    def ping(self) -> None:
        self._enqueue(self._pong)  # queued, so that it has left before the next task runs

    def retire(self) -> None:
        self._enqueue(self._client.exit)

    def _enqueue(self, step: Callable[[], object]) -> None:
        self._queue.append(step)
        self._client.loop.notify()

    def _raise_if_cancelled(self, *_: object) -> None:
        if self._running is not None and self._running == self._cancelled:
            self._running = None
            raise KeyboardInterrupt

    def _pong(self) -> None:
        with self._client.loop:
            self._reports.pong()

    def _run_if_permitted(self, task: PackedTask) -> None:
        """Skips a prefetched task whose permit the coordinator has taken back (see `Permits`)."""
        try:
            permit = os.read(self._permits, 1)
        except BlockingIOError:
            return
        if permit:
            self._run(task)

    def _run(self, task: PackedTask) -> None:
        task_id, name, arguments, sent, packed_urgency, returns, retry_on, timed, assignment = task
        client, may_retry, started = self._client, False, time.monotonic()
        inputs = [self._last_result if value is None else value for value in sent]
        if type(self._last_result) is SerializedError and None in sent:  # an input has failed
            self._report([self._last_result] * (returns or 1), False, started)
            return
        urgency, span = unpack_urgency(packed_urgency), None
        adopt_urgency(urgency)
        scope = client.waits.task = TaskScope()
        current_scope.set(scope)
        try:
            try:
                self._running = task_id
                self._raise_if_cancelled()  # before it began
                if self._donations:
                    donations, self._donations = self._donations, {}
                    scope.donated_priority = donations.get(task_id, scope.donated_priority)
                args, kwargs = unpack_arguments(arguments, inputs[1:])
                function = load_code(inputs[0])
                client.introspection.task = task_id, name, function
                client.introspection.assignment = assignment
                if timed:
                    with client.loop:
                        self._reports.task_began()
                if urgency.origin:
                    span = tracing.begin(f"task {name}", urgency)
                result = function(*args, **kwargs)
                result = self._stream(result) if returns == STREAMING else result
                items = split_results(result, returns)
            finally:
                self._running = None
            results = pack_results(client.objects, items)
        except SystemExit:
            os._exit(1)
        except BaseException as error:
            if span:
                span.fail(error)
            if self._cancelled == task_id:
                results = [CANCELLED] * (returns or 1)
                if self._recursive:  # the coordinator cancels child tasks, but not actor calls
                    with client.loop:
                        client.cancel_submitted(scope)
            else:
                results = pack_error(name, error, returns)
                may_retry = retry_on is not None and isinstance(error, pickle.loads(retry_on))
        if span:
            span.end()
        client.waits.task = client.introspection.task = None
        sys.stdout.flush()
        sys.stderr.flush()
        self._report(results, may_retry, started)

    def _report(self, results: list[Value], may_retry: bool, started: float) -> None:
        self._last_result = results[0]
        with self._client.loop:
            self._reports.task_done(results, may_retry, time.monotonic() - started)

    def _stream(self, items: Any) -> int:
        client, count = self._client, 0
        for item in items:
            value = client.objects.pack(item, "a yielded value")
            with client.loop:
                self._reports.task_yielded(count, client.objects.new_id(), value)
            count += 1
        return count


@dataclass(eq=False)
class _OutputForwarder(io.RawIOBase):
    """Sends output to the worker's driver, which may be a notebook or in another terminal."""

    _client: CoreClient
    _reports: WorkerReports
    _name: str

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 1 if self._name == "stdout" else 2

    def write(self, data: Any) -> int:
        if self._client.loop.closed:  # this is a forked child
            return os.write(self.fileno(), data)
        with self._client.loop:
            self._client.has_printed = True
            self._reports.worker_output(self._name, bytes(data).decode(errors="replace"))
        return len(data)


def _forwarded(client: CoreClient, reports: WorkerReports, name: str) -> io.TextIOWrapper:
    buffer = io.BufferedWriter(_OutputForwarder(client, reports, name))
    return io.TextIOWrapper(buffer, "utf-8", "backslashreplace", line_buffering=True)
