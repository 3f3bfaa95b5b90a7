"""The arguments and results of the calls that Headway makes through Ray."""

from typing import NamedTuple

from headway.runtime.rpc.links import LinkMessage
from headway.runtime.rpc.messages import ActorInit, PackedUrgency
from headway.runtime.rpc.serialization import Value


class TaskRequest(NamedTuple):
    setup: bytes  # a pickled `WorkerSetup`
    name: str
    arguments: Value
    inputs: list[Value | None]
    """The task's code, then the values of the refs among its arguments. In a batch, None stands
    for the result of the task before."""
    urgency: PackedUrgency
    returns: int
    retry_on: bytes | None
    id: int
    assignment: bytes


class TaskStarted(NamedTuple):
    """A streamed task's first event: its code is about to run."""

    node: str


class TaskResult(NamedTuple):
    values: list[Value]
    may_retry: bool = False
    seconds: float = 0
    node: str = ""


class BatchRequest(NamedTuple):
    id: int
    tasks: list[TaskRequest]


class BatchResult(NamedTuple):
    results: list[TaskResult]
    was_cut: bool
    """Whether the worker stopped early, after posting partial results to the `PromiseActor`."""


class ActorRequest(NamedTuple):
    setup: bytes
    init: ActorInit
    inputs: Value
    """A list of refs: to the actor's class, then those among its arguments."""
    assignment: bytes
    interface: bytes  # a pickled `ActorInterface`, for the actor's handle to itself


Exchange = tuple[str, str, int, list[LinkMessage]]
"""The actor's incarnation, the caller's id, the exchange's number and the caller's new messages.
Every actor call pickles one, and a plain tuple is the quickest."""

ExchangeReply = tuple[int, list[LinkMessage], list[int]]
"""Its number, the actor's new messages, and the actor's unfinished calls by priority class."""


class DonateRequest(NamedTuple):
    """From a ref's borrower to its owner, as is `CancelRequest`."""

    priority: float


class CancelRequest(NamedTuple):
    force: bool
    recursive: bool
