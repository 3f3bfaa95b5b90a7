"""Runs an actor's methods on threads. `async_host` runs them on an event loop."""

import inspect
import os
import sys
import threading
import time
from dataclasses import replace
from types import CoroutineType
from typing import Any, NoReturn

from headway.runtime.core.actor_server import ActorServer, IncomingCall
from headway.runtime.core.batch_pool import batch_function
from headway.runtime.core.client import CoreClient
from headway.runtime.core.objects import unpack_arguments
from headway.runtime.core.results import pack_error
from headway.runtime.core.signatures import methods_of
from headway.runtime.routing import RoutedActor
from headway.runtime.rpc import serialization
from headway.runtime.rpc.links import handlers
from headway.runtime.rpc.messages import STREAMING, PackedUrgency, unpack_urgency
from headway.runtime.rpc.serialization import Value
from headway.runtime.scope import current_scope
from headway.scheduling.slots import CONTROL
from headway.scheduling.starvation import Starvation
from headway.telemetry import tracing
from headway.urgency import adopt_urgency


def host_actor(
    client: CoreClient,
    name: str,
    arguments: Value,
    inputs: list[Value],
    urgency: PackedUrgency,
    max_concurrency: int | None,
    starvation: tuple[float, float],
) -> NoReturn:
    def construct() -> Any:
        # Threads and tasks that it starts would keep a deadline or an origin for ever.
        adopt_urgency(replace(unpack_urgency(urgency), deadline=None, origin=None))
        args, kwargs = unpack_arguments(arguments, inputs[1:])
        return cls(*args, **kwargs)

    try:
        cls = serialization.unpack(inputs[0])
        methods = methods_of(cls)
        pools = {name: pool for name, each in methods.items() if (pool := batch_function(each))}
        reception = ActorServer(client, pools, Starvation(*starvation))
        if any(map(_is_async, methods.values())):
            from headway.runtime.core.async_actor_host import AsyncHost  # asyncio is slow to import

            AsyncHost(client, reception).live(construct, max_concurrency)
        Host(client, reception).live(construct, max_concurrency)
    except Exception as error:
        with client.loop:
            client.hub.send("not_constructed", pack_error(f"{name}.__init__", error, 1)[0])
        client.loop.wait(lambda: False)
        os._exit(1)


def _is_async(method: object) -> bool:
    return inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)


class Host:
    """Running a turn is written once, as a coroutine. Over sync methods it never suspends."""

    def __init__(self, client: CoreClient, reception: ActorServer) -> None:
        self._client = client
        self._loop = client.loop
        self._reception = reception
        self._instance: Any = None
        self._served = self._dismissed = False
        self._turns = 0
        client.handlers |= handlers(self)

    def live(self, construct: Any, concurrency: int | None) -> NoReturn:
        """Raises only what the constructor does."""
        self._open(construct())
        for _ in range((concurrency or 1) - 1):
            threading.Thread(target=self._serve, args=[True], daemon=True).start()
        self._serve(threaded=(concurrency or 1) > 1)

    def on_dismiss(self) -> None:
        """Its last handle has gone, so no call is unfinished."""
        self._dismissed = True
        self._reception.when_news()

    def _open(self, instance: Any) -> None:
        self._instance = instance
        self._served = isinstance(instance, RoutedActor)
        if self._served:
            instance.has_delivered = self._reception.has_delivered
            instance.read_stats = self._reception.read_stats
        self._reception.open(served=self._served)

    def _exit(self) -> NoReturn:
        with self._client.exiting():
            self._instance = None
        raise AssertionError("the process has ended")

    def _serve(self, threaded: bool) -> NoReturn:
        reception, seen = self._reception, 0

        def has_news() -> bool:
            return bool(reception.news) or self._turns != seen or self._dismissed

        while not self._dismissed:
            seen = self._turns
            turn, calls = reception.take()
            if not turn:
                self._loop.wait(has_news, reception.seconds_until_due)
                continue
            if threaded:  # another thread may find more behind this turn
                with self._loop:
                    self._turns += 1
                    self._loop.notify()
            started = time.monotonic()
            if calls:
                for _ in self._run(calls).__await__():
                    raise AssertionError("a sync actor's turn suspended")
            reception.finish(turn, started)
            del turn, calls  # their values and refs must not live until the next call
        self._exit()

    async def _run(self, calls: list[IncomingCall]) -> None:
        call, reception, span = calls[0], self._reception, None
        current_scope.set(call.scope)
        try:
            if call.pool:
                for each in calls:
                    each.scope = call.scope
                pool = reception.pools[call.pool]
                await pool.run((self._instance,), calls, reception.answer, reception.refuse)
                return
            adopt_urgency(call.urgency)
            if call.urgency.origin:
                span = tracing.begin(self._label(call.method), call.urgency)
            args, kwargs = unpack_arguments(call.arguments, call.inputs)
            if self._served and call.urgency.priority != CONTROL:
                method = self._instance.resolve(call.method, call.returns == STREAMING)
            else:
                method = getattr(self._instance, call.method)
            result = method(*args, **kwargs)
            if type(result) is CoroutineType:
                result = await result
            if call.returns == STREAMING:
                result = await self._stream(call, result)
            sys.stdout.flush()
            reception.answer(call, result)
        except SystemExit:
            os._exit(1)
        except BaseException as error:
            if span:
                span.fail(error)
            for each in filter(reception.is_unanswered, calls):
                reception.refuse(each, error)
        if span:
            span.end()

    def _label(self, method: str) -> str:
        instance = self._instance
        return (
            instance.label(method) if self._served else f"call {type(instance).__name__}.{method}"
        )

    async def _stream(self, call: IncomingCall, items: Any) -> int:
        count = 0
        for item in items:
            await self._yield(call, count, item)
            count += 1
            if call.cancelled:
                raise InterruptedError
        return count

    async def _yield(self, call: IncomingCall, index: int, item: object) -> None:
        value = self._reception.pack_item(item)
        with self._loop:
            self._reception.send_item(call, index, value)
