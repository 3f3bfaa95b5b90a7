"""A pool of pages or state slots: which are held, which are cached, and which to reuse next."""

from collections import Counter
from dataclasses import dataclass
from itertools import chain, count

from headway.scheduling.queue import FairQueue
from headway.urgency import NAMED_PRIORITIES, PriorityClass

MAX_EXPENDABLE_SNAPSHOTS = 6
"""How many each class keeps on the mere chance of a hit."""
UNTRIMMED_SLOTS = 4
"""This many free slots keep their memory, so that a lone request meets no page faults. Bulk work
takes them last, or a chat beside it would pay for the faults of the job's memory."""


@dataclass(slots=True)
class _CacheEntry:
    page_hash: bytes
    priority: float  # the best that has used the page
    is_expendable: bool
    idle_since: int = 0  # counted in releases


class PagePool:
    """A page is *held* by one or more sequences, *idle* in the prefix cache, or *free*.

    Idle pages that worse priorities left are evicted first, and within a priority the oldest. But
    *expendable* pages go first while they are most of the idle ones, so that one long prompt cannot
    flush the cache. A page stops being expendable when it is reused.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._cached: dict[int, _CacheEntry] = {}  # held or idle
        self._by_hash: dict[bytes, int] = {}
        self._idle = {True: FairQueue[int](), False: FairQueue[int]()}  # by `is_expendable`
        self._idle_by_class = Counter[PriorityClass]()
        self._releases = count()
        self._free: list[int] = []  # a stack, so that memory already touched is used again
        self._untouched = 0  # pages from here up are free too

    @property
    def unheld(self) -> int:
        return self.size - len(self._holders)

    @property
    def idle(self) -> int:
        return sum(map(len, self._idle.values()))

    def available_to(self, priority: float) -> int:
        """The unheld pages, less the idle ones that better classes left, up to half the pool."""
        return self.unheld - min(self._idle_of_better(priority), self.size // 2)

    def available_to_drafts(self, priority: float) -> int:
        """The pages that can be allocated without evicting any that a better class left."""
        return self.unheld - self._idle_of_better(priority)

    def holders(self, page: int) -> int:
        return self._holders.get(page, 0)

    def is_cached(self, page: int) -> bool:
        return page in self._cached

    def find(self, page_hash: bytes) -> int | None:
        return self._by_hash.get(page_hash)

    def allocate(self) -> int:
        """Holds a page whose content may be overwritten. There must be an unheld one."""
        if self._free:
            page = self._free.pop()
        elif self._untouched < self.size:
            page = self._untouched
            self._untouched += 1
        else:
            page = self._evict(self._next_to_evict())
        self._holders[page] = 1
        return page

    def share(self, page: int, priority: float) -> None:
        """Holds a cached page, for reading."""
        if page not in self._holders:
            self._leave_idle(page)
        self._holders[page] = self.holders(page) + 1
        entry = self._cached[page]
        entry.priority, entry.is_expendable = min(entry.priority, priority), False

    def publish(
        self, page: int, page_hash: bytes, priority: float, *, is_expendable: bool = False
    ) -> int:
        """Adds a held page to the prefix cache. Nobody may write it from now on.

        Returns the page that the caller then holds, which is the cache's own if it had the hash.
        """
        if (twin := self.find(page_hash)) is None:
            self._by_hash[page_hash] = page
            self._cached[page] = _CacheEntry(page_hash, priority, is_expendable)
            return page
        self.share(twin, priority)
        self.release(page)
        return twin

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        del self._holders[page]
        if page in self._cached:
            self._become_idle(page)
        else:
            self._free.append(page)

    def demote(self, page: int, priority: float) -> None:
        """Makes a cached page expendable, unless it is held or a better class has used it."""
        entry = self._cached[page]
        is_spared = self._class_of(page) < PriorityClass.of(priority)
        if not (is_spared or entry.is_expendable or self.holders(page)):
            self._leave_idle(page)
            entry.is_expendable = True
            self._become_idle(page)

    def discard(self, page: int) -> None:
        """Frees a cached page, unless it is held."""
        if not self.holders(page):
            self._free.append(self._evict(page))

    def clear(self) -> None:
        while self.idle:
            self._free.append(self._evict(self._next_to_evict()))

    def _idle_of_better(self, priority: float) -> int:
        own = PriorityClass.of(priority)
        return sum(idle for other, idle in self._idle_by_class.items() if other < own)

    def _next_to_evict(self) -> int:
        expendable, other = self._idle[True].peek(), self._idle[False].peek()
        if expendable is None:
            assert other is not None, "every page is held"
            return other
        if other is None:
            return expendable
        first, second = self._cached[expendable], self._cached[other]
        if first.priority != second.priority:
            return expendable if first.priority > second.priority else other
        is_crowding = len(self._idle[True]) > len(self._idle[False])
        return expendable if is_crowding or first.idle_since < second.idle_since else other

    def _class_of(self, page: int) -> PriorityClass:
        return PriorityClass.of(self._cached[page].priority)

    def _evict(self, page: int) -> int:
        self._leave_idle(page)
        del self._by_hash[self._cached.pop(page).page_hash]
        return page

    def _become_idle(self, page: int) -> None:
        entry = self._cached[page]
        entry.idle_since = next(self._releases)
        self._idle[entry.is_expendable].push(page, -entry.priority)
        self._idle_by_class[self._class_of(page)] += 1

    def _leave_idle(self, page: int) -> None:
        self._idle[self._cached[page].is_expendable].remove(page)
        self._idle_by_class[self._class_of(page)] -= 1


class SnapshotPool(PagePool):
    """A pool of state slots, which are few and take tens of megabytes each."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._trimmed = 0  # this many free slots, at the bottom of the stack, take no memory

    def trim(self, most: int) -> list[int]:
        """Chooses free slots whose memory is to be given back. They will be used last."""
        while self._discard_surplus():
            pass
        start = self._trimmed
        self._free[start:] = sorted(self._free[start:], reverse=True)
        self._trimmed = max(start, min(start + most, len(self._free) - UNTRIMMED_SLOTS))
        return sorted(self._free[start : self._trimmed])

    def available_to_drafts(self, priority: float) -> int:
        if self._is_crowded and PriorityClass.of(priority) is PriorityClass.NORMAL:
            priority = NAMED_PRIORITIES["bulk"]  # to evict a normal one may take an interactive one
        return super().available_to_drafts(priority)

    def allocate(self) -> int:
        if len(self._free) == self._trimmed:  # rather than touch more memory
            self._discard_surplus()
        slot = super().allocate()
        self._trimmed = min(self._trimmed, len(self._free))
        return slot

    def allocate_for_bulk(self) -> int:
        """Leaves `UNTRIMMED_SLOTS` that have their memory, while there are slots that have none."""
        if len(self._free) - self._trimmed <= UNTRIMMED_SLOTS:
            self._discard_surplus()
        left = self._free[self._trimmed :]
        if len(left) > UNTRIMMED_SLOTS or not (self._trimmed or self._untouched < self.size):
            return self.allocate()
        del self._free[self._trimmed :]
        slot = super().allocate()
        self._trimmed = len(self._free)
        self._free += left
        return slot

    @property
    def _is_crowded(self) -> bool:
        return self._idle_by_class[PriorityClass.INTERACTIVE] > self.size // 2

    def _discard_surplus(self) -> bool:
        """Frees the oldest expendable snapshot of a class that has too many, if there is one."""
        most = min(MAX_EXPENDABLE_SNAPSHOTS, self.size // 4)
        for priority_class in reversed(PriorityClass):
            slots = [s for s in self._idle[True] if self._class_of(s) is priority_class]
            if len(slots) > most:
                self.discard(self._oldest(slots))
                return True
        return False

    def _next_to_evict(self) -> int:
        """Interactive chats have only half of the pool to themselves. Beyond that, their snapshots
        compete with normal ones by age, or chats long over would leave the others no cache."""
        slot = super()._next_to_evict()
        if not (self._is_crowded and self._class_of(slot) is PriorityClass.NORMAL):
            return slot
        idle = chain(*self._idle.values())
        better = (each for each in idle if self._class_of(each) is PriorityClass.INTERACTIVE)
        return self._oldest([slot, *better])

    def _oldest(self, slots: list[int]) -> int:
        return min(slots, key=lambda slot: self._cached[slot].idle_since)
