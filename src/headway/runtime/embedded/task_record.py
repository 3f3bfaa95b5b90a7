"""The hub's record of one task."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from headway.runtime.embedded.object_directory import Directory, Peer
from headway.runtime.embedded.worker_pool import Worker
from headway.runtime.loop import Timer
from headway.runtime.rpc.messages import TaskSpec, pack_urgency
from headway.runtime.rpc.serialization import SerializedError, Value
from headway.scheduling.tasks.scheduler import Task


@dataclass(slots=True, eq=False)
class TaskRecord(Task):
    """A task, with what it takes to run it."""

    _: KW_ONLY
    spec: TaskSpec
    arguments: Value
    inputs: tuple[int, ...]
    """Its code, then the refs among its arguments."""
    program: int
    submitter: Peer
    retries: int
    """How many are left. Below zero there is no end to them."""
    false_starts: int = 0
    """How many workers in a row were lost before they could begin it."""
    worker: Worker | None = None
    timer: Timer | None = None
    """Its deadline while it waits, and its time limit while it runs."""
    verdict: SerializedError | None = None
    """Why it is being stopped. It is then not retried."""
    force: bool = False
    """Whether by killing its worker."""
    recursive: bool = False
    """Whether the actor calls that it has made are cancelled with it."""
    children: dict["TaskRecord", None] | None = None
    parent: "TaskRecord | None" = None
    hosting: tuple[Any, ...] = ()
    """For an actor: what its process needs beyond the constructor's call."""

    def order(self, directory: Directory) -> tuple[Any, ...]:
        """What a worker needs to run it. An input of None is the result of the task before."""
        spec, entries = self.spec, directory.entries
        inputs = [entries[input].value for input in self.inputs]
        call = self.outputs[0], spec.name, self.arguments, inputs, pack_urgency(self.urgency)
        return (
            (*call[1:], *self.hosting)
            if self.is_actor
            else (*call, spec.returns, spec.retry_on, bool(spec.time_limit))
        )
