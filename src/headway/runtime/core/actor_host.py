"""Runs an actor's methods on threads. `async_actor_host` runs them on an event loop."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Coroutine
from dataclasses import replace
from inspect import getattr_static
from types import CoroutineType
from typing import Any, NoReturn

from headway.runtime.core.actor_server import ActorServer, IncomingCall
from headway.runtime.core.batch_pool import batch_function
from headway.runtime.core.client import CoreClient
from headway.runtime.core.objects import unpack_arguments
from headway.runtime.core.results import EXITED, actor_died
from headway.runtime.core.signatures import (
    BUILT_IN_METHODS,
    bind_method,
    is_async,
    is_async_class,
    methods_of,
)
from headway.runtime.routing import RoutedActor
from headway.runtime.rpc.messages import STREAMING, ActorInit, unpack_urgency
from headway.runtime.rpc.serialization import SerializedError, TaskFailure, Value, unpack
from headway.runtime.scope import current_scope
from headway.scheduling.slots import CONTROL
from headway.telemetry import tracing
from headway.urgency import adopt_urgency

_IDLE_CHECK_SECONDS = 0.02
"""How often an actor that has ended itself looks whether its other calls have finished."""


def host_actor(client: CoreClient, init: ActorInit, inputs: list[Value]) -> NoReturn:
    """Constructs an actor, whose class is `inputs[0]`, and serves it until the process ends."""

    async def construct() -> Any:
        # Threads and tasks that the constructor starts would keep a deadline or origin for ever.
        adopt_urgency(replace(unpack_urgency(init.urgency), deadline=None, origin=None))
        args, kwargs = unpack_arguments(init.arguments, inputs[1:])
        if not is_async(cls.__init__):
            return cls(*args, **kwargs)
        instance = cls.__new__(cls)
        await instance.__init__(*args, **kwargs)
        return instance

    try:
        cls = unpack(inputs[0])
        found = {name: batch_function(each) for name, each in methods_of(cls).items()}
        pools = {name: pool for name, pool in found.items() if pool and not pool.overlaps}
        host: type[ActorHost] = ActorHost
        if is_async_class(cls):
            # Imported here because asyncio is slow to import.
            from headway.runtime.core.async_actor_host import AsyncActorHost

            host = AsyncActorHost
        server = ActorServer(client, pools, init.concurrency)
        actor = HostedActor(client, server, init.class_name)
        hosts = {name: host(actor, name, limit) for name, limit in init.concurrency.items()}

        async def open_actor() -> None:
            actor.open(await construct())
            for each in hosts.values():
                threading.Thread(target=each.run, daemon=True).start()

        hosts.pop("").run(open_actor)
        raise AssertionError("an actor's host returned")
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and error.code != 0:
            os._exit(1)
        with client.loop:
            failure = SerializedError.of(TaskFailure.of(f"{init.class_name}.__init__", error))
            client.coordinator.actor_init_failed(failure)
        client.loop.wait(lambda: False)
        os._exit(1)


class HostedActor:
    """The instance that an actor's hosts share, from its construction to its end."""

    def __init__(self, client: CoreClient, server: ActorServer, class_name: str) -> None:
        self.client, self.server = client, server
        self.instance: Any = None
        self.is_routed = self.is_ending = False
        self._class_name = class_name
        self._methods: dict[str, Any] = {}
        client.when_dismissed = self._dismiss
        client.end_own_actor = self._end_itself

    def open(self, instance: Any) -> None:
        self.instance = instance
        self.is_routed = isinstance(instance, RoutedActor)
        if self.is_routed:
            instance.has_delivered = self.server.has_delivered
            instance.read_stats = self.server.read_stats
        self.server.open(is_routed=self.is_routed)

    def method(self, name: str) -> Any:
        """The class's method, even if the instance has an attribute of that name."""
        if (found := self._methods.get(name)) is None:
            default = BUILT_IN_METHODS.get(name)
            found = self._methods[name] = getattr_static(type(self.instance), name, default)
        return bind_method(found, self.instance)

    def exit(self, request: SystemExit) -> None:
        """As in Ray, any status but 0 is a crash, after which the actor may restart."""
        if request.code != 0 or self.is_routed:
            os._exit(1)
        self._end_itself()

    def end(self) -> NoReturn:
        """For the default group's first thread, once `is_ending`."""
        if hook := getattr(self.instance, "__ray_shutdown__", None):
            try:
                hook()
            except Exception:
                traceback.print_exc()
        hook = self.instance = None  # which runs its `__del__`
        self.client.exit(for_good=self.server.death is not None)

    def _end_itself(self) -> None:
        if self.is_routed:  # a replica's router must see a death, to send its calls elsewhere
            os._exit(1)
        self.server.close(actor_died(self._class_name, EXITED))
        with self.client.loop:
            self._dismiss_when_idle()

    def _dismiss_when_idle(self) -> None:
        if self.server.has_running:
            self.client.loop.at(time.monotonic() + _IDLE_CHECK_SECONDS, self._dismiss_when_idle)
        else:
            self.client.when_dismissed = None
            self._dismiss()

    def _dismiss(self) -> None:
        self.is_ending = True
        for group in self.server.groups.values():
            group.when_event()


