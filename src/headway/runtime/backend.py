"""What the public API asks of a runtime. One contract suite tests every implementation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import Signature
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from headway.runtime.cluster import ClusterView
from headway.runtime.introspection import Introspection
from headway.runtime.loop import Loop
from headway.runtime.options import ActorOptions, MethodOptions, TaskOptions
from headway.runtime.placement import PlacementGroupManager
from headway.runtime.refs import ObjectRef, ObjectRefGenerator
from headway.runtime.routing import CallDispatcher, Route

Returns = ObjectRef | list[ObjectRef] | ObjectRefGenerator
Waitable = ObjectRef | ObjectRefGenerator
Arguments = tuple[Sequence[Any], Mapping[str, Any]]


@dataclass(eq=False)
class RemoteCode:
    name: str
    target: Callable[..., Any]
    stored: Any = field(default=None, repr=False)
    """The ref to the code as an object, made on first use. It is not pickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The target goes in the state, because it may refer back to this object.
        return RemoteCode, (self.name, None), {"target": self.target}


class MethodSpec(NamedTuple):
    options: MethodOptions
    signature: Signature | None
    """Without `self`, annotations or default values, so that it can always be pickled."""


class ActorInterface(NamedTuple):
    class_name: str
    methods: Mapping[str, MethodSpec]


ActorInfo = tuple[ObjectRef, ActorInterface]
"""What a handle is made of: the ref that names its actor, and the actor's methods."""


class RuntimeBackend(Protocol):
    """Runs tasks and actors, and stores objects: `EmbeddedClient` or `RayClient`.

    An actor is named by a ref, and lives while that ref does unless it is detached.

    Submitted work takes `options.urgency()`. Waiting donates the current urgency, if it was set.
    """

    address: str
    loop: Loop
    end_own_actor: Callable[[], None] | None
    """Set in an actor's process."""
    is_cluster: bool
    """Whether messages may cross a network."""
    is_fixed: bool
    """Whether no node will ever join."""

    @property
    def calls(self) -> CallDispatcher: ...

    @property
    def groups(self) -> PlacementGroupManager: ...

    @property
    def node(self) -> str:
        """The name of the node that this process is on."""

    @property
    def namespace(self) -> str: ...

    @property
    def cluster(self) -> ClusterView: ...

    @property
    def introspection(self) -> Introspection: ...

    @property
    def scratch(self) -> Path:
        """A folder that this runtime's processes on this machine share."""

    def put(self, value: object) -> ObjectRef: ...

    def get(self, refs: Sequence[ObjectRef], timeout: float | None) -> list[Any]: ...

    def wait(self, refs: Sequence[Waitable], count: int, timeout: float | None) -> list[Waitable]:
        """Returns the first `count` refs that are ready, or fewer once the time is up."""

    def subscribe(self, ref: Any, callback: Callable[[], None]) -> None:
        """Calls back under the loop's lock when a ref is ready. It does not count as waiting."""

    def cancel(self, ref: Waitable, *, force: bool, recursive: bool) -> None: ...

    def submit(self, code: RemoteCode, arguments: Arguments, options: TaskOptions) -> Returns: ...

    def create_actor(
        self, code: RemoteCode, args: Arguments, options: ActorOptions, interface: ActorInterface
    ) -> ActorInfo: ...

    def call(
        self, target: ObjectRef | Route, method: str, arguments: Arguments, options: MethodOptions
    ) -> Returns: ...

    def find_actor(self, name: str, namespace: str | None) -> ActorInfo | None: ...

    def held_actor(self, id: int) -> ObjectRef | None:
        """The ref to an actor that this process has already, if any."""

    def weak_actor(self, id: int, name: str, namespace: str) -> ObjectRef:
        """A ref that does not keep the actor alive. Only for when `held_actor` gives none."""

    def kill(self, actor: ObjectRef, *, no_restart: bool) -> None: ...

    def resources(self) -> tuple[dict[str, float], dict[str, float]]:
        """The total, and what is available."""

    def environment(self) -> Any:
        """What an actor needs to run this driver's code, even after the driver has ended."""

    def run_without_runtime_env(self, function: Callable[[], object]) -> None:
        """Calls a module-level function so that the actors that it starts do not inherit this
        driver's `runtime_env`, which Ray would pass on to their own actors."""

    def shutdown(self) -> None: ...

    def abandon(self) -> None:
        """In a forked child: closes the inherited descriptors, without disturbing the parent."""
