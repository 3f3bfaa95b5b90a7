"""What the running program, task or actor can learn about itself."""

from typing import Any

from headway.runtime.api.configs import RuntimeEnv
from headway.runtime.api.remote import ActorHandle, WeakActorHandle
from headway.runtime.assignment import Assignment, unpack_assignment
from headway.runtime.ids import ActorID, JobID, NodeID, PlacementGroupID, TaskID
from headway.runtime.introspection import Introspection, OwnActor
from headway.runtime.session import current_backend

__all__ = ["RuntimeContext", "get_gpu_ids", "get_runtime_context"]


class RuntimeContext:
    """Answers for the process and the task that ask, whichever made the object.

    An id or a name is None where it does not apply, as a task's does not in a driver.
    """

    def get_job_id(self) -> str:
        """The program's id, which its tasks and actors share."""
        return _here().job_id()

    def get_node_id(self) -> str:
        return _here().node_id()

    def get_node_labels(self) -> dict[str, str]:
        own, nodes = self.get_node_id(), current_backend().cluster.nodes()
        return next(dict(node["Labels"]) for node in nodes if node["NodeID"] == own)

    def get_worker_id(self) -> str:
        return _here().worker_id()

    def get_task_id(self) -> str | None:
        """The id of the task or the actor's call. A retry has the same."""
        task = _here().current_task()
        return TaskID.of(task.id).hex() if task else None

    def get_task_name(self) -> str | None:
        """The task's `name`, else its function's, or "Class.method"."""
        task = _here().current_task()
        return task.name if task else None

    def get_task_function_name(self) -> str | None:
        """The module and name of a task's function. In an actor, "Class.method"."""
        task = _here().current_task()
        return task.function_name if task else None

    def get_actor_id(self) -> str | None:
        actor = _here().actor
        return ActorID.of(actor.id).hex() if actor else None

    def get_actor_name(self) -> str | None:
        """Empty in an actor that has no name."""
        actor = _here().own_actor()
        return actor.name if actor else None

    def get_placement_group_id(self) -> str | None:
        group = _assignment().group
        return group.id.hex() if group else None

    def get_assigned_resources(self) -> dict[str, float]:
        return dict(_assignment().resources)

    def get_accelerator_ids(self) -> dict[str, list[str]]:
        return {"GPU": [str(id) for id in _here().gpu_ids()]}

    get_resource_ids = get_accelerator_ids

    def get_runtime_env_string(self) -> str:
        return self.runtime_env.serialize()

    def is_canceled(self) -> bool:
        """Whether the current work has been cancelled. A sync method is not interrupted, so this is
        how it finds out. Raises `RuntimeError` in a driver."""
        if (task := _here().current_task()) is None:
            raise RuntimeError("is_canceled works only in a task or an actor's method")
        return task.is_cancelled

    @property
    def namespace(self) -> str:
        return _here().namespace()

    @property
    def runtime_env(self) -> RuntimeEnv:
        return RuntimeEnv(**_here().runtime_env())

    @property
    def gcs_address(self) -> str:
        """The runtime's address, for `headway.init(address=...)`."""
        return current_backend().address

    @property
    def current_actor(self) -> ActorHandle:
        """A handle to this actor, which does not keep it alive. Raises `RuntimeError` outside."""
        backend, ((ref, interface), name, _) = current_backend(), _own_actor("current_actor")
        if backend.is_cluster:  # the ref holds Ray's own handle, which is weak
            return ActorHandle(ref, interface)
        return WeakActorHandle(backend.address, int(ref.hex(), 16), name, self.namespace, interface)

    @property
    def was_current_actor_reconstructed(self) -> bool:
        """Whether this actor has been restarted. Raises `RuntimeError` outside one."""
        return _own_actor("was_current_actor_reconstructed").was_restarted()

    @property
    def should_capture_child_tasks_in_placement_group(self) -> bool:
        return _assignment().captures_children

    # Ray's older spellings of the ids, whose values have `hex()`.

    @property
    def job_id(self) -> JobID:
        return JobID(self.get_job_id())

    @property
    def node_id(self) -> NodeID:
        return NodeID(self.get_node_id())

    @property
    def task_id(self) -> TaskID | None:
        return TaskID(id) if (id := self.get_task_id()) else None

    @property
    def actor_id(self) -> ActorID | None:
        return ActorID(id) if (id := self.get_actor_id()) else None

    @property
    def current_placement_group_id(self) -> PlacementGroupID:
        return PlacementGroupID(self.get_placement_group_id() or PlacementGroupID.nil())

    def get(self) -> dict[str, Any]:
        """The namespace, and the ids that apply."""
        names = "job_id", "node_id", "namespace", "task_id", "actor_id"
        return {name: value for name in names if (value := getattr(self, name))}


def get_runtime_context() -> RuntimeContext:
    """Starts a runtime if there is none."""
    current_backend()
    return RuntimeContext()


def get_gpu_ids() -> list[int] | list[str]:
    """The GPUs that the current task or actor has. They are strings if CUDA_VISIBLE_DEVICES was set
    when the runtime started."""
    return _here().gpu_ids()


def _here() -> Introspection:
    return current_backend().introspection


def _assignment() -> Assignment:
    return unpack_assignment(_here().assignment)


def _own_actor(asked: str) -> OwnActor:
    if (actor := _here().own_actor()) is None:
        raise RuntimeError(f"{asked} works only in an actor")
    return actor
