"""The token scheduler: continuous batching with chunked prefill, in order of urgency."""

from collections import Counter, OrderedDict
from collections.abc import Mapping

from headway.exceptions import InvalidRequest
from headway.scheduling.admission import Admission
from headway.scheduling.cost import CostModel
from headway.scheduling.kv_cache import KVCache
from headway.scheduling.limits import Capacity, Policy
from headway.scheduling.queue import FairQueue
from headway.scheduling.sequence import Sequence, Status
from headway.scheduling.starvation import Starvation
from headway.scheduling.steps import Step, StepPlanner
from headway.urgency import PriorityClass

FINISHED_KEPT = 4096


class TokenScheduler:
    """Every sequence is in exactly one of `waiting`, `running` and `finished`.

    An engine calls `plan`, runs the step, and calls `commit` when it has ended. A step that it
    paused instead comes back from a later `plan`, without the chunks of any sequence that has been
    preempted or finished meanwhile. So no unfinished step can write a page that has been released.
    """

    def __init__(self, capacity: Capacity, policy: Policy, cost: CostModel) -> None:
        self.cache = KVCache(capacity)
        self.finished = OrderedDict[str, Sequence]()
        self.unfinished_steps: list[Step] = []
        self._capacity = capacity
        self._policy = policy
        self._cost = cost
        self._admission = Admission(policy.max_num_seqs, self.cache, on_preempt=self._leave_step)
        self._queue = self._admission.queue
        self._planner = StepPlanner(capacity, policy, cost, self.cache, self._queue.rank)
        self._starvation = Starvation(policy.starvation_seconds, policy.starvation_share)
        self._deadlines = FairQueue[Sequence]()  # with the deadline as the priority

    @property
    def waiting(self) -> Mapping[str, Sequence]:
        return self._admission.waiting

    @property
    def running(self) -> Mapping[str, Sequence]:
        return self._admission.running

    def add(self, sequence: Sequence, now: float) -> Sequence | None:
        """Queues a sequence, which starts at once if there is room or somebody must give way.

        If that overfills the queue, returns the sequence that was shed, which may be this one.
        """
        if sequence.id in self.waiting or sequence.id in self.running:
            raise InvalidRequest(f"request id {sequence.id!r} is in use", "request_id")
        if not self.fits(sequence):
            raise InvalidRequest(
                f"the prompt must have 1 to {self._capacity.num_tokens} tokens, which is what "
                f"the KV cache holds; got {len(sequence.tokens)}",
                "prompt",
            )
        self.finished.pop(sequence.id, None)
        self._admission.add(sequence)
        self._starvation.arrived(sequence.urgency.priority, now)
        deadline = sequence.urgency.deadline
        if deadline is not None:
            self._deadlines.push(sequence, deadline)
        self._admission.admit()
        return self._shed()

    def fits(self, sequence: Sequence) -> bool:
        """Whether it could run with the whole KV cache to itself. If not, it must be finished."""
        return 0 < len(sequence.tokens) <= self._capacity.num_tokens

    def finish(self, sequence: Sequence, status: Status) -> None:
        """Frees a sequence's slot and pages. Call `refill` after the last of a run of these."""
        self._leave_step(sequence)
        self._admission.remove(sequence)
        if sequence.urgency.deadline is not None:
            self._deadlines.remove(sequence)
        if not self._queue.has(sequence.urgency.priority):
            self._starvation.left(sequence.urgency.priority)

        sequence.status = status
        sequence.tokens, sequence.digests = [], []  # thousands are kept, for their statuses
        self.finished[sequence.id] = sequence
        if len(self.finished) > FINISHED_KEPT:
            self.finished.popitem(last=False)

    def refill(self) -> None:
        """Hands out free pages and slots: first to running sequences, then to waiting ones."""
        self._admission.grow()
        self._admission.admit()

    def expire(self, now: float) -> list[Sequence]:
        """Fails the sequences whose deadline has passed, and returns them."""
        expired = []
        while (sequence := self._deadlines.peek()) and self._deadlines.rank(sequence)[0] <= now:
            self.finish(sequence, Status.FAILED)
            expired.append(sequence)
        return expired

    def plan(self, now: float) -> Step | None:
        """The step to run next: a new one, or a paused one that nothing better is waiting on."""
        self.refill()
        starved = self._starvation.due(now)
        step = self._plan_in_order() if starved is None else self._plan_relief(starved)
        if step and step not in self.unfinished_steps:
            self.unfinished_steps.append(step)
        return step

    def commit(self, step: Step, seconds: float, now: float) -> None:
        """Records a step that ran for `seconds` in all and has ended.

        The engine then appends a token to each sequence that has no rows left, or finishes it.
        """
        self.unfinished_steps.remove(step)
        if not step.was_paused:
            self._cost.observe(step.load, seconds)
        for sequence, _, rows in step.chunks:
            self.cache.commit(sequence, rows)
            self._queue.charge(sequence, rows)

        urgencies = [chunk.sequence.urgency for chunk in step.chunks]
        if step.is_relief:
            self._starvation.relieved(dict.fromkeys(u.priority for u in urgencies), seconds)
            return
        # Riding along is not service: a row now and then would hold off relief.
        leaders = {u.priority for u in urgencies if u.priority_class is step.priority_class}
        ward, head = self._admission.ward, self._queue.peek()
        if ward and head and head.urgency.priority < ward.urgency.priority:
            leaders.discard(ward.urgency.priority)  # it has its slot only by protection
        elif ward and ward.urgency.priority in leaders:
            self._admission.ward = None
        self._starvation.served(leaders, seconds, now)

    def _plan_in_order(self) -> Step | None:
        if not self.running:
            return None
        best = PriorityClass.of(min(s.urgency.priority for s in self.running.values()))
        for step in self.unfinished_steps:
            if step.priority_class <= best:
                step.was_paused = True
                return step
        return self._planner.plan(self._ready())

    def _plan_relief(self, priority: float) -> Step:
        ward = self._admission.ward
        if ward is None:
            running = [s for s in self.running.values() if s.urgency.priority == priority]
            ward = min(running, key=self._queue.rank) if running else self._queue.peek(priority)
            assert ward, "a starved priority has a sequence"
        self._admission.protect(ward)
        self._leave_step(ward)
        starved = [s for s in self._ready() if self._starvation.is_starved(s.urgency.priority)]
        return self._planner.plan_relief(ward, [s for s in starved if s is not ward])

    def _ready(self) -> list[Sequence]:
        """The running sequences that are in no unfinished step."""
        busy = {chunk.sequence for step in self.unfinished_steps for chunk in step.chunks}
        return [sequence for sequence in self.running.values() if sequence not in busy]

    def _leave_step(self, sequence: Sequence) -> None:
        """Drops a sequence's rows from the paused step that has them, if any does."""
        for step in self.unfinished_steps:
            step.chunks = [chunk for chunk in step.chunks if chunk.sequence is not sequence]
        # A step with only riders left would run at a class that they do not have.
        self.unfinished_steps = [
            step
            for step in self.unfinished_steps
            if any(c.sequence.urgency.priority_class is step.priority_class for c in step.chunks)
        ]

    def _shed(self) -> Sequence | None:
        """Fails the least urgent, newest, unstarted sequence of the tenant with most queued."""
        limit = self._policy.max_queued
        if limit is None or len(self.waiting) <= limit:
            return None
        unstarted = [s for s in self.waiting.values() if s.status is Status.WAITING]
        if len(unstarted) <= limit:
            return None
        queued = Counter(sequence.urgency.tenant for sequence in unstarted)
        shed = max(unstarted, key=lambda s: (queued[s.urgency.tenant], self._queue.seniority(s)))
        self.finish(shed, Status.FAILED)
        return shed
