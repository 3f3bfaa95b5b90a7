"""The runtime's centre, in the program that started it. It routes messages and tracks processes."""

import secrets
import socket
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from headway.runtime.core.results import CANCELLED
from headway.runtime.embedded.actor_manager import ActorRegistry
from headway.runtime.embedded.dispatcher import Dispatcher
from headway.runtime.embedded.launcher_client import Launcher
from headway.runtime.embedded.object_directory import Directory, Peer
from headway.runtime.embedded.placement_groups import Reservations
from headway.runtime.embedded.task_record import TaskRecord
from headway.runtime.embedded.transport import Connection, listen
from headway.runtime.embedded.worker_pool import Kind, Permits, Worker, WorkerPool
from headway.runtime.loop import Loop
from headway.runtime.options import RuntimeOptions
from headway.runtime.rpc import serialization
from headway.runtime.rpc.descriptors import RETRY_SECONDS, is_shortage, out_of_descriptors
from headway.runtime.rpc.links import Handlers, LocalLink, MessageLink, handlers
from headway.runtime.rpc.messages import DriverConfig
from headway.runtime.rpc.serialization import PARTIAL, Value
from headway.runtime.scope import Waited
from headway.scheduling.starvation import Starvation
from headway.scheduling.tasks.autoscaler_demand import Bundles
from headway.scheduling.tasks.resources import UNIT, ResourceDemand
from headway.scheduling.tasks.scheduler import TaskScheduler


class Overview:
    def __init__(
        self,
        scheduler: TaskScheduler[TaskRecord],
        reservations: Reservations,
        system_config: Mapping[str, Any],
    ) -> None:
        self._scheduler = scheduler
        self._reservations = reservations
        self._system_config = dict(system_config)
        self._requested = Bundles()

    def on_resources(self, peer: Peer, question: int) -> None:
        resources = self._scheduler.resources
        peer.link.send(
            "answer", question, (resources.total.amounts(), resources.available().amounts())
        )

    def on_demand(self, peer: Peer, question: int) -> None:
        pending = Bundles(self._scheduler.backlog()) - self._reservations.backlog()
        peer.link.send("answer", question, (pending, self._requested))

    def on_request(self, peer: Peer, question: int, bundles: Bundles) -> None:
        self._requested = bundles
        peer.link.send("answer", question, None)

    def on_system_config(self, peer: Peer, question: int) -> None:
        peer.link.send("answer", question, self._system_config)


READY_WORKERS = 2
"""Started with the first task, ahead of need. More take a few milliseconds each."""
WAKE_SECONDS = 1.0
"""How often the launcher is woken, in case it has been stopped, while a worker has not started."""


class _Nowhere:
    """The link of a worker that has no process."""

    def send(self, name: str, /, *arguments: Any) -> None:
        pass

    def is_drained(self) -> bool:
        return True


