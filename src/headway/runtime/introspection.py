"""What a process can learn of its own work, and of its runtime's tasks and actors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from headway.runtime.assignment import unpack_assignment
from headway.runtime.options import ResourceOptions

if TYPE_CHECKING:
    from headway.runtime.backend import ActorInfo

Options = TypeVar("Options", bound=ResourceOptions)

_MAX_INHERITED = 256


class CurrentTask(NamedTuple):
    """A task, an actor's call, or an actor's constructor."""

    id: int
    name: str
    function_name: str
    is_cancelled: bool


class ActorIdentity(NamedTuple):
    id: int
    class_name: str


class OwnActor(NamedTuple):
    handle: "ActorInfo"
    name: str
    was_restarted: Callable[[], bool]
    """A function, since Ray has to ask its head node."""


class TaskReport(NamedTuple):
    id: int
    name: str
    state: str
    """As Ray's state API spells it."""
    job: str
    error_type: str | None = None
    assignment: bytes = b""
    actor: int | None = None
    """Set for an actor's call, whose `name` is then the method's."""


class ActorReport(NamedTuple):
    id: int
    class_name: str
    state: str
    """As Ray's state API spells it."""
    job: str
    name: str
    namespace: str
    node: str | None
    pid: int
    """0 until the actor has had a process."""
    restarts: int
    is_detached: bool
    resources: Mapping[str, float]
    group: str | None


class Introspection(ABC):
    """A backend's answers to `get_runtime_context` and `util.state`. They are worked out when they
    are asked for, so a task only has to leave `task` and `assignment` here."""

    def __init__(self) -> None:
        self.task: tuple[int, str, object] | None = None
        """The id, the name and the function of the task that this worker is running."""
        self.actor: ActorIdentity | None = None
        self.assignment = b""
        """The packed `Assignment` of this worker's actor or latest task. Empty in a driver."""
        self._inherited: dict[tuple[int, bytes], tuple[ResourceOptions, Any]] = {}

    def inherit(self, options: Options) -> Options:
        """The options of work that this process submits now.

        The result is cached, because both backends know alike tasks by their options' identity.
        """
        parent = unpack_assignment(self.assignment)
        if not (parent.variables or parent.captures_children):
            return options
        key = id(options), self.assignment
        if (known := self._inherited.get(key)) is None:
            if len(self._inherited) > _MAX_INHERITED:
                self._inherited.clear()
            known = self._inherited[key] = options, options.under(parent)
        inherited: Options = known[1]
        return inherited

    @abstractmethod
    def job_id(self) -> str: ...

    @abstractmethod
    def worker_id(self) -> str: ...

    @abstractmethod
    def node_id(self) -> str: ...

    @abstractmethod
    def node_address(self) -> str: ...

    @abstractmethod
    def namespace(self) -> str: ...

    @abstractmethod
    def runtime_env(self) -> dict[str, Any]:
        """The program's, merged with that of this worker's task or actor."""

    @abstractmethod
    def gpu_ids(self) -> list[int] | list[str]:
        """Strings if the node was started with CUDA_VISIBLE_DEVICES, as in Ray."""

    @abstractmethod
    def current_task(self) -> CurrentTask | None: ...

    @abstractmethod
    def own_actor(self) -> OwnActor | None:
        """The actor that this process hosts."""

    @abstractmethod
    def tasks(self) -> list[TaskReport]:
        """The unfinished tasks and calls that this process can see, and the latest ended ones."""

    @abstractmethod
    def actors(self) -> list[ActorReport]:
        """The actors of all programs, with the latest dead ones."""
