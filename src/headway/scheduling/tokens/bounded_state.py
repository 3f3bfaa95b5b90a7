"""Allocates the state that does not grow with a sequence: sliding windows and recurrent state.

Such state forgets the past, so a sequence cannot go back to just any position. It can resume at a
*boundary*, a whole number of pages from its start, if the prefix cache still has the state there:
the pages of the window that ends at the boundary, or a snapshot of the recurrent state.

A sequence publishes the state of boundaries that it passes, which does not last long in the cache.
`KVCacheManager` has it retained or pinned at the sequence's `ResumePoints`.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable

from headway.scheduling.tokens.limits import BackendCapacity
from headway.scheduling.tokens.pages import MAX_EXPENDABLE_SNAPSHOTS, PagePool, SnapshotPool
from headway.scheduling.tokens.resume_points import ResumePoints
from headway.scheduling.tokens.sequence import Sequence


class BoundedStateManager(ABC):
    """The pool of one kind of state. In it, a "page" may be a state slot."""

    def __init__(self, pool: PagePool, page_size: int, lookback: int) -> None:
        """Resuming at a boundary needs what is cached under its last `lookback` page hashes."""
        self.pool = pool
        self.tables: dict[Sequence, list[int]] = {}
        """Each sequence's pages: first those with its state at `computed`, then those to write."""
        self._page_size = page_size
        self._lookback = lookback
        self._pins: dict[Sequence, dict[int, list[int]]] = {}  # the pages, by boundary

    @abstractmethod
    def commit(self, sequence: Sequence, start: int, end: int) -> None:
        """A step ran the rows from `start` to `end`. Those up to `sequence.computed` count."""

    @abstractmethod
    def _needed(self, computed: int, length: int) -> int:
        """How many pages a sequence of `length` tokens runs with, once it has `computed` some."""

    @abstractmethod
    def _written(self, computed: int) -> int:
        """How many of those pages hold the state of the computed tokens."""

    def held(self, sequence: Sequence) -> list[int]:
        return self.tables.get(sequence, [])

    def lacking(self, sequence: Sequence, drafts: int = 0) -> int:
        """How many pages `fill` would allocate, if positive."""
        needed = self._needed(sequence.computed, len(sequence.tokens) + drafts)
        return needed - len(self.tables.get(sequence, ()))

    def fill(self, sequence: Sequence, drafts: int = 0) -> None:
        pages = [self._allocate(sequence) for _ in range(self.lacking(sequence, drafts))]
        self.tables.setdefault(sequence, []).extend(pages)

    def release_unwritten(self, sequence: Sequence) -> None:
        pages, written = self.held(sequence), self._written(sequence.computed)
        self._release(pages[written:])
        del pages[written:]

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
            return max(0, self.lacking(sequence))
        holders, cached = self.pool.holders, self._cached(sequence, boundary)
        freed = sum(holders(page) == 1 for page in {*self.held(sequence)}.difference(cached))
        needed = self._needed(boundary * self._page_size, len(sequence.tokens))
        return needed - sum(holders(page) > 0 for page in cached) - freed

    def resume(self, sequence: Sequence, boundary: int) -> None:
        """Swaps the sequence's state for that of a resumable boundary. At 0 it holds nothing."""
        pages = self._share(sequence, boundary)
        self._release(self.tables.pop(sequence, []))
        if pages:
            self.tables[sequence] = pages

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

    def _allocate(self, sequence: Sequence) -> int:
        return self.pool.allocate()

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

    def _release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # so that the last is evicted first
            self.pool.release(page)


