"""A client's side of objects: its refs, their values, and what it tells the hub about them."""

import pickle
from collections.abc import Callable, Iterable
from itertools import count
from math import inf
from typing import Any
from weakref import WeakValueDictionary

from headway.exceptions import ObjectLostError, RayError
from headway.runtime.backend import Arguments
from headway.runtime.embedded import values
from headway.runtime.embedded.loop import Loop
from headway.runtime.embedded.values import Error, Pickler, Value
from headway.runtime.embedded.wire import Link
from headway.runtime.refs import ObjectRef
from headway.runtime.session import current_backend


class Ref(ObjectRef):
    """A process has one of these for each object, so Python's own count decides when it goes."""

    __slots__ = (
        "__weakref__",
        "callbacks",
        "expected",
        "id",
        "priority",
        "shared",
        "table",
        "value",
    )

    def __init__(self, table: "ObjectTable", id: int, priority: float, *, shared: bool) -> None:
        self.table = table
        self.id = id
        self.value: Value | None = None
        self.shared = shared
        """Whether the hub counts this process as a holder. An actor's reply starts out private."""
        self.expected = True
        """Whether the value will come without being asked for."""
        self.priority = priority
        """The work that makes it is known to have this priority or a better one."""
        self.callbacks: list[Callable[[], None]] | None = None

    def hex(self) -> str:
        return f"{self.id:024x}"

    def __eq__(self, other: object) -> bool:
        return type(other) is Ref and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __reduce__(self) -> tuple[Any, ...]:
        """Outside the runtime's own pickling nobody counts the copy, so the object is kept."""
        _client().objects.keep_for_ever(self)
        return _restore_stray, (self.id, self.table.address)

    def __deepcopy__(self, memo: object) -> "Ref":
        return self

    def __del__(self) -> None:
        if self.shared:
            self.table.dropped(self)

    def _result(self) -> Any:
        return _client().get([self], None)[0] if self.value is None else values.unpack(self.value)

    def _when_ready(self, callback: Callable[[], None]) -> None:
        _client().when_ready(self, callback)


def _client(address: str | None = None) -> Any:
    return current_backend(address)


def _restore(id: int) -> Ref:
    return _client().objects.borrow(id)  # type: ignore[no-any-return]


def _restore_stray(id: int, address: str) -> Ref:
    _client(address)  # a process that has no runtime joins the ref's
    return _restore(id)


class Slot:
    """Stands among a call's arguments for the value of one of its inputs."""

    def __init__(self, index: int) -> None:
        self.index = index


class ObjectTable:
    """Methods that do not take the loop's lock need it held."""

    def __init__(self, loop: Loop, hub: Link, address: str, first_id: int) -> None:
        self.address = address
        self.settled = 0
        """Counts the values that have come."""
        self._loop = loop
        self._hub = hub
        self._refs = WeakValueDictionary[int, Ref]()
        self._awaited: dict[int, Ref] = {}  # kept alive for their callbacks
        self._next_id = first_id
        self._files = (f"{address.rpartition('/')[0]}/{first_id:x}-" + "{}").format
        self._file_numbers = count()

    def new_id(self) -> int:
        self._next_id += 1
        return self._next_id

    def new(self, priority: float = -inf, *, shared: bool, id: int | None = None) -> Ref:
        ref = Ref(self, id or self.new_id(), priority, shared=shared)
        self._refs[ref.id] = ref
        return ref

    def put(self, value: Value) -> Ref:
        ref = self.new(shared=True)
        ref.value = value
        self._hub.send("put", ref.id, value)
        return ref

    def borrow(self, id: int) -> Ref:
        with self._loop:
            ref = self._refs.get(id)
            if ref is None:
                ref = self.new(inf, shared=True, id=id)
                ref.expected = False
                self._hub.send("hold", id)
            return ref

    def own(self, ref: Any) -> Ref:
        """This table's ref for one that may have come through a fork, or from an older runtime."""
        return ref if ref.table is self else self.borrow(ref.id)

    def share(self, ref: Ref) -> None:
        """Hands an actor's reply to the hub, so that others can read it."""
        if not ref.shared:
            ref.shared = True
            self._hub.send("export", ref.id, ref.value)

    def keep_for_ever(self, ref: Ref) -> None:
        with self._loop:
            self.share(self.own(ref))
            self._hub.send("keep", ref.id)

    def dropped(self, ref: Ref) -> None:
        """Runs in a finaliser, so it takes no lock. Small values can wait for the next message."""
        if not self._loop.closed:
            self._loop.soon(self._hub.send, "release", ref.id)
            if not ref.expected or values.needs_owner(ref.value):
                self._loop.bell.ring()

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
            self._loop.notify()
            if ref.callbacks:
                callbacks, ref.callbacks = ref.callbacks, None
                del self._awaited[ref.id]
                for callback in callbacks:
                    callback()

    def fail_all(self, error: RayError) -> None:
        for ref in list(self._refs.values()):
            self.settle(ref, Error.of(error))

    def on_object(self, id: int, value: Value | None) -> None:
        if ref := self._refs.get(id):
            lost = value is None
            self.settle(ref, Error.of(ObjectLostError(_LOST)) if lost else value)  # type: ignore[arg-type]

    def pack(self, value: object) -> Value:
        """Call it without the lock, and keep `value` alive until the result has been sent."""
        if values.is_plain(value) and len(data := pickle.dumps(value)) <= values.INLINE_BYTES:
            return data
        return Pickler(self._reduce_ref).pack(value, lambda: self._files(next(self._file_numbers)))

    def pack_arguments(self, arguments: Arguments, name: str) -> tuple[Value, list[Ref]]:
        """Returns the arguments with a slot for each that is a ref, and those refs."""
        inputs: list[Ref] = []

        def slotted(value: Any) -> Any:
            if type(value) is not Ref:
                return value
            inputs.append(self.own(value))
            return Slot(len(inputs) - 1)

        args, kwargs = arguments
        if not kwargs and all(map(values.is_plain, args)):
            data = pickle.dumps((args, kwargs))
            if len(data) <= values.INLINE_BYTES:
                return data, inputs
        slots = [slotted(value) for value in args], {k: slotted(v) for k, v in kwargs.items()}
        return self.pack_or_explain(slots, f"the arguments of {name}"), inputs

    def pack_or_explain(self, value: object, what: str) -> Value:
        try:
            return self.pack(value)
        except (pickle.PicklingError, TypeError) as error:
            raise TypeError(
                f"{what} cannot be pickled: {error}. Make such things as locks, open files and "
                "connections inside the task or actor that uses them"
            ) from error

    def _reduce_ref(self, ref: Ref) -> tuple[int, Any]:
        with self._loop:
            self.share(self.own(ref))
        return ref.id, (_restore, (ref.id,))


_LOST = "the object has been freed, or belongs to a runtime that has been shut down"


def unpack_arguments(packed: Value, inputs: list[Value]) -> Arguments:
    args, kwargs = values.unpack(packed)
    if not inputs:
        return Arguments(args, kwargs)

    def filled(value: Any) -> Any:
        return values.unpack(inputs[value.index]) if type(value) is Slot else value

    return Arguments([filled(value) for value in args], {k: filled(v) for k, v in kwargs.items()})