class Coordinator:
    def __init__(
        self,
        loop: Loop,
        launcher: Launcher,
        address: str,
        total: ResourceDemand,
        gpu_names: list[str],
        options: RuntimeOptions,
    ) -> None:
        self._loop = loop
        self._launcher = launcher
        self._address = address
        self._gpu_names = gpu_names
        # Random at the top, so that a ref from an earlier runtime names nothing in this one.
        self._peer_ids = count(secrets.randbits(24) << 24 | 1)
        self._peers: dict[int, Peer] = {}
        self._programs: dict[
            int, tuple[DriverConfig, Peer]
        ] = {}  # each with the peer that it describes

        self._actors_programs: set[int] = set()
        self._directory = Directory()
        self._pool = WorkerPool(self._start_worker, spares=2 * total.cpus // UNIT + 2)
        self._scheduler = TaskScheduler[TaskRecord](total, Starvation(*options.starvation))
        self._dispatcher = Dispatcher(loop, self._directory, self._pool, self._scheduler)
        self._registry = ActorRegistry(
            loop, self._directory, self._dispatcher, self._pool, options.starvation
        )
        self._reservations = Reservations(self._directory, self._dispatcher, self._owner)
        self._handlers = handlers(
            self, self._directory, self._pool, self._dispatcher, self._registry, self._reservations
        )
        self._handlers |= handlers(
            Overview(self._scheduler, self._reservations, options._system_config)
        )
        listen(loop, address, self._accept)

    def new_peer(self) -> Peer:
        peer = Peer(next(self._peer_ids))
        self._peers[peer.id] = peer
        return peer

    def link_locally(self, peer: Peer, its_handlers: Handlers) -> MessageLink:
        """For the client in the program that starts the runtime."""
        self._starter = peer
        peer.link = LocalLink(self._loop, its_handlers)
        return LocalLink(self._loop, self._handlers, peer)

    def on_program(self, peer: Peer, program: DriverConfig) -> None:
        earlier = self._programs_of(peer) - self._actors_programs
        for id in earlier:
            self._pool.remove_program(id)
        self._programs[program.id] = program, peer
        self._pool.add_program(program.id, ready=0 if earlier else READY_WORKERS)

    def on_actors_program(self, peer: Peer, program: DriverConfig, detached: bool) -> None:
        """A program that exists for one actor. If that is detached, the starter owns it."""
        self._programs[program.id] = program, self._starter if detached else self._owner(peer)
        self._actors_programs.add(program.id)
        self._pool.add_program(program.id, ready=0)

    def on_started(self, worker: Worker, pid: int) -> None:
        self._launcher.worker_started(pid, worker.launcher)
        self._pool.started(worker, pid)

    def on_output(self, worker: Worker, stream: str, text: str) -> None:
        owner = self._owner(worker)
        (owner if owner.alive else self._starter).link.send("output", stream, text)

    def on_echo(self, peer: Peer, name: str, *arguments: Any) -> None:
        """Tells a peer that all it sent before has been handled."""
        peer.link.send(name, *arguments)

    def on_reply_for(
        self, actor: Peer, caller_id: int, id: int, results: list[Value], waited: Waited | None
    ) -> None:
        """An actor's reply that the hub must own, or that must follow the actor's holds."""
        if caller := self._hand_over(caller_id, id, results):
            caller.link.send("reply", id, results, True, waited)

    def on_item_for(
        self,
        actor: Peer,
        caller_id: int,
        stream_id: int,
        index: int,
        id: int,
        value: Value,
        waited: Waited | None,
    ) -> None:
        if caller := self._hand_over(caller_id, id, [value]):
            caller.link.send("item", stream_id, index, id, value, waited)

    def _hand_over(self, peer_id: int, first_id: int, results: list[Value]) -> Peer | None:
        peer = self._peers.get(peer_id)
        for id, value in enumerate(results, first_id):
            if peer:
                self._directory.on_put(peer, id, value)
            else:
                serialization.free(value)
        return peer

    def _connect(self, peer: Peer, sock: socket.socket, *greeting: Any) -> None:
        link = Connection(self._loop, sock, self._handlers, partial(self._lost, peer), peer)
        link.greet(peer.id, *greeting)
        peer.link = link

    def _accept(self, sock: socket.socket) -> None:
        self._connect(self.new_peer(), sock)

    def _start_worker(self, kind: Kind) -> Worker:
        """One that cannot be launched is lost a moment later, and its job is tried again."""
        worker = Worker(next(self._peer_ids), kind=kind)
        self._peers[worker.id] = worker
        try:
            with ExitStack() as if_failed:
                worker.permits = if_failed.enter_context(closing(Permits()))
                sock, worker.launcher = self._launcher.launch(worker.permits.reader)
                if_failed.pop_all()
        except OSError as error:
            cause = out_of_descriptors("start a worker") if is_shortage(error) else error
            worker.link, worker.failure = _Nowhere(), str(cause)
            self._loop.at(time.monotonic() + RETRY_SECONDS, partial(self._lost, worker))
            return worker
        gpus = [self._gpu_names[index] for index in kind.gpus]
        self._connect(worker, sock, self._address, self._programs[kind.program][0], kind.bulk, gpus)
        self._await_start(worker)
        return worker

    def _await_start(self, worker: Worker) -> None:
        if worker.alive and not worker.pid:
            self._launcher.wake()
            self._loop.at(time.monotonic() + WAKE_SECONDS, partial(self._await_start, worker))

    def _lost(self, peer: Peer) -> None:
        peer.alive = False
        del self._peers[peer.id]
        if isinstance(peer, Worker):
            self._pool.lost(peer)
            if peer.pid:
                self._launcher.worker_lost(peer.pid)
            if job := self._dispatcher.running.get(peer):
                with suppress(OSError):  # with no descriptor to look, they go with the folder
                    for file in Path(self._address).parent.glob(f"{peer.id:x}*{PARTIAL}"):
                        file.unlink()
                if job.is_actor and job.program in self._actors_programs:
                    self._pool.remove_program(job.program)
            self._registry.worker_lost(peer)
            self._dispatcher.worker_lost(peer)
            if not peer.failure:
                peer.permits.close()
        elif programs := self._programs_of(peer):
            self._end_programs(programs)
        self._reservations.peer_lost(peer)
        self._directory.peer_lost(peer)

    def _end_programs(self, programs: set[int]) -> None:
        """A program's work ends with it, all but its detached actors."""
        for id in programs:
            self._pool.remove_program(id)
        jobs = {job for job in self._scheduler.producers.values() if job.program in programs}
        for job in jobs:
            actor = self._registry.actors.get(job.outputs[0])
            if actor is None:
                self._dispatcher.stop(job, CANCELLED)
            elif not actor.spec.detached:
                self._registry.end(actor, "the program that started it has ended")

    def _owner(self, peer: Peer) -> Peer:
        """The process whose program it runs."""
        return self._programs[peer.kind.program][1] if isinstance(peer, Worker) else peer

    def _programs_of(self, peer: Peer) -> set[int]:
        return {id for id, (_, owner) in self._programs.items() if owner is peer}
