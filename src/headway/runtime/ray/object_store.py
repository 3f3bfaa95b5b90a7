"""Headway's values and refs in Ray's object store.

A Headway ref travels as its id and its *serialized ref*: its value if it has one, Ray's handle if
it names an actor, and otherwise Ray's ref to a promise of the value.
"""

import asyncio
import io
import pickle
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar, cast

import ray
from ray.actor import ActorHandle

from headway.runtime.core.client import CoreClient
from headway.runtime.core.objects import Ref
from headway.runtime.ray import internals
from headway.runtime.ray.messages import CancelRequest, DonateRequest, TaskResult
from headway.runtime.ray.remote_calls import (
    RefWatcher,
    call_actor,
    error_value,
    system_actor,
    translate_error,
)
from headway.runtime.rpc.serialization import (
    ALIGNMENT,
    INLINE_BYTES,
    BackendObject,
    Parts,
    Value,
    aligned_copy,
)
from headway.runtime.session import current_backend

M = TypeVar("M")
SerializedRef = Value | ray.ObjectRef[Value] | ActorHandle[Any]
OwnerRequest = DonateRequest | CancelRequest

EARLY_SECONDS = 60
"""How long the `PromiseActor` keeps requests for a promise that has not been made."""


@dataclass(frozen=True, slots=True)
class RayObject(BackendObject):
    """A value with buffers or refs. Ray's serializer sees the Ray refs and actor handles in it, and
    so keeps them alive."""

    content: Any
    """The list of the value's parts, or Ray's ref to that list."""
    writable: tuple[bool, ...]
    serialized_refs: tuple[tuple[int, SerializedRef], ...]
    """The refs inside the value, each with its id."""
    index: int | None = None
    """Which list of parts is this value's, if `content` refers to all of a task's large results."""

    @property
    def is_stored(self) -> bool:
        return not isinstance(self.content, list)

    @property
    def is_large(self) -> bool:
        return self.is_stored or sum(map(len, self.content)) > INLINE_BYTES

    def unpack(self) -> Any:
        content = self.content
        try:
            if self.is_stored:
                content = ray.get(content)
        except ray.exceptions.RayError as error:
            raise translate_error(error) from None
        parts = content if self.index is None else content[self.index]
        data, buffers = parts[0], list(map(_as_buffer, parts[1:], self.writable[1:]))
        # The pickle looks the refs up by id, so they must live until it has been loaded.
        refs = [deserialize_ref(*each) for each in self.serialized_refs]
        value = pickle.loads(data, buffers=buffers)
        del refs
        return value


def _as_buffer(part: Any, writable: bool) -> memoryview:
    """Ray aligns only the large arrays in its store, and those it shares read-only."""
    view = memoryview(part)
    if writable or type(part) is bytes or part.ctypes.data % ALIGNMENT:
        view = aligned_copy(view)
    return view if writable else view.toreadonly()


def deserialize_ref(id: int, serialized_ref: SerializedRef) -> Ref:
    client = cast(CoreClient, current_backend())
    with client.loop:
        ref = client.objects.borrow(id)
        if isinstance(serialized_ref, Value):
            if not ref.expected:
                client.objects.settle(ref, serialized_ref)
        elif ref.serialized_ref is None:
            ref.serialized_ref = serialized_ref
    return ref


def _load_out_of_band(address: str, id: int, pickled: bytes) -> Ref:
    current_backend(address)  # a process that has no runtime joins the ref's
    return deserialize_ref(id, pickle.loads(pickled))


