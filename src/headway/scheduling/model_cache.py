"""Which of a replica's multiplexed models loads next, and which one makes room for it."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from math import inf
from typing import Generic, TypeVar

from headway.scheduling.queue import FairQueue
from headway.scheduling.slots import Slots, class_index

RECENT_SECONDS = 10.0
"""For this long after a class has used a model, the models of less urgent classes leave first."""


@dataclass(eq=False)
class CachedModel:
    tenant: str
    asked_at: float
    priority: float = inf
    """That of its load: its most urgent user's, until the load starts."""
    users: dict[Hashable, float] = field(default_factory=dict)
    """The unfinished work that has asked for the model, with each one's priority."""
    used_at: list[float] = field(default_factory=lambda: [-inf] * 3)  # by class

    def users_above(self, priority: float) -> list[Hashable]:
        """The users of a more urgent class than this priority's."""
        own = class_index(priority)
        return [user for user, other in self.users.items() if class_index(other) < own]


M = TypeVar("M", bound=CachedModel)


class ModelCache(Generic[M]):
    """A model is waiting, then loading, then loaded. At most `capacity` are loading or loaded.

    Each class loads one model at a time, and none while a more urgent class loads. A load never
    evicts a model that a more urgent class is using, unless it has waited `starvation_seconds`.
    """

    def __init__(self, capacity: int, starvation_seconds: float) -> None:
        self.waiting: dict[M, None] = {}  # in order of arrival
        self._capacity = capacity
        self._starvation_seconds = starvation_seconds
        self._last_starved_load = -inf
        self._queue = FairQueue[M]()  # the waiting models, and as taken items the loading ones
        self._slots = Slots(1, by_class=True)
        self._loading: set[M] = set()
        self._loaded: dict[M, None] = {}  # the least recently used first

    def use(self, model: M, user: Hashable, priority: float, now: float) -> None:
        """Queues the model's load if it is new. Call it again to raise a user's priority."""
        model.users[user] = min(priority, model.users.get(user, inf))
        model.used_at[class_index(priority)] = now
        if model in self._loaded:
            self._loaded[model] = self._loaded.pop(model)
        elif model not in self._loading:
            self._requeue(model)

    def release(self, model: M, user: Hashable, now: float) -> bool:
        """Returns True if that drops a load which had not started."""
        if user in model.users:
            model.used_at[class_index(model.users.pop(user))] = now
        if model not in self.waiting:
            return False
        self._requeue(model)
        return not model.users

    def next_load(self, now: float) -> tuple[M, M | None] | None:
        """The model to load now, and the one to unload first. Follow it with `finish_load`."""
        if (head := self._queue.peek()) is None:
            return None
        oldest = next(iter(self.waiting))
        is_due = now - max(oldest.asked_at, self._last_starved_load) >= self._starvation_seconds
        if is_due and (load := self._start(oldest, now, starved=True)):
            self._last_starved_load = now
            return load
        return self._start(head, now, starved=False)

    def finish_load(self, model: M, seconds: float, *, failed: bool) -> None:
        self._queue.charge(model, seconds)
        self._queue.remove(model)
        self._slots.change(model.priority, -1)
        self._loading.remove(model)
        if not failed:
            self._loaded[model] = None

    def _start(self, model: M, now: float, *, starved: bool) -> tuple[M, M | None] | None:
        if not self._slots.has_room(model.priority, starved=starved):
            return None
        victim = None
        if len(self._loading) + len(self._loaded) >= self._capacity:
            victim = max(self._loaded, key=lambda each: _dispensability(each, now), default=None)
            if victim is None or (victim.users_above(model.priority) and not starved):
                return None
            del self._loaded[victim]
        del self.waiting[model]
        self._queue.take(model)
        self._slots.change(model.priority, +1)
        self._loading.add(model)
        return model, victim

    def _requeue(self, model: M) -> None:
        priority = min(model.users.values(), default=inf)
        if priority == model.priority:
            return
        if model in self.waiting:
            self._queue.remove(model)
        model.priority = priority
        if model.users:
            self.waiting[model] = None
            self._queue.push(model, priority, model.tenant)
        else:
            del self.waiting[model]


def _dispensability(model: CachedModel, now: float) -> tuple[int, int]:
    """The most urgent class that uses the model, and that has lately. 3 stands for none."""
    lately = (index for index, when in enumerate(model.used_at) if now - when < RECENT_SECONDS)
    return min(map(class_index, model.users.values()), default=3), next(lately, 3)
