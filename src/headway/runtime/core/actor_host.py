"""Runs an actor's methods on threads. `async_actor_host` runs them on an event loop."""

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
from headway.runtime.core.signatures import is_async, methods_of
from headway.runtime.routing import RoutedActor
from headway.runtime.rpc.messages import STREAMING, ActorInit, unpack_urgency
from headway.runtime.rpc.serialization import SerializedError, TaskFailure, Value, unpack
from headway.runtime.scope import current_scope
from headway.scheduling.slots import CONTROL
from headway.telemetry import tracing
from headway.urgency import adopt_urgency


def host_actor(client: CoreClient, init: ActorInit, inputs: list[Value]) -> NoReturn:
    """Constructs an actor, whose class is `inputs[0]`, and serves it until the process ends."""

    def construct() -> Any:
        # Threads and tasks that the constructor starts would keep a deadline or origin for ever.
        adopt_urgency(replace(unpack_urgency(init.urgency), deadline=None, origin=None))
        args, kwargs = unpack_arguments(init.arguments, inputs[1:])
        return cls(*args, **kwargs)

    try:
        cls = unpack(inputs[0])
        methods = methods_of(cls)
        pools = {
            name: pool
            for name, each in methods.items()
            if (pool := batch_function(each)) and not pool.overlaps
        }
        server = ActorServer(client, pools)
        if any(map(is_async, methods.values())):
            # Imported here because asyncio is slow to import.
            from headway.runtime.core.async_actor_host import AsyncActorHost

            AsyncActorHost(client, server).run(construct, init.max_concurrency)
        ActorHost(client, server).run(construct, init.max_concurrency)
    except Exception as error:
        with client.loop:
            failure = SerializedError.of(TaskFailure.of(f"{init.class_name}.__init__", error))
            client.coordinator.actor_init_failed(failure)
        client.loop.wait(lambda: False)
        os._exit(1)


class ActorHost:
    """Takes calls from the `ActorServer`, and runs them on the actor's instance.

    `_run` is a coroutine so that both hosts can share it. Over sync methods it never suspends.
    """

    def __init__(self, client: CoreClient, server: ActorServer) -> None:
        self._client = client
        self._loop = client.loop
        self._server = server
        self._instance: Any = None
        self._is_routed = self._dismissed = False
        self._taken_count = 0
        client.when_dismissed = self._dismiss

    def run(self, construct: Any, concurrency: int | None) -> NoReturn:
        """Raises only if the constructor does."""
        self._open(construct())
        for _ in range((concurrency or 1) - 1):
            threading.Thread(target=self._serve, args=[True], daemon=True).start()
        self._serve(threaded=(concurrency or 1) > 1)

    def _dismiss(self) -> None:
        """The last handle is gone, and an unfinished call holds a handle, so the actor is idle."""
        self._dismissed = True
        self._server.when_event()

    def _open(self, instance: Any) -> None:
        self._instance = instance
        self._is_routed = isinstance(instance, RoutedActor)
        if self._is_routed:
            instance.has_delivered = self._server.has_delivered
            instance.read_stats = self._server.read_stats
        self._server.open(is_routed=self._is_routed)

    def _exit(self) -> NoReturn:
        self._instance = None  # which runs its `__del__`
        self._client.exit()

    def _serve(self, threaded: bool) -> NoReturn:
        server, seen = self._server, 0

        def has_work() -> bool:
            return bool(server.events) or self._taken_count != seen or self._dismissed

        while not self._dismissed:
            seen = self._taken_count
            taken, calls = server.take()
            if not taken:
                self._loop.wait(has_work, server.seconds_until_due)
                continue
            if threaded:  # wake the other threads, since more calls may be queued
                with self._loop:
                    self._taken_count += 1
                    self._loop.notify()
            started = time.monotonic()
            if calls:
                for _ in self._run(calls).__await__():
                    raise AssertionError("a sync actor's call suspended")
            server.finish(taken, started)
            del taken, calls  # their values and refs must not live until the next call
        self._exit()

    async def _run(self, calls: list[IncomingCall]) -> None:
        call, server, span = calls[0], self._server, None
        current_scope.set(call.scope)
        try:
            if call.pool:
                for each in calls:
                    each.scope = call.scope
                pool = server.pools[call.pool]
                await pool.run((self._instance,), calls, server.answer, server.fail)
                return
            adopt_urgency(call.urgency)
            if call.urgency.origin:
                span = tracing.begin(self._label(call.method), call.urgency)
            args, kwargs = unpack_arguments(call.arguments, call.inputs)
            if self._is_routed and call.urgency.priority != CONTROL:
                method = self._instance.resolve(call.method, call.returns == STREAMING)
            else:  # a control call is for the replica itself, not for the deployment in it
                method = getattr(self._instance, call.method)
            result = method(*args, **kwargs)
            if type(result) is CoroutineType:
                result = await result
            if call.returns == STREAMING:
                result = await self._stream(call, result)
            sys.stdout.flush()
            server.answer(call, result)
        except SystemExit:
            os._exit(1)
        except BaseException as error:
            if span:
                span.fail(error)
            for each in filter(server.is_unanswered, calls):
                server.fail(each, error)
        if span:
            span.end()

    def _label(self, method: str) -> str:
        if isinstance(self._instance, RoutedActor):
            return self._instance.label(method)
        return f"call {type(self._instance).__name__}.{method}"

    async def _stream(self, call: IncomingCall, items: Any) -> int:
        count = 0
        for item in items:
            await self._yield(call, count, item)
            count += 1
            if call.cancelled:
                raise InterruptedError
        return count

    async def _yield(self, call: IncomingCall, index: int, item: object) -> None:
        value = self._server.pack_item(item)
        with self._loop:
            self._server.send_item(call, index, value)
