"""Urgency: the priority, deadline and tenant that travel with every piece of work."""

import math
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from headway.exceptions import InvalidRequest
from headway.validation.values import SECONDS, TEXT, is_finite_number

Priority = float | str
"""A finite number, lowest first, or one of "interactive", "normal" and "bulk"."""

NAMED_PRIORITIES = {"interactive": -10.0, "normal": 0.0, "bulk": 10.0}
_MOST_URGENT = math.nextafter(-sys.float_info.max, 0)
"""The most urgent priority that a user can have. The one float below it is `slots.CONTROL`, which
reaches a replica's control methods."""


class PriorityClass(IntEnum):
    """Priorities that share batches. A lower class is more urgent."""

    INTERACTIVE = -1
    NORMAL = 0
    BULK = 1

    @staticmethod
    def of(priority: float) -> "PriorityClass":
        return _CLASS_BY_SIGN[(priority > 0) - (priority < 0)]


_CLASS_BY_SIGN = {member.value: member for member in PriorityClass}


class Origin(NamedTuple):
    """The HTTP request that work is done for, as logs and traces know it."""

    request_id: str | None
    """None in a batch that serves several requests."""
    collector: str | None = None
    """The endpoint for the request's spans, if it is traced."""
    parent: Mapping[str, str] | None = None
    """The `traceparent` and `tracestate` of the span that submitted the work."""
    sent: float = 0.0
    """When the work was submitted, on the wall clock."""

    @property
    def trace_id(self) -> str | None:
        return self.parent["traceparent"].split("-")[1] if self.parent else None


@dataclass(frozen=True, slots=True)
class Urgency:
    """How soon work should run, when it stops being wanted, and whose share it counts against."""

    priority: float = 0.0
    deadline: float | None = None
    """An instant on the clock of `time.monotonic`."""
    tenant: str = "default"
    is_set: bool = field(default=False, compare=False, repr=False)
    """Whether somebody chose the priority. Only then is it donated to work that this waits for."""
    best_priority: float = field(default=-math.inf, compare=False, repr=False)
    """The most urgent priority that the request's API key allows. `override` clamps to it."""
    origin: Origin | None = field(default=None, compare=False, repr=False)
    """The origin does not affect order. It is here because it must travel wherever urgency does."""

    @property
    def priority_class(self) -> PriorityClass:
        return PriorityClass.of(self.priority)

    def override(
        self,
        priority: Priority | None = None,
        *,
        timeout: float | None = None,
        tenant: str | None = None,
    ) -> "Urgency":
        """Returns this urgency with the given parts replaced.

        `timeout` is in seconds from now. It can bring the deadline forward, never put it back.
        Raises `InvalidRequest` for a value that cannot be used.
        """
        deadline = self.deadline
        if timeout is not None:
            SECONDS.check("timeout", timeout)
            asked = time.monotonic() + timeout
            deadline = asked if deadline is None else min(deadline, asked)
        if tenant is not None:
            TEXT.check("tenant", tenant)
        number, is_set, best = self.priority, self.is_set, self.best_priority
        if priority is not None:
            number, is_set = max(parse_priority(priority), best), True
        return Urgency(number, deadline, tenant or self.tenant, is_set, best, self.origin)


def has_expired(urgency: Urgency) -> bool:
    return urgency.deadline is not None and urgency.deadline <= time.monotonic()


def parse_priority(priority: object) -> float:
    """Turns a priority's name or number into its number, or raises `InvalidRequest`."""
    if isinstance(priority, str) and priority in NAMED_PRIORITIES:
        return NAMED_PRIORITIES[priority]
    if is_finite_number(priority):
        return max(float(priority), _MOST_URGENT)
    raise InvalidRequest(
        f"priority must be a finite number or one of {', '.join(NAMED_PRIORITIES)}; "
        f"got {priority!r:.60}",
        "priority",
    )


DEFAULT_URGENCY = Urgency()
_current = ContextVar("urgency", default=DEFAULT_URGENCY)


def current_urgency() -> Urgency:
    """The urgency that work submitted from here takes, unless told otherwise."""
    return _current.get()


def adopt_urgency(urgency: Urgency) -> None:
    """Sets the urgency of this thread or asyncio task, which is about to run somebody's work."""
    _current.set(urgency)


@contextmanager
def urgency(
    priority: Priority | None = None, *, timeout: float | None = None, tenant: str | None = None
) -> Iterator[Urgency]:
    """Sets the urgency of all work submitted inside the block.

    What is left out is inherited from the enclosing block, and the earliest deadline wins.
    `timeout` is in seconds from now.
    """
    inner = current_urgency().override(priority, timeout=timeout, tenant=tenant)
    token = _current.set(inner)
    try:
        yield inner
    finally:
        _current.reset(token)
