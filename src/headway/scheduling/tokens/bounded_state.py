"""Allocates the state that does not grow with a sequence: sliding windows and recurrent state.

Such state forgets the past, so a sequence cannot go back to just any position. It can resume at a
*boundary*, a whole number of pages from its start, if the prefix cache still has the state there:
the pages of the window that ends at the boundary, or a snapshot of the recurrent state.

A sequence publishes the state of the boundaries that it passes as expendable. `KVCacheManager`
chooses those that are worth more, and has them retained or pinned.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from headway.scheduling.tokens.limits import BackendCapacity
from headway.scheduling.tokens.pages import PagePool
from headway.scheduling.tokens.sequence import Sequence

SNAPSHOT_SPACING = 256
"""In tokens. Of the expendable snapshots within one such stretch, only the last is kept."""


class BoundedStateManager(ABC):
    """The pool of one kind of state. In it, a "page" may be a state slot."""

    def __init__(self, pool_size: int, page_size: int, lookback: int) -> None:
        """Resuming at a boundary needs what is cached under its last `lookback` page hashes."""
        self.pool = PagePool(pool_size)
        self._page_size = page_size
        self._lookback = lookback
        self._pins: dict[Sequence, dict[int, list[int]]] = {}  # the pages, by boundary

    @abstractmethod
    def held(self, sequence: Sequence) -> list[int]:
        """The sequence's pages, apart from its pins."""

    @abstractmethod
    def needed(self, sequence: Sequence, boundary: int) -> int:
        """How many pages the sequence runs with, once it has computed up to `boundary`."""

    @abstractmethod
    def lacking(self, sequence: Sequence) -> int:
        """How many pages `fill` would allocate."""

    @abstractmethod
    def fill(self, sequence: Sequence) -> None:
        """Allocates what the sequence needs for its next step."""

    @abstractmethod
    def commit(self, sequence: Sequence, start: int, end: int) -> None:
        """A step ran the rows from `start` to `end`. Those up to `sequence.computed` count."""

    @abstractmethod
    def release_unwritten(self, sequence: Sequence) -> None:
        """Releases the pages that hold nothing of the sequence's computed tokens."""

    @abstractmethod
    def _replace(self, sequence: Sequence, boundary: int, pages: list[int]) -> None:
        """Records that the sequence holds only `pages`, the state at `boundary`."""

    def last_resumable(self, sequence: Sequence, boundary: int) -> int:
        """The last boundary, up to this one, whose state is cached."""
        index = boundary
        while index > self._first_needed(boundary):
            index -= 1
            if self.pool.find(sequence.page_hash(index, self._page_size)) is None:
                boundary = index
        return boundary

    def demand(self, sequence: Sequence, boundary: int | None) -> int:
        """How many unheld pages `fill` would take, after a `resume` at `boundary` if given."""
        if boundary is None:
            return self.lacking(sequence)
        holders, cached = self.pool.holders, self._cached(sequence, boundary)
        freed = sum(holders(page) == 1 for page in {*self.held(sequence)}.difference(cached))
        return self.needed(sequence, boundary) - sum(holders(page) > 0 for page in cached) - freed

    def resume(self, sequence: Sequence, boundary: int) -> None:
        """Swaps the sequence's state for that of a resumable boundary. At 0 it holds nothing."""
        pages = self._share(sequence, boundary)
        self._release(self.held(sequence))
        self._replace(sequence, boundary, pages)

    def retain(self, sequence: Sequence, boundary: int) -> None:
        """Makes what is cached of a boundary's state no longer expendable."""
        self._release(self._share(sequence, boundary))

    def pin(self, sequence: Sequence, boundary: int) -> None:
        """Holds what is cached of a boundary's state, so that it cannot be evicted."""
        if boundary not in (pins := self._pins.setdefault(sequence, {})):
            pins[boundary] = self._share(sequence, boundary)

    def unpin(self, sequence: Sequence, keep: Iterable[int] = ()) -> bool:
        """Releases the pins of all boundaries but those to `keep`. Returns whether it had any."""
        pins = self._pins.pop(sequence, {})
        if kept := {boundary: pins.pop(boundary) for boundary in pins.keys() & keep}:
            self._pins[sequence] = kept
        for pages in pins.values():
            self._release(pages)
        return bool(pins)

    def _first_needed(self, boundary: int) -> int:
        return max(0, boundary - self._lookback)

    def _cached(self, sequence: Sequence, boundary: int) -> list[int]:
        indices = range(self._first_needed(boundary), boundary)
        found = (self.pool.find(sequence.page_hash(index, self._page_size)) for index in indices)
        return [page for page in found if page is not None]

    def _share(self, sequence: Sequence, boundary: int) -> list[int]:
        pages = self._cached(sequence, boundary)
        for page in pages:
            self.pool.share(page, sequence.urgency.priority)
        return pages

    def _publish(self, sequence: Sequence, index: int, page: int) -> int:
        page_hash = sequence.page_hash(index, self._page_size)
        return self.pool.publish(page, page_hash, sequence.urgency.priority, is_expendable=True)

    def _release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # so that the last is evicted first
            self.pool.release(page)


@dataclass(slots=True)
class WindowTable:
    first: int = 0
    """The index among the sequence's pages of `pages[0]`. Earlier pages have been released."""
    pages: list[int] = field(default_factory=list)


