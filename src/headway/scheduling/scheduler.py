"""The token scheduler: continuous batching with chunked prefill, in order of urgency."""

from collections import OrderedDict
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

    @property
    def best_class(self) -> PriorityClass:
        """Of the running sequences. The worst class if there are none."""
        return PriorityClass.of(min((s.urgency.priority for s in self.running.values()), default=1))

    def add(self, sequence: Sequence, now: float) -> None:
        """Queues a sequence. Call `refill` and then `shed` after the last of a run of these.

        Its caller must finish it before it has more tokens than the KV cache holds.
        """
        if sequence.id in self.waiting or sequence.id in self.running:
            raise InvalidRequest(f"request id {sequence.id!r} is in use", "request_id")
        if not 0 < len(sequence.tokens) <= self._capacity.num_tokens:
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
        step = None if starved is None else self._plan_relief(starved)
        step = step or self._plan_in_order()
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
        best = self.best_class
        for step in self.unfinished_steps:
            if step.priority_class <= best:
                step.was_paused = True
                return step
        if not self.unfinished_steps:
            return self._planner.plan(list(self.running.values()))
        # Decodes may leave a paused step to ride along. Each loses part of one row's work.
        paused = [chunk.sequence for step in self.unfinished_steps for chunk in step.chunks]
        step = self._planner.plan(self._ready() + [s for s in paused if s.is_decoding])
        for chunk in step.chunks:
            if chunk.sequence.urgency.priority_class > best:
                self._leave_step(chunk.sequence)
        return step

    def _plan_relief(self, priority: float) -> Step | None:
        ward = self._admission.ward
        if ward is None:
            running = [s for s in self.running.values() if s.urgency.priority == priority]
            ward = min(running, key=self._queue.rank) if running else self._queue.peek(priority)
            assert ward, "a starved priority has a sequence"
            if not self._admission.protect(ward):
                self._starvation.relieved([priority], seconds=0)  # another may fit
                return None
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
