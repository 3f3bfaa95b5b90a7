"""Gives sequences their KV pages, and lets them share the pages of a common prefix."""

from array import array
from hashlib import blake2b

from headway.scheduling.tokens.limits import BackendCapacity
from headway.scheduling.tokens.pages import PagePool
from headway.scheduling.tokens.sequence import Sequence


class KVCacheManager:
    """Only full pages are shared, and a sequence writes only past `computed`, so no page that is
    shared is ever written."""

    def __init__(self, capacity: BackendCapacity) -> None:
        self.pool = PagePool(capacity.num_pages)
        self._capacity = capacity
        self.page_size = capacity.page_size

    def lacking(self, sequence: Sequence) -> int:
        """How many more pages the sequence needs for the tokens that it has."""
        return -(-len(sequence.tokens) // self.page_size) - len(sequence.pages)

    def demand(self, sequence: Sequence) -> int:
        """How many unheld pages `fill` would take. Pages that others hold already cost none."""
        held = len(sequence.pages)
        shared = self._cached_pages(sequence)[held - sequence.computed // self.page_size :]
        return self.lacking(sequence) - sum(self.pool.holders(page) > 0 for page in shared)

    def fill(self, sequence: Sequence) -> None:
        """Gives the sequence a page for each of its tokens, from the prefix cache where it can."""
        self.adopt_prefix(sequence)
        sequence.pages += [self.pool.allocate() for _ in range(self.lacking(sequence))]

    def adopt_prefix(self, sequence: Sequence) -> None:
        """Skips ahead over pages that have been computed already, swapping out the unwritten."""
        pages = self._cached_pages(sequence)
        if not pages:
            return
        first = sequence.computed // self.page_size
        for page in pages:
            self.pool.share(page, sequence.urgency.priority)
        for page in sequence.pages[first : first + len(pages)]:
            self.pool.release(page)
        sequence.pages[first : first + len(pages)] = pages

        computed = (first + len(pages)) * self.page_size
        if len(sequence.tokens) == sequence.prompt_len:
            sequence.cached_tokens += max(0, computed - sequence.reached)
        sequence.advance_to(computed)

    def next_page_hash(self, sequence: Sequence) -> bytes | None:
        """The key of the sequence's next page, if the prefix cache could supply it."""
        index = sequence.computed // self.page_size
        return self._page_hash(sequence, index) if index < self._adoptable(sequence) else None

    def commit(self, sequence: Sequence, rows: int) -> None:
        """Records that more rows have been computed, and caches the pages that they filled."""
        first = sequence.computed // self.page_size
        sequence.advance_to(sequence.computed + rows)
        if self._capacity.can_share_prefixes:
            for index in range(first, sequence.computed // self.page_size):
                page_hash = self._page_hash(sequence, index)
                self.pool.publish(sequence.pages[index], page_hash, sequence.urgency.priority)

    def truncate(self, sequence: Sequence, keep: int) -> None:
        """Releases all but the first `keep` pages. The last goes first, and so is evicted first."""
        if not self._capacity.can_truncate:
            keep = 0
        while len(sequence.pages) > keep:
            self.pool.release(sequence.pages.pop())
        sequence.computed = min(sequence.computed, keep * self.page_size)

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        pages = []
        for index in range(sequence.computed // self.page_size, self._adoptable(sequence)):
            page = self.pool.find(self._page_hash(sequence, index))
            if page is None:
                break
            pages.append(page)
        return pages

    def _adoptable(self, sequence: Sequence) -> int:
        """How many of its first pages may come from the cache: its last row must be computed."""
        if not self._capacity.can_share_prefixes:
            return 0
        unscored = sequence.scores_prompt and sequence.reached < sequence.prompt_len
        return (sequence.reached if unscored else len(sequence.tokens) - 1) // self.page_size

    def _page_hash(self, sequence: Sequence, index: int) -> bytes:
        """A key for the tenant and all tokens up to the end of a page. Nobody can forge a match."""
        page_hashes = sequence.page_hashes
        while len(page_hashes) <= index:
            tenant = sequence.urgency.tenant
            parent = page_hashes[-1] if page_hashes else blake2b(ascii(tenant).encode()).digest()
            start = len(page_hashes) * self.page_size
            tokens = array("i", sequence.tokens[start : start + self.page_size])
            page_hashes.append(blake2b(parent + tokens.tobytes(), digest_size=24).digest())
        return page_hashes[index]
