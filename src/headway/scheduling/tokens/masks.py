"""Decides which grammars compute their masks now, and which of them the next step waits for."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from math import inf
from typing import TypeVar

from headway.scheduling.tokens.limits import SchedulerPolicy
from headway.urgency import PriorityClass

PATIENCE_SHARE = 0.5
PATIENCE_SECONDS = 0.002, 0.02
"""A step waits for masks for this share of the last step's time, within these bounds."""
MESSAGE_SECONDS = 0.0001
"""What asking for masks costs the engine itself."""


class MaskRole(Enum):
    QUICK = auto()
    """Of the best class, and worth waiting for."""
    SLOW = auto()
    """Of the best class. Its sequences sit out the steps that start meanwhile."""
    WORSE = auto()


@dataclass(eq=False)
class MaskDemand:
    """The sequences of one class and tenant that follow one grammar."""

    priority_class: PriorityClass
    tenant: str
    seconds: float = 0.0
    """What its next masks are expected to take."""
    since: float = 0.0
    """When it began to wait for its turn."""
    role: MaskRole | None = None
    """Set while masks are being computed."""


D = TypeVar("D", bound=MaskDemand)


class MaskPlanner:
    def __init__(self, policy: SchedulerPolicy) -> None:
        # With no guard to ride under, worse work needs masks only for relief.
        self._share = policy.max_slowdown - 1 or policy.starvation_share
        self._worse_at = -inf
        self.patience = PATIENCE_SECONDS[0]

    def stepped(self, seconds: float) -> None:
        least, most = PATIENCE_SECONDS
        self.patience = min(max(PATIENCE_SHARE * seconds, least), most)

    def plan(self, demands: Collection[D], best: PriorityClass, now: float) -> list[D]:
        """Gives a role to those that start now, among the `demands` that want masks or have one.

        Each tenant of the best class may have quick masks under way up to the step's patience,
        and one slow grammar. Worse classes have one grammar between them, within the guard.
        Those that have waited longest go first.
        """
        quick, slow, has_worse = defaultdict[str, float](float), set[str](), False
        started = []
        for demand in sorted(demands, key=lambda d: (d.role is None, d.since)):
            role, tenant = demand.role, demand.tenant
            if demand.priority_class > best:
                if not (role or has_worse) and self._share and now >= self._worse_at:
                    role = MaskRole.WORSE
                has_worse |= role is not None
            elif role is MaskRole.QUICK or (
                not role and quick[tenant] + demand.seconds <= self.patience
            ):
                role = MaskRole.QUICK
                quick[tenant] += demand.seconds
            elif role or tenant not in slow:
                role = MaskRole.SLOW
                slow.add(tenant)
            if role and not demand.role:
                demand.role = role
                started.append(demand)
        return started

    def answered(self, demand: MaskDemand, seconds: float, best: PriorityClass, now: float) -> None:
        demand.role, demand.seconds, demand.since = None, seconds, now
        if demand.priority_class > best and self._share:
            self._worse_at = now + (seconds + MESSAGE_SECONDS) / self._share
