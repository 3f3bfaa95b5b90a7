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
from functools import partial
from typing import Any, NoReturn

from headway.runtime.core.actor_host import host_actor
from headway.runtime.core.client import CoreClient
from headway.runtime.core.driver_config import become
from headway.runtime.core.objects import unpack_arguments
from headway.runtime.core.results import (
    CANCELLED,
    load_code,
    pack_error,
    pack_results,
    split_results,
)
from headway.runtime.embedded.client import EmbeddedClient
from headway.runtime.embedded.launcher import kill_group
from headway.runtime.embedded.transport import Connection, read_greeting
from headway.runtime.embedded.worker_pool import claim
from headway.runtime.loop import Loop
from headway.runtime.rpc.links import handlers
from headway.runtime.rpc.messages import STREAMING, PackedUrgency, unpack_urgency
from headway.runtime.rpc.serialization import SerializedError, Value
from headway.runtime.scope import TaskScope, current_scope
from headway.runtime.session import use_backend
from headway.telemetry import tracing
from headway.urgency import adopt_urgency

LOWEST_PRIORITY = 19


def main(sock: socket.socket, permits: int) -> NoReturn:
    try:
        peer_id, address, program, bulk, gpus = read_greeting(sock)
    except (EOFError, OSError):
        os._exit(0)  # the program ended first
    if bulk:
        os.nice(LOWEST_PRIORITY)
    loop = Loop()
    with loop:
        end = partial(kill_group, os.getpid())
        client = EmbeddedClient(
            loop,
            lambda handlers, lost: Connection(loop, sock, handlers, end),
            address,
            peer_id,
            program,
        )
        worker = Worker(client, permits)
        loop.when_broken = lambda error: end()
        client.hub.send("started", os.getpid())
    use_backend(client)
    sys.stdout, sys.stderr = (_relayed(client, name) for name in ("stdout", "stderr"))
    become(program)
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    worker.serve()


class Worker:
    def __init__(self, client: CoreClient, permits: int) -> None:
        self._client = client
        self._permits = permits
        self._last: Value = b""  # the last task's result, which may be the next one's input
        self._orders = deque[tuple[Callable[..., object], tuple[Any, ...]]]()
        self._running: int | None = None  # the task whose code may be interrupted now
        self._cancelled: int | None = None
        self._recursive = False  # of that cancellation
        self._lifts: dict[int, float] = {}
        client.handlers |= handlers(self)

    def serve(self) -> NoReturn:
        # Not under the loop's lock, whose release puts back the handler that it found.
        signal.signal(signal.SIGINT, self._interrupt)
        orders = self._orders
        while orders or self._client.loop.wait(orders.__len__):
            order, arguments = orders.popleft()
            order(*arguments)
            del arguments
        os._exit(0)

    def on_run(self, *task: Any) -> None:
        self._order(self._run, task)

    def on_line(self, tasks: list[tuple[Any, ...]]) -> None:
        for task in tasks:
            self._order(self._run_if_permitted, task)

    def on_lift(self, task_id: int, priority: float) -> None:
        self._lifts[task_id] = priority  # in case it has not begun
        if task_id == self._running and (scope := self._client.waits.task):
            self._client.waits.lift(scope, priority)

    def on_host(self, *actor: Any) -> None:
        self._order(self._client.loop.stop_guarding, ())  # an actor is never interrupted
        self._order(host_actor, (self._client, *actor))

    def on_ping(self) -> None:
        self._order(self._pong, ())  # as an order, so that it has left before the next one runs

    def on_retire(self) -> None:
        self._order(self._retire, ())

    def on_interrupt(self, task_id: int, recursive: bool) -> None:
        self._cancelled, self._recursive = task_id, recursive
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _order(self, order: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        self._orders.append((order, arguments))
        self._client.loop.notify()

    def _interrupt(self, *_: object) -> None:
        if self._running is not None and self._running == self._cancelled:
            self._running = None
            raise KeyboardInterrupt

    def _pong(self) -> None:
        with self._client.loop:
            self._client.hub.send("pong")

    def _retire(self) -> None:
        with self._client.exiting():
            pass

    def _run_if_permitted(self, *task: Any) -> None:
        if claim(self._permits):
            self._run(*task)

    def _run(
        self,
        task_id: int,
        name: str,
        arguments: Value,
        known: list[Value | None],
        packed_urgency: PackedUrgency,
        returns: int,
        retry_on: bytes | None,
        timed: bool,
    ) -> None:
        client, may_retry, started = self._client, False, time.monotonic()
        inputs = [self._last if value is None else value for value in known]
        if type(self._last) is SerializedError and None in known:
            self._report([self._last] * (returns or 1), False, started)
            return
        urgency, span = unpack_urgency(packed_urgency), None
        adopt_urgency(urgency)
        scope = client.waits.task = TaskScope()
        current_scope.set(scope)
        try:
            try:
                self._running = task_id
                self._interrupt()  # in case it was cancelled before it began
                if self._lifts:
                    lifts, self._lifts = self._lifts, {}
                    scope.lifted = lifts.get(task_id, scope.lifted)
                args, kwargs = unpack_arguments(arguments, inputs[1:])
                function = load_code(inputs[0])
                if timed:
                    with client.loop:
                        client.hub.send("began")
                if urgency.origin:
                    span = tracing.begin(f"task {name}", urgency)
                result = function(*args, **kwargs)
                items = split_results(
                    self._stream(result) if returns == STREAMING else result, returns
                )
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
                if self._recursive:  # the hub knows its tasks, but not its calls to actors
                    with client.loop:
                        client.cancel_submitted(scope)
            else:
                results = pack_error(name, error, returns)
                may_retry = retry_on is not None and isinstance(error, pickle.loads(retry_on))
        if span:
            span.end()
        client.waits.task = None
        sys.stdout.flush()
        sys.stderr.flush()
        self._report(results, may_retry, started)

    def _report(self, results: list[Value], may_retry: bool, started: float) -> None:
        self._last = results[0]
        with self._client.loop:
            self._client.hub.send("done", results, may_retry, time.monotonic() - started)

    def _stream(self, items: Any) -> int:
        client, count = self._client, 0
        for item in items:
            value = client.objects.pack_or_explain(item, "a yielded value")
            with client.loop:
                client.hub.send("yielded", count, client.objects.new_id(), value)
            count += 1
        return count


class _Relay(io.RawIOBase):
    """Sends output to the worker's program, which may be a notebook or in another terminal."""

    def __init__(self, client: CoreClient, name: str) -> None:
        self._client = client
        self._name = name
        self._descriptor = 1 if name == "stdout" else 2

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        if self._client.loop.closed:  # this is a forked child
            return os.write(self._descriptor, data)
        with self._client.loop:
            self._client.has_printed = True
            self._client.hub.send("output", self._name, bytes(data).decode(errors="replace"))
        return len(data)


def _relayed(client: CoreClient, name: str) -> io.TextIOWrapper:
    buffer = io.BufferedWriter(_Relay(client, name))
    return io.TextIOWrapper(buffer, "utf-8", "backslashreplace", line_buffering=True)
