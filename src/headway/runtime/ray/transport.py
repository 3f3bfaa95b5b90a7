"""Makes the links between callers and actors on Ray, whose protocol `exchanges` describes."""

import pickle
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue

import ray

from headway.runtime.core.client import CoreClient
from headway.runtime.loop import Timer
from headway.runtime.ray import local_sockets
from headway.runtime.ray.actor_link import ActorLink
from headway.runtime.ray.caller_link import CallerLink
from headway.runtime.ray.exchanges import SOCKET_ACTOR, Answer
from headway.runtime.ray.object_store import PromiseActor, RayObjectStore
from headway.runtime.ray.remote_calls import RefWatcher, call_actor
from headway.runtime.rpc.links import Accept, Handlers, LinkMessage, MessageLink
from headway.runtime.rpc.sockets import SocketLink
from headway.scheduling.slots import CONTROL, class_index

THREADS = 64
"""The threads on which Ray runs an actor's exchanges."""
MAX_HELD_THREADS = 60, 48, 32
"""For each priority class: with this many threads held, its exchanges get promises."""
CHECK_SECONDS = 10
"""How often an actor checks its callers. It answers exchanges that have stayed open, so that a
living caller must send another."""
MAX_LINKS = 256
"""How many links a process keeps for reuse, so that an actor has only one link for each process."""


class _SocketCaller:
    """An actor's end of a socket. Implements `SocketActorMessages`."""

    def __init__(self, transport: "RayTransport", sock: socket.socket) -> None:
        self._transport = transport
        self._caller = ""
        self._socket = SocketLink(transport.loop, sock, SOCKET_ACTOR.handlers(self), self._lost)

    def hello(self, caller: str) -> None:
        self._caller, self._link = caller, self._transport.link_to(caller)
        self._link.use_socket(self._socket)

    def exchange(self, encoded: bytes) -> None:
        self._link.receive(*pickle.loads(encoded)[2:])

    def _lost(self) -> None:
        self._transport.forget(self._caller)


class RayTransport:
    """Implements `Transport`. For a replica it is also the `LoadReporter`, which on Ray reports
    only the load, and not which calls have started."""

    def __init__(self, client: CoreClient, watcher: RefWatcher, store: RayObjectStore) -> None:
        self.client = client
        self.loop = watcher.loop
        self.watcher = watcher
        self.load = [0, 0, 0]
        self.incarnation = ""
        """The address of the actor in this process, if there is one. A restart changes it."""
        self.uses_sockets = False
        """Off in a task, since Ray frees its CPUs only while it waits for a call of Ray's."""
        self._links: dict[str, CallerLink] = {}  # by incarnation, the latest last
        self._callers: dict[str, ActorLink] = {}
        self._store = store
        self._held: set[SimpleQueue[Answer]] = set()  # one for each thread that awaits its answer
        self._timer: Timer | None = None

    def connect(
        self, actor_id: int, address: str, handlers: Handlers, lost: Callable[[], None]
    ) -> tuple[MessageLink, Sequence[int]]:
        link = self._links.pop(address, None)
        if link is None or not link.is_idle:
            link = CallerLink(self.client.objects, self.watcher, actor_id, address, handlers)
            is_local = self.uses_sockets and address.endswith(_own_node())
            if is_local and (sock := local_sockets.connect(address)):
                link.use_socket(sock)
        link.lost, self._links[address] = lost, link
        if len(self._links) > MAX_LINKS:
            oldest = self._links.pop(next(iter(self._links)))
            if oldest.is_idle:
                oldest.close_socket()
        return link, link.load

    def listen(
        self, called: Callable[[Accept], object], *, is_routed: bool
    ) -> "RayTransport | None":
        self._called, self.incarnation = called, f"{secrets.token_hex(8)}-{_own_node()}"
        local_sockets.listen(self.loop, self.incarnation, partial(_SocketCaller, self))
        self.client.coordinator.actor_listening(self.incarnation)
        return self if is_routed else None

    def link_to(self, caller: str) -> ActorLink:
        if (link := self._callers.get(caller)) is None:
            link = self._callers[caller] = ActorLink(self.loop, self.load)
            self._called(link.accept)
        return link

    def forget(self, caller: str) -> None:
        if link := self._callers.pop(caller, None):
            link.lost()

    def exchange(self, caller: str, number: int, messages: list[LinkMessage]) -> Answer:
        """Runs on one of Ray's threads, without the loop's lock."""
        answer = SimpleQueue[Answer]()
        with self.loop:
            link = self.link_to(caller)
            self._timer = self._timer or self.loop.at(time.monotonic() + CHECK_SECONDS, self._check)
            link.receive(number, messages)
            link.open_exchange(answer.put)
            if link.answer_with and len(self._held) >= MAX_HELD_THREADS[link.priority_class]:
                promises, id = self._store.promise_actor, self.client.objects.new_id()
                link.answer_with = lambda reply: call_actor(
                    promises, PromiseActor.resolve, id, reply
                )
                return call_actor(promises, PromiseActor.promise, id)
            self._held.add(answer)
        try:
            return answer.get()
        finally:
            self._held.remove(answer)

    def count(self, priority: float, change: int) -> None:
        if priority != CONTROL:
            self.load[class_index(priority)] += change

    def started(self, call_id: int) -> int:
        return 1

    def answered(self, offset: int, has_left: Callable[[], bool]) -> None:
        pass

    def has_delivered(self) -> bool:
        return all(link.is_drained() for link in list(self._callers.values()))

    def _check(self) -> None:
        for link in list(self._callers.values()):
            link.check_caller()
        busy = any(link.is_busy for link in self._callers.values())
        self._timer = self.loop.at(time.monotonic() + CHECK_SECONDS, self._check) if busy else None


def _own_node() -> str:
    return ray.get_runtime_context().get_node_id()
