"""The coordinator's record of one task."""

from dataclasses import KW_ONLY, dataclass

from headway.runtime.embedded.object_directory import ObjectDirectory, Peer
from headway.runtime.embedded.worker_pool import WorkerRecord
from headway.runtime.loop import Timer
from headway.runtime.rpc.messages import PackedTask, TaskSpec, pack_urgency
from headway.runtime.rpc.serialization import SerializedError, Value
from headway.scheduling.tasks.scheduler import Task


@dataclass(slots=True, eq=False)
class TaskRecord(Task):
    """The scheduler's `Task`, with all that is needed to run, retry and stop it."""

    _: KW_ONLY
    spec: TaskSpec
    arguments: Value
    inputs: tuple[int, ...]
    """The ids of its function, and then of the refs among its arguments."""
    config_id: int
    submitter: Peer
    retries: int
    """How many are left. Below zero there is no limit."""
    false_starts: int = 0
    """How many workers in a row were lost before they could begin the task."""
    worker: WorkerRecord | None = None
    timer: Timer | None = None
    """For the deadline while the task waits, and for the time limit while it runs."""
    stop_error: SerializedError | None = None
    """Why the task is being stopped. Once this is set, it is not retried."""
    force: bool = False
    """Whether it is stopped by killing its worker."""
    recursive: bool = False
    """Whether the actor calls that it has made are cancelled with it."""
    children: dict["TaskRecord", None] | None = None
    parent: "TaskRecord | None" = None
    max_concurrency: int | None = None
    """Of the actor that the task creates."""

    def pack(self, directory: ObjectDirectory) -> PackedTask:
        spec, entries = self.spec, directory.entries
        inputs = [entries[input].value for input in self.inputs]
        id, urgency, timed = self.outputs[0], pack_urgency(self.urgency), bool(spec.time_limit)
        return id, spec.name, self.arguments, inputs, urgency, spec.returns, spec.retry_on, timed
