"""The centre of the embedded runtime, in the driver that started it."""

import secrets
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from headway.device.machine import available_memory
from headway.runtime.cluster import HEAD_RESOURCE, LOOPBACK
from headway.runtime.core.results import CANCELLED
from headway.runtime.embedded.actor_manager import ActorManager
from headway.runtime.embedded.dispatcher import TaskDispatcher, TaskRecord
from headway.runtime.embedded.introspection import node_id
from headway.runtime.embedded.launcher_client import LauncherClient
from headway.runtime.embedded.object_directory import Peer
from headway.runtime.embedded.placement_groups import PlacementGroupTable
from headway.runtime.embedded.worker_pool import Permits, WorkerKind, WorkerPool, WorkerRecord
from headway.runtime.introspection import TaskReport
from headway.runtime.loop import Loop
from headway.runtime.options import RuntimeOptions
from headway.runtime.placement import NODE_ID_LABEL
from headway.runtime.rpc.descriptors import RETRY_SECONDS, is_shortage, out_of_descriptors
from headway.runtime.rpc.links import Handlers, LinkMessage, LocalLink, MessageLink, bind
from headway.runtime.rpc.messages import DriverConfig, Handshake, WorkerConfig
from headway.runtime.rpc.object_files import remove_partial
from headway.runtime.rpc.protocols import COORDINATOR_REQUESTS, EMBEDDED_COORDINATOR, WORKER_REPORTS
from headway.runtime.rpc.serialization import Value, free
from headway.runtime.rpc.sockets import SocketLink, listen
from headway.runtime.scope import Waited
from headway.scheduling.starvation import Starvation
from headway.scheduling.tasks.autoscaler_demand import Bundles
from headway.scheduling.tasks.resources import UNIT, ResourceDemand
from headway.scheduling.tasks.scheduler import TaskScheduler

PRESTARTED_WORKERS = 2
"""Started with a driver's first task. Each further worker takes a few milliseconds."""
WAKE_SECONDS = 1.0
"""How often the launcher gets `SIGCONT`, in case it was stopped, while a worker has not started."""


