"""One caller's choice of replica for each call, and the calls that it holds back meanwhile."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import Generic, TypeVar

from headway.scheduling.routing.affinity import PrefixHashes, PrefixIndex
from headway.scheduling.slots import class_index
from headway.scheduling.starvation import Starvation
from headway.scheduling.tasks.mailbox import Mailbox, QueuedCall
from headway.scheduling.tokens.limits import SchedulerPolicy

R = TypeVar("R", bound=Hashable)
_SPARE_LANES = 8
"""Up to this many are kept while empty, so that a lone call need not make one."""
_SLACK, _SLACK_SHARE = 4, 1.25
"""How much more work than the idlest a replica may have, and still be preferred for its prefix."""


@dataclass(slots=True, eq=False)
class _Replica(Generic[R]):
    id: R
    sent: list[int] = field(default_factory=lambda: [0, 0, 0])  # and unfinished, by class
    last_chosen: int = 0


@dataclass(slots=True, eq=False)
class PendingCall(QueuedCall):
    lane: "_Lane | None" = None
    replica: _Replica[Hashable] | None = None
    """None while it is held."""
    sent_at: float | None = None
    """If it was held first."""
    seniority: tuple[float, int] = (0, 0)
    prefix_hashes: PrefixHashes = ()


class _Lane:
    """One tenant's calls of one class."""

    def __init__(self, key: tuple[int, str], balancer: "Balancer[R]") -> None:
        self.key = key
        self.members = 0
        self.held: dict[PendingCall, None] = {}
        self.mailbox: Mailbox[PendingCall] | None = None  # made when a call is first held
        self.sent: dict[Hashable, dict[float, int]] = {}  # by replica and priority
        self._balancer = balancer

    def open_replicas(self, priority: float, starved: bool = False) -> list[_Replica[Hashable]]:
        window, found = self._balancer.window, []
        for replica in self._balancer.replicas.values():
            ahead = 0
            if sent := self.sent.get(replica):
                for other, number in sent.items():
                    if other == priority or (other < priority and not starved):
                        ahead += number
            if ahead < window:
                found.append(replica)
        return found  # type: ignore[return-value]

    def has_room(self, priority: float, *, starved: bool = False) -> bool:
        return bool(self.open_replicas(priority, starved))