class SlidingWindowManager(BoundedStateManager):
    """A running sequence holds the window of its last boundary, and pages for the rows ahead.

    It takes its largest holding when it is admitted, so that a long prompt does not outgrow the
    pool halfway.
    """

    def __init__(self, capacity: BackendCapacity) -> None:
        lookback = -(-(capacity.window - 1) // capacity.page_size)
        super().__init__(capacity.num_window_pages, capacity.page_size, lookback)
        self.tables = defaultdict[Sequence, WindowTable](WindowTable)
        self._most = capacity.window_pages_per_sequence

    def held(self, sequence: Sequence) -> list[int]:
        return self.tables[sequence].pages if sequence in self.tables else []

    def needed(self, sequence: Sequence, boundary: int, drafts: int = 0) -> int:
        end = -(-(len(sequence.tokens) + drafts) // self._page_size)
        return min(end - self._first_needed(boundary), self._most)

    def lacking(self, sequence: Sequence, drafts: int = 0) -> int:
        needed = self.needed(sequence, sequence.computed // self._page_size, drafts)
        return max(0, needed - len(self.held(sequence)))

    def fill(self, sequence: Sequence, drafts: int = 0) -> None:
        pages = [self.pool.allocate() for _ in range(self.lacking(sequence, drafts))]
        self.tables[sequence].pages += pages

    def commit(self, sequence: Sequence, start: int, end: int) -> None:
        table, boundary = self.tables[sequence], sequence.computed // self._page_size
        for index in range(start // self._page_size, boundary):
            at = index - table.first
            table.pages[at] = self._publish(sequence, index, table.pages[at])
        if slid := self._first_needed(boundary) - table.first:
            self._release(table.pages[:slid])
            table.first, table.pages = table.first + slid, table.pages[slid:]

    def release_unwritten(self, sequence: Sequence) -> None:
        table = self.tables[sequence]
        written = -(-sequence.computed // self._page_size) - table.first
        self._release(table.pages[written:])
        del table.pages[written:]

    def _replace(self, sequence: Sequence, boundary: int, pages: list[int]) -> None:
        self.tables.pop(sequence, None)
        if boundary:
            self.tables[sequence] = WindowTable(self._first_needed(boundary), pages)


@dataclass(slots=True)
class SlotTable:
    slots: list[int] = field(default_factory=list)
    """The slot to read, with the state at `computed`, and while the sequence runs, one to write."""
    inner: dict[int, int] = field(default_factory=dict)
    """By position: slots for states in the middle of the next step, for snapshots and drafts."""
    last_snapshot: int = 0
    """A boundary."""


class RecurrentStateManager(BoundedStateManager):
    """A running sequence reads one slot and writes another, and they swap when its step ends.

    So rows that are dropped from a paused step, and run again, never advance the state twice. A
    slot that holds the state at a boundary becomes a snapshot as it is, with no copy.
    """

    def __init__(self, capacity: BackendCapacity) -> None:
        super().__init__(capacity.num_state_slots, capacity.page_size, lookback=1)
        self.tables = defaultdict[Sequence, SlotTable](SlotTable)

    def held(self, sequence: Sequence) -> list[int]:
        table = self.tables.get(sequence)
        return [*table.slots, *table.inner.values()] if table else []

    def needed(self, sequence: Sequence, boundary: int) -> int:
        return 2

    def lacking(self, sequence: Sequence) -> int:
        return 2 - len(table.slots) if (table := self.tables.get(sequence)) else 2

    def fill(self, sequence: Sequence) -> None:
        slots = [self.pool.allocate() for _ in range(self.lacking(sequence))]
        self.tables[sequence].slots += slots

    def reserve(self, sequence: Sequence, positions: Iterable[int]) -> None:
        """Has the next step store the state at these positions too, while slots are to spare."""
        inner = self.tables[sequence].inner
        for position in positions:
            if position not in inner and self.pool.available_to(sequence.urgency.priority) > 0:
                inner[position] = self.pool.allocate()

    def writes(self, sequence: Sequence, end: int) -> dict[int, int]:
        """By position: where a step that ends at `end` stores the state."""
        table = self.tables[sequence]
        return {at: slot for at, slot in table.inner.items() if at < end} | {end: table.slots[1]}

    def commit(self, sequence: Sequence, start: int, end: int) -> None:
        table, written = self.tables[sequence], self.writes(sequence, end)
        unused = [table.slots[0], *(slot for at, slot in table.inner.items() if at >= end)]
        previous = table.last_snapshot
        for position in sorted(written):
            if position <= sequence.computed and position % self._page_size == 0:
                table.last_snapshot = boundary = position // self._page_size
                written[position] = self._publish(sequence, boundary - 1, written[position])

        table.slots, table.inner = [written.pop(sequence.computed)], {}
        for slot in *unused, *written.values():
            if len(table.slots) == 1 and not self.pool.is_cached(slot):
                table.slots.append(slot)
            else:
                self.pool.release(slot)
        last, spacing = table.last_snapshot, max(1, SNAPSHOT_SPACING // self._page_size)
        if 0 < previous < last and previous // spacing == last // spacing:
            self.pool.discard(sequence.page_hash(previous - 1, self._page_size))

    def release_unwritten(self, sequence: Sequence) -> None:
        table, written = self.tables[sequence], int(sequence.computed > 0)
        self._release(self.held(sequence)[written:])
        table.slots, table.inner = table.slots[:written], {}

    def _replace(self, sequence: Sequence, boundary: int, pages: list[int]) -> None:
        self.tables.pop(sequence, None)
        if boundary:
            self.tables[sequence] = SlotTable(pages)
