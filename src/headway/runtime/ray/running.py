"""The functions that Ray runs for Headway's tasks."""

import os
import pickle
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from threading import Event, Lock, Timer
from typing import Any, NamedTuple

import ray

from headway.runtime.core.objects import unpack_arguments
from headway.runtime.core.results import EXPIRED, load_code, pack_error, pack_results, split_results
from headway.runtime.ray.sealing import seal, unseal
from headway.runtime.ray.store import Bundle
from headway.runtime.ray.workers import worker_client
from headway.runtime.rpc.messages import STREAMING, PackedUrgency, unpack_urgency
from headway.runtime.rpc.serialization import SerializedError, Value
from headway.runtime.scope import TaskScope, current_scope
from headway.telemetry import tracing
from headway.urgency import adopt_urgency, has_expired

PATIENCE_SECONDS = 0.25
"""How long a line may take before its worker gives up the rest of it."""


class Order(NamedTuple):
    setup: bytes
    name: str
    arguments: Value
    inputs: list[Any]
    urgency: PackedUrgency
    returns: int
    retry_on: bytes | None


class Report(NamedTuple):
    results: list[Value]
    may_retry: bool
    seconds: float


class Began:
    """The task's code is about to run."""


def run(order: Any, *nearby: object) -> Any:
    """Takes an `Order` and gives a `Report`, both sealed. `nearby` are its large inputs, so that
    Ray places it by them and fetches them first."""
    return seal(_report(order))


def run_apart(order: Any, *nearby: object) -> tuple[Report, list[Any]]:
    """Gives large results as a second object, which stays on this node until somebody needs it."""
    report, contents = _report(order), list[Any]()
    for position, value in enumerate(report.results):
        if isinstance(value, Bundle) and value.is_large:
            report.results[position] = replace(value, content=None, index=len(contents))
            contents.append(value.content)
    return report, contents


def run_line(sealed: Any) -> Any:
    """Gives the reports of the tasks that it ran, and whether it posted the first ones early."""
    line_id, orders = unseal(sealed)
    reports, lock, cut = list[Report](), Lock(), Event()

    def give_up() -> None:
        with lock:
            if len(reports) < len(orders):
                cut.set()
                worker_client(orders[0].setup).store.board.keep.remote(line_id, reports[:])

    worker_client(orders[0].setup)  # its first call is slow, and no task's fault
    (watchdog := Timer(PATIENCE_SECONDS, give_up)).start()
    try:
        for order in orders:
            report = _report_after(order, reports[-1].results[0]) if reports else _report(order)
            with lock:
                reports.append(report)
                if cut.is_set():
                    break
    finally:
        watchdog.cancel()
    return seal((reports, cut.is_set()))


def _report_after(order: Order, last: Value) -> Report:
    if type(last) is SerializedError and None in order.inputs:
        return Report([last] * order.returns, False, 0)
    return _report(order._replace(inputs=[last if each is None else each for each in order.inputs]))


def run_streaming(order: Any, *nearby: object) -> Iterator[Began | Value | Report]:
    yield from _events(unseal(order))


def _report(order: Any) -> Report:
    *_, report = _events(unseal(order))
    assert isinstance(report, Report)
    return report


def _events(order: Order) -> Generator[Began | Value | Report, None, None]:
    client, urgency = worker_client(order.setup), unpack_urgency(order.urgency)
    started, may_retry, span = time.monotonic(), False, None
    if has_expired(urgency):
        yield Report([EXPIRED] * (order.returns or 1), False, 0)
        return
    adopt_urgency(urgency)
    scope = TaskScope()
    current_scope.set(scope)
    try:
        args, kwargs = unpack_arguments(order.arguments, order.inputs[1:])
        function = load_code(order.inputs[0])
        yield Began()
        client.waits.task = scope
        if urgency.origin:
            span = tracing.begin(f"task {order.name}", urgency)
        result = function(*args, **kwargs)
        if order.returns == STREAMING:
            items, result = result, 0
            for item in items:
                yield client.objects.pack_or_explain(item, "a yielded value", is_result=True)
                result += 1
        results = pack_results(client.objects, split_results(result, order.returns))
    except SystemExit:
        os._exit(1)
    except BaseException as error:
        if span:
            span.fail(error)
        # Ray cancels the children that it has, and the first of those may be what raised.
        interrupted = isinstance(error, KeyboardInterrupt | GeneratorExit)
        if interrupted or ray.get_runtime_context().is_canceled():
            with client.loop:
                client.cancel_submitted(scope)
        if interrupted:
            raise
        results = pack_error(order.name, error, order.returns)
        may_retry = order.retry_on is not None and isinstance(error, pickle.loads(order.retry_on))
    finally:
        client.waits.task = None
        if span:
            span.end()
    yield Report(results, may_retry, time.monotonic() - started)
