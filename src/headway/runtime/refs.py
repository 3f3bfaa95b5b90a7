"""Futures for values that live elsewhere. Each backend has its own subclasses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from concurrent.futures import Future


class ObjectRef(ABC):
    """A value that exists or will. It is freed with its last ref, and dropping one cancels nothing.

    Pass it to `headway.get` or to another task, or await it.
    """

    __slots__ = ()

    @abstractmethod
    def hex(self) -> str: ...

    @abstractmethod
    def _result(self) -> Any:
        """The value of a ref that is ready, or raises its error."""

    @abstractmethod
    def _when_ready(self, callback: Callable[[], None]) -> None:
        """`callback` runs once, on any thread, and must not block."""

    def future(self) -> "Future[Any]":
        from concurrent.futures import Future

        future = Future[Any]()
        future.set_running_or_notify_cancel()

        def settle() -> None:
            try:
                future.set_result(self._result())
            except Exception as error:
                future.set_exception(error)

        self._when_ready(settle)
        return future

    def __await__(self) -> Generator[Any, None, Any]:
        yield from _until(self._when_ready).__await__()
        return self._result()

    def __repr__(self) -> str:
        return f"ObjectRef({self.hex()})"


class ObjectRefGenerator(ABC):
    """Yields a ref for each value as a remote generator makes it. If that raises, the last ref
    holds the error."""

    @abstractmethod
    def __next__(self) -> ObjectRef: ...

    @abstractmethod
    def completed(self) -> ObjectRef:
        """A ref that is ready once the generator has ended."""

    @abstractmethod
    def _when_next(self, callback: Callable[[], None]) -> None:
        """`callback` runs once `__next__` would not block."""

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ObjectRef:
        await _until(self._when_next)
        try:
            return next(self)
        except StopIteration:
            raise StopAsyncIteration from None


async def _until(subscribe: Callable[[Callable[[], None]], None]) -> None:
    import asyncio  # slow to import, and whoever awaits has it already

    loop, event = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(event.set)

    subscribe(wake)
    await event.wait()
