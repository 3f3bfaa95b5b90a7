"""The records that messages carry."""

from functools import lru_cache
from typing import NamedTuple

from headway.runtime.backend import ActorInterface
from headway.scheduling.resources import Demand
from headway.urgency import DEFAULT_URGENCY, Urgency

STREAMING = 0
"""As a number of returns. Such work has one ref, which is ready when its generator has ended."""

PackedUrgency = tuple[float, float | None, str, bool] | None


def pack_urgency(urgency: Urgency) -> PackedUrgency:
    """As a tuple, which pickles several times faster. None is the default urgency."""
    if urgency is DEFAULT_URGENCY:
        return None
    return urgency.priority, urgency.deadline, urgency.tenant, urgency.is_set


@lru_cache(maxsize=64)
def unpack_urgency(packed: PackedUrgency) -> Urgency:
    return DEFAULT_URGENCY if packed is None else Urgency(*packed)


class Program(NamedTuple):
    """Where a user's code is found and how it is set up. A worker serves one program only."""

    id: int
    path: list[str]
    directory: str
    environment: dict[str, str]
    log_level: int | None
    namespace: str


class TaskSpec(NamedTuple):
    """What all tasks of one function and one set of options share."""

    name: str
    demand: Demand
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
