"""Gives sequences their pages and state slots, and lets them share those of a common prefix."""

from collections.abc import Collection

from headway.scheduling.tokens.bounded_state import (
    BoundedStateManager,
    RecurrentStateManager,
    SlidingWindowManager,
)
from headway.scheduling.tokens.conversations import Conversations
from headway.scheduling.tokens.limits import BackendCapacity
from headway.scheduling.tokens.pages import PagePool
from headway.scheduling.tokens.resume_points import ResumePoints
from headway.scheduling.tokens.sequence import Sequence


class KVCacheManager:
    """Allocates every kind of state that a model keeps, each from its own pool.

    Every model has full-attention pages, even if no layer stores anything in them, since the prefix
    cache matches prompts by them. Sliding windows and recurrent state are *bounded* state.

    Only full pages are shared, and a sequence writes only past `computed`, so no page that is
    shared is ever written.
    """

    def __init__(self, capacity: BackendCapacity) -> None:
        self.page_size = capacity.page_size
        self.pool = PagePool(capacity.num_pages)
        self.windows = SlidingWindowManager(capacity) if capacity.window else None
        self.slots = RecurrentStateManager(capacity) if capacity.num_state_slots else None
        self.bounded: list[BoundedStateManager] = [*filter(None, [self.windows, self.slots])]
        self.pools = [self.pool, *(manager.pool for manager in self.bounded)]
        self._capacity = capacity
        self._resume_points = dict[Sequence, ResumePoints]()
        self._conversations = self.slots and Conversations(self.slots.pool, self.page_size)

    def needing_more(self, sequences: Collection[Sequence]) -> set[Sequence]:
        """Those that cannot run their next step before a `fill`."""
        size = self.page_size
        found = {each for each in sequences if len(each.tokens) > size * len(each.pages)}
        for manager in self.bounded:
            found.update(each for each in sequences if manager.lacking(each) > 0)
        return found

    def holding(self, pool: PagePool, sequence: Sequence) -> int:
        held = (manager.held(sequence) for manager in self.bounded if manager.pool is pool)
        return len(next(held, sequence.pages))

    def prefix_hit(self, sequence: Sequence) -> list[int]:
        """The cached pages that the sequence can skip: every kind of state must resume there."""
        pages, first = self._cached_pages(sequence), sequence.computed // self.page_size
        if pages and self.bounded:
            del pages[max(0, self._last_resumable(sequence, first + len(pages)) - first) :]
        return pages

    def demands(self, sequence: Sequence) -> dict[PagePool, int]:
        """How many unheld pages `fill` would take from each pool."""
        hits, first = self.prefix_hit(sequence), sequence.computed // self.page_size
        # Pages that others hold already cost nothing.
        shared = sum(self.pool.holders(page) > 0 for page in hits[len(sequence.pages) - first :])
        boundary = first + len(hits) if hits else None
        bounded = {manager.pool: manager.demand(sequence, boundary) for manager in self.bounded}
        return {self.pool: self._lacking(sequence) - shared} | bounded

    def shortfall(
        self, sequence: Sequence, headroom: int, *, is_alone: bool = False, is_starved: bool = False
    ) -> dict[PagePool, int]:
        """The pools that the sequence does not fit in, and how many pages each must get back.

        `headroom` pages must be left over, and worse work leaves better classes' cached pages
        alone. Neither holds for a sequence that is alone, or it might never run. A starved
        sequence may evict any snapshot, since it cannot run at all without two state slots.
        """
        shortfall = {}
        for pool, demand in self.demands(sequence).items():
            slots = self.slots if self.slots and pool is self.slots.pool else None
            room = pool.unheld
            if not (is_alone or (is_starved and slots)):
                room = pool.available_to(sequence.urgency.priority)
                room -= slots.headroom(sequence) if slots and headroom else headroom
            if demand > room:
                shortfall[pool] = demand - room
        return shortfall

    def fill(self, sequence: Sequence) -> None:
        """Gives the sequence all that it needs to run, from the prefix cache where it can."""
        matched = len(self._cached_pages(sequence)) if self.bounded else 0
        if matched:
            self._points(sequence).branch = sequence.computed // self.page_size + matched
        self._adopt(sequence, self.prefix_hit(sequence))
        if matched and self._conversations:
            self._conversations.begin_turn(sequence, self._points(sequence))
            self._prune(sequence)
        sequence.pages += [self.pool.allocate() for _ in range(self._lacking(sequence))]
        for manager in self.bounded:
            manager.fill(sequence)

    def adopt_prefix(self, sequence: Sequence) -> None:
        """Skips a running sequence over the pages that others have computed since it started."""
        if not self.bounded:
            self._adopt(sequence, self._cached_pages(sequence))
        elif self._cached_pages(sequence) and not self.shortfall(sequence, headroom=0):
            self.fill(sequence)

    def next_page_hash(self, sequence: Sequence) -> bytes | None:
        """The key of the sequence's next page, if the prefix cache could supply that page."""
        index, size = sequence.computed // self.page_size, self.page_size
        return sequence.page_hash(index, size) if index < self._adoptable(sequence) else None

    def reserve_drafts(self, sequence: Sequence, count: int) -> int:
        """Makes room for up to `count` drafts, and returns for how many.

        It preempts nobody, and evicts nothing that a better class has cached.
        """
        priority, known = sequence.urgency.priority, len(sequence.tokens)

        def room(pool: PagePool, pages: int) -> int:
            return (pages + pool.available_to_drafts(priority)) * self.page_size - known

        count = min(count, room(self.pool, len(sequence.pages)))
        if windows := self.windows:
            end = windows.first_page(sequence.computed) + len(windows.held(sequence))
            count = min(count, room(windows.pool, end))
        if self.slots:
            count = self.slots.reserve_drafts(sequence, count)
        if count <= 0:
            return 0
        sequence.pages += [self.pool.allocate() for _ in range(self._lacking(sequence, count))]
        if windows:
            windows.fill(sequence, count)
        return count

    def reserve_positions(self, sequence: Sequence, start: int, count: int) -> int:
        """Adds full-attention pages for up to `count` positions from `start`, where a draft head or
        a draft model writes its guesses' keys and values. Returns for how many."""
        pages = len(sequence.pages) + self.pool.available_to_drafts(sequence.urgency.priority)
        if (count := min(count, pages * self.page_size - start)) <= 0:
            return 0
        lacking = self._lacking(sequence, start + count - len(sequence.tokens))
        sequence.pages += [self.pool.allocate() for _ in range(lacking)]
        return count

    def reserve_snapshots(self, sequence: Sequence, end: int) -> None:
        """For a step that takes the sequence to `end`: at resume points and its last boundary."""
        if not (slots := self.slots):
            return
        points, size = self._points(sequence), self.page_size
        for boundary in (*points.by_worth, end // size, *points.fallbacks):
            if sequence.computed < boundary * size < end:
                slots.reserve_snapshot(sequence, boundary, points)

    def commit(self, sequence: Sequence, rows: int, rejected: int) -> None:
        """Records a step's `rows`, but for the last `rejected`, and caches the pages now full."""
        start, size, pages = sequence.computed, self.page_size, sequence.pages
        sequence.advance_to(start + rows - rejected)
        for manager in self.bounded:
            manager.commit(sequence, start, start + rows)
        while rejected and (len(pages) - 1) * size >= len(sequence.tokens):
            self.pool.release(pages.pop())
        if start // size < sequence.computed // size and self._capacity.can_share_prefixes:
            for index in range(start // size, sequence.computed // size):
                page_hash = sequence.page_hash(index, size)
                pages[index] = self.pool.publish(pages[index], page_hash, sequence.urgency.priority)
            if self.bounded:
                self._keep_resume_points(sequence, since=start // size)
        self._prune(sequence)

    def suspend(self, sequence: Sequence) -> None:
        """The sequence has stopped running. It keeps all that it has computed."""
        for manager in self.bounded:
            manager.release_unwritten(sequence)

    def shrink(self, sequence: Sequence, shortfall: dict[PagePool, int]) -> bool:
        """Releases some of a suspended sequence's state. False if it holds nothing that helps."""
        for pool, short in shortfall.items():
            if any(manager.pool is pool and manager.unpin(sequence) for manager in self.bounded):
                return True
            if held := self.holding(pool, sequence):
                # Any later boundary would need more pages of this pool than it may keep.
                self._truncate(sequence, max(0, held - short))
                return True
        return False

    def free(self, sequence: Sequence) -> None:
        points, last = self._resume_points.get(sequence), sequence.computed // self.page_size
        if points:
            points.truncations = ()
            self._keep_resume_points(sequence, since=0)  # so that they age from now
        self._truncate(sequence, 0)
        self._resume_points.pop(sequence, None)
        if points and self.slots and self._conversations:
            last = self.slots.last_resumable(sequence, last)
            self._conversations.end_turn(sequence, points, last)

    def _truncate(self, sequence: Sequence, keep: int) -> None:
        """Releases all but at most `keep` pages. The last goes first, and so is evicted first."""
        if not self._capacity.can_truncate:
            keep = 0
        if self.bounded:
            keep = self._roll_back(sequence, keep)
        while len(sequence.pages) > keep:
            self.pool.release(sequence.pages.pop())
        sequence.computed = min(sequence.computed, keep * self.page_size)

    def _roll_back(self, sequence: Sequence, keep: int) -> int:
        """Takes the bounded state back to within `keep` pages. Returns how many pages to keep."""
        points = self._points(sequence)
        if keep:
            points.truncations = min((keep, *points.truncations)), keep
        if keep and sequence.computed <= keep * self.page_size:
            return keep
        boundary, last = self._last_resumable(sequence, keep), sequence.computed // self.page_size
        for manager in self.bounded:
            if keep or self._wants_last_boundary(sequence):
                manager.retain(sequence, manager.last_resumable(sequence, last))
            manager.resume(sequence, boundary)
            manager.unpin(sequence, keep=range(boundary + 1))
        sequence.computed = boundary * self.page_size
        self._keep_resume_points(sequence, since=boundary)
        self._prune(sequence)
        return boundary

    def _points(self, sequence: Sequence) -> ResumePoints:
        if sequence not in self._resume_points:
            self._resume_points[sequence] = ResumePoints.of(sequence, self.page_size)
        return self._resume_points[sequence]

    def _keep_resume_points(self, sequence: Sequence, since: int) -> None:
        """Keeps the state of the resume points that the sequence has reached, from `since` on."""
        points = self._points(sequence)
        for boundary in reversed(points.by_worth):  # so that the best is evicted last
            if since <= boundary <= sequence.computed // self.page_size:
                for manager in self.bounded:
                    manager.retain(sequence, boundary)
                    if boundary in points.truncations:
                        manager.pin(sequence, boundary)
                        manager.unpin(sequence, keep=points.truncations)
                if self.slots and points.saves_little(boundary):
                    self.slots.demote(sequence, boundary)
                # Bulk work's idle snapshots are evicted first, even one that a whole job reads.
                if self.slots and sequence.is_bulk and boundary in points.shared - {0}:
                    self.slots.pin(sequence, boundary)

    def _wants_last_boundary(self, sequence: Sequence) -> bool:
        """It serves a prompt that is sent again before it has ended, or that holds the reply."""
        return sequence.computed < sequence.prompt_len or sequence.hints.keeps_reply

    def _prune(self, sequence: Sequence) -> None:
        if not self.slots:
            return
        points, last = self._points(sequence), sequence.computed // self.page_size
        keeps_last = sequence.computed > 0 and self._wants_last_boundary(sequence)
        self.slots.prune(sequence, points.fallbacks, keeps_last=keeps_last)
        # A first turn may well be the last, and its reply's end would take a third slot.
        if not points.is_next_turn and last > max(points.prompt_end, points.branch):
            self.slots.demote(sequence, last)

    def _adopt(self, sequence: Sequence, pages: list[int]) -> None:
        """Skips ahead over cached `pages`, swapping them for the sequence's unwritten ones."""
        if not pages:
            return
        first = sequence.computed // self.page_size
        boundary = first + len(pages)
        for page in pages:
            self.pool.share(page, sequence.urgency.priority)
        for page in sequence.pages[first:boundary]:
            self.pool.release(page)
        sequence.pages[first:boundary] = pages
        for manager in self.bounded:
            manager.resume(sequence, boundary)

        computed = boundary * self.page_size
        if len(sequence.tokens) == sequence.prompt_len:
            sequence.cached_tokens += max(0, computed - sequence.max_computed)
        sequence.advance_to(computed)

    def _lacking(self, sequence: Sequence, drafts: int = 0) -> int:
        return max(0, -(-(len(sequence.tokens) + drafts) // self.page_size) - len(sequence.pages))

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        pages = []
        for index in range(sequence.computed // self.page_size, self._adoptable(sequence)):
            page = self.pool.find(sequence.page_hash(index, self.page_size))
            if page is None:
                break
            pages.append(page)
        return pages

    def _last_resumable(self, sequence: Sequence, boundary: int) -> int:
        while (last := min(m.last_resumable(sequence, boundary) for m in self.bounded)) < boundary:
            boundary = last
        return boundary

    def _adoptable(self, sequence: Sequence) -> int:
        """How many of its first pages may come from the cache: its last row must be computed."""
        if not self._capacity.can_share_prefixes:
            return 0
        unscored = sequence.scores_prompt and sequence.max_computed < sequence.prompt_len
        return (sequence.max_computed if unscored else len(sequence.tokens) - 1) // self.page_size