class Balancer(Generic[R]):
    """A replica is sent `window` calls of each lane, so the order among classes and tenants is for
    the replica to decide. The rest wait here, to go wherever room comes first."""

    def __init__(self, load: Callable[[R], Sequence[int]]) -> None:
        """`load` gives all callers' work at a replica, by class."""
        self.window = 0
        self.replicas: dict[R, _Replica[R]] = {}
        self.held = 0
        self.unfinished = 0
        self._load = load
        self._lanes: dict[tuple[int, str], _Lane] = {}
        self._clock = count(1)
        self._prefixes = PrefixIndex[Hashable]()

    def set_replicas(self, ids: Iterable[R]) -> None:
        self.replicas = {id: self.replicas.get(id) or _Replica(id) for id in ids}

    def add(self, ticket: PendingCall, now: float) -> bool:
        """Returns whether it has a replica at once."""
        priority = ticket.urgency.priority
        key = class_index(priority), ticket.urgency.tenant
        lane = self._lanes.get(key)
        if lane is None:
            lane = self._lanes[key] = _Lane(key, self)
        lane.members += 1
        self.unfinished += 1
        ticket.lane, ticket.replica, ticket.sent_at = lane, None, None
        if not lane.held and (choices := lane.open_replicas(priority)):
            self._assign(ticket, lane, choices)
            return True
        if lane.mailbox is None:
            lane.mailbox = Mailbox(
                {}, Starvation(SchedulerPolicy.starvation_seconds, SchedulerPolicy.starvation_share)
            )
        ticket.seniority = priority, next(self._clock)
        lane.mailbox.add(ticket, now)
        lane.held[ticket] = None
        self.held += 1
        return False

    def remove(self, ticket: PendingCall, now: float) -> None:
        """Takes out a call, held or sent."""
        lane, replica, priority = ticket.lane, ticket.replica, ticket.urgency.priority
        assert lane
        if replica:
            replica.sent[lane.key[0]] -= 1
            sent = lane.sent[replica]
            sent[priority] -= 1
            if not sent[priority]:
                del sent[priority]
                if not sent:
                    del lane.sent[replica]
            if ticket.sent_at is not None and lane.mailbox:
                lane.mailbox.finish([ticket], now - ticket.sent_at, now)
        elif lane.mailbox:
            lane.mailbox.discard(ticket)
            del lane.held[ticket]
            self.held -= 1
        self.unfinished -= 1
        lane.members -= 1
        if not lane.members and len(self._lanes) > _SPARE_LANES:
            del self._lanes[lane.key]

    def release(self, now: float, like: PendingCall | None = None) -> Iterator[PendingCall]:
        """Gives replicas to held calls while there is room: to all, or in one call's lane."""
        for lane in [like.lane] if like else sorted(self._lanes.values(), key=attrgetter("key")):
            while lane and lane.held and lane.mailbox and (turn := lane.mailbox.take(now, lane)):
                ticket, priority = turn[0], turn[0].urgency.priority
                del lane.held[ticket]
                self.held -= 1
                ticket.sent_at = now
                choices = lane.open_replicas(priority) or lane.open_replicas(priority, starved=True)
                self._assign(ticket, lane, choices)
                yield ticket

    def held_calls(self) -> list[PendingCall]:
        return [ticket for lane in self._lanes.values() for ticket in lane.held]

    def depths(self) -> dict[tuple[str, float], int]:
        """How many calls are held, by tenant and class."""
        lanes = self._lanes.items()
        return {(tenant, index - 1): len(lane.held) for (index, tenant), lane in lanes if lane.held}

    def to_shed(self) -> PendingCall:
        """The least urgent, newest held call of the tenant with most held."""
        held: dict[str, int] = {}
        for (_, tenant), lane in self._lanes.items():
            held[tenant] = held.get(tenant, 0) + len(lane.held)
        lasts = [max(lane.held, key=_seniority) for lane in self._lanes.values() if lane.held]
        return max(lasts, key=lambda ticket: (held[ticket.urgency.tenant], ticket.seniority))

    def _assign(self, ticket: PendingCall, lane: _Lane, choices: list[_Replica[Hashable]]) -> None:
        index, replica = lane.key[0], choices[0]
        if len(choices) > 1:
            replica = min(choices, key=lambda each: self._work(each, index))
            if ticket.prefix_hashes:
                replica = self._holder(ticket, index, choices, replica)
            replica.last_chosen = next(self._clock)
        if ticket.prefix_hashes:
            self._prefixes.sent(
                ticket.urgency.tenant, ticket.prefix_hashes, replica.id, self.replicas
            )
        ticket.replica = replica
        replica.sent[index] += 1
        sent = lane.sent.setdefault(replica, {})
        sent[ticket.urgency.priority] = sent.get(ticket.urgency.priority, 0) + 1

    def _holder(
        self,
        ticket: PendingCall,
        index: int,
        choices: list[_Replica[Hashable]],
        idlest: _Replica[Hashable],
    ) -> _Replica[Hashable]:
        """One that has the call's prefix, unless it has clearly more work than the idlest."""
        by_id = {each.id: each for each in choices}
        holders = [
            by_id[id]
            for id in self._prefixes.holders(ticket.urgency.tenant, ticket.prefix_hashes, by_id)
        ]
        best = min(holders, key=lambda each: self._work(each, index), default=idlest)
        limit = _SLACK + _SLACK_SHARE * self._work(idlest, index)[0]
        return best if self._work(best, index)[0] <= limit else idlest

    def _work(self, replica: _Replica[Hashable], index: int) -> tuple[int, int, int]:
        """This caller's own calls count twice, since the replica may not have seen them yet."""
        load = self._load(replica.id)  # type: ignore[arg-type]
        ahead = sum(replica.sent[: index + 1]) + sum(load[: index + 1])
        return ahead, sum(replica.sent) + sum(load), replica.last_chosen


_seniority = attrgetter("seniority")