class SlidingWindowManager(BoundedStateManager):
    """A running sequence holds the window of its last boundary, and pages for the rows ahead. It
    takes its largest holding when admitted, so that a long prompt cannot outgrow the pool."""

    def __init__(self, capacity: BackendCapacity) -> None:
        lookback = -(-(capacity.window - 1) // capacity.page_size)
        super().__init__(PagePool(capacity.num_window_pages), capacity.page_size, lookback)
        self._most = capacity.window_pages_per_sequence

    def first_page(self, computed: int) -> int:
        """Where a table starts among its sequence's pages. Earlier pages have been released."""
        return max(0, computed // self._page_size - self._lookback)

    def commit(self, sequence: Sequence, start: int, end: int) -> None:
        if filled := range(start // self._page_size, sequence.computed // self._page_size):
            pages, first = self.tables[sequence], self.first_page(start)
            for index in filled:
                page, page_hash = pages[index - first], sequence.page_hash(index, self._page_size)
                pages[index - first] = self.pool.publish(
                    page, page_hash, sequence.urgency.priority, is_expendable=True
                )
            slid = self.first_page(sequence.computed) - first
            self._release(pages[:slid])
            del pages[:slid]
        while sequence.computed < end and self.lacking(sequence) < 0:  # rejected drafts' pages
            self.pool.release(self.tables[sequence].pop())

    def _needed(self, computed: int, length: int) -> int:
        return min(-(-length // self._page_size) - self.first_page(computed), self._most)

    def _written(self, computed: int) -> int:
        return self._needed(computed, computed)


class RecurrentStateManager(BoundedStateManager):
    """A running sequence reads its first slot and writes its second. They swap when its step ends.

    So rows that are dropped from a paused step, and run again, never advance the state twice. A
    slot that holds the state at a boundary becomes a snapshot as it is, with no copy.
    """

    pool: SnapshotPool

    def __init__(self, capacity: BackendCapacity) -> None:
        super().__init__(SnapshotPool(capacity.num_state_slots), capacity.page_size, lookback=1)
        self._capacity = capacity
        self._passed = defaultdict[Sequence, list[int]](list)
        """The boundaries whose snapshots a sequence has made or read, and has yet to `prune`."""
        self._retained: set[int] = set()
        """The slots whose snapshots were at some sequence's resume point."""
        self._inner = defaultdict[Sequence, dict[int, int]](dict)
        """By position: slots for states inside a sequence's next step, for snapshots and drafts."""

    def reserve_drafts(self, sequence: Sequence, count: int) -> int:
        """Has the next step store the state before each of up to `count` drafts, in case that one
        is rejected. Returns for how many.

        A slot may take 150 MB, so the drafts of one class share the `spare_slots`.
        """
        self._release([*self._inner.pop(sequence, {}).values()])  # of a step that it has left
        urgency, known = sequence.urgency, len(sequence.tokens)
        taken = sum(
            len(slots)
            for other, slots in self._inner.items()
            if other.is_decoding and other.urgency.priority_class is urgency.priority_class
        )
        count = min(
            count,
            self._capacity.spare_slots - taken,
            self.pool.available_to_drafts(urgency.priority),
            self.pool.unheld - self._left_to_others(sequence),
        )
        self._inner[sequence] = {known + index: self._allocate(sequence) for index in range(count)}
        return len(self._inner[sequence])

    def reserve_snapshot(self, sequence: Sequence, boundary: int, points: ResumePoints) -> None:
        """Has the next step store a snapshot, unless other work has a better use for the slot."""
        inner, position = self._inner[sequence], boundary * self._page_size
        if position in inner or self.pool.available_to(sequence.urgency.priority) <= 0:
            return
        if boundary in points.truncations or self._can_spare(sequence, boundary, points):
            inner[position] = self._allocate(sequence)

    def headroom(self, sequence: Sequence) -> int:
        """The slots that must be left when the sequence is admitted beside others.

        Better classes' snapshots may fill the spare slots, and bulk work cannot evict those. So it
        leaves one, or it could never keep the prefix that its job shares. It also leaves one for
        each sequence that reads a snapshot, since that takes another slot after its step.
        """
        if not sequence.is_bulk:
            return 0
        return 1 + sum(self.pool.is_cached(slots[0]) for slots in self.tables.values() if slots)

    def writes(self, sequence: Sequence, end: int) -> dict[int, int]:
        """By position: where a step that ends at `end` stores the state."""
        inner = {at: slot for at, slot in self._inner[sequence].items() if at < end}
        return inner | {end: self.tables[sequence][1]}

    def commit(self, sequence: Sequence, start: int, end: int) -> None:
        size, written = self._page_size, self.writes(sequence, end)
        beyond = [slot for at, slot in self._inner.pop(sequence).items() if at >= end]
        snapshots = sorted(at for at in written if at <= sequence.computed and at % size == 0)
        for position in snapshots:
            page_hash, slot = sequence.page_hash(position // size - 1, size), written[position]
            self._retained.discard(slot)  # that was the snapshot which the slot held before
            written[position] = self.pool.publish(slot, page_hash, sequence.urgency.priority)
            self._passed[sequence].append(position // size)

        slots = [written.pop(sequence.computed)]
        for slot in self.tables[sequence][0], *beyond, *written.values():
            if len(slots) == 1 and not self.pool.is_cached(slot):
                slots.append(slot)
            else:
                self.pool.release(slot)
        self.tables[sequence] = slots

    def prune(self, sequence: Sequence, expendable: Collection[int], *, keeps_last: bool) -> None:
        """Frees the snapshots that the sequence has passed, unless they are retained. Those at the
        `expendable` boundaries stay until their slots are wanted."""
        passed = self._passed.pop(sequence, [])
        if passed and (keeps_last or passed[-1] * self._page_size == sequence.computed):
            self._passed[sequence].append(last := passed[-1])
            passed = [boundary for boundary in passed if boundary != last]
        for boundary in passed:
            for slot in {*self._cached(sequence, boundary)}.difference(self._retained):
                if boundary in expendable:
                    self.pool.demote(slot, sequence.urgency.priority)
                else:
                    self.pool.discard(slot)

    def demote(self, sequence: Sequence, boundary: int) -> None:
        """Makes a boundary's snapshot expendable."""
        for slot in self._cached(sequence, boundary):
            self.pool.demote(slot, sequence.urgency.priority)

    def release_unwritten(self, sequence: Sequence) -> None:
        self._release([*self._inner.pop(sequence, {}).values()])
        super().release_unwritten(sequence)

    def resume(self, sequence: Sequence, boundary: int) -> None:
        self.release_unwritten(sequence)
        super().resume(sequence, boundary)
        if boundary:
            self._passed[sequence].append(boundary)

    def retain(self, sequence: Sequence, boundary: int) -> None:
        super().retain(sequence, boundary)
        self._retained.update(self._cached(sequence, boundary))

    def _allocate(self, sequence: Sequence) -> int:
        return self.pool.allocate_for_bulk() if sequence.is_bulk else self.pool.allocate()

    def _can_spare(self, sequence: Sequence, boundary: int, points: ResumePoints) -> bool:
        pool, urgency = self.pool, sequence.urgency
        if points.saves_little(boundary):
            peers = sum(s.urgency.priority_class is urgency.priority_class for s in self.tables)
            if peers > MAX_EXPENDABLE_SNAPSHOTS:  # their snapshots would only evict each other
                return False
        room = pool.unheld - self._left_to_others(sequence)
        if not sequence.is_bulk:
            return room > 0
        # Bulk work saves its last slot for a prefix that the rest of its job shares.
        room = min(room, pool.available_to(urgency.priority))
        return room >= (1 if boundary in points.shared else 2)

    def _left_to_others(self, sequence: Sequence) -> int:
        """A step holds its slots while it is paused, so bulk work leaves most of the spare ones to
        the work that pauses it."""
        if sequence.is_bulk:
            return 3 * self._capacity.spare_slots // 4
        return self._left_for_newcomer(sequence.urgency.priority)

    def _left_for_newcomer(self, priority: float) -> int:
        """Short of these slots, a request that arrives during a step would take a less urgent
        sequence's only state, and with it all of that sequence's progress."""
        if not any(slots and s.urgency.priority > priority for s, slots in self.tables.items()):
            return 0
        running = sum(len(slots) == 2 for slots in self.tables.values())
        is_full = running == self._capacity.max_running(self.pool.size)
        return 1 if is_full else 2  # the sequence that it displaces gives one back

    def _needed(self, computed: int, length: int) -> int:
        return 2

    def _written(self, computed: int) -> int:
        return int(computed > 0)
