"""The coordinator's side of actors: their names, where they listen, and how they ended."""

import pickle
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from headway.exceptions import ActorDiedError, HeadwayError
from headway.runtime.assignment import unpack_assignment
from headway.runtime.backend import ActorInterface
from headway.runtime.core.results import ACTOR_GONE, EXITED, actor_died, actor_failed
from headway.runtime.core.task_states import MAX_ENDED
from headway.runtime.embedded.dispatcher import TaskDispatcher, TaskRecord
from headway.runtime.embedded.object_directory import Peer
from headway.runtime.embedded.transport import remove_actor_files
from headway.runtime.embedded.worker_pool import WorkerRecord
from headway.runtime.introspection import ActorReport
from headway.runtime.placement import NODE_ID_LABEL
from headway.runtime.rpc.messages import ActorSpec, DriverConfig, TaskSubmission
from headway.runtime.rpc.serialization import SerializedError
from headway.scheduling.tasks.scheduler import TaskState

GRACE_SECONDS = 10
"""How long an actor whose last handle has gone may spend in its `__del__`."""


@dataclass(eq=False)
class ActorRecord:
    spec: ActorSpec
    task: TaskRecord
    """The creation task, which runs for the actor's whole life. A restart is a retry of it."""
    address: str | None = None
    pid: int = 0
    """That of its latest process to have ended."""
    restarts: int = 0
    death: SerializedError | None = None
    started_calls: frozenset[int] | None = frozenset()
    """From the actor's load file, once the actor is dead."""
    locating: list[Peer] = field(default_factory=list)
    """The peers whose `locate_actor` has no answer yet."""
    kill_requests: list[tuple[Peer, int]] = field(default_factory=list)
    """The peers that wait for the actor's process to end, with their requests' ids."""

    @property
    def state(self) -> str:
        """As Ray's state API spells it."""
        if self.death or self.task.stop_error:
            return "DEAD"
        if self.address:
            return "ALIVE"
        if self.restarts:
            return "RESTARTING"
        is_waiting = self.task.state is TaskState.PENDING
        return "DEPENDENCIES_UNREADY" if is_waiting else "PENDING_CREATION"


