"""Runs an actor's methods: on threads, or on an event loop if any method is async."""

import inspect
import os
import sys
import threading
import time
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import replace
from math import inf
from types import CoroutineType
from typing import Any, NoReturn

from headway.runtime.actors import methods_of
from headway.runtime.batching import batch_settings
from headway.runtime.embedded import values
from headway.runtime.embedded.client import Client
from headway.runtime.embedded.messages import STREAMING, PackedUrgency, unpack_urgency
from headway.runtime.embedded.objects import unpack_arguments
from headway.runtime.embedded.reception import IncomingCall, Reception
from headway.runtime.embedded.results import pack_error
from headway.runtime.embedded.values import Value
from headway.scheduling.starvation import Starvation
from headway.urgency import Urgency, adopt_urgency

ASYNC_CONCURRENCY = 1000


def host_actor(
    client: Client,
    name: str,
    arguments: Value,
    inputs: list[Value],
    urgency: PackedUrgency,
    max_concurrency: int | None,
    starvation: tuple[float, float],
) -> NoReturn:
    """Does not return: the hub kills the process when the actor ends."""
    try:
        cls = values.unpack(inputs[0])
        methods = methods_of(cls)
        pools = {name: pool for name, each in methods.items() if (pool := batch_settings(each))}
        host = Host(client, Reception(client, pools, Starvation(*starvation)))

        def construct() -> None:
            # Without the deadline, which threads and tasks that it starts would keep for ever.
            adopt_urgency(replace(unpack_urgency(urgency), deadline=None))
            args, kwargs = unpack_arguments(arguments, inputs[1:])
            host.instance = cls(*args, **kwargs)
            host.reception.open()

        if any(map(_is_async, methods.values())):
            from headway.runtime.embedded.async_host import serve_async  # asyncio is slow to import

            serve_async(host, construct, max_concurrency or ASYNC_CONCURRENCY)
        construct()
        for _ in range((max_concurrency or 1) - 1):
            threading.Thread(target=host.serve, daemon=True).start()
    except Exception as error:
        with client.loop:
            client.hub.send("not_constructed", pack_error(f"{name}.__init__", error, 1)[0])
        client.loop.wait(lambda: False)
    host.serve()


def _is_async(method: object) -> bool:
    return inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)


class Host:
    """Running a turn is written once, as a coroutine. Over sync methods it never suspends."""

    def __init__(self, client: Client, reception: Reception) -> None:
        self.instance: Any = None
        self.reception = reception
        self._loop = client.loop
        self._turns = 0

    def serve(self) -> NoReturn:
        reception, seen = self.reception, 0

        def has_news() -> bool:
            return bool(reception.news) or self._turns != seen

        while True:
            seen = self._turns
            turn, calls = reception.take()
            if not turn:
                self._loop.wait(has_news, reception.seconds_until_due)
                continue
            self._turns += 1  # another thread may find more behind this turn
            started = time.monotonic()
            if calls:
                for _ in self.run(calls).__await__():
                    raise AssertionError("a sync actor's turn suspended")
            reception.finish(turn, started)
            del turn, calls  # their values and refs must not live until the next call

    def run(self, calls: list[IncomingCall]) -> Coroutine[Any, Any, None]:
        return self._run_batch(calls) if calls[0].pool else self._run_call(calls[0])

    async def _run_call(self, call: IncomingCall) -> None:
        adopt_urgency(call.urgency)
        try:
            args, kwargs = unpack_arguments(call.arguments, call.inputs)
            result = await self._invoke(call.method, args, kwargs)
            if call.returns == STREAMING:
                result = await self._stream(call, result)
        except Exception as error:
            self.reception.refuse(call, error)
        else:
            self.reception.answer(call, result)

    async def _stream(self, call: IncomingCall, items: Any) -> int:
        count = 0
        if inspect.isasyncgen(items):
            async for item in items:
                self.reception.send_item(call, count, item)
                count += 1
        else:
            for item in items:
                self.reception.send_item(call, count, item)
                count += 1
        return count

    async def _run_batch(self, calls: list[IncomingCall]) -> None:
        """A batch that fails is run again in halves, so that an item harms no other."""
        adopt_urgency(_shared_urgency([call.urgency for call in calls]))
        try:
            results = list(await self._invoke(calls[0].method, [[call.item for call in calls]], {}))
            if len(results) != len(calls):
                raise ValueError(f"a batch of {len(calls)} items gave {len(results)} results")
        except Exception as error:
            if len(calls) == 1:
                self.reception.refuse(calls[0], error)
                return
        else:
            for call, result in zip(calls, results, strict=True):
                self.reception.answer(call, result)
            return
        await self._run_batch(calls[: len(calls) // 2])
        await self._run_batch(calls[len(calls) // 2 :])

    async def _invoke(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        try:
            result = getattr(self.instance, method)(*args, **kwargs)
            return await result if type(result) is CoroutineType else result
        except (SystemExit, KeyboardInterrupt):
            os._exit(1)
        finally:
            sys.stdout.flush()


def _shared_urgency(urgencies: list[Urgency]) -> Urgency:
    """The best priority and the latest deadline: the batch is wanted while any item is."""
    latest = max(inf if each.deadline is None else each.deadline for each in urgencies)
    best = min(urgencies, key=lambda each: each.priority)
    return replace(best, deadline=None if latest == inf else latest)
