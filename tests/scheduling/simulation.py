"""Drives the real scheduler with a fake clock and a fake model, checking it after every event."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from headway.scheduling.cost import CostModel, Load
from headway.scheduling.limits import Capacity, Policy
from headway.scheduling.scheduler import TokenScheduler
from headway.scheduling.sequence import Sequence, Status
from headway.urgency import Urgency

PAGE = 4
LAYERS = 30


def true_seconds(load):
    """A machine on which four rows hide behind the weights' memory time."""
    rows = 0.0001 * load.rows + 0.001 * max(0, load.rows - 4)
    return 0.008 + rows + 0.00001 * load.draws + 4e-7 * load.context + 2e-7 * load.pairs


def calibrated(seconds=true_seconds):
    loads = [Load().plus(0, rows, 1) for rows in (1, 2, 4, 8, 16, 64)]
    return CostModel((load, seconds(load)) for load in loads)


@dataclass
class Record:
    sequence: Sequence
    max_tokens: int
    arrived: float
    token_times: list = field(default_factory=list)


class Simulation:
    """The fake model writes, into each slot of a page, the tenant and the whole prefix that led to
    it. Reading another prefix, or another tenant's, fails the test."""

    def __init__(self, slots=4, pages=1000, *, capacity=None, checked=True, **policy):
        settings = {"page_size": PAGE, "max_step_rows": 512, "can_pause": True} | (capacity or {})
        self.capacity = Capacity(num_pages=pages, **settings)
        self.scheduler = TokenScheduler(self.capacity, Policy(slots, **policy), calibrated())
        self.slots = slots
        self.checked = checked
        self.now = 0.0
        self.records = {}
        self.steps = []  # those that have ended
        self._memory = {}
        self._layers_run = Counter()
        self._ids = count()

    def add(self, prompt, max_tokens=4, priority=0, tenant="default", timeout=None):
        number = next(self._ids)
        tokens = [1000 + number] * prompt if isinstance(prompt, int) else list(prompt)
        deadline = None if timeout is None else self.now + timeout
        sequence = Sequence(str(number), tokens, Urgency(priority, deadline, tenant))
        self.records[sequence.id] = Record(sequence, max_tokens, self.now)
        self.scheduler.add(sequence, self.now)
        self.scheduler.refill()
        self.check()
        return sequence

    def abort(self, sequence):
        self.scheduler.finish(sequence, Status.ABORTED)
        self.scheduler.refill()
        self.check()

    def step(self, layers=LAYERS):
        """Runs a step, but pauses it after `layers` if it may be paused. Returns it, or None."""
        self.scheduler.expire(self.now)
        step = self.scheduler.plan(self.now)
        self.check()
        if step is None:
            assert not self.scheduler.waiting, "the scheduler is idle while a request waits"
            return None
        assert 0 < step.load.rows <= self.capacity.max_step_rows
        if step.is_relief or not self.capacity.can_pause:
            layers = LAYERS
        layers = min(layers, LAYERS - self._layers_run[step])
        self._layers_run[step] += layers
        self.now += true_seconds(step.load) * layers / LAYERS
        if self.checked:
            for chunk in step.chunks:
                self._compute(*chunk)
        if self._layers_run[step] == LAYERS:
            self._apply(step)
        self.check()
        return step

    def run(self, until=lambda: False, limit=100_000):
        for _ in range(limit):
            if until() or not self.step():
                return
        raise AssertionError("the requests did not end")

    def tokens_of(self, sequence):
        return len(self.records[sequence.id].token_times)

    def _compute(self, sequence, start, rows):
        prefix = hash(sequence.urgency.tenant)
        for position, token in enumerate(sequence.tokens[: start + rows]):
            prefix = hash((prefix, token))
            page, slot = sequence.pages[position // PAGE], position % PAGE
            if position < start:
                assert self._memory[page, slot] == prefix, "read what another sequence wrote"
            else:
                assert self.scheduler.cache.pool.holders(page) == 1, "wrote to a shared page"
                self._memory[page, slot] = prefix

    def _apply(self, step):
        self.scheduler.commit(step, true_seconds(step.load), self.now)
        self.steps.append(step)
        for sequence, _, _ in step.chunks:
            if sequence.remaining:
                continue
            record = self.records[sequence.id]
            sequence.tokens.append(sum(sequence.tokens) % 2)
            record.token_times.append(self.now)
            if len(record.token_times) == record.max_tokens:
                self.scheduler.finish(sequence, Status.COMPLETED)
        self.scheduler.refill()

    def check(self):
        if not self.checked:
            return
        scheduler, pool = self.scheduler, self.scheduler.cache.pool
        assert sorted([*scheduler.waiting, *scheduler.running, *scheduler.finished]) == sorted(
            self.records
        )
        assert {s.status for s in scheduler.waiting.values()} <= {Status.WAITING, Status.PREEMPTED}
        assert {s.status for s in scheduler.running.values()} <= {Status.RUNNING}
        assert len(scheduler.running) <= self.slots

        held = Counter(page for r in self.records.values() for page in r.sequence.pages)
        assert all(pool.holders(page) == holders for page, holders in held.items())
        assert all(0 <= page < pool.size for page in held)
        assert pool.unheld == pool.size - len(held)
        assert not any(sequence.pages for sequence in scheduler.finished.values())

        in_steps = [chunk for step in scheduler.unfinished_steps for chunk in step.chunks]
        assert len({chunk.sequence for chunk in in_steps}) == len(in_steps)
        for sequence, start, _ in in_steps:
            assert (sequence.status, sequence.computed) == (Status.RUNNING, start)
