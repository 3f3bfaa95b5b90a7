"""Introspection in the embedded runtime, whose coordinator knows every task and actor."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from headway.runtime.assignment import unpack_assignment
from headway.runtime.cluster import LOOPBACK
from headway.runtime.core.client import CoreClient
from headway.runtime.core.introspection import CoreIntrospection
from headway.runtime.ids import WorkerID
from headway.runtime.introspection import ActorReport, OwnActor, TaskReport
from headway.runtime.rpc.protocols import CoordinatorRequests


@cache
def node_id() -> str:
    """This machine's id, which has the form of a Ray node's."""
    import hashlib  # every worker would load it otherwise

    return hashlib.sha224(socket.gethostname().encode()).hexdigest()


@dataclass(eq=False)
class EmbeddedIntrospection(CoreIntrospection):
    _client: CoreClient
    _requests: CoordinatorRequests
    _peer_id: int
    _job: str
    _namespace: str
    _variables: Mapping[str, str]
    """The program's `env_vars`."""
    gpus: list[int] | list[str] = field(default_factory=list)
    cancelled: int | None = None
    """The id of the last task of this worker to be cancelled."""

    def __post_init__(self) -> None:
        super().__init__(self._client)

    def job_id(self) -> str:
        return self._job

    def worker_id(self) -> str:
        return WorkerID.of(self._peer_id)

    def node_id(self) -> str:
        return node_id()

    def node_address(self) -> str:
        return LOOPBACK

    def namespace(self) -> str:
        return self._namespace

    def variables(self) -> dict[str, str]:
        return {**self._variables, **dict(unpack_assignment(self.assignment).variables)}

    def runtime_env(self) -> dict[str, Any]:
        return {"env_vars": variables} if (variables := self.variables()) else {}

    def gpu_ids(self) -> list[int] | list[str]:
        return self.gpus[:]

    def own_actor(self) -> OwnActor | None:
        if self.actor is None or (found := self._requests.own_actor()) is None:
            return None
        spec, restarts = found
        handle = self._client.objects.borrow(self.actor.id), spec.interface
        return OwnActor(handle, spec.name[1] if spec.name else "", lambda: restarts > 0)

    def actors(self) -> list[ActorReport]:
        return self._requests.list_actors()

    def _is_cancelled(self, task_id: int) -> bool:
        return task_id == self.cancelled

    def _tasks(self) -> list[TaskReport]:
        return self._requests.list_tasks()
