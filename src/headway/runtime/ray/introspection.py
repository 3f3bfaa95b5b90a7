"""Introspection on Ray. Ray knows the actors, but of tasks it sees only Headway's wrappers, so
each process reports the tasks that it has submitted."""

import os
import pickle
from collections.abc import Callable
from functools import cached_property
from typing import Any

import ray

from headway.runtime.assignment import THREADS_VARIABLE, unpack_assignment, variables_of
from headway.runtime.core.client import CoreClient
from headway.runtime.core.introspection import CoreIntrospection
from headway.runtime.introspection import ActorIdentity, ActorReport, OwnActor, TaskReport
from headway.runtime.ray import internals
from headway.runtime.ray.cluster import RayCluster
from headway.runtime.ray.messages import ActorRequest
from headway.runtime.ray.object_store import deserialize_ref

RELOADS_VARIABLE = "HEADWAY_RELOADS"
"""Makes a `runtime_env` differ after the driver has reloaded a module."""


class RayIntrospection(CoreIntrospection):
    def __init__(
        self,
        client: CoreClient,
        namespace: Callable[[], str],
        own_tasks: Callable[[str], list[TaskReport]],
    ) -> None:
        """`own_tasks` takes the job's id."""
        super().__init__(client)
        self._namespace = namespace
        self._own_tasks = own_tasks
        self._interface = b""

    def host(self, request: ActorRequest) -> None:
        """Call it in an actor's process, before the user's code is loaded."""
        self.assignment, self._interface = request.assignment, request.interface
        id = int(ray.get_runtime_context().get_actor_id() or "", 16)
        self.actor = ActorIdentity(id, request.init.class_name)
        if unpack_assignment(self.assignment).threads is None:
            self._lift_thread_limit()

    def job_id(self) -> str:
        return ray.get_runtime_context().get_job_id()

    def worker_id(self) -> str:
        return ray.get_runtime_context().get_worker_id()

    def node_id(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def node_address(self) -> str:
        return self._node_address

    def namespace(self) -> str:
        return self._namespace()

    def runtime_env(self) -> dict[str, Any]:
        found = dict(ray.get_runtime_context().runtime_env)
        variables = {k: v for k, v in found.pop("env_vars", {}).items() if k != RELOADS_VARIABLE}
        return found | ({"env_vars": variables} if variables else {})

    def gpu_ids(self) -> list[int] | list[str]:
        return ray.get_gpu_ids() if self.assignment else []

    def own_actor(self) -> OwnActor | None:
        if self.actor is None:
            return None
        context = ray.get_runtime_context()
        handle = (
            deserialize_ref(self.actor.id, context.current_actor),
            pickle.loads(self._interface),
        )
        name = context.get_actor_name() or ""
        return OwnActor(handle, name, lambda: context.was_current_actor_reconstructed)

    def actors(self) -> list[ActorReport]:
        return internals.on_cluster(internals.actors)

    def _is_cancelled(self, task_id: int) -> bool:
        return ray.get_runtime_context().is_canceled()

    def _tasks(self) -> list[TaskReport]:
        return self._own_tasks(self.job_id())

    @cached_property
    def _node_address(self) -> str:
        own = self.node_id()
        return next(str(n["NodeManagerAddress"]) for n in RayCluster.nodes() if n["NodeID"] == own)

    def _lift_thread_limit(self) -> None:
        """Ray limits every actor's threads to its CPUs. A value that the user gave stays."""
        cpus = unpack_assignment(self.assignment).resources.get("CPU", 0)
        is_rays = os.environ.get(THREADS_VARIABLE) == str(max(1, int(cpus)))
        if is_rays and THREADS_VARIABLE not in variables_of(self.runtime_env()):
            del os.environ[THREADS_VARIABLE]
