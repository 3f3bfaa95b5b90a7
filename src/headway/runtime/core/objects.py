"""A client's side of objects: its refs, their values, and its part in reference counting.

An object starts out *private* if it is a small `put` or an actor's reply: only its owner knows of
it. It is *shared*, by exporting it to the coordinator, when its ref first leaves the process. The
coordinator counts one reference for each process that holds a shared object, owner or borrower.
"""

import pickle
import weakref
from collections.abc import Callable, Iterable
from itertools import count
from math import inf
from typing import Any, Protocol, cast

from headway.exceptions import ObjectLostError
from headway.runtime.backend import Arguments
from headway.runtime.loop import Loop
from headway.runtime.refs import ObjectRef
from headway.runtime.rpc.protocols import CoordinatorMessages
from headway.runtime.rpc.serialization import (
    INLINE_BYTES,
    PLAIN,
    Parts,
    SerializedError,
    SerializedObject,
    Value,
    ValuePickler,
    needs_counting,
    unpack,
)
from headway.runtime.session import current_backend


class Ref(ObjectRef):
    """A process has one `Ref` for each object, so Python's refcount says when to release it."""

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
        """Whether the coordinator counts a reference for this process."""
        self.expected = True
        """Whether the value will arrive without a `fetch_object`."""
        self.priority = priority
        """The work that produces the value is known to have this priority or a better one."""
        self.serialized_ref: Any = None
        """On Ray: the Ray ref or actor handle through which other processes reach the object."""
        self.callbacks: list[Callable[[], None]] | None = None

    def hex(self) -> str:
        return f"{self.id:024x}"

    def __eq__(self, other: object) -> bool:
        return type(other) is Ref and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> tuple[Any, ...]:
        """For user code that pickles a ref. Nobody counts that copy, so the object is pinned."""
        objects: ObjectTable = _client().objects
        return objects.store.reduce_out_of_band(objects.local_ref(self))

    def __deepcopy__(self, memo: object) -> "Ref":
        return self

    def _is_ready(self) -> bool:
        return self.value is not None

    def _loop(self) -> Loop:
        return current_backend().loop

    def _result(self) -> Any:
        return _client().get([self], None)[0] if self.value is None else unpack(self.value)

    def _when_ready(self, callback: Callable[[], None]) -> None:
        _client().when_ready(self, callback)


def _client() -> Any:
    return current_backend()


def restore(id: int) -> Ref:
    """Unpickles a ref, which makes this process a borrower."""
    return cast(Ref, _client().objects.borrow(id))


class ObjectStore(Protocol):
    """Holds the values that are more than one small pickle. Call it without the loop's lock."""

    def wrap(self, parts: Parts, refs: list[Ref], *, is_result: bool, is_message: bool) -> Value:
        """`refs` are those inside the value. A result belongs to its receiver, and must outlive
        this process. A message is part of a routed or control call, and is read only once, so it
        need not be stored."""

    def reduce_out_of_band(self, ref: Ref) -> tuple[Any, ...]:
        """`Ref.__reduce__`: the object must now last as long as the runtime."""


class _WeakRef(weakref.ref[Ref]):
    """Keeps the id of a ref, to release once that has been collected."""

    __slots__ = ("id",)
    id: int