class RayObjectStore:
    """Implements `ObjectStore`, and is this process's side of the `PromiseActor`."""

    def __init__(self, client: CoreClient, watcher: RefWatcher) -> None:
        self.promised: set[int] = set()
        """The objects that this process has promised and not yet resolved."""
        self._client = client
        self._watcher = watcher

    @cached_property
    def promise_actor(self) -> "ActorHandle[PromiseActor]":
        return system_actor(PromiseActor, "promises")

    def wrap(self, parts: Parts, refs: list[Ref], *, is_result: bool, is_message: bool) -> Value:
        views, writable = zip(*parts, strict=True)
        serialized_refs = tuple((ref.id, self._serialize(ref)) for ref in dict.fromkeys(refs))
        if sum(map(len, views)) <= INLINE_BYTES:
            return RayObject(list(map(bytes, views)), writable, serialized_refs)
        import numpy as np  # not sooner: it fixes its threads before Ray sets OMP_NUM_THREADS

        # Ray reads arrays without a copy. A result is stored as the Ray call's own return value.
        arrays = [np.frombuffer(view, np.uint8) for view in views]
        try:
            content = [array.copy() for array in arrays] if is_result else ray.put(arrays)
        except ray.exceptions.RayError as error:
            raise translate_error(error) from None
        return RayObject(content, writable, serialized_refs)

    def reduce_out_of_band(self, ref: Ref) -> tuple[Any, ...]:
        pickled = internals.pickle_out_of_band(self._serialize(ref))
        return _load_out_of_band, (self._client.address, ref.id, pickled)

    def fetch(self, ref: Ref) -> None:
        """Settles a borrowed ref when its promise is resolved."""

        def arrived(result: Value | BaseException) -> None:
            value = error_value(result) if isinstance(result, BaseException) else result
            self._client.objects.settle(ref, value)

        self._watcher.watch(ref.serialized_ref, arrived)

    def ask_owner(self, id: int, request: OwnerRequest) -> None:
        """Does nothing unless the ref is a promise that is still pending."""
        ref = self._client.objects.find(id)
        if ref and ref.value is None and ref.serialized_ref is not None:
            call_actor(self.promise_actor, PromiseActor.ask_owner, id, request)

    def _serialize(self, ref: Ref) -> SerializedRef:
        with self._client.loop:
            if ref.value is not None:
                return ref.value
            if ref.serialized_ref is None:
                self._client.objects.share(ref)
                ref.serialized_ref = call_actor(self.promise_actor, PromiseActor.promise, ref.id)
                self.promised.add(ref.id)
                self._client.objects.when_ready(ref, partial(self._resolve, ref))
                self._serve_borrowers(ref.id)
            return cast(SerializedRef, ref.serialized_ref)

    def _resolve(self, ref: Ref) -> None:
        assert ref.value is not None
        self.promised.discard(ref.id)
        call_actor(self.promise_actor, PromiseActor.resolve, ref.id, ref.value)

    def _serve_borrowers(self, id: int) -> None:
        def asked(request: OwnerRequest | BaseException | None) -> None:
            if isinstance(request, DonateRequest):
                self._client.coordinator.donate([id], request.priority)
            elif isinstance(request, CancelRequest):
                self._client.coordinator.cancel(id, request.force, request.recursive)
            else:
                return
            self._serve_borrowers(id)

        self._watcher.watch(call_actor(self.promise_actor, PromiseActor.next_request, id), asked)


class PromiseActor:
    """Makes Ray refs for values that Ray does not know of yet, such as a held task's results.

    The ref is the result of a call to `promise`. The caller owns that ref, so Ray tells borrowers
    if the caller dies. The actor also carries the borrowers' requests back to the owner.
    """

    def __init__(self) -> None:
        self._values = defaultdict[int, asyncio.Future[Any]](asyncio.Future)
        self._requests: dict[int, asyncio.Queue[OwnerRequest | None]] = {}

    async def promise(self, id: int) -> Value:
        return cast(Value, await self._wait(id))

    async def resolve(self, id: int, value: object) -> None:
        self._set(id, value)

    async def partial_results(self, batch_id: int) -> list[TaskResult] | None:
        """What a `TaskBatch`'s worker finished before it cut the batch. None if it was not cut."""
        return cast(list[TaskResult] | None, await self._wait(batch_id))

    async def post_partial_results(self, batch_id: int, results: list[TaskResult] | None) -> None:
        self._set(batch_id, results)

    async def ask_owner(self, id: int, request: OwnerRequest) -> None:
        self._requests_for(id).put_nowait(request)

    async def next_request(self, id: int) -> OwnerRequest | None:
        """For the owner. Returns None once the promise has been resolved."""
        return await self._requests_for(id).get()

    async def _wait(self, id: int) -> object:
        requests = self._requests.setdefault(id, asyncio.Queue())
        try:
            return await self._values[id]
        finally:
            del self._values[id], self._requests[id]
            requests.put_nowait(None)

    def _set(self, id: int, value: object) -> None:
        if not self._values[id].done():
            self._values[id].set_result(value)

    def _requests_for(self, id: int) -> asyncio.Queue[OwnerRequest | None]:
        if id not in self._requests:  # the call is too late, or has overtaken `promise`
            self._requests[id] = asyncio.Queue()
            asyncio.get_running_loop().call_later(EARLY_SECONDS, self._forget_unpromised, id)
        return self._requests[id]

    def _forget_unpromised(self, id: int) -> None:
        if id not in self._values and (requests := self._requests.pop(id, None)):
            requests.put_nowait(None)


def encode(message: M) -> bytes | M:
    """Pickles a message, since Ray passes bytes several times faster than any other object.

    A message is left as it is if it has refs for Ray to count, or large arrays for Ray to share.
    """
    file = io.BytesIO()
    try:
        _MessagePickler(file, pickle.HIGHEST_PROTOCOL).dump(message)
    except _NeedsRaySerializer:
        return message
    return file.getvalue()


def decode(encoded: bytes | M) -> M:
    message: M = pickle.loads(encoded) if isinstance(encoded, bytes) else encoded
    return message


class _NeedsRaySerializer(Exception):
    pass


class _MessagePickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is RayObject and (obj.serialized_refs or obj.is_large):
            raise _NeedsRaySerializer
        return NotImplemented
