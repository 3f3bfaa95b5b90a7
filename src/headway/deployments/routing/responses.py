"""What a call to a deployment returns."""

import sys
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any, NoReturn, Self

from headway.deployments.routing.router import MODEL_TRIES
from headway.exceptions import ReplicaDiedError
from headway.runtime import api
from headway.runtime.refs import ObjectRef, ObjectRefGenerator


class DeploymentResponse:
    """Await it, call `result`, or pass it to another call, which then gets its value."""

    __slots__ = ("_others", "_ref")

    def __init__(self, ref: ObjectRef, others: Sequence[ObjectRef] = ()) -> None:
        """`others` are the calls that a graph made on the way."""
        self._ref = ref
        self._others = others

    def result(self, *, timeout_s: float | None = None) -> Any:
        """Blocks. After `timeout_s` it raises `TimeoutError`, and the call goes on."""
        return api.get(self._ref, timeout=timeout_s)

    def cancel(self) -> None:
        """Cancels the call, and those that it has made."""
        for ref in (self._ref, *self._others):
            api.cancel(ref)

    def __await__(self) -> Generator[Any, None, Any]:
        try:
            return (yield from self._ref.__await__())
        except sys.modules["asyncio"].CancelledError:
            self.cancel()
            raise

    async def _to_object_ref(self) -> ObjectRef:
        return self._ref

    def _to_object_ref_sync(self) -> ObjectRef:
        return self._ref

    def __reduce__(self) -> tuple[Any, ...]:
        return DeploymentResponse, (self._ref,)


class DeploymentResponseGenerator:
    """Yields what a streaming call does, to `for` or `async for`. Dropping it cancels the call."""

    def __init__(self, refs: ObjectRefGenerator) -> None:
        self._refs = refs

    def cancel(self) -> None:
        api.cancel(self._refs)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self._refs._is_ready():
            api.wait([self._refs])
        return next(self._refs)._result()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return (await anext(self._refs))._result()
        except sys.modules["asyncio"].CancelledError:
            self.cancel()
            raise

    def __reduce__(self) -> NoReturn:
        raise TypeError("a stream cannot be passed to another call; pass what it yields")


class ModelStream(DeploymentResponseGenerator):
    """Goes on from where it was if its replica dies.

    A model sends its chunks a step at a time, with a note from which any replica can take over.
    """

    def __init__(self, start: Callable[[list[Any]], ObjectRefGenerator]) -> None:
        self._start = start
        self._notes: list[Any] = []
        self._chunks = deque[Any]()
        self._deaths = 0  # since the last step
        super().__init__(start([]))

    async def next_step(self) -> list[Any]:
        """The chunks of one step, or none at the end."""
        while True:
            try:
                return self._took(*await super().__anext__())
            except StopAsyncIteration:
                return []
            except ReplicaDiedError as error:
                self._resume(error)

    def __next__(self) -> Any:
        while not self._chunks:
            try:
                self._chunks += self._took(*super().__next__())
            except ReplicaDiedError as error:
                self._resume(error)
        return self._chunks.popleft()

    async def __anext__(self) -> Any:
        if not self._chunks:
            self._chunks += await self.next_step()
        if not self._chunks:
            raise StopAsyncIteration
        return self._chunks.popleft()

    def _took(self, chunks: list[Any], note: Any) -> list[Any]:
        self._notes.append(note)
        self._deaths = 0
        return chunks

    def _resume(self, error: ReplicaDiedError) -> None:
        self._deaths += 1
        if self._deaths >= MODEL_TRIES:
            raise error
        self._refs = self._start(self._notes)
