"""Values in Ray's care, and the serialized_refs that let refs travel inside them."""

import pickle
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import ray

from headway.runtime.core.objects import Ref
from headway.runtime.ray.errors import as_value, translated
from headway.runtime.ray.promises import find_board
from headway.runtime.rpc.links import Message
from headway.runtime.rpc.serialization import INLINE_BYTES, BackendObject, Parts, Value
from headway.runtime.session import current_backend


@dataclass(frozen=True, slots=True)
class Bundle(BackendObject):
    """Ray's serialiser sees the Ray refs and handles in it, and so keeps them alive."""

    content: Any
    """Its parts, or Ray's ref to a list of them."""
    writable: tuple[bool, ...]
    serialized_refs: tuple[tuple[int, Any], ...]
    """For each ref inside: its value, or Ray's ref to a promise of it, or Ray's actor handle."""
    index: int | None = None
    """Which of several lists of parts is its own, if Ray's object holds a task's results."""

    @property
    def is_stored(self) -> bool:
        return not isinstance(self.content, list)

    @property
    def is_large(self) -> bool:
        return self.is_stored or sum(map(len, self.content)) > INLINE_BYTES

    def unpack(self) -> Any:
        try:
            content = _read(self.content) if self.is_stored else self.content
        except ray.exceptions.RayError as error:
            raise translated(error) from None
        parts = content if self.index is None else content[self.index]
        data, *buffers = (
            bytearray(part) if writable else memoryview(part).toreadonly()
            for part, writable in zip(parts, self.writable, strict=True)
        )
        refs = [
            admit(*each) for each in self.serialized_refs
        ]  # held while the pickle looks them up
        value = pickle.loads(data, buffers=buffers)
        del refs
        return value


def _read(stored: Any) -> Any:
    """Ray warns of a blocking `get` on any thread of an async actor, though ours has its own."""
    client: Any = current_backend()
    return stored.future().result() if client.hosts_actor else ray.get(stored)


def admit(id: int, serialized_ref: Any) -> Ref:
    objects = current_backend().objects  # type: ignore[attr-defined]
    with current_backend().loop:
        ref: Ref = objects.borrow(id)
        if isinstance(serialized_ref, Value):
            if not ref.expected:
                objects.settle(ref, serialized_ref)
        elif ref.serialized_ref is None:
            ref.serialized_ref = serialized_ref
    return ref


def _admit_stray(address: str, id: int, pickled: bytes) -> Ref:
    current_backend(address)  # a process that has no runtime joins the ref's
    return admit(id, pickle.loads(pickled))


class RayStore:
    """Implements `Store`."""

    client: Any

    def __init__(self) -> None:
        self.promised: set[int] = set()
        """The objects that this process has yet to give the board."""

    @cached_property
    def board(self) -> Any:
        return find_board()

    def wrap(self, parts: Parts, refs: list[Ref], *, is_result: bool, is_message: bool) -> Value:
        views, writable = zip(*parts, strict=True)
        serialized_refs = tuple((ref.id, self.serialized_ref(ref)) for ref in dict.fromkeys(refs))
        if sum(map(len, views)) <= INLINE_BYTES:
            return Bundle(list(map(bytes, views)), writable, serialized_refs)
        # As arrays, which Ray reads without a copy. A result is stored as Ray's own return value.
        arrays = [np.frombuffer(view, np.uint8) for view in views]
        try:
            content = [array.copy() for array in arrays] if is_result else ray.put(arrays)
        except ray.exceptions.RayError as error:
            raise translated(error) from None
        return Bundle(content, writable, serialized_refs)

    def reduce_out_of_band(self, ref: Ref) -> tuple[Any, ...]:
        pickled = ray.cloudpickle.dumps(self.serialized_ref(ref))  # type: ignore[no-untyped-call]
        return _admit_stray, (self.client.address, ref.id, pickled)

    def serialized_ref(self, ref: Ref) -> Any:
        with self.client.loop:
            if ref.value is not None:
                return ref.value
            if ref.serialized_ref is None:
                self.client.objects.share(ref)
                ref.serialized_ref = self.board.promise.remote(ref.id)
                self.promised.add(ref.id)
                self.client.objects.when_ready(ref, lambda: self._keep(ref))
                self._listen(ref.id)
            return ref.serialized_ref

    def fetch(self, ref: Ref) -> None:
        """Of a borrowed ref."""

        def arrived(value: Value, error: BaseException | None) -> None:
            self.client.objects.settle(ref, as_value(error) if error else value)

        self.client.watcher.watch(ref.serialized_ref, arrived)

    def _keep(self, ref: Ref) -> None:
        self.promised.discard(ref.id)
        self.board.keep.remote(ref.id, ref.value)

    def _listen(self, id: int) -> None:
        def asked(request: Message | None, error: BaseException | None) -> None:
            if request:
                self.client.hub.send(request[0], *request[1])
                self._listen(id)

        self.client.watcher.watch(self.board.listen.remote(id), asked)