class Coordinator:
    """Tracks the connected processes, and passes their messages to the parts that handle them.

    The classes at the end of this module say which part that is. Everything runs under the loop's
    lock, on whichever of the driver's threads is running the loop.
    """

    def __init__(
        self,
        loop: Loop,
        launcher: LauncherClient,
        address: str,
        total: ResourceDemand,
        gpu_names: list[str],
        options: RuntimeOptions,
    ) -> None:
        self._loop = loop
        self._launcher = launcher
        self._address = address
        self._gpu_names = gpu_names
        self._options = options
        # The high bits are random, so that a ref from an earlier runtime names nothing here.
        self._peer_ids = count(secrets.randbits(24) << 24 | 1)
        self._peers: dict[int, Peer] = {}
        self._configs: dict[int, tuple[DriverConfig, Peer]] = {}  # each with its driver
        self._actor_configs: set[int] = set()  # those that exist for one actor
        self._requested = Bundles()

        self.pool = WorkerPool(self._start_worker, max_idle=2 * total.cpus // UNIT + 2)
        self.scheduler = TaskScheduler[TaskRecord](
            _with_node_resources(total, options), Starvation(*options.starvation)
        )
        labels = {**options.labels, NODE_ID_LABEL: node_id()}
        self.dispatcher = TaskDispatcher(loop, self.pool, self.scheduler, labels)
        self.directory = self.dispatcher.directory
        self.actors = ActorManager(self.dispatcher, lambda id: self._configs[id][0])
        self.groups = PlacementGroupTable(self.dispatcher, self._driver_of)
        self.local_peer = self._new_peer()
        """The driver that this coordinator runs in."""
        listen(loop, address, lambda sock: self._connect(self._new_peer(), sock))

    def link_locally(self, client_handlers: Handlers, lost: Callable[[], None]) -> MessageLink:
        """For the client of `local_peer`. That link is never lost."""
        self.local_peer.connect(LocalLink(self._loop, client_handlers).send)
        return LocalLink(self._loop, self._handlers_for(self.local_peer))

    def on_register_driver(self, driver: Peer, config: DriverConfig) -> None:
        earlier = self._configs_of(driver) - self._actor_configs
        for id in earlier:
            self.pool.remove_config(id)
        self._configs[config.id] = config, driver
        self.pool.add_config(config.id, prestart=0 if earlier else PRESTARTED_WORKERS)

    def on_register_actor_config(self, peer: Peer, config: DriverConfig, detached: bool) -> None:
        self._configs[config.id] = config, self.local_peer if detached else self._driver_of(peer)
        self._actor_configs.add(config.id)
        self.pool.add_config(config.id, prestart=0)

    def on_worker_started(self, worker: WorkerRecord, pid: int) -> None:
        self._launcher.worker_started(pid, worker.launcher_pid)
        self.pool.started(worker, pid)

    def on_worker_output(self, worker: WorkerRecord, stream: str, text: str) -> None:
        driver = self._driver_of(worker)
        (driver if driver.alive else self.local_peer).client.output(stream, text)

    def on_forward_reply(
        self, caller_id: int, call_id: int, results: list[Value], waited: Waited | None
    ) -> None:
        if caller := self._put_for(caller_id, call_id, results):
            caller.client.reply(call_id, results, True, waited)

    def on_forward_item(
        self, peer_id: int, stream: int, index: int, id: int, value: Value, waited: Waited | None
    ) -> None:
        if caller := self._put_for(peer_id, id, [value]):
            caller.client.stream_item(stream, index, id, value, waited)

    def on_resources(self) -> tuple[dict[str, float], dict[str, float]]:
        resources = self.scheduler.resources
        return resources.total.amounts(), resources.available().amounts()

    def on_list_tasks(self) -> list[TaskReport]:
        return self.dispatcher.reports(lambda id: self._configs[id][0].job)

    def on_demand(self) -> tuple[Bundles, Bundles]:
        return Bundles(self.scheduler.backlog()) - self.groups.backlog(), self._requested

    def on_request_resources(self, bundles: Bundles) -> None:
        self._requested = bundles

    def on_system_config(self) -> dict[str, Any]:
        return dict(self._options._system_config)

    def _put_for(self, peer_id: int, first_id: int, results: list[Value]) -> Peer | None:
        """Stores an actor's results for their caller, and returns the caller if it is alive."""
        peer = self._peers.get(peer_id)
        for id, value in enumerate(results, first_id):
            if peer:
                self.directory.put(peer, id, value)
            else:
                free(value)
        return peer

    def _new_peer(self) -> Peer:
        peer = Peer(next(self._peer_ids))
        self._peers[peer.id] = peer
        return peer

    def _handlers_for(self, peer: Peer) -> Handlers:
        handlers = EMBEDDED_COORDINATOR.handlers(_PeerHandlers(self, peer))
        if isinstance(peer, WorkerRecord):
            handlers |= WORKER_REPORTS.handlers(_WorkerHandlers(self, peer))
        return handlers

    def _connect(self, peer: Peer, sock: socket.socket, worker: WorkerConfig | None = None) -> None:
        link = SocketLink(self._loop, sock, self._handlers_for(peer), partial(self._lost, peer))
        link.send_handshake(Handshake(peer.id, worker))
        peer.connect(link.send)

    def _start_worker(self, kind: WorkerKind) -> WorkerRecord:
        """A worker that cannot be launched is lost a moment later, and its task is tried again."""
        worker = WorkerRecord(next(self._peer_ids), kind=kind)
        self._peers[worker.id] = worker
        try:
            with ExitStack() as if_failed:
                worker.permits = if_failed.enter_context(closing(Permits()))
                sock, worker.launcher_pid = self._launcher.launch(worker.permits.reader)
                if_failed.pop_all()
        except OSError as error:
            cause = out_of_descriptors("start a worker") if is_shortage(error) else error
            worker.launch_error = str(cause)
            worker.connect(lambda *message: None)
            self._loop.at(time.monotonic() + RETRY_SECONDS, partial(self._lost, worker))
            return worker
        driver, gpus = self._configs[kind.config_id][0], [self._gpu_names[i] for i in kind.gpus]
        config = WorkerConfig(
            self._address,
            driver,
            kind.bulk,
            gpus,
            kind.threads,
            kind.variables,
            self._options.starvation,
        )
        self._connect(worker, sock, config)
        self._await_start(worker)
        return worker

    def _await_start(self, worker: WorkerRecord) -> None:
        if worker.alive and not worker.pid:
            self._launcher.wake()
            self._loop.at(time.monotonic() + WAKE_SECONDS, partial(self._await_start, worker))

    def _lost(self, peer: Peer) -> None:
        peer.alive = False
        del self._peers[peer.id]
        if isinstance(peer, WorkerRecord):
            self._worker_lost(peer)
        elif configs := self._configs_of(peer):
            self._driver_lost(configs)
        self.groups.peer_lost(peer)
        self.directory.peer_lost(peer)

    def _worker_lost(self, worker: WorkerRecord) -> None:
        self.pool.lost(worker)
        if worker.pid:
            self._launcher.worker_lost(worker.pid)
        if task := self.dispatcher.running.get(worker):
            remove_partial(Path(self._address).parent, worker.id)
            if task.is_actor and task.config_id in self._actor_configs:
                self.pool.remove_config(task.config_id)
        self.actors.worker_lost(worker)
        self.dispatcher.worker_lost(worker)
        if not worker.launch_error:
            worker.permits.close()

    def _driver_lost(self, configs: set[int]) -> None:
        """A driver's work ends with it, except for its detached actors."""
        for id in configs:
            self.pool.remove_config(id)
        for task in {t for t in self.scheduler.producers.values() if t.config_id in configs}:
            actor = self.actors.by_id.get(task.outputs[0])
            if actor is None:
                self.dispatcher.stop(task, CANCELLED)
            elif not actor.spec.detached:
                self.actors.end(actor, "the program that started it has ended")

    def _driver_of(self, peer: Peer) -> Peer:
        return self._configs[peer.kind.config_id][1] if isinstance(peer, WorkerRecord) else peer

    def _configs_of(self, driver: Peer) -> set[int]:
        return {id for id, (_, peer) in self._configs.items() if peer is driver}


def _with_node_resources(total: ResourceDemand, options: RuntimeOptions) -> ResourceDemand:
    """Adds the resources that Ray gives a head node. Nothing measures what work really uses."""
    memory = options._memory or available_memory()
    own = {"memory": memory, f"node:{LOOPBACK}": 1, HEAD_RESOURCE: 1}
    return ResourceDemand.named(own | total.amounts())


class _PeerHandlers:
    """Implements `EmbeddedCoordinatorMessages` and `CoordinatorRequests`, for one peer."""

    def __init__(self, coordinator: Coordinator, peer: Peer) -> None:
        directory, dispatcher = coordinator.directory, coordinator.dispatcher
        self.export_object = bind(directory.on_export_object, peer)
        self.fulfil_object = directory.settle
        self.fetch_object = bind(directory.on_fetch_object, peer)
        self.pin_objects = directory.pin
        self.add_ref = bind(directory.add_ref, peer)
        self.remove_refs = bind(directory.remove_refs, peer)
        self.submit_task = bind(dispatcher.on_submit_task, peer)
        self.task_blocked = bind(dispatcher.on_task_blocked, peer)
        self.task_unblocked = bind(dispatcher.on_task_unblocked, peer)
        self.donate = dispatcher.on_donate
        self.cancel = dispatcher.on_cancel
        self.locate_actor = bind(coordinator.actors.on_locate_actor, peer)
        self.actor_listening = bind(coordinator.actors.on_actor_listening, peer)
        self.actor_init_failed = bind(coordinator.actors.on_actor_init_failed, peer)
        self.actor_exited = bind(coordinator.actors.on_actor_exited, peer)
        self.kill_actor = bind(coordinator.actors.on_kill_actor, peer)
        self.forward_reply = coordinator.on_forward_reply
        self.forward_item = coordinator.on_forward_item
        self.register_driver = bind(coordinator.on_register_driver, peer)
        self.register_actor_config = bind(coordinator.on_register_actor_config, peer)
        self.create_actor = bind(coordinator.actors.on_create_actor, peer)
        self.find_actor = bind(coordinator.actors.on_find_actor, peer)
        self.own_actor = bind(coordinator.actors.on_own_actor, peer)
        self.list_actors = coordinator.actors.on_list_actors
        self.list_tasks = coordinator.on_list_tasks
        self.labels = dispatcher.labels.copy
        self.create_group = bind(coordinator.groups.on_create_group, peer)
        self.watch_group = bind(coordinator.groups.on_watch_group, peer)
        self.remove_group = coordinator.groups.on_remove_group
        self.find_group = coordinator.groups.on_find_group
        self.list_groups = coordinator.groups.on_list_groups
        self.resources = coordinator.on_resources
        self.demand = coordinator.on_demand
        self.request_resources = coordinator.on_request_resources
        self.system_config = coordinator.on_system_config
        self._peer = peer
        self._requests = COORDINATOR_REQUESTS.handlers(self)

    def confirm_refs(self, call_id: int) -> None:
        self._peer.client.refs_confirmed(call_id)

    def request(self, request_id: int, message: LinkMessage) -> None:
        name, arguments = message
        self._peer.client.response(request_id, self._requests[name](*arguments))


class _WorkerHandlers:
    """Implements `WorkerReports`, for one worker."""

    def __init__(self, coordinator: Coordinator, worker: WorkerRecord) -> None:
        self.worker_started = bind(coordinator.on_worker_started, worker)
        self.worker_output = bind(coordinator.on_worker_output, worker)
        self.pong = bind(coordinator.pool.on_pong, worker)
        self.task_began = bind(coordinator.dispatcher.on_task_began, worker)
        self.task_yielded = bind(coordinator.dispatcher.on_task_yielded, worker)
        self.task_done = bind(coordinator.dispatcher.on_task_done, worker)
