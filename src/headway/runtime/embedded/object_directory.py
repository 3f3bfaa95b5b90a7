"""The hub's side of objects: their values, and who keeps them alive."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from headway.exceptions import OwnerDiedError
from headway.runtime.rpc import serialization
from headway.runtime.rpc.links import MessageLink
from headway.runtime.rpc.serialization import SerializedError, SerializedObject, Value


@dataclass(eq=False)
class Peer:
    """A process that is connected to the hub."""

    id: int
    link: MessageLink = field(init=False)
    holds: dict[int, int] = field(default_factory=dict)
    owes: set[int] = field(default_factory=set)
    """The objects that it exported and will fulfil: replies to its own actor calls."""
    alive: bool = True


@dataclass(slots=True)
class Entry:
    count: int = 0
    """Its holders, the tasks that need it, and the values that refer to it."""
    value: Value | None = None
    readers: tuple[Peer, ...] = ()
    """Those to tell when the value comes."""
    debtor: Peer | None = None


class Directory:
    """A peer counts itself in before it can lose whatever it learnt an id from, and over the same
    connection, so a count never touches zero while a ref exists."""

    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self.when_settled: Callable[[int, Value], None] = lambda id, value: None
        self.when_freed: Callable[[int], None] = lambda id: None

    def create(self, id: int, holder: Peer, *, notify: bool = False) -> None:
        if id in self.entries:
            self.on_hold(holder, id)
        else:
            self.entries[id] = Entry(1, None, (holder,) if notify else ())
            holder.holds[id] = 1

    def settle(self, id: int, value: Value) -> None:
        entry = self.entries.get(id)
        if entry is None or entry.value is not None:
            serialization.free(value)
            return
        entry.value = value
        if type(value) is SerializedObject:
            self.pin(value.refs)
        if entry.debtor:
            entry.debtor.owes.discard(id)
        for reader in entry.readers:
            reader.link.send("object", id, value)
        entry.readers, entry.debtor = (), None
        self.when_settled(id, value)

    def pin(self, ids: Iterable[int]) -> None:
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
                serialization.free(entry.value)
                stack += entry.value.refs
            elif entry.debtor:
                entry.debtor.owes.discard(id)
            elif entry.value is None:
                self.when_freed(id)

    def peer_lost(self, peer: Peer) -> None:
        error = SerializedError.of(OwnerDiedError("the process that made this actor call has died"))
        for id in list(peer.owes):
            self.settle(id, error)
        self.unpin(id for id, count in peer.holds.items() for _ in range(count))
        peer.holds.clear()

    def on_put(self, peer: Peer, id: int, value: Value) -> None:
        self.create(id, peer)
        self.settle(id, value)

    def on_export(self, peer: Peer, id: int, value: Value | None) -> None:
        self.create(id, peer)
        if value is not None:
            self.settle(id, value)
        elif self.entries[id].value is None:
            self.entries[id].debtor = peer
            peer.owes.add(id)

    def on_fulfil(self, peer: Peer, id: int, value: Value) -> None:
        self.settle(id, value)

    def on_hold(self, peer: Peer, id: int) -> None:
        if entry := self.entries.get(id):
            entry.count += 1
            peer.holds[id] = peer.holds.get(id, 0) + 1

    def on_keep(self, peer: Peer, id: int) -> None:
        self.pin([id])

    def on_release(self, peer: Peer, *ids: int) -> None:
        released = []
        for id in ids:
            if held := peer.holds.pop(id, 0):
                if held > 1:
                    peer.holds[id] = held - 1
                released.append(id)
        self.unpin(released)

    def on_fetch(self, peer: Peer, id: int) -> None:
        entry = self.entries.get(id)
        if entry and entry.value is None:
            entry.readers += (peer,)
        else:
            peer.link.send("object", id, entry and entry.value)
