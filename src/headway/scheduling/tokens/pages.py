"""The pool of KV pages: which are held, which are cached, and which to reuse next."""

from collections import Counter
from dataclasses import dataclass

from headway.scheduling.queue import FairQueue
from headway.urgency import PriorityClass


@dataclass(slots=True)
class _Cached:
    page_hash: bytes
    priority: float  # the best that has used the page


class PagePool:
    """A page is *held* by one or more sequences, *idle* in the prefix cache, or *free*."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._cached: dict[int, _Cached] = {}  # held or idle
        self._by_hash: dict[bytes, int] = {}
        self._idle = FairQueue[int]()  # what worse priorities left goes first, then the oldest
        self._idle_by_class = Counter[PriorityClass]()
        self._free: list[int] = []  # a stack, so that memory already touched is used again
        self._untouched = 0  # pages from here up are free too

    @property
    def unheld(self) -> int:
        return self.size - len(self._holders)

    @property
    def idle(self) -> int:
        return len(self._idle)

    def available_to(self, priority: float) -> int:
        """The unheld pages, less those that better classes left, up to half the pool."""
        own = PriorityClass.of(priority)
        better = sum(count for other, count in self._idle_by_class.items() if other < own)
        return self.unheld - min(better, self.size // 2)

    def holders(self, page: int) -> int:
        return self._holders.get(page, 0)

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
            page = self._evict()
        self._holders[page] = 1
        return page

    def share(self, page: int, priority: float) -> None:
        """Holds a cached page, for reading."""
        if page not in self._holders:
            self._leave_idle(page)
        self._holders[page] = self.holders(page) + 1
        self._cached[page].priority = min(self._cached[page].priority, priority)

    def publish(self, page: int, page_hash: bytes, priority: float) -> None:
        """Offers a held, full page to the prefix cache."""
        if page_hash not in self._by_hash:
            self._by_hash[page_hash] = page
            self._cached[page] = _Cached(page_hash, priority)

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        del self._holders[page]
        if cached := self._cached.get(page):
            self._idle.push(page, -cached.priority)
            self._idle_by_class[PriorityClass.of(cached.priority)] += 1
        else:
            self._free.append(page)

    def forget(self) -> None:
        """Empties the prefix cache of its idle pages."""
        while self._idle:
            self._free.append(self._evict())

    def _evict(self) -> int:
        page = self._idle.peek()
        assert page is not None, "every page is held"
        self._leave_idle(page)
        del self._by_hash[self._cached.pop(page).page_hash]
        return page

    def _leave_idle(self, page: int) -> None:
        self._idle.remove(page)
        self._idle_by_class[PriorityClass.of(self._cached[page].priority)] -= 1
