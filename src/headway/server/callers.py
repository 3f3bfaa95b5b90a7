"""Whom a request is from."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import Any

from headway.urgency import DEFAULT_URGENCY, Urgency

SCOPE_ENTRY = "headway.caller"


@dataclass(frozen=True)
class Caller:
    """What a key stands for. It does not hold the key."""

    tenant: str = DEFAULT_URGENCY.tenant
    admin: bool = False
    priority: float | None = None
    """The default for its requests."""
    best_priority: float = -inf

    def urgency(self) -> Urgency:
        """Before any priority has been chosen."""
        priority = max(DEFAULT_URGENCY.priority, self.best_priority)
        return Urgency(priority, tenant=self.tenant, best_priority=self.best_priority)


OPERATOR = Caller(admin=True)
"""The holder of `--api-key`, and anybody on a server without keys."""


def caller_of(scope: Mapping[str, Any]) -> Caller:
    caller: Caller = scope.get(SCOPE_ENTRY, OPERATOR)
    return caller
