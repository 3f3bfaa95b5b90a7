"""The hub's side of actors: their names, where they listen, and how they ended."""

import pickle
import time
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from headway.exceptions import ActorDiedError
from headway.runtime.core.results import ACTOR_GONE, actor_died
from headway.runtime.embedded.dispatcher import Dispatcher
from headway.runtime.embedded.load_file import close_ledger
from headway.runtime.embedded.object_directory import Directory, Peer
from headway.runtime.embedded.task_record import TaskRecord
from headway.runtime.embedded.worker_pool import Worker, WorkerPool
from headway.runtime.loop import Loop
from headway.runtime.rpc.messages import ActorSpec
from headway.runtime.rpc.serialization import SerializedError

GRACE_SECONDS = 10
"""How long an actor whose last handle has gone may take over its `__del__`."""


@dataclass(eq=False)
class Actor:
    spec: ActorSpec
    job: TaskRecord
    """Its constructor's task, which runs for the actor's whole life. A restart is its retry."""
    address: str | None = None
    death: SerializedError | None = None
    started_calls: frozenset[int] | None = frozenset()
    """From its ledger, once it is dead."""
    askers: list[Peer] = field(default_factory=list)
    """Those who wait to hear where it is."""
    killers: list[tuple[Peer, int]] = field(default_factory=list)
    """Those who wait to hear that its process is gone, with their questions."""


class ActorRegistry:
    """An actor's id is also an object's, which its handles hold and which never gets a value."""

    def __init__(
        self,
        loop: Loop,
        directory: Directory,
        dispatcher: Dispatcher,
        pool: WorkerPool,
        starvation: tuple[float, float],
    ) -> None:
        self.actors: dict[int, Actor] = {}
        self._named: dict[tuple[str, str], int] = {}
        self._loop = loop
        self._directory = directory
        self._dispatcher = dispatcher
        self._pool = pool
        self._starvation = starvation
        dispatcher.when_actor_ends = self._ended
        directory.when_freed = lambda id: loop.soon(self._unreferenced, id)

    def end(self, actor: Actor, cause: str) -> None:
        self._forget_name(actor)
        self._dispatcher.stop(actor.job, _died(actor, cause))

    def worker_lost(self, worker: Worker) -> None:
        if actor := self._hosted_by(worker):
            if actor.address:
                Path(actor.address).unlink(missing_ok=True)
                actor.started_calls = close_ledger(actor.address)
            actor.address = None
            while actor.killers:
                killer, question = actor.killers.pop()
                killer.link.send("answer", question, None)

    def on_create_actor(
        self, peer: Peer, question: int, id: int, spec: ActorSpec, *task: Any
    ) -> None:
        job = self._dispatcher.create(peer, id, *task, is_actor=True)
        if spec.name in self._named:
            self._dispatcher.fail(job, SerializedError.of(ActorDiedError()))
            self._directory.on_release(peer, id)
            self.on_find_actor(peer, question, spec.name)
            return
        job.retries, job.hosting = spec.max_restarts, (spec.max_concurrency, self._starvation)
        self.actors[id] = Actor(spec, job)
        if spec.name:
            self._named[spec.name] = id
        if spec.detached:
            self._directory.pin([id])
        peer.link.send("answer", question, (id, spec.interface))
        self._dispatcher.enqueue(job)

    def on_find_actor(self, peer: Peer, question: int, name: tuple[str, str]) -> None:
        id = self._named.get(name)
        if id:
            self._directory.on_hold(peer, id)
        peer.link.send("answer", question, id and (id, self.actors[id].spec.interface))

    def on_kill(self, peer: Peer, question: int, id: int, no_restart: bool) -> None:
        """Answers once the process is gone, so that no later call can reach it."""
        actor = self.actors.get(id)
        if actor and actor.job.worker:
            actor.killers.append((peer, question))
            self._pool.kill(actor.job.worker)
        else:
            peer.link.send("answer", question, None)
        if actor and no_restart:
            self.end(actor, "it was killed")

    def on_locate(self, peer: Peer, id: int, stale: str | None) -> None:
        actor = self.actors.get(id)
        if actor is None:
            peer.link.send("actor_dead", id, ACTOR_GONE, frozenset())
        elif actor.death:
            peer.link.send("actor_dead", id, actor.death, actor.started_calls)
        elif actor.address not in (None, stale):
            peer.link.send("actor_at", id, actor.address)
        else:
            actor.askers.append(peer)

    def on_listening(self, worker: Worker, address: str) -> None:
        if actor := self._hosted_by(worker):
            actor.address = address
            actor.job.urgency = replace(actor.job.urgency, deadline=None)  # a restart has none
            self._tell_askers(actor)

    def on_not_constructed(self, worker: Worker, failure: SerializedError) -> None:
        job = self._dispatcher.running[worker]
        self._dispatcher.stop(job, failure)

    def _hosted_by(self, worker: Worker) -> Actor | None:
        job = self._dispatcher.running.get(worker)
        return self.actors.get(job.outputs[0]) if job and job.is_actor else None

    def _unreferenced(self, id: int) -> None:
        actor = self.actors.get(id)
        if actor is None:
            return
        self._forget_name(actor)
        if (worker := actor.job.worker) and actor.address:
            actor.job.verdict = _died(actor, "its last handle was dropped")
            worker.link.send("dismiss")
            self._loop.at(time.monotonic() + GRACE_SECONDS, partial(self._pool.kill, worker))
            Path(actor.address).unlink(missing_ok=True)
            close_ledger(actor.address)
        else:
            self.end(actor, "its last handle was dropped")
        del self.actors[id]
        self._tell_askers(actor)

    def _ended(self, job: TaskRecord, error: SerializedError) -> None:
        actor = self.actors.get(job.outputs[0])
        if actor is None:
            return
        if not isinstance(pickle.loads(error.pickled), ActorDiedError):
            error = _died(actor, error.text())
        actor.death = error
        self._forget_name(actor)
        self._tell_askers(actor)
        if actor.spec.detached:
            self._directory.unpin(job.outputs)

    def _tell_askers(self, actor: Actor) -> None:
        askers, actor.askers = actor.askers, []
        for peer in askers:
            self.on_locate(peer, actor.job.outputs[0], None)

    def _forget_name(self, actor: Actor) -> None:
        if actor.spec.name and self._named.get(actor.spec.name) == actor.job.outputs[0]:
            del self._named[actor.spec.name]


def _died(actor: Actor, cause: str) -> SerializedError:
    return actor_died(actor.job.spec.name, cause)
