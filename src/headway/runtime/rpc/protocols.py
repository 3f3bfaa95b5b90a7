"""Every message between the processes of a runtime, as one `Protocol` for each receiver.

A sender calls these methods on a stub, and the receiver implements them (see `links.Service`).
Messages are one-way, and those on one link arrive in order. Only `CoordinatorRequests` return.
"""

from typing import Any, Protocol

from headway.runtime.backend import ActorInterface
from headway.runtime.ids import PlacementGroupID
from headway.runtime.introspection import ActorReport, TaskReport
from headway.runtime.placement import PlacementGroupHandle, PlacementGroupSpec
from headway.runtime.rpc.links import LinkMessage, Service
from headway.runtime.rpc.messages import (
    ActorInit,
    ActorSpec,
    DriverConfig,
    PackedCall,
    PackedTask,
    PackedUrgency,
    TaskSubmission,
)
from headway.runtime.rpc.serialization import SerializedError, Value
from headway.runtime.scope import Waited
from headway.scheduling.tasks.autoscaler_demand import Bundles


class CoordinatorMessages(Protocol):
    """What `core/` sends to its backend's coordinator. Both backends implement these."""

    def export_object(self, id: int, value: Value | None, /) -> None:
        """Makes an object that only the sender knew of readable by others. If it has no value
        yet, the sender is its owner, and will send `fulfil_object`."""

    def fulfil_object(self, id: int, value: Value, /) -> None:
        """The value of an object that was exported without one."""

    def fetch_object(self, id: int, /) -> None:
        """A borrower asks for an object's value, as soon as there is one."""

    def add_ref(self, id: int, /) -> None:
        """The sender has become a borrower of the object."""

    def remove_refs(self, ids: list[int], /) -> None:
        """The sender gives up one reference to each object."""

    def confirm_refs(self, call_id: int, /) -> None:
        """Asks for `refs_confirmed`, once the exports for an actor call have been handled."""

    def task_blocked(self, awaited: list[int], awaits_calls: bool, /) -> None:
        """The sender's task waits for these objects, and maybe for the replies to its own calls.
        Other tasks may use its CPUs, unless it only has to fetch values that exist."""

    def task_unblocked(self) -> None: ...

    def donate(self, ids: list[int], priority: float, /) -> None:
        """Raises the work that produces these objects to `priority`."""

    def cancel(self, id: int, force: bool, recursive: bool, /) -> None:
        """Cancels the work that produces the object, as `headway.cancel` describes."""

    def locate_actor(self, actor_id: int, stale_address: str | None, /) -> None:
        """Asks where an actor listens, other than at an address that has just failed."""

    def actor_listening(self, address: str, /) -> None:
        """The sender's actor has been constructed, and takes calls at `address`."""

    def actor_init_failed(self, error: SerializedError, /) -> None: ...

    def actor_exited(self) -> None:
        """The sender's actor has ended on purpose, so its process must end with no restart."""

    def forward_reply(
        self, caller_id: int, call_id: int, results: list[Value], waited: Waited | None, /
    ) -> None:
        """An actor's reply that has files or refs to count, or must not overtake its messages."""

    def forward_item(
        self, caller: int, stream: int, index: int, id: int, value: Value, waited: Waited | None, /
    ) -> None:
        """Like `forward_reply`, for an item of an actor's stream. `id` names the item's object."""


class EmbeddedCoordinatorMessages(CoordinatorMessages, Protocol):
    """All that a driver or a worker sends to the embedded coordinator as its client."""

    def register_driver(self, config: DriverConfig, /) -> None:
        """The config for the sender's later tasks. Workers with its earlier ones are retired."""

    def register_actor_config(self, config: DriverConfig, detached: bool, /) -> None:
        """A config for one actor, whose environment differs from its creator's."""

    def submit_task(self, submission: TaskSubmission, /) -> None:
        """Queues a task. The sender gets `object_ready` for each result, without asking."""

    def pin_objects(self, ids: list[int], /) -> None:
        """Keeps objects until shutdown, because user code has pickled refs to them."""

    def kill_actor(self, request_id: int, actor_id: int, no_restart: bool, /) -> None:
        """The `response` is sent once the process is gone, so no later call can reach it."""

    def request(self, request_id: int, message: LinkMessage, /) -> None:
        """Carries one of `CoordinatorRequests`, whose result comes back in a `response`."""


class CoordinatorRequests(Protocol):
    """What a client asks the embedded coordinator. The caller blocks until the response."""

    def create_actor(self, spec: ActorSpec, init: TaskSubmission, /) -> tuple[int, ActorInterface]:
        """Returns the new actor, or like `find_actor` the one that has its name already."""

    def find_actor(self, name: tuple[str, str], /) -> tuple[int, ActorInterface] | None:
        """Adds a reference for the sender, so that the actor outlives the response's journey."""

    def own_actor(self) -> tuple[ActorSpec, int] | None:
        """The actor that the sender hosts, and how often it has been restarted."""

    def list_actors(self) -> list[ActorReport]: ...

    def list_tasks(self) -> list[TaskReport]: ...

    def labels(self) -> dict[str, str]:
        """The node's."""

    def resources(self) -> tuple[dict[str, float], dict[str, float]]: ...

    def demand(self) -> tuple[Bundles, Bundles]:
        """What waiting tasks and actors need, and what `request_resources` last asked for."""

    def request_resources(self, bundles: Bundles, /) -> None:
        """Only recorded, since one machine has no autoscaler."""

    def system_config(self) -> dict[str, Any]: ...

    def create_group(
        self, id: PlacementGroupID, spec: PlacementGroupSpec, namespace: str, urgency: PackedUrgency
    ) -> bool:
        """Queues a placement group. Returns false if its name is taken."""

    def watch_group(self, id: PlacementGroupID, object_id: int, value: Value, /) -> None:
        """Creates an object that gets `value` once the group is ready."""

    def remove_group(self, id: PlacementGroupID, /) -> None:
        """Ends the group's tasks and actors, and frees its resources."""

    def find_group(self, namespace: str, name: str, /) -> PlacementGroupHandle | None:
        """The group with this name, unless it has been removed."""

    def list_groups(self) -> list[tuple[PlacementGroupID, PlacementGroupSpec, str]]:
        """The live and the recently removed groups, each with its state."""


