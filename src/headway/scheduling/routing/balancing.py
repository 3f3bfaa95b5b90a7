"""Load balancing: one caller's choice of replica for each call, and the calls that it holds."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from typing import Any, Generic, TypeVar

from headway.scheduling.routing.affinity import ModelIndex, PrefixHashes, PrefixIndex
from headway.scheduling.slots import class_index
from headway.scheduling.starvation import Starvation
from headway.scheduling.tasks.mailbox import Mailbox, QueuedCall
from headway.scheduling.tokens.limits import SchedulerPolicy

R = TypeVar("R", bound=Hashable)
_SPARE_GROUPS = 8
"""Up to this many groups are kept while empty, so that a lone call need not make one."""
_SLACK, _SLACK_SHARE = 4, 1.25
"""How much more work than the idlest a replica may have, and still be preferred for its prefix."""
HOLDER_SECONDS, MAX_WAITING_FOR_HOLDERS = 1.0, 64
"""How long a call waits for a busy replica that has its model, and how many of a group may. After
that the model is worth a copy on another replica."""


@dataclass(slots=True, eq=False)
class _ReplicaLoad:
    id: Any
    sent: list[int] = field(default_factory=lambda: [0, 0, 0])  # unfinished calls, by class
    last_chosen: int = 0


@dataclass(slots=True, eq=False)
class PendingCall(QueuedCall):
    """An unfinished call: held by the balancer, or sent to a replica."""

    group: "_CallGroup | None" = None
    replica: _ReplicaLoad | None = None
    """None while the call is held."""
    sent_at: float | None = None
    """Set only if the call was held first."""
    shed_order: tuple[float, int] = (0, 0)
    prefix_hashes: PrefixHashes = ()
    model: int | None = None
    """The hash of the multiplexed model that the call is for."""


class _CallGroup:
    """One tenant's calls of one class."""

    def __init__(self, key: tuple[int, str], balancer: "Balancer[R]") -> None:
        self.key = key
        self.members = 0
        self.held: dict[PendingCall, None] = {}
        self.mailbox: Mailbox[PendingCall] | None = None  # made when a call is first held
        self.for_holders: dict[PendingCall, float] = {}
        """Held calls that left the mailbox to wait for their model's replica, and until when."""
        self.sent: dict[Hashable, dict[float, int]] = {}  # by replica and priority
        self._balancer = balancer

    def open_replicas(self, priority: float, starved: bool = False) -> list[_ReplicaLoad]:
        """The replicas with room in their window. A starved call ignores better calls there."""
        window, found = self._balancer.window, []
        for replica in self._balancer.replicas.values():
            ahead = 0
            if sent := self.sent.get(replica):
                for other, number in sent.items():
                    if other == priority or (other < priority and not starved):
                        ahead += number
            if ahead < window:
                found.append(replica)
        return found

    def has_room(self, priority: float, *, starved: bool = False) -> bool:
        return bool(self.open_replicas(priority, starved))


