"""Decides which grammars compute their masks now, and which of them the next step waits for."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum, auto
from math import inf
from typing import TypeVar

from headway.scheduling.tokens.limits import SchedulerPolicy
from headway.urgency import PriorityClass

WAIT_SHARE = 0.5
WAIT_SECONDS = 0.002, 0.02
"""A step waits for masks for this share of the last step's time, within these bounds."""
DRAFT_SHARE = 0.2
"""Of that wait: the time that the masks after drafts may add, for all grammars together."""
WASTE_SHARE = 0.02
"""Of that wait: what they may add on average if no draft is accepted, as in a busy batch."""
ACCEPTED_WORTH = 3
"""An accepted draft pays for the masks of this many."""
MESSAGE_SECONDS = 0.0001
"""What asking for masks costs the engine itself."""


class MaskRole(Enum):
    QUICK = auto()
    """Of the best class, and worth waiting for."""
    SLOW = auto()
    """Of the best class. Its sequences sit out the steps that start meanwhile."""
    WORSE = auto()
    """Of a worse class. No step waits for it."""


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
    draft_credit: float = 0.0
    """In seconds. It gets drafts only while this is positive."""
    seconds_per_draft: float = 0.0


D = TypeVar("D", bound=MaskDemand)


class MaskPlanner:
    """Shares the time for masks among classes and tenants, as the scheduler shares steps."""

    def __init__(self, policy: SchedulerPolicy) -> None:
        # If nothing may piggyback, worse work needs masks only for starvation steps.
        self._share = policy.max_slowdown - 1 or policy.starvation_share
        self._worse_at = -inf  # when a worse class may next have masks
        self.wait_seconds = WAIT_SECONDS[0]

    def stepped(self, seconds: float) -> None:
        least, most = WAIT_SECONDS
        self.wait_seconds = min(max(WAIT_SHARE * seconds, least), most)

    def plan(self, demands: Collection[D], best: PriorityClass, now: float) -> list[D]:
        """Gives roles to the `demands` that should start computing masks now, and returns them.

        Each tenant of the best class may have quick masks under way for up to `wait_seconds`,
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
                not role and quick[tenant] + demand.seconds <= self.wait_seconds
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

    def draft_seconds(self, demand: D, demands: Collection[D], accepted: int) -> float:
        """How long the masks after its drafts may hold up the tokens of a demand that has started.

        Steps have `accepted` this many of its last drafts. Only quick grammars get any time: slow
        masks would overrun it, and worse work has no drafts.
        """
        if demand.role is not MaskRole.QUICK:
            return 0
        wait = self.wait_seconds / len(demands)
        earned = WASTE_SHARE * wait + ACCEPTED_WORTH * accepted * demand.seconds_per_draft
        demand.draft_credit = min(demand.draft_credit + earned, DRAFT_SHARE * wait)
        return DRAFT_SHARE * wait if demand.draft_credit > 0 else 0

    def drafted(self, demand: MaskDemand, drafts: int, seconds: float) -> None:
        demand.draft_credit -= seconds
        if drafts:
            demand.seconds_per_draft = seconds / drafts

    def answered(self, demand: MaskDemand, seconds: float, best: PriorityClass, now: float) -> None:
        demand.role, demand.seconds, demand.since = None, seconds, now
        if demand.priority_class > best and self._share:
            self._worse_at = now + (seconds + MESSAGE_SECONDS) / self._share
