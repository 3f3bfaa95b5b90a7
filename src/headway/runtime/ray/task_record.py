"""A submitter's record of one task."""

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from headway.runtime.core.objects import Ref
from headway.runtime.loop import Timer
from headway.runtime.options import TaskOptions
from headway.runtime.ray.running import Order
from headway.runtime.ray.store import Bundle
from headway.runtime.ray.workers import Environment
from headway.runtime.rpc.messages import TaskSpec, pack_urgency
from headway.runtime.rpc.serialization import SerializedError, Value
from headway.scheduling.tasks.scheduler import Task

if TYPE_CHECKING:
    from headway.runtime.ray.task_batch import TaskBatch


@dataclass(slots=True, eq=False)
class RayTaskRecord(Task):
    _: KW_ONLY
    spec: TaskSpec
    options: TaskOptions
    environment: Environment
    arguments: Value
    inputs: list[Ref]
    """Its code, then the refs among its arguments."""
    refs: list[Ref]
    retries: int
    """How many are left for exceptions. Ray retries a task whose process died."""
    sent: Any = None
    """Ray's ref or generator."""
    timer: Timer | None = None
    verdict: SerializedError | None = None
    line: "TaskBatch | None" = None
    alone: bool = False
    """Whether it was in a line that failed, which it may have caused."""

    def order(self) -> Order:
        """An input of None is the result of the task before it in its line."""
        spec, inputs = self.spec, [ref.value for ref in self.inputs]
        setup, urgency = self.environment.setup, pack_urgency(self.urgency)
        return Order(setup, spec.name, self.arguments, inputs, urgency, spec.returns, spec.retry_on)

    def nearby(self) -> list[Any]:
        """Ray's refs to its large inputs."""
        values = self.arguments, *(ref.value for ref in self.inputs)
        return [value.content for value in values if type(value) is Bundle and value.is_stored]
