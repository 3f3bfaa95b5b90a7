"""The records that messages carry."""

import logging
import time
from functools import lru_cache
from typing import Any, NamedTuple

from headway.runtime.backend import ActorInterface
from headway.scheduling.tasks.resources import ResourceDemand
from headway.telemetry import logs, tracing
from headway.urgency import DEFAULT_URGENCY, Origin, Urgency


class TelemetryConfig(NamedTuple):
    log_level: int | None
    """None if the program has not set logging up."""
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


STREAMING = 0
"""As a number of returns. Such work has one ref, which is ready when its generator has ended."""

PackedUrgency = tuple[float, float | None, str, bool, float, float, tuple[Any, ...] | None] | None
"""The sixth part is the sender's wall clock less its monotonic one, if there is a deadline."""


def pack_urgency(urgency: Urgency) -> PackedUrgency:
    """As a tuple, which pickles several times faster. None is the default urgency."""
    if urgency is DEFAULT_URGENCY:
        return None
    offset = 0.0 if urgency.deadline is None else time.time() - time.monotonic()
    best, origin = urgency.best_priority, urgency.origin and tuple(urgency.origin)
    return urgency.priority, urgency.deadline, urgency.tenant, urgency.is_set, best, offset, origin


def unpack_urgency(packed: PackedUrgency) -> Urgency:
    """Machines' monotonic clocks differ, so a deadline from another goes by the wall clock."""
    if packed is None:
        return DEFAULT_URGENCY
    priority, deadline, tenant, is_set, best, offset, origin = packed
    if deadline is None and origin is None:
        return _common_urgency(priority, None, tenant, is_set, best)
    if deadline is not None and abs(skew := offset - (time.time() - time.monotonic())) > 1:
        deadline += skew
    return Urgency(priority, deadline, tenant, is_set, best, Origin(*origin) if origin else None)


_common_urgency = lru_cache(maxsize=64)(Urgency)


class DriverConfig(NamedTuple):
    """Where a user's code is found and how it is set up. A worker serves one program only."""

    id: int
    path: list[str]
    directory: str | None
    """None if it has been deleted."""
    environment: dict[str, str]
    reporting: TelemetryConfig
    namespace: str


class TaskSpec(NamedTuple):
    """What all tasks of one function and one set of options share."""

    name: str
    demand: ResourceDemand
    returns: int = 1
    max_retries: int = 0
    retry_on: bytes | None = None
    """The pickled exception classes that are worth a retry."""
    max_calls: int = 0
    time_limit: float | None = None


class ActorSpec(NamedTuple):
    interface: ActorInterface
    name: tuple[str, str] | None
    """Its namespace and its name."""
    detached: bool
    max_restarts: int
    max_concurrency: int | None