class ActorManager:
    """An actor's id is also that of an object, which never gets a value. Handles hold refs to that
    object, so reference counting tells when the last handle is gone."""

    def __init__(
        self, dispatcher: TaskDispatcher, config_of: Callable[[int], DriverConfig]
    ) -> None:
        self.by_id: dict[int, ActorRecord] = {}
        self._gone = deque[ActorReport](maxlen=MAX_ENDED)  # those that have left `by_id`
        self._config_of = config_of
        self._named: dict[tuple[str, str], int] = {}
        self._directory = dispatcher.directory
        self._dispatcher = dispatcher
        dispatcher.when_actor_ends = self._ended
        self._directory.when_freed = lambda id: dispatcher.loop.soon(self._unreferenced, id)

    def end(self, actor: ActorRecord, cause: str) -> None:
        self._forget_name(actor)
        self._dispatcher.stop(actor.task, actor_died(actor.task.spec.name, cause))

    def worker_lost(self, worker: WorkerRecord) -> None:
        if actor := self._hosted_by(worker):
            if actor.address:
                actor.started_calls = remove_actor_files(actor.address)
            actor.address, actor.pid = None, worker.pid or actor.pid
            if worker.pid and actor.task.retries and not actor.task.stop_error:
                actor.restarts += 1
            while actor.kill_requests:
                killer, request_id = actor.kill_requests.pop()
                killer.client.response(request_id, None)

    def on_create_actor(
        self, peer: Peer, spec: ActorSpec, init: TaskSubmission
    ) -> tuple[int, ActorInterface]:
        task = self._dispatcher.create(peer, init, is_actor=True)
        id = task.outputs[0]
        if spec.name and (existing := self.on_find_actor(peer, spec.name)):
            self._dispatcher.fail(task, SerializedError.of(ActorDiedError()))  # frees its arguments
            self._directory.remove_refs(peer, [id])
            return existing
        task.retries, task.concurrency = spec.max_restarts, spec.concurrency
        self.by_id[id] = ActorRecord(spec, task)
        if spec.name:
            self._named[spec.name] = id
        if spec.detached:
            self._directory.pin([id])
        self._dispatcher.enqueue(task)
        return id, spec.interface

    def on_find_actor(self, peer: Peer, name: tuple[str, str]) -> tuple[int, ActorInterface] | None:
        if (id := self._named.get(name)) is None:
            return None
        self._directory.add_ref(peer, id)
        return id, self.by_id[id].spec.interface

    def on_kill_actor(self, peer: Peer, request_id: int, id: int, no_restart: bool) -> None:
        actor = self.by_id.get(id)
        if actor and actor.task.worker:
            actor.kill_requests.append((peer, request_id))
            self._dispatcher.pool.kill(actor.task.worker)
        else:
            peer.client.response(request_id, None)
        if actor and no_restart:
            self.end(actor, "it was killed")

    def on_locate_actor(self, peer: Peer, id: int, stale: str | None) -> None:
        actor = self.by_id.get(id)
        if actor is None:
            peer.client.actor_died(id, ACTOR_GONE, frozenset())
        elif actor.death:
            peer.client.actor_died(id, actor.death, actor.started_calls)
        elif actor.address and actor.address != stale:
            peer.client.actor_located(id, actor.address)
        else:
            actor.locating.append(peer)

    def on_actor_listening(self, worker: Peer, address: str) -> None:
        if actor := self._hosted_by(worker):
            actor.address = address
            actor.task.urgency = replace(actor.task.urgency, deadline=None)  # a restart has none
            self._answer_locating(actor)

    def on_actor_init_failed(self, worker: Peer, error: SerializedError) -> None:
        self._dispatcher.stop(self._dispatcher.running[worker], error)

    def on_actor_exited(self, worker: Peer) -> None:
        if actor := self._hosted_by(worker):
            self.end(actor, EXITED)

    def on_own_actor(self, worker: Peer) -> tuple[ActorSpec, int] | None:
        actor = self._hosted_by(worker)
        return (actor.spec, actor.restarts) if actor else None

    def on_list_actors(self) -> list[ActorReport]:
        return [*self._gone, *map(self._report, self.by_id.values())]

    def _report(self, actor: ActorRecord) -> ActorReport:
        task, config = actor.task, self._config_of(actor.task.config_id)
        namespace, name = actor.spec.name or (config.namespace, "")
        pid, given = (
            (task.worker and task.worker.pid) or actor.pid,
            unpack_assignment(task.assignment),
        )
        return ActorReport(
            id=task.outputs[0],
            class_name=task.spec.name,
            state=actor.state,
            job=config.job,
            name=name,
            namespace=namespace,
            node=self._dispatcher.labels[NODE_ID_LABEL] if pid else None,
            pid=pid,
            restarts=actor.restarts,
            is_detached=actor.spec.detached,
            resources=given.resources,
            group=given.group.id if given.group else None,
        )

    def _hosted_by(self, worker: Peer) -> ActorRecord | None:
        task = self._dispatcher.running.get(worker)
        return self.by_id.get(task.outputs[0]) if task and task.is_actor else None

    def _unreferenced(self, id: int) -> None:
        actor = self.by_id.get(id)
        if actor is None:
            return
        self._forget_name(actor)
        if (worker := actor.task.worker) and actor.address:
            actor.task.stop_error = actor_died(actor.task.spec.name, "its last handle was dropped")
            worker.executor.dismiss_actor()
            kill = partial(self._dispatcher.pool.kill, worker)
            self._dispatcher.loop.at(time.monotonic() + GRACE_SECONDS, kill)
            remove_actor_files(actor.address)
        else:
            self.end(actor, "its last handle was dropped")
        self._gone.append(self._report(self.by_id.pop(id))._replace(state="DEAD"))
        self._answer_locating(actor)

    def _ended(self, task: TaskRecord, error: SerializedError) -> None:
        actor = self.by_id.get(task.outputs[0])
        if actor is None:
            return
        cause = pickle.loads(error.pickled)
        if not isinstance(cause, HeadwayError):  # its constructor raised, or an argument's task did
            error = actor_failed(actor.task.spec.name, error)
        elif not isinstance(cause, ActorDiedError):
            error = actor_died(actor.task.spec.name, error.text())
        actor.death = error
        self._forget_name(actor)
        self._answer_locating(actor)
        if actor.spec.detached:
            self._directory.unpin(task.outputs)

    def _answer_locating(self, actor: ActorRecord) -> None:
        locating, actor.locating = actor.locating, []
        for peer in locating:
            self.on_locate_actor(peer, actor.task.outputs[0], None)

    def _forget_name(self, actor: ActorRecord) -> None:
        if actor.spec.name and self._named.get(actor.spec.name) == actor.task.outputs[0]:
            del self._named[actor.spec.name]
