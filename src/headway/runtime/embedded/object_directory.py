"""The coordinator's side of objects: their values, and reference counting."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from headway.exceptions import OwnerDiedError
from headway.runtime.rpc.protocols import CLIENT, ClientMessages
from headway.runtime.rpc.serialization import SerializedError, SerializedObject, Value, free


@dataclass(eq=False)
class Peer:
    """A driver or a worker that is connected to the coordinator."""

    id: int
    client: ClientMessages = field(init=False)
    ref_counts: dict[int, int] = field(default_factory=dict)
    """How many references the peer holds to each object. Its death releases them."""
    owned: set[int] = field(default_factory=set)
    """The objects that the peer exported and has yet to fulfil: the results of its actor calls."""
    alive: bool = True

    def connect(self, send: Callable[..., None]) -> None:
        self.client = CLIENT.stub(send)


@dataclass(slots=True)
class ObjectEntry:
    count: int = 0
    """The references of peers, of the tasks that need the object, and of values that contain it."""
    value: Value | None = None
    readers: tuple[Peer, ...] = ()
    """The peers to send the value to when it arrives."""
    owner: Peer | None = None
    """The peer that will supply the value, if that is the result of the peer's actor call."""


class ObjectDirectory:
    """Holds each shared object's value, and frees the object with its last reference.

    A borrower sends `add_ref` before it releases whatever it learnt the id from, and on the same
    link, so a count never touches zero while a ref exists.
    """

    def __init__(self, when_settled: Callable[[int, Value], None]) -> None:
        self.entries: dict[int, ObjectEntry] = {}
        self._when_settled = when_settled
        self.when_freed: Callable[[int], None] = lambda id: None
        """Called for an object that is freed with no value and no owner, as an actor's is."""

    def create(self, id: int, holder: Peer, *, notify: bool = False) -> None:
        """With `notify`, the holder is sent the value without asking for it."""
        if id in self.entries:
            self.add_ref(holder, id)
        else:
            self.entries[id] = ObjectEntry(1, None, (holder,) if notify else ())
            holder.ref_counts[id] = 1

    def settle(self, id: int, value: Value) -> None:
        entry = self.entries.get(id)
        if entry is None or entry.value is not None:
            free(value)
            return
        entry.value = value
        if type(value) is SerializedObject:
            self.pin(value.refs)
        if entry.owner:
            entry.owner.owned.discard(id)
        for reader in entry.readers:
            reader.client.object_ready(id, value)
        entry.readers, entry.owner = (), None
        self._when_settled(id, value)

    def has_value(self, id: int) -> bool:
        return id in self.entries and self.entries[id].value is not None

    def pin(self, ids: Iterable[int]) -> None:
        """Adds a reference that belongs to no peer."""
        for id in ids:
            if entry := self.entries.get(id):
                entry.count += 1

    def unpin(self, ids: Iterable[int]) -> None:
        stack = list(ids)
        while stack:
            entry = self.entries.get(id := stack.pop())
            if entry is None:
                continue
            entry.count -= 1
            if entry.count:
                continue
            del self.entries[id]
            if type(entry.value) is SerializedObject:
                free(entry.value)
                stack += entry.value.refs
            elif entry.owner:
                entry.owner.owned.discard(id)
            elif entry.value is None:
                self.when_freed(id)

    def peer_lost(self, peer: Peer) -> None:
        error = SerializedError.of(OwnerDiedError("the process that made this actor call has died"))
        for id in list(peer.owned):
            self.settle(id, error)
        self.unpin(id for id, count in peer.ref_counts.items() for _ in range(count))
        peer.ref_counts.clear()

    def put(self, peer: Peer, id: int, value: Value) -> None:
        self.create(id, peer)
        self.settle(id, value)

    def on_export_object(self, peer: Peer, id: int, value: Value | None) -> None:
        self.create(id, peer)
        if value is not None:
            self.settle(id, value)
        elif self.entries[id].value is None:
            self.entries[id].owner = peer
            peer.owned.add(id)

    def add_ref(self, peer: Peer, id: int) -> None:
        if entry := self.entries.get(id):
            entry.count += 1
            peer.ref_counts[id] = peer.ref_counts.get(id, 0) + 1

    def remove_refs(self, peer: Peer, ids: list[int]) -> None:
        released = []
        for id in ids:
            if held := peer.ref_counts.pop(id, 0):
                if held > 1:
                    peer.ref_counts[id] = held - 1
                released.append(id)
        self.unpin(released)

    def on_fetch_object(self, peer: Peer, id: int) -> None:
        entry = self.entries.get(id)
        if entry and entry.value is None:
            entry.readers += (peer,)
        else:
            peer.client.object_ready(id, entry.value if entry else None)
