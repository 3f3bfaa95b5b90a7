"""Decides which sequences run and hold the KV cache, and which are preempted for them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from headway.scheduling.queue import FairQueue
from headway.scheduling.tokens.kv_cache import KVCacheManager
from headway.scheduling.tokens.pages import PagePool
from headway.scheduling.tokens.sequence import Sequence, Status


class Admission:
    """Moves sequences between waiting and running.

    A running sequence has one of the batch's `slots` (vLLM's `max_num_seqs`), and after `grow` all
    the memory that its next step needs. A preempted sequence keeps what it has computed until
    another needs the memory, and then loses as little as it can, from its end.
    """

    def __init__(
        self, slots: int, cache: KVCacheManager, on_preempt: Callable[[Sequence], None]
    ) -> None:
        self.waiting: dict[str, Sequence] = {}
        self.running: dict[str, Sequence] = {}
        self.queue = FairQueue[Sequence]()  # running sequences stay in it, as taken items
        self.protected_sequence: Sequence | None = None
        """The starved sequence that keeps its slot for as long as it has its pages."""
        self.on_status_change: Callable[[Sequence], None] = lambda _: None
        self._seniority = self.queue.seniority
        self._slots = slots
        self._cache = cache
        self._on_preempt = on_preempt
        self._preempted: dict[Sequence, None] = {}  # these may still hold pages

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.id] = sequence
        self.queue.push(sequence, sequence.urgency.priority, sequence.urgency.tenant)

    def remove(self, sequence: Sequence) -> None:
        del (self.running if sequence.status is Status.RUNNING else self.waiting)[sequence.id]
        self.queue.remove(sequence)
        self._preempted.pop(sequence, None)
        self._cache.free(sequence)
        if sequence is self.protected_sequence:
            self.protected_sequence = None

    def admit(self) -> None:
        """Starts waiting sequences in order, until one does not fit. None overtakes the head."""
        while (sequence := self.queue.peek()) and self._make_room(sequence):
            self._start(sequence)

    def protect(self, sequence: Sequence) -> bool:
        """Protects a starved sequence, in the least urgent sequence's slot if none is free.

        Returns False if the sequence does not fit, since it never takes the pages of better work.
        """
        if sequence.status is not Status.RUNNING:
            holders = self._least_urgent_first([*self._preempted, *self.running.values()])
            donors = [s for s in holders if self._seniority(s) > self._seniority(sequence)]
            if not self._reclaim(sequence, donors, len(self.running), is_starved=True):
                return False
            if len(self.running) == self._slots:
                self._preempt(self._least_urgent_first(self.running.values())[0])
            self._start(sequence)
        self.protected_sequence = sequence
        return True

    def grow(self) -> None:
        """Gives each running sequence the state for its next step, or else preempts it."""
        short = self._cache.needing_more(self.running.values())
        for sequence in sorted(short, key=self._seniority):
            if sequence.status is not Status.RUNNING:
                continue
            if self._reclaim(sequence, self._less_senior(sequence), headroom=0):
                self._cache.fill(sequence)
            else:
                self._preempt(sequence)

    def preempt_all(self) -> None:
        """Takes every slot and page back."""
        for sequence in list(self.running.values()):
            self._preempt(sequence)
        for sequence in self._preempted:
            self._cache.free(sequence)

    def _make_room(self, sequence: Sequence) -> bool:
        displaced = None
        if len(self.running) == self._slots:
            displaced = self._slot_donor(sequence)
            if displaced is None:
                return False

        # Leave a page for each running sequence to grow by, or it would undo the admission at once.
        headroom = sum(
            other.urgency.priority <= sequence.urgency.priority and other is not displaced
            for other in self.running.values()
        )
        if not self._reclaim(sequence, self._memory_donors(sequence, headroom), headroom):
            return False
        if displaced and len(self.running) == self._slots:
            self._preempt(displaced)
        return True

    def _memory_donors(self, sequence: Sequence, headroom: int) -> Iterable[Sequence]:
        """Found lazily. A tenant's share counts in each pool that the sequence does not fit in."""
        demands, yielding = self._cache.demands(sequence), set[Sequence]()
        for pool in self._cache.shortfall(sequence, headroom, is_alone=not self.running):
            holding = partial(self._cache.holding, pool)
            yielding.update(self._yielding_to(sequence, demands[pool], holding))
        yield from self._least_urgent_first([*self._preempted, *yielding])

    def _slot_donor(self, sequence: Sequence) -> Sequence | None:
        # With one slot, the protected sequence stays preemptible, or it would block urgent work.
        spared = self.protected_sequence if self._slots > 1 else None
        yielding = self._yielding_to(sequence, 1, lambda _: 1)
        return next((other for other in yielding if other is not spared), None)

    def _yielding_to(
        self, sequence: Sequence, needed: int, holding: Callable[[Sequence], int]
    ) -> list[Sequence]:
        """The running sequences that must give way, where each holds `holding` of a resource.

        They have a worse priority, or the same and a tenant that would still hold no less than
        `sequence`'s tenant afterwards. Only an unstarted sequence can claim its tenant's share, so
        two tenants cannot preempt each other for ever.
        """
        priority, tenant = sequence.urgency.priority, sequence.urgency.tenant
        held: dict[str, int] = defaultdict(int)
        if sequence.status is Status.WAITING:
            for other in self.running.values():
                if other.urgency.priority == priority:
                    held[other.urgency.tenant] += holding(other)
        threshold = held[tenant] + 2 * max(needed, 1)
        over_share = {other for other in held if held[other] >= threshold}
        return self._least_urgent_first(
            other
            for other in self.running.values()
            if other.urgency.priority > priority
            or (other.urgency.priority == priority and other.urgency.tenant in over_share)
        )

    def _less_senior(self, sequence: Sequence) -> Iterable[Sequence]:
        """The preempted sequences, and the less urgent or newer running ones. Sorted lazily."""
        for other in self._least_urgent_first([*self._preempted, *self.running.values()]):
            if other in self._preempted or self._seniority(other) > self._seniority(sequence):
                yield other

    def _reclaim(
        self,
        sequence: Sequence,
        donors: Iterable[Sequence],
        headroom: int,
        is_starved: bool = False,
    ) -> bool:
        """Takes state from the ends of `donors` until `sequence` fits. Returns whether it does."""

        def is_alone() -> bool:
            return len(self.running) == (sequence.status is Status.RUNNING)

        def measure() -> dict[PagePool, int]:
            return self._cache.shortfall(
                sequence, headroom, is_alone=is_alone(), is_starved=is_starved
            )

        shortfall = measure()
        for donor in donors if shortfall else ():
            while shortfall and donor.pages and donor is not sequence:
                if donor.status is Status.RUNNING:
                    self._preempt(donor)
                elif not self._cache.shrink(donor, shortfall):
                    break
                shortfall = measure()
            if not shortfall:
                return True
        if shortfall and is_alone():
            for manager in self._cache.bounded:
                manager.unpin(sequence)
            shortfall = measure()
        return not shortfall

    def _least_urgent_first(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        """At one priority, preempted sequences go before running ones."""

        def key(sequence: Sequence) -> tuple[float, bool, int]:
            priority, arrival = self._seniority(sequence)
            return priority, sequence in self._preempted, arrival

        return sorted(sequences, key=key, reverse=True)

    def _start(self, sequence: Sequence) -> None:
        self.queue.take(sequence)
        self._preempted.pop(sequence, None)
        self.running[sequence.id] = self.waiting.pop(sequence.id)
        sequence.status = Status.RUNNING
        self._cache.fill(sequence)
        self.on_status_change(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self._on_preempt(sequence)
        self._cache.suspend(sequence)
        self.queue.put_back(sequence)
        self._preempted[sequence] = None
        self.waiting[sequence.id] = self.running.pop(sequence.id)
        sequence.status = Status.PREEMPTED
        self.on_status_change(sequence)
        if sequence is self.protected_sequence:
            self.protected_sequence = None
