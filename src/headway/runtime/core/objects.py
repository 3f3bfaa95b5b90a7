"""A client's side of objects: its refs, their values, and what it tells the hub about them."""

import pickle
import weakref
from collections.abc import Callable, Iterable
from itertools import count
from math import inf
from typing import Any, Protocol

from headway.exceptions import ObjectLostError
from headway.runtime.backend import Arguments
from headway.runtime.loop import Loop
from headway.runtime.refs import ObjectRef
from headway.runtime.rpc import serialization
from headway.runtime.rpc.links import MessageLink
from headway.runtime.rpc.serialization import (
    Parts,
    Pickler,
    SerializedError,
    SerializedObject,
    Value,
)
from headway.runtime.session import current_backend


class Ref(ObjectRef):
    """A process has one of these for each object, so Python's own count decides when it goes."""

    __slots__ = (
        "__weakref__",
        "callbacks",
        "expected",
        "id",
        "priority",
        "serialized_ref",
        "shared",
        "table",
        "value",
    )

    def __init__(self, table: "ObjectTable", id: int, priority: float, shared: bool) -> None:
        self.table = table
        self.id = id
        self.value: Value | None = None
        self.shared = shared
        """Whether the hub counts this process as a holder. An actor's reply starts out private."""
        self.expected = True
        """Whether the value will come without being asked for."""
        self.priority = priority
        """The work that makes it is known to have this priority or a better one."""
        self.serialized_ref: Any = None
        """On a cluster: what lets another process reach it while it has no value."""
        self.callbacks: list[Callable[[], None]] | None = None

    def hex(self) -> str:
        return f"{self.id:024x}"

    def __eq__(self, other: object) -> bool:
        return type(other) is Ref and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> tuple[Any, ...]:
        """Outside the runtime's own pickling nobody counts the copy, so the object is kept."""
        return _client().objects.store.reduce_out_of_band(_client().objects.own(self))  # type: ignore[no-any-return]

    def __deepcopy__(self, memo: object) -> "Ref":
        return self

    def _is_ready(self) -> bool:
        return self.value is not None

    def _loop(self) -> Loop:
        return current_backend().loop

    def _result(self) -> Any:
        return (
            _client().get([self], None)[0]
            if self.value is None
            else serialization.unpack(self.value)
        )

    def _when_ready(self, callback: Callable[[], None]) -> None:
        _client().when_ready(self, callback)


def _client() -> Any:
    return current_backend()


def restore(id: int) -> Ref:
    return _client().objects.borrow(id)  # type: ignore[no-any-return]


class ObjectStore(Protocol):
    """A backend's way with values that are more than one small pickle. Call it without the lock."""

    def wrap(self, parts: Parts, refs: list[Ref], *, is_result: bool, is_message: bool) -> Value:
        """A result belongs to whoever it is sent to, and must outlive this process.

        A message is part of a routed or control call. It is read once, so it need not be stored.
        """

    def reduce_out_of_band(self, ref: Ref) -> tuple[Any, ...]: ...


class _Tag(weakref.ref[Ref]):
    """Outlives a ref, to say which one it was."""

    __slots__ = ("id",)
    id: int


