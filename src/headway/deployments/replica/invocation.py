"""Makes any of a deployment's methods something that its replica's event loop can run."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from contextvars import Context, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any

from headway.runtime.core import local_pools
from headway.runtime.core.batch_pool import batch_function
from headway.runtime.core.signatures import is_generator

if TYPE_CHECKING:
    from headway.deployments.replica.user_turns import UserTurns

_END = object()


class Invoker:
    """Runs sync code on threads, as Ray Serve does. The replica's slots limit their number."""

    def __init__(self, turns: "UserTurns | None") -> None:
        self._turns = turns
        self._threads = ThreadPoolExecutor(10_000, thread_name_prefix="headway-call")

    def unary(self, method: Any) -> Callable[..., Awaitable[Any]]:
        if is_generator(method):
            raise TypeError(
                f"{method.__name__} is a generator: call it with handle.options(stream=True)"
            )
        if not (pool := batch_function(method)):
            return self.direct(method)
        owner = (method.__self__,) if inspect.ismethod(method) else ()
        return lambda *args, **kwargs: local_pools.submit(pool, owner, args, kwargs)

    def for_batches(self, function: Any) -> Callable[..., Any]:
        """Adapts the function that takes a whole batch."""
        return self.streaming(function) if is_generator(function) else self.direct(function)

    def direct(self, function: Any) -> Callable[..., Coroutine[Any, Any, Any]]:
        """Like `unary`, but never batches."""
        if not inspect.iscoroutinefunction(function):
            return lambda *args, **kwargs: self._call_sync(partial(function, *args, **kwargs))
        if self._turns:
            return lambda *args, **kwargs: self._await(function(*args, **kwargs))
        return function  # type: ignore[no-any-return]

    def streaming(self, method: Any) -> Callable[..., AsyncIterator[Any]]:
        if inspect.isasyncgenfunction(method) and not self._turns:
            return method  # type: ignore[no-any-return]
        return partial(self._stream, method)

    async def _stream(self, method: Any, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        if is_generator(method):
            items = method(*args, **kwargs)
        else:
            items = await self.unary(method)(*args, **kwargs)
        if inspect.isasyncgen(items):
            async with aclosing(items):
                while (item := await self._await(anext(items, _END))) is not _END:
                    yield item
        elif isinstance(items, AsyncIterator):  # such as another deployment's stream
            async for item in items:
                yield item
        elif inspect.isgenerator(items):
            context, step = copy_context(), partial(next, items, _END)
            try:
                while (item := await self._on_thread(step, context)) is not _END:
                    yield item
            finally:
                context.run(items.close)
        else:
            raise TypeError(
                f"{method.__name__} gave a {type(items).__name__}, not a generator: call it "
                "without stream=True"
            )

    async def _await(self, work: Any) -> Any:
        return await (self._turns.drive(work) if self._turns else work)

    async def _call_sync(self, call: Callable[[], Any]) -> Any:
        result = await self._on_thread(call, copy_context())
        return await self._await(result) if inspect.iscoroutine(result) else result

    async def _on_thread(self, call: Callable[[], Any], context: Context) -> Any:
        events = asyncio.get_running_loop()
        done, outcome = asyncio.Event(), list[tuple[Any, BaseException | None]]()

        def run() -> None:
            try:
                outcome.append((self._turns.run(call) if self._turns else call(), None))
            except BaseException as error:
                outcome.append((None, error))
            events.call_soon_threadsafe(done.set)

        self._threads.submit(context.run, run)
        try:
            await done.wait()
        finally:
            while not outcome:  # a thread cannot be stopped, so a cancelled call keeps its slot
                with suppress(asyncio.CancelledError):
                    await done.wait()
        result, error = outcome.pop()
        if error:
            raise error
        return result
