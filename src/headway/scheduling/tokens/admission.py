"""Decides which sequences hold the slots and the KV pages, and who gives them up for whom."""

from collections import Counter
from collections.abc import Callable, Iterable

from headway.scheduling.queue import FairQueue
from headway.scheduling.tokens.kv_cache import KVCacheManager
from headway.scheduling.tokens.sequence import Sequence, Status


class Admission:
    """Moves sequences between waiting and running.

    A running sequence has a slot, and after `grow` a page for each of its tokens. A preempted one
    keeps its pages until somebody needs them, and then loses only those needed, from its end.
    """

    def __init__(
        self, slots: int, cache: KVCacheManager, on_preempt: Callable[[Sequence], None]
    ) -> None:
        self.waiting: dict[str, Sequence] = {}
        self.running: dict[str, Sequence] = {}
        self.queue = FairQueue[Sequence]()  # the running are its taken items
        self.protected_sequence: Sequence | None = None
        """The starved sequence that keeps its slot for as long as it has its pages."""
        self.on_move: Callable[[Sequence], None] = lambda _: None
        self._seniority = self.queue.seniority
        self._slots = slots
        self._cache = cache
        self._on_preempt = on_preempt
        self._preempted: dict[Sequence, None] = {}  # preempted, and may still hold pages

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.id] = sequence
        self.queue.push(sequence, sequence.urgency.priority, sequence.urgency.tenant)

    def remove(self, sequence: Sequence) -> None:
        del (self.running if sequence.status is Status.RUNNING else self.waiting)[sequence.id]
        self.queue.remove(sequence)
        self._preempted.pop(sequence, None)
        self._cache.truncate(sequence, 0)
        if sequence is self.protected_sequence:
            self.protected_sequence = None

    def admit(self) -> None:
        """Starts waiting sequences in order, until one does not fit. None overtakes that one."""
        while (sequence := self.queue.peek()) and self._make_room(sequence):
            self._start(sequence)

    def protect(self, sequence: Sequence) -> bool:
        """Makes a starved sequence the protected_sequence, in the slot of the least urgent if none is free.

        Returns False if it does not fit: it never takes the pages of better work.
        """
        if sequence.status is not Status.RUNNING:
            holders = self._least_urgent_first([*self._preempted, *self.running.values()])
            donors = [s for s in holders if self._seniority(s) > self._seniority(sequence)]
            if not self._reclaim(sequence, donors, headroom=len(self.running)):
                return False
            if len(self.running) == self._slots:
                self._preempt(self._least_urgent_first(self.running.values())[0])
            self._start(sequence)
        self.protected_sequence = sequence
        return True

    def grow(self) -> None:
        """Gives each running sequence a page for its newest token, or else preempts it."""
        short = [sequence for sequence in self.running.values() if self._cache.lacking(sequence)]
        for sequence in sorted(short, key=self._seniority):
            if sequence.status is not Status.RUNNING:
                continue
            if self._reclaim(sequence, self._juniors(sequence), headroom=0):
                self._cache.fill(sequence)
            else:
                self._preempt(sequence)

    def empty(self) -> None:
        """Takes every slot and page back."""
        for sequence in list(self.running.values()):
            self._preempt(sequence)
        for sequence in self._preempted:
            self._cache.truncate(sequence, 0)

    def _make_room(self, sequence: Sequence) -> bool:
        displaced = None
        if len(self.running) == self._slots:
            displaced = self._slot_donor(sequence)
            if displaced is None:
                return False

        def donors() -> Iterable[Sequence]:
            needed = self._cache.demand(sequence)
            yielding = self._yielding_to(sequence, needed, lambda other: len(other.pages))
            yield from self._least_urgent_first([*self._preempted, *yielding])

        # A page for each neighbour's next tokens, so that an admission is not undone at once.
        headroom = sum(
            other.urgency.priority <= sequence.urgency.priority and other is not displaced
            for other in self.running.values()
        )
        if not self._reclaim(sequence, donors(), headroom):
            return False
        if displaced and len(self.running) == self._slots:
            self._preempt(displaced)
        return True

    def _slot_donor(self, sequence: Sequence) -> Sequence | None:
        # A protected_sequence with the only slot would have all of the time, not a share.
        spared = self.protected_sequence if self._slots > 1 else None
        yielding = self._yielding_to(sequence, 1, lambda _: 1)
        return next((other for other in yielding if other is not spared), None)

    def _yielding_to(
        self, sequence: Sequence, needed: int, holding: Callable[[Sequence], int]
    ) -> list[Sequence]:
        """The running sequences that must give way, where each holds `holding` of a resource.

        They have a worse priority, or the same and a tenant that would still hold no less than
        this one's after handing over. Only an unstarted sequence can claim its tenant's share, so
        two tenants cannot preempt each other for ever.
        """
        priority, tenant = sequence.urgency.priority, sequence.urgency.tenant
        held = Counter[str]()
        if sequence.status is Status.WAITING:
            for other in self.running.values():
                if other.urgency.priority == priority:
                    held[other.urgency.tenant] += holding(other)
        rich = {other for other in held if held[other] >= held[tenant] + 2 * max(needed, 1)}
        return self._least_urgent_first(
            other
            for other in self.running.values()
            if other.urgency.priority > priority
            or (other.urgency.priority == priority and other.urgency.tenant in rich)
        )

    def _juniors(self, sequence: Sequence) -> Iterable[Sequence]:
        """Those who hold pages, and are less urgent or newer. It does no work until iterated."""
        for other in self._least_urgent_first([*self._preempted, *self.running.values()]):
            if other in self._preempted or self._seniority(other) > self._seniority(sequence):
                yield other

    def _reclaim(self, sequence: Sequence, donors: Iterable[Sequence], headroom: int) -> bool:
        """Takes pages from the ends of `donors` until `sequence` fits. Returns whether it does."""
        if self._shortfall(sequence, headroom) <= 0:
            return True
        for donor in donors:
            while donor.pages and donor is not sequence:
                shortfall = self._shortfall(sequence, headroom)
                if shortfall <= 0:
                    return True
                if donor.status is Status.RUNNING:
                    self._preempt(donor)
                else:
                    self._cache.truncate(donor, max(0, len(donor.pages) - shortfall))
        return self._shortfall(sequence, headroom) <= 0

    def _shortfall(self, sequence: Sequence, headroom: int) -> int:
        """Worse work leaves better classes' cached pages alone, unless it could not run at all."""
        pool, demand = self._cache.pool, self._cache.demand(sequence)
        alone = len(self.running) == (sequence.status is Status.RUNNING)
        if alone:
            return demand - pool.unheld
        return demand + headroom - pool.available_to(sequence.urgency.priority)

    def _least_urgent_first(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        """At one priority, those who are not running go before those who are."""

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
        self.on_move(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self._on_preempt(sequence)
        self.queue.put_back(sequence)
        self._preempted[sequence] = None
        self.waiting[sequence.id] = self.running.pop(sequence.id)
        sequence.status = Status.PREEMPTED
        self.on_move(sequence)
        if sequence is self.protected_sequence:
            self.protected_sequence = None