class ObjectTable:
    """Methods that do not take the loop's lock need it held."""

    def __init__(
        self, loop: Loop, hub: MessageLink, store: ObjectStore, address: str, first_id: int
    ) -> None:
        self.address = address
        self.store = store
        self.settled = 0
        """Counts the values that have come."""
        self._loop = loop
        self._hub = hub
        self._refs: dict[int, _Tag] = {}  # the shared ones
        loop.when_dropped = self._release
        self._awaited: dict[int, Ref] = {}  # kept alive for their callbacks
        self.new_id = count(first_id + 1).__next__

    def new(self, priority: float = -inf, *, shared: bool, id: int | None = None) -> Ref:
        ref = Ref(self, id or self.new_id(), priority, shared)
        if shared:
            self._tag(ref, self._loop.dropped.append)
        return ref

    def put(self, value: Value) -> Ref:
        """A small value stays private until somebody else needs it."""
        ref = self.new(shared=False)
        ref.value = value
        if serialization.needs_owner(value):
            self.share(ref)
        return ref

    def find(self, id: int) -> Ref | None:
        """Among the shared ones."""
        return self._refs[id]() if id in self._refs else None

    def borrow(self, id: int) -> Ref:
        with self._loop:
            ref = self.find(id)
            if ref is None:
                ref = self.new(inf, shared=True, id=id)
                ref.expected = False
                self._tag(ref, self._drop_now)
                self._hub.send("hold", id)
            return ref

    def own(self, ref: Any) -> Ref:
        """This table's ref for one that may have come through a fork, or from an older runtime."""
        if ref.table is self:
            return ref  # type: ignore[no-any-return]
        if ref.shared or ref.value is None or ref.table.address != self.address:
            return self.borrow(ref.id)
        with self._loop:
            return self.put(ref.value)

    def share(self, ref: Ref) -> None:
        """Hands a private object to the hub, so that others can read it."""
        if not ref.shared:
            self.adopt(ref)
            self._hub.send("export", ref.id, ref.value)

    def adopt(self, ref: Ref) -> None:
        """Notes that the hub now counts this process as a holder of what was private."""
        ref.shared = True
        self._tag(ref, self._drop_now)

    def fetch(self, refs: Iterable[Ref]) -> None:
        for ref in refs:
            if not ref.expected and ref.value is None:
                ref.expected = True
                self._hub.send("fetch", ref.id)

    def when_ready(self, ref: Ref, callback: Callable[[], None]) -> None:
        if ref.value is not None:
            self._loop.soon(callback)
            return
        self.fetch([ref])
        self._awaited[ref.id] = ref
        ref.callbacks = ref.callbacks or []
        ref.callbacks.append(callback)

    def settle(self, ref: Ref, value: Value) -> None:
        if ref.value is None:
            ref.value = value
            self.settled += 1
            if type(value) is SerializedObject and ref.shared:
                self._tag(ref, self._drop_now)
            self._loop.notify()
            if ref.callbacks:
                callbacks, ref.callbacks = ref.callbacks, None
                del self._awaited[ref.id]
                for callback in callbacks:
                    callback()

    def fail_all(self, error: SerializedError) -> None:
        for id in list(self._refs):
            self.on_object(id, error)

    def on_object(self, id: int, value: Value | None) -> None:
        if ref := self.find(id):
            self.settle(ref, _LOST if value is None else value)

    def pack(self, value: object, *, is_result: bool = False, is_message: bool = False) -> Value:
        """Call it without the lock, and keep `value` alive until the result has been sent."""
        if (
            type(value) in serialization.PLAIN
            and len(data := pickle.dumps(value)) <= serialization.INLINE_BYTES
        ):
            return data
        pickler = Pickler(self._reduce_ref)
        if isinstance(parts := pickler.split(value), bytes):
            return parts
        return self.store.wrap(parts, pickler.refs, is_result=is_result, is_message=is_message)

    def pack_arguments(
        self, arguments: Arguments, name: str, is_message: bool = False
    ) -> tuple[Value, list[Ref]]:
        """Returns the arguments with a gap for each that is a ref, and those refs."""
        args, kwargs = arguments
        flat = [*args, *kwargs.values()]
        gaps: list[int] = []
        inputs: list[Ref] = []
        plain = serialization.PLAIN.issuperset(map(type, flat))
        if not plain:
            for index, value in enumerate(flat):
                if type(value) is Ref:
                    gaps.append(index)
                    inputs.append(self.own(value))
                    flat[index] = None
            plain = serialization.PLAIN.issuperset(map(type, flat))
        call = flat, tuple(kwargs), gaps
        if plain and len(data := pickle.dumps(call)) <= serialization.INLINE_BYTES:
            return data, inputs
        return self.pack_or_explain(call, f"the arguments of {name}", is_message=is_message), inputs

    def pack_or_explain(
        self, value: object, what: str, *, is_result: bool = False, is_message: bool = False
    ) -> Value:
        try:
            return self.pack(value, is_result=is_result, is_message=is_message)
        except (pickle.PicklingError, RuntimeError, TypeError) as error:
            raise TypeError(
                f"{what} cannot be pickled: {error}. Make such things as locks, open files and "
                "connections inside the task or actor that uses them"
            ) from error

    def _tag(self, ref: Ref, when_dropped: Callable[[_Tag], None]) -> None:
        """Most refs get a callback that runs no Python, in which a Ctrl-C would be swallowed."""
        tag = self._refs[ref.id] = _Tag(ref, when_dropped)
        tag.id = ref.id

    def _drop_now(self, tag: _Tag) -> None:
        """For what is too costly to keep until the next message. It must take no lock."""
        if not self._loop.closed:
            self._loop.dropped.append(tag)
            self._loop.waker.wake()

    def _release(self, tags: list[_Tag]) -> None:
        for tag in tags:
            if self._refs.get(tag.id) is tag:  # else it has been borrowed again
                del self._refs[tag.id]
        self._hub.send("release", *[tag.id for tag in tags])

    def _reduce_ref(self, ref: Ref) -> tuple[Ref, Any]:
        with self._loop:
            self.share(ref := self.own(ref))
        return ref, (restore, (ref.id,))


_LOST = SerializedError.of(
    ObjectLostError("the object has been freed, or belongs to a runtime that has been shut down")
)


def unpack_arguments(packed: Value, inputs: list[Value]) -> Arguments:
    flat, names, gaps = serialization.unpack(packed)
    if gaps:
        for index, value in zip(gaps, inputs, strict=True):
            flat[index] = serialization.unpack(value)
    if not names:
        return flat, {}
    return flat[: -len(names)], dict(zip(names, flat[-len(names) :], strict=True))