class Balancer(Generic[R]):
    """Sends each call to the least loaded replica, or to one that has its prefix or model.

    A replica is sent `window` calls of each tenant and class, so that the replica decides the order
    among tenants and classes. Further calls are held here, and go wherever room comes first.
    """

    def __init__(self, load: Callable[[R], Sequence[int]]) -> None:
        """`load` gives all callers' work at a replica, by class."""
        self.window = 0
        self.replicas: dict[R, _ReplicaLoad] = {}
        self.models = ModelIndex[R]()
        self.held = 0
        self.unfinished = 0
        self._load = load
        self._groups: dict[tuple[int, str], _CallGroup] = {}
        self._clock = count(1)
        self._prefixes = PrefixIndex[Hashable]()

    def set_replicas(self, ids: Iterable[R]) -> None:
        self.replicas = {id: self.replicas.get(id) or _ReplicaLoad(id) for id in ids}

    def add(self, call: PendingCall, now: float) -> bool:
        """Returns True if the call got a replica at once, and False if it is held."""
        priority = call.urgency.priority
        key = class_index(priority), call.urgency.tenant
        group = self._groups.get(key)
        if group is None:
            group = self._groups[key] = _CallGroup(key, self)
        group.members += 1
        self.unfinished += 1
        call.group, call.replica, call.sent_at = group, None, None
        if not group.held and (choices := group.open_replicas(priority)):
            if call.model is not None:
                choices = self._for_model(call, choices, may_wait=True)
            if choices:
                self._assign(call, group, choices)
                return True
        if group.mailbox is None:
            limits = SchedulerPolicy.starvation_seconds, SchedulerPolicy.starvation_share
            group.mailbox = Mailbox({}, Starvation(*limits))
        call.shed_order = priority, next(self._clock)
        group.mailbox.add(call, now)
        group.held[call] = None
        self.held += 1
        return False

    def remove(self, call: PendingCall, now: float) -> None:
        """Takes out a call, held or sent."""
        group, replica, priority = call.group, call.replica, call.urgency.priority
        assert group
        if replica:
            replica.sent[group.key[0]] -= 1
            sent = group.sent[replica]
            sent[priority] -= 1
            if not sent[priority]:
                del sent[priority]
                if not sent:
                    del group.sent[replica]
            if call.sent_at is not None and group.mailbox:
                group.mailbox.finish([call], now - call.sent_at, now)
        elif group.mailbox:
            if group.for_holders.pop(call, None) is None:
                group.mailbox.discard(call)
            else:
                group.mailbox.finish([call], 0, now)
            del group.held[call]
            self.held -= 1
        self.unfinished -= 1
        group.members -= 1
        if not group.members and len(self._groups) > _SPARE_GROUPS:
            del self._groups[group.key]

    def release(self, now: float, beside: PendingCall | None = None) -> Iterator[PendingCall]:
        """Gives replicas to held calls while there is room: in all groups, or in `beside`'s."""
        groups = [beside.group] if beside else sorted(self._groups.values(), key=attrgetter("key"))
        for group in filter(None, groups):
            for call, choices in self._releasable(group, now):
                del group.held[call]
                self.held -= 1
                call.sent_at = now
                self._assign(call, group, choices)
                yield call

    def held_calls(self) -> list[PendingCall]:
        return [call for group in self._groups.values() for call in group.held]

    def depths(self) -> dict[tuple[str, float], int]:
        """How many calls are held, by tenant and class."""
        groups = self._groups.items()
        return {(tenant, n - 1): len(group.held) for (n, tenant), group in groups if group.held}

    def to_shed(self) -> PendingCall:
        """The least urgent, newest held call of the tenant with most held."""
        held: dict[str, int] = {}
        for (_, tenant), group in self._groups.items():
            held[tenant] = held.get(tenant, 0) + len(group.held)
        order = attrgetter("shed_order")
        lasts = [max(group.held, key=order) for group in self._groups.values() if group.held]
        return max(lasts, key=lambda call: (held[call.urgency.tenant], call.shed_order))

    def _releasable(
        self, group: _CallGroup, now: float
    ) -> Iterator[tuple[PendingCall, list[_ReplicaLoad]]]:
        """The calls that can go now, with their choices. They pass those that wait for holders."""
        for call, until in list(group.for_holders.items()):
            choices = group.open_replicas(call.urgency.priority, starved=now >= until)
            if choices := self._for_model(call, choices, may_wait=now < until):
                del group.for_holders[call]
                yield call, choices
        while group.held and group.mailbox and (taken := group.mailbox.take(now, group)):
            call, priority = taken[0], taken[0].urgency.priority
            choices = group.open_replicas(priority) or group.open_replicas(priority, starved=True)
            may_wait = len(group.for_holders) < MAX_WAITING_FOR_HOLDERS
            if choices := self._for_model(call, choices, may_wait=may_wait):
                yield call, choices
            else:
                group.for_holders[call] = now + HOLDER_SECONDS

    def _for_model(
        self, call: PendingCall, choices: list[_ReplicaLoad], *, may_wait: bool
    ) -> list[_ReplicaLoad]:
        """The choices that have the call's model, or else those with fewest models. Empty if the
        call should wait for another replica, which has the model or has yet to say."""
        model, models = call.model, self.models
        if model is None or len(self.replicas) == 1:
            return choices
        if holders := [each for each in choices if models.holds(each.id, model)]:
            return holders
        if may_wait and any(models.may_hold(id, model) for id in self.replicas):
            return []
        fewest = min((models.count(each.id) for each in choices), default=0)
        return [each for each in choices if models.count(each.id) == fewest]

    def _assign(self, call: PendingCall, group: _CallGroup, choices: list[_ReplicaLoad]) -> None:
        index, replica = group.key[0], choices[0]
        if len(choices) > 1:
            replica = min(choices, key=lambda each: self._work(each, index))
            if call.prefix_hashes:
                replica = self._holder(call, index, choices, replica)
            replica.last_chosen = next(self._clock)
        if call.prefix_hashes:
            self._prefixes.sent(call.urgency.tenant, call.prefix_hashes, replica.id, self.replicas)
        if call.model is not None:
            self.models.sent(call.model, replica.id)
        call.replica = replica
        replica.sent[index] += 1
        sent = group.sent.setdefault(replica, {})
        sent[call.urgency.priority] = sent.get(call.urgency.priority, 0) + 1

    def _holder(
        self, call: PendingCall, index: int, choices: list[_ReplicaLoad], idlest: _ReplicaLoad
    ) -> _ReplicaLoad:
        """A replica that has the call's prefix, unless it has clearly more work than the idlest."""
        by_id = {each.id: each for each in choices}
        ids = self._prefixes.holders(call.urgency.tenant, call.prefix_hashes, by_id)
        holders = [by_id[id] for id in ids]
        best = min(holders, key=lambda each: self._work(each, index), default=idlest)
        limit = _SLACK + _SLACK_SHARE * self._work(idlest, index)[0]
        return best if self._work(best, index)[0] <= limit else idlest

    def _work(self, replica: _ReplicaLoad, index: int) -> tuple[int, int, int]:
        """This caller's own calls count twice, since the replica may not have seen them yet."""
        load = self._load(replica.id)
        ahead = sum(replica.sent[: index + 1]) + sum(load[: index + 1])
        return ahead, sum(replica.sent) + sum(load), replica.last_chosen
