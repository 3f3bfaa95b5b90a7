"""The token scheduler: continuous batching with chunked prefill, in order of urgency."""

from collections import OrderedDict
from collections.abc import Callable, Mapping

from headway.exceptions import InvalidRequest
from headway.scheduling.queue import FairQueue
from headway.scheduling.starvation import Starvation
from headway.scheduling.tokens.admission import Admission
from headway.scheduling.tokens.cost import CostModel
from headway.scheduling.tokens.draft_lengths import DraftPlanner
from headway.scheduling.tokens.kv_cache import KVCacheManager
from headway.scheduling.tokens.limits import BackendCapacity, SchedulerPolicy
from headway.scheduling.tokens.sequence import Sequence, Status
from headway.scheduling.tokens.steps import ActiveStep, ActiveSteps, ScheduledStep, StepPlanner
from headway.urgency import PriorityClass

FINISHED_KEPT = 4096


class TokenScheduler:
    """Decides which rows each step of a model computes, and allocates their KV cache.

    An engine calls `plan`, gives the new steps and `active_steps` to the stages, and calls `commit`
    as each step ends. A sequence that is preempted or finished meanwhile leaves its step. Every
    sequence is in exactly one of `waiting`, `running` and `finished`.
    """

    def __init__(self, capacity: BackendCapacity, policy: SchedulerPolicy, cost: CostModel) -> None:
        self.cache = KVCacheManager(capacity)
        self.finished = OrderedDict[str, Sequence]()
        self.unfinished_steps: dict[int, ScheduledStep] = {}
        self._capacity = capacity
        self.policy = policy
        self._cost = cost
        slots = capacity.max_running(policy.max_num_seqs)
        self._admission = Admission(slots, self.cache, on_preempt=self._leave_step)
        self.waiting: Mapping[str, Sequence] = self._admission.waiting
        self.running: Mapping[str, Sequence] = self._admission.running
        self._queue = self._admission.queue
        self.drafts = DraftPlanner(capacity, cost)
        self._planner = StepPlanner(
            capacity, policy, cost, self.cache, self.drafts, self._queue.rank
        )
        self._starvation = Starvation(policy.starvation_seconds, policy.starvation_share)
        self._deadlines = FairQueue[Sequence]()  # with the deadline as the priority

    @property
    def best_class(self) -> PriorityClass:
        """Of the running sequences. The worst class if there are none."""
        return PriorityClass.of(min((s.urgency.priority for s in self.running.values()), default=1))

    def next_decodes(self) -> list[Sequence]:
        """The sequences that will lead the next step. None do if it will have a prompt instead of
        drafts. Those that await a mask count."""
        best, busy = self.best_class, self._busy()
        leaders = [s for s in self.running.values() if s.urgency.priority_class is best]
        if not all(sequence.is_decoding for sequence in leaders):
            return []
        return [sequence for sequence in leaders if sequence not in busy]

    def watch(self, on_status_change: Callable[[Sequence], None]) -> None:
        self._admission.on_status_change = on_status_change

    def add(self, sequence: Sequence, now: float) -> None:
        """Queues a sequence. Call `refill` after the last of a run of these.

        The caller must finish the sequence before it has more tokens than the KV cache holds.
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
        if (deadline := sequence.urgency.deadline) is not None:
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
        self._admission.on_status_change(sequence)
        sequence.tokens, sequence.page_hashes = [], []  # thousands are kept, for their statuses
        self.finished[sequence.id] = sequence
        if len(self.finished) > FINISHED_KEPT:
            self.finished.popitem(last=False)

    def refill(self) -> None:
        """Hands out free pages and slots: first to running sequences, then to waiting ones."""
        self._admission.grow()
        if not self._has_starvation_step:  # whose sequence could lose its slot before it has run
            self._admission.admit()

    def expire(self, now: float) -> list[Sequence]:
        """Fails the sequences whose deadline has passed, and returns them."""
        expired = []
        while (sequence := self._deadlines.peek()) and self._deadlines.rank(sequence)[0] <= now:
            self.finish(sequence, Status.FAILED)
            expired.append(sequence)
        return expired

    def plan(self, now: float, depth: int = 1) -> list[ScheduledStep]:
        """The steps to start, so that the best class has up to `depth` under way."""
        self.refill()
        steps: list[ScheduledStep] = []
        starved = self._starvation.due(now)
        if starved is not None and not self._has_starvation_step:
            steps += filter(None, [self._plan_starvation_step(starved)])
            self.unfinished_steps |= {step.id: step for step in steps}
        best = self.best_class
        while step := self._plan_in_order(best, depth):
            self.unfinished_steps[step.id] = step
            steps.append(step)
        return steps

    def active_steps(self) -> ActiveSteps:
        entries = {}
        for id, step in self.unfinished_steps.items():
            sequences = [chunk.sequence for chunk in step.chunks]
            if step.is_starvation_step:  # it competes for the device as the work that it delays
                sequences += filter(None, [self._queue.peek(), *self.running.values()])
            priority = min([sequence.urgency.priority for sequence in sequences])
            entries[id] = ActiveStep(priority, step.is_starvation_step, tuple(step.indices))
        return ActiveSteps(self.best_class, entries)

    def restart(self) -> None:
        """After the KV pages have been lost. Sequences are computed again in their usual order."""
        self._admission.preempt_all()
        for pool in self.cache.pools:
            pool.clear()

    def commit(self, step: ScheduledStep, seconds: float, now: float, was_paused: bool) -> None:
        """Records a step that ran for `seconds` in all and has ended.

        First append the tokens that it gave to their sequences. A draft's row counts only if a
        token has been appended after it: the others were rejected, and are never cached.
        """
        del self.unfinished_steps[step.id]
        if not (was_paused or step.has_shrunk):
            self._cost.observe(step.shape, seconds)
        for sequence, start, rows, drafts in step.chunks:
            rejected = min(len(drafts), start + rows + 1 - len(sequence.tokens)) if drafts else 0
            self.cache.commit(sequence, rows, rejected)
            self._queue.charge(sequence, rows)

        urgencies = [chunk.sequence.urgency for chunk in step.chunks]
        if step.is_starvation_step:
            self._starvation.served_starved(dict.fromkeys(u.priority for u in urgencies), seconds)
            return
        # Piggybacked rows do not reset the starvation timer, or it might never fire.
        leaders = {u.priority for u in urgencies if u.priority_class is step.priority_class}
        if protected := self._admission.protected_sequence:
            priority, head = protected.urgency.priority, self._queue.peek()
            if head and head.urgency.priority < priority:
                leaders.discard(priority)  # it has its slot only by protection, so is still starved
            elif priority in leaders:
                self._admission.protected_sequence = None
        self._starvation.served(leaders, seconds, now)

    @property
    def _has_starvation_step(self) -> bool:
        return any(step.is_starvation_step for step in self.unfinished_steps.values())

    def _plan_in_order(self, best: PriorityClass, depth: int) -> ScheduledStep | None:
        unfinished = self.unfinished_steps.values()
        ahead = [
            step for step in unfinished if step.is_starvation_step or step.priority_class <= best
        ]
        if len(ahead) >= depth:
            return None
        ready = self._ready()
        if not any(s.urgency.priority_class is best for s in ready):
            return None
        # Decodes may leave a paused step to piggyback. Each loses part of one row's work.
        paused = [c.sequence for step in unfinished if step not in ahead for c in step.chunks]
        ready += [sequence for sequence in paused if sequence.is_decoding]
        leaders = sum(s.urgency.priority_class is best for s in self.running.values())
        step = self._planner.plan(ready, ahead, most=-(-leaders // depth))
        for chunk in step.chunks if paused else ():
            if chunk.sequence.urgency.priority_class > best:
                self._leave_step(chunk.sequence)
        return step if step.chunks else None

    def _plan_starvation_step(self, priority: float) -> ScheduledStep | None:
        protected = self._admission.protected_sequence
        if protected is None:
            running = [s for s in self.running.values() if s.urgency.priority == priority]
            protected = min(running, key=self._queue.rank, default=self._queue.peek(priority))
            assert protected, "a starved priority has a sequence"
            if not self._admission.protect(protected):
                self._starvation.served_starved([priority], seconds=0)  # another may fit
                return None
        if protected.awaits_mask:
            return None
        self._leave_step(protected)
        others = [s for s in self._ready() if s is not protected]
        starved = [s for s in others if self._starvation.is_starved(s.urgency.priority)]
        return self._planner.plan_starvation_step(protected, starved)

    def _busy(self) -> set[Sequence]:
        return {c.sequence for step in self.unfinished_steps.values() for c in step.chunks}

    def _ready(self) -> list[Sequence]:
        busy = self._busy()
        return [s for s in self.running.values() if not (s in busy or s.awaits_mask)]

    def _leave_step(self, sequence: Sequence) -> None:
        for step in list(self.unfinished_steps.values()):
            step.drop(sequence)
            # A step with only piggybacked rows left would run at a class that they do not have.
            if all(c.sequence.urgency.priority_class != step.priority_class for c in step.chunks):
                del self.unfinished_steps[step.id]
