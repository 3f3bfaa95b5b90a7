"""Futures for values that live elsewhere. `core/` implements them for both backends."""

import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from threading import Thread, get_ident
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Self

from headway.runtime.ids import TaskID
from headway.runtime.loop import Loop

if TYPE_CHECKING:
    import asyncio
    from concurrent.futures import Future


class ObjectRef(ABC):
    """A value that exists or will. It is freed with its last ref, and dropping one cancels nothing.

    Pass it to `headway.get` or to another task, or await it.
    """

    __slots__ = ()

    def __class_getitem__(cls, value_type: object) -> GenericAlias:
        """For annotations such as `ObjectRef[int]`."""
        return GenericAlias(cls, value_type)

    @abstractmethod
    def hex(self) -> str: ...

    @abstractmethod
    def _is_ready(self) -> bool: ...

    @abstractmethod
    def _loop(self) -> Loop:
        """The loop on which the value will arrive."""

    @abstractmethod
    def _result(self) -> Any:
        """The value of a ref that is ready, or raises its error."""

    @abstractmethod
    def _when_ready(self, callback: Callable[[], None]) -> None:
        """`callback` runs once, on any thread, under the loop's lock, and must not block."""

    def binary(self) -> bytes:
        return bytes.fromhex(self.hex())

    def is_nil(self) -> bool:
        return False

    def task_id(self) -> TaskID:
        """The id of the task or call, if this is its first result."""
        return TaskID(self.hex())

    def as_future(self) -> "asyncio.Future[Any]":
        """On this thread's event loop. Cancelling the future does not cancel the work."""
        import asyncio

        return asyncio.ensure_future(self)

    def future(self) -> "Future[Any]":
        from concurrent.futures import Future

        future = Future[Any]()
        future.set_running_or_notify_cancel()

        def settle() -> None:
            try:
                future.set_result(self._result())
            except Exception as error:
                future.set_exception(error)

        # The future's callbacks are user code, which must not run under the loop's lock.
        self._when_ready(Thread(target=settle, daemon=True).start)
        return future

    def __await__(self) -> Generator[Any, None, Any]:
        if not self._is_ready():
            yield from _as_future(self._when_ready, self._loop())
        return self._result()

    def __repr__(self) -> str:
        return f"ObjectRef({self.hex()})"


class ObjectRefGenerator(ABC):
    """Yields a ref for each value as a remote generator makes it. If that raises, the last ref
    holds the error."""

    def __class_getitem__(cls, value_type: object) -> GenericAlias:
        return GenericAlias(cls, value_type)

    @abstractmethod
    def __next__(self) -> ObjectRef: ...

    @abstractmethod
    def completed(self) -> ObjectRef:
        """A ref that is ready once the generator has ended."""

    @abstractmethod
    def next_ready(self) -> bool:
        """Whether `next` would return a ref without waiting."""

    def is_finished(self) -> bool:
        """Whether the generator has ended, and all its refs have been taken."""
        return self._is_ready() and not self.next_ready()

    @abstractmethod
    def _is_ready(self) -> bool:
        """Whether `__next__` would not block."""

    @abstractmethod
    def _when_next(self, callback: Callable[[], None]) -> None:
        """`callback` runs once `__next__` would not block."""

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ObjectRef:
        if not self._is_ready():
            await _as_future(self._when_next, self.completed()._loop())
        try:
            return next(self)
        except StopIteration:
            raise StopAsyncIteration from None


class DynamicObjectRefGenerator:
    """The value of work with `num_returns="dynamic"`: a ref for each value that it yielded. If it
    raised, the last ref holds the error. Iterating lets go of each ref, so it works only once."""

    def __init__(self, refs: Iterable[ObjectRef]) -> None:
        self._refs = deque(refs)

    def __len__(self) -> int:
        return len(self._refs)

    def __iter__(self) -> Iterator[ObjectRef]:
        while self._refs:
            yield self._refs.popleft()


def _as_future(
    subscribe: Callable[[Callable[[], None]], None], loop: Loop
) -> "asyncio.Future[None]":
    asyncio = sys.modules["asyncio"]  # slow to import, and an awaiting caller has imported it
    events, thread = asyncio.get_running_loop(), get_ident()
    future: asyncio.Future[None] = events.create_future()  # type: ignore[name-defined]

    def wake() -> None:
        if get_ident() != thread:
            with suppress(RuntimeError):  # the loop has closed
                events.call_soon_threadsafe(wake)
        elif not (future.done() or events.is_closed()):
            future.set_result(None)

    subscribe(wake)
    loop.attach_asyncio(events)
    return future  # type: ignore[no-any-return]