class WorkerReports(Protocol):
    """What only a worker sends to the embedded coordinator."""

    def worker_started(self, pid: int, /) -> None: ...

    def worker_output(self, stream: str, text: str, /) -> None:
        """Text that user code wrote to "stdout" or "stderr", for the worker's driver."""

    def pong(self) -> None: ...

    def task_began(self) -> None:
        """The code of a task with a time limit is about to run."""

    def task_yielded(self, index: int, id: int, value: Value, /) -> None:
        """The running generator task has yielded an item, whose object is `id`."""

    def task_done(self, results: list[Value], may_retry: bool, seconds: float, /) -> None:
        """The running task has ended. `may_retry` means that `retry_exceptions` has its error."""


class WorkerMessages(Protocol):
    """What the embedded coordinator tells a worker."""

    def run_task(self, task: PackedTask, /) -> None: ...

    def prefetch_tasks(self, tasks: list[PackedTask], /) -> None:
        """Tasks to run after the current one. Each runs only if the worker can claim a permit."""

    def donate_to_task(self, task_id: int, priority: float, /) -> None:
        """Raises whatever the task waits for, now or later, to `priority`."""

    def interrupt_task(self, task_id: int, recursive: bool, /) -> None:
        """Raises `KeyboardInterrupt` in the task. `recursive` cancels its actor calls too."""

    def host_actor(
        self, id: int, init: ActorInit, inputs: list[Value], assignment: bytes, /
    ) -> None:
        """Turns the worker into an actor for the rest of its life. `inputs[0]` is the class."""

    def dismiss_actor(self) -> None:
        """The actor's last handle is gone. The worker drops the instance, and exits."""

    def ping(self) -> None:
        """Asks for a `pong`, which proves that the worker was alive when it got its next task."""

    def retire(self) -> None:
        """The idle worker exits, once the actor calls that it made have ended."""


class ActorServerMessages(Protocol):
    """What a caller sends straight to an actor. A call's id is that of its first result."""

    def register_caller(self, peer_id: int, /) -> None:
        """A link's first message. The coordinator needs the id to forward replies."""

    def call(self, call: PackedCall, /) -> None: ...

    def cancel(self, id: int, recursive: bool, /) -> None:
        """Drops a queued call, or cancels a running async method."""

    def donate(self, id: int | None, priority: float, and_earlier: bool, /) -> None:
        """Raises a call to `priority`, and optionally the same caller's earlier calls."""

    def items_read(self, id: int, count: int, /) -> None:
        """The caller has read this many of a stream's items, so the generator may go on."""

    def post(self, id: int, payload: bytes, /) -> None:
        """A message of a duplex stream, for the running call."""

    def ping(self, id: int, /) -> None:
        """Asks for an empty `post` in return."""


class ActorCallerMessages(Protocol):
    """What an actor sends back to a caller."""

    def reply(
        self, call_id: int, results: list[Value], forwarded: bool, waited: Waited | None, /
    ) -> None:
        """Ends a call. If `forwarded`, the coordinator counts the caller's refs to the results."""

    def stream_item(
        self, stream_id: int, index: int, id: int | None, value: Value, waited: Waited | None, /
    ) -> None:
        """An item that a generator yielded. It has an `id` if the coordinator counts its refs."""

    def post(self, call_id: int, payload: bytes, /) -> None:
        """A message of a duplex stream, or the answer to a `ping`."""

    def undelivered(self, call_id: int, /) -> None:
        """The call was meant for a life of the actor that had ended, so it has not run."""


class ClientMessages(ActorCallerMessages, Protocol):
    """What the embedded coordinator tells a driver or a worker, forwarded replies included."""

    def object_ready(self, id: int, value: Value | None, /) -> None:
        """An object's value, or None if the object no longer exists."""

    def refs_confirmed(self, call_id: int, /) -> None:
        """Answers `confirm_refs`. The actor can now borrow the refs in the call's arguments."""

    def actor_located(self, actor_id: int, address: str, /) -> None: ...

    def actor_died(
        self, actor_id: int, error: SerializedError, started: frozenset[int] | None, /
    ) -> None:
        """Answers `locate_actor` for a dead actor, with the calls that it had started, if known."""

    def donate_to_call(self, object_id: int, priority: float, /) -> None:
        """A borrower waits for the result of an actor call that this process owns."""

    def cancel_call(self, object_id: int, recursive: bool, /) -> object:
        """A borrower has cancelled an actor call that this process owns."""

    def response(self, request_id: int, result: Any, /) -> None:
        """Answers `request` or `kill_actor`."""

    def output(self, stream: str, text: str, /) -> None: ...


COORDINATOR = Service(CoordinatorMessages)
EMBEDDED_COORDINATOR = Service(EmbeddedCoordinatorMessages)
COORDINATOR_REQUESTS = Service(CoordinatorRequests)
WORKER_REPORTS = Service(WorkerReports)
WORKER = Service(WorkerMessages)
ACTOR_SERVER = Service(ActorServerMessages)
ACTOR_CALLER = Service(ActorCallerMessages)
CLIENT = Service(ClientMessages)
