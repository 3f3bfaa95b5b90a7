"""The records that messages carry. Those sent for every task are plain tuples, which pickle
several times faster than named ones."""

import logging
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from headway.runtime.assignment import Variables
from headway.runtime.backend import ActorInterface
from headway.runtime.rpc.serialization import Value
from headway.scheduling.tasks.resources import ResourceDemand
from headway.telemetry import logs, tracing
from headway.urgency import DEFAULT_URGENCY, Origin, Urgency

STREAMING = 0
"""A generator's number of returns. It has one ref, which is ready when the generator has ended."""

PackedUrgency = tuple[float, float | None, str, bool, float, float, tuple[Any, ...] | None] | None
"""None is the default urgency. The sixth part is the sender's wall clock less its monotonic one."""


def pack_urgency(urgency: Urgency) -> PackedUrgency:
    if urgency is DEFAULT_URGENCY:
        return None
    offset = 0.0 if urgency.deadline is None else time.time() - time.monotonic()
    best, origin = urgency.best_priority, urgency.origin and tuple(urgency.origin)
    return urgency.priority, urgency.deadline, urgency.tenant, urgency.is_set, best, offset, origin


def unpack_urgency(packed: PackedUrgency) -> Urgency:
    """Monotonic clocks differ between machines, so a deadline is converted by the wall clock."""
    if packed is None:
        return DEFAULT_URGENCY
    priority, deadline, tenant, is_set, best, offset, origin = packed
    if deadline is None and origin is None:
        return _cached_urgency(priority, None, tenant, is_set, best)
    if deadline is not None and abs(skew := offset - (time.time() - time.monotonic())) > 1:
        deadline += skew
    return Urgency(priority, deadline, tenant, is_set, best, Origin(*origin) if origin else None)


_cached_urgency = lru_cache(maxsize=64)(Urgency)


class TelemetryConfig(NamedTuple):
    """How a driver logs and traces, which its workers copy."""

    log_level: int | None  # None if the driver has not set logging up
    log_format: logs.Format | None
    collector: str | None

    @staticmethod
    def current() -> "TelemetryConfig":
        level = logging.root.level if logging.root.handlers else None
        return TelemetryConfig(level, logs.current_format(), tracing.current_collector())

    def apply(self) -> None:
        if self.log_format:
            logs.configure(self.log_format, self.log_level or logging.NOTSET)
        elif self.log_level is not None:
            logging.basicConfig(level=self.log_level)
        if self.collector:
            tracing.start(self.collector)


class DriverConfig(NamedTuple):
    """What a worker copies from its driver, like Ray's job config. A worker has only one."""

    id: int
    path: list[str]
    working_dir: str | None  # None if it has been deleted
    environment: dict[str, str]
    telemetry: TelemetryConfig
    namespace: str
    job: str = ""
    variables: Mapping[str, str] = {}
    """The `env_vars` of the driver's `runtime_env`."""


class WorkerConfig(NamedTuple):
    runtime_address: str
    driver: DriverConfig
    bulk: bool
    gpus: list[str]
    threads: int | None
    variables: Variables
    starvation: tuple[float, float]


class Handshake(NamedTuple):
    """The first thing that the embedded coordinator sends on a connection."""

    peer_id: int
    worker: WorkerConfig | None  # None for a driver


class TaskSpec(NamedTuple):
    """What all tasks of one function and one set of options share."""

    name: str
    demand: ResourceDemand
    returns: int = 1
    max_retries: int = 0
    retry_on: bytes | None = None
    """The pickled exception classes of `retry_exceptions`."""
    max_calls: int = 0
    time_limit: float | None = None


ActorConcurrency = dict[str, int | None]
"""The limit of each concurrency group. The default group is named "", and may have no limit set."""


class ActorSpec(NamedTuple):
    interface: ActorInterface
    name: tuple[str, str] | None  # after its namespace
    detached: bool
    max_restarts: int
    concurrency: ActorConcurrency


class ActorInit(NamedTuple):
    """What a worker needs to construct an actor, besides the class and the refs' values."""

    class_name: str
    arguments: Value
    urgency: PackedUrgency
    concurrency: ActorConcurrency


class CallOptions(NamedTuple):
    """What few calls have."""

    group: str
    retry_on: bytes | None
    retries: int


PackedCall = tuple[
    int, str, Value, list[Value], int, PackedUrgency, float | None, bool, CallOptions | None
]
"""A call as its actor gets it: its id, method and arguments, the values of the refs among those,
its number of returns, its urgency, its seconds in a router's queue, whether to report waits, and
its options."""


def priority_of(call: PackedCall) -> float:
    urgency = call[5]
    return urgency[0] if urgency else DEFAULT_URGENCY.priority


TaskSubmission = tuple[int, TaskSpec, Value, tuple[int, ...], PackedUrgency, int, bytes]
"""A task as its submitter sends it: the id of its first result, its spec, its arguments, the ids of
its inputs, its urgency, the id of its `DriverConfig` and its packed `Assignment`. The inputs are
its function, and then the refs among its arguments."""

PackedTask = tuple[
    int, str, Value, list[Value | None], PackedUrgency, int, bytes | None, bool, bytes
]
"""A task as its worker gets it: its id, name and arguments, the values of its inputs, its urgency,
number of returns and `retry_on`, whether it has a time limit, and its packed `Assignment`. An input
of None is the result of the worker's previous task."""