class ActorHost:
    """Takes one concurrency group's calls from the `ActorServer`, and runs them on the instance.

    `_run` is a coroutine so that both hosts can share it. Over sync methods it never suspends.
    """

    def __init__(self, actor: HostedActor, group: str, limit: int | None) -> None:
        self._actor, self._server, self._loop = actor, actor.server, actor.client.loop
        self._group = actor.server.groups[group]
        self._limit = limit
        self._taken_count = 0

    def run(self, open_actor: Callable[[], Coroutine[Any, Any, None]] | None = None) -> None:
        """The default group's host gets `open_actor`, and later ends the process. It raises only
        if the constructor does."""
        if open_actor:
            _complete(open_actor())
        for _ in range((self._limit or 1) - 1):
            threading.Thread(target=self._serve, daemon=True).start()
        self._serve()
        if open_actor:
            self._actor.end()

    def _serve(self) -> None:
        actor, group, seen = self._actor, self._group, 0
        is_threaded = (self._limit or 1) > 1

        def has_work() -> bool:
            return bool(group.events) or self._taken_count != seen or actor.is_ending

        while not actor.is_ending:
            seen = self._taken_count
            taken, calls = self._server.take(group)
            if not taken:
                self._loop.wait(has_work, group.seconds_until_due)
                continue
            if is_threaded:  # wake the other threads, since more calls may be queued
                with self._loop:
                    self._taken_count += 1
                    self._loop.notify()
            started = time.monotonic()
            if calls:
                _complete(self._run(calls))
            group.finish(taken, started)
            del taken, calls  # their values and refs must not live until the next call

    async def _run(self, calls: list[IncomingCall]) -> None:
        call, server, span = calls[0], self._server, None
        current_scope.set(call.scope)
        try:
            if call.pool:
                for each in calls:
                    each.scope = call.scope
                pool = server.pools[call.pool]
                await pool.run((self._actor.instance,), calls, server.answer, server.fail)
                return
            adopt_urgency(call.urgency)
            if call.urgency.origin:
                span = tracing.begin(self._label(call.method), call.urgency)
            args, kwargs = unpack_arguments(call.arguments, call.inputs)
            if self._actor.is_routed and call.urgency.priority != CONTROL:
                method = self._actor.instance.resolve(call.method, call.returns == STREAMING)
            else:  # a control call is for the replica itself, not for the deployment in it
                method = self._actor.method(call.method)
            result = method(*args, **kwargs)
            if type(result) is CoroutineType:
                result = await result
            if call.returns == STREAMING:
                result = await self._stream(call, result)
            sys.stdout.flush()
            server.answer(call, result)
        except SystemExit as request:
            self._actor.exit(request)
        except BaseException as error:
            if span:
                span.fail(error)
            for each in filter(server.is_unanswered, calls):
                server.fail(each, error)
        if span:
            span.end()

    def _label(self, method: str) -> str:
        if isinstance(self._actor.instance, RoutedActor):
            return self._actor.instance.label(method)
        return f"call {type(self._actor.instance).__name__}.{method}"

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


def _complete(work: Coroutine[Any, Any, None]) -> None:
    for _ in work.__await__():
        raise AssertionError("a sync actor's code suspended")