class ObjectTable:
    """This process's refs. Methods that do not take the loop's lock need it held."""

    def __init__(
        self,
        loop: Loop,
        coordinator: CoordinatorMessages,
        store: ObjectStore,
        address: str,
        first_id: int,
    ) -> None:
        self.address = address
        self.store = store
        self.settled = 0
        """Counts the values that have arrived."""
        self.failures = 0
        """Counts those that are errors."""
        self.loop = loop
        self.coordinator = coordinator
        self._refs: dict[int, _WeakRef] = {}  # the shared ones
        loop.when_dropped = self._release
        self._awaited: dict[int, Ref] = {}  # kept alive for their callbacks
        self.new_id = count(first_id + 1).__next__

    def new(self, priority: float = -inf, *, shared: bool, id: int | None = None) -> Ref:
        ref = Ref(self, id or self.new_id(), priority, shared)
        if shared:
            self._track(ref, self.loop.dropped.append)
        return ref

    def put(self, value: Value) -> Ref:
        """A small value stays private until another process needs it."""
        ref = self.new(shared=False)
        ref.value = value
        if needs_counting(value):
            self.share(ref)
        return ref

    def find(self, id: int) -> Ref | None:
        """Finds only shared refs."""
        return self._refs[id]() if id in self._refs else None

    def borrow(self, id: int) -> Ref:
        with self.loop:
            ref = self.find(id)
            if ref is None:
                ref = self.new(inf, shared=True, id=id)
                ref.expected = False
                self._track(ref, self._release_soon)
                self.coordinator.add_ref(id)
            return ref

    def local_ref(self, ref: Any) -> Ref:
        """This table's ref for `ref`, which may come from before a fork or an older runtime."""
        if ref.table is self:
            return ref  # type: ignore[no-any-return]
        if ref.shared or ref.value is None or ref.table.address != self.address:
            return self.borrow(ref.id)
        with self.loop:
            return self.put(ref.value)

    def share(self, ref: Ref) -> None:
        """Exports a private object, so that other processes can borrow it."""
        if not ref.shared:
            self.adopt(ref)
            self.coordinator.export_object(ref.id, ref.value)

    def adopt(self, ref: Ref) -> None:
        """Records that the coordinator now counts a reference to an object that was private."""
        ref.shared = True
        self._track(ref, self._release_soon)

    def fetch(self, refs: Iterable[Ref]) -> None:
        for ref in refs:
            if not ref.expected and ref.value is None:
                ref.expected = True
                self.coordinator.fetch_object(ref.id)

    def when_ready(self, ref: Ref, callback: Callable[[], None]) -> None:
        if ref.value is not None:
            self.loop.soon(callback)
            return
        self.fetch([ref])
        self._awaited[ref.id] = ref
        ref.callbacks = ref.callbacks or []
        ref.callbacks.append(callback)

    def settle(self, ref: Ref, value: Value) -> None:
        """Gives a ref its value, unless it has one, and wakes whatever waits for it."""
        if ref.value is None:
            ref.value = value
            self.settled += 1
            if type(value) is SerializedError:
                self.failures += 1
            elif type(value) is SerializedObject and ref.shared:
                self._track(ref, self._release_soon)
            self.loop.notify()
            if ref.callbacks:
                callbacks, ref.callbacks = ref.callbacks, None
                del self._awaited[ref.id]
                for callback in callbacks:
                    callback()

    def fail_all(self, error: SerializedError) -> None:
        for id in list(self._refs):
            self.on_object_ready(id, error)

    def on_object_ready(self, id: int, value: Value | None) -> None:
        if ref := self.find(id):
            self.settle(ref, _LOST if value is None else value)

    def pack(
        self, value: object, what: str, *, is_result: bool = False, is_message: bool = False
    ) -> Value:
        """Serializes a value, which an error calls `what`. The flags are `ObjectStore.wrap`'s.
        Call it without the lock, and keep `value` alive until the result has been sent."""
        if type(value) in PLAIN and len(data := pickle.dumps(value)) <= INLINE_BYTES:
            return data
        try:
            pickler = ValuePickler(self._reduce_ref)
            if isinstance(parts := pickler.split(value), bytes):
                return parts
            return self.store.wrap(parts, pickler.refs, is_result=is_result, is_message=is_message)
        except (pickle.PicklingError, RuntimeError, TypeError) as error:
            raise TypeError(
                f"{what} cannot be pickled: {error}. Make such things as locks, open files and "
                "connections inside the task or actor that uses them"
            ) from error

    def pack_arguments(
        self, arguments: Arguments, name: str, is_message: bool = False
    ) -> tuple[Value, list[Ref]]:
        """Returns the packed arguments, with a gap for each top-level ref, and those refs."""
        args, kwargs = arguments
        flat = [*args, *kwargs.values()]
        gaps: list[int] = []
        inputs: list[Ref] = []
        plain = PLAIN.issuperset(map(type, flat))
        if not plain:
            for index, value in enumerate(flat):
                if type(value) is Ref:
                    gaps.append(index)
                    inputs.append(self.local_ref(value))
                    flat[index] = None
            plain = PLAIN.issuperset(map(type, flat))
        call = flat, tuple(kwargs), gaps
        if plain and len(data := pickle.dumps(call)) <= INLINE_BYTES:
            return data, inputs
        return self.pack(call, f"the arguments of {name}", is_message=is_message), inputs

    def _track(self, ref: Ref, when_dropped: Callable[[_WeakRef], None]) -> None:
        """Most refs get a callback written in C, because Python code there would swallow Ctrl-C."""
        weak = self._refs[ref.id] = _WeakRef(ref, when_dropped)
        weak.id = ref.id

    def _release_soon(self, weak: _WeakRef) -> None:
        """For an object too costly to keep until the next message. A finaliser takes no lock."""
        if not self.loop.closed:
            self.loop.dropped.append(weak)
            self.loop.waker.wake()

    def _release(self, dropped: list[_WeakRef]) -> None:
        for weak in dropped:
            if self._refs.get(weak.id) is weak:  # else the object has been borrowed again
                del self._refs[weak.id]
        self.coordinator.remove_refs([weak.id for weak in dropped])

    def _reduce_ref(self, ref: Ref) -> tuple[Ref, Any]:
        with self.loop:
            self.share(ref := self.local_ref(ref))
        return ref, (restore, (ref.id,))


_LOST = SerializedError.of(
    ObjectLostError("the object has been freed, or belongs to a runtime that has been shut down")
)


def unpack_arguments(packed: Value, inputs: list[Value]) -> Arguments:
    flat, names, gaps = unpack(packed)
    if gaps:
        for index, value in zip(gaps, inputs, strict=True):
            flat[index] = unpack(value)
    if not names:
        return flat, {}
    return flat[: -len(names)], dict(zip(names, flat[-len(names) :], strict=True))
