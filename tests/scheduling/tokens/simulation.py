"""Drives the real scheduler with a fake clock and a fake model, checking it after every event."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from headway.scheduling.tokens.cost import CostModel, StepShape
from headway.scheduling.tokens.limits import BackendCapacity, SchedulerPolicy
from headway.scheduling.tokens.scheduler import TokenScheduler
from headway.scheduling.tokens.sequence import Sequence, Status
from headway.scheduling.tokens.steps import ActiveSteps, ScheduledStep
from headway.urgency import PriorityClass, Urgency

PAGE = 4
LAYERS = 30


def true_seconds(shape):
    """A machine on which four rows hide behind the weights' memory time."""
    rows = 0.0001 * shape.rows + 0.001 * max(0, shape.rows - 4)
    return 0.008 + rows + 0.00001 * shape.samples + 4e-7 * shape.context + 2e-7 * shape.pairs


def calibrated(seconds=true_seconds):
    shapes = [StepShape().plus(0, rows, 1) for rows in (1, 2, 4, 8, 16, 64)]
    return CostModel((shape, seconds(shape)) for shape in shapes)


@dataclass
class Record:
    sequence: Sequence
    max_tokens: int
    arrived: float
    token_times: list = field(default_factory=list)


@dataclass
class Work:
    step: ScheduledStep
    rows: list  # each chunk as it was sent
    layers_run: int = 0
    was_paused: bool = False


@dataclass(eq=False)
class SimulatedStage:
    serial: int = -1
    active_steps: ActiveSteps = ActiveSteps(PriorityClass.BULK, {})  # noqa: RUF009
    present: dict = field(default_factory=dict)
    memory: dict = field(default_factory=dict)


class Simulation:
    """The fake model writes, into each slot of a page, the tenant and the whole prefix that led to
    it. Reading another prefix, or another tenant's, fails the test."""

    def __init__(
        self,
        slots=4,
        pages=1000,
        *,
        capacity=None,
        checked=True,
        stages=1,
        depth=1,
        seconds=true_seconds,
        cost=None,
        **policy,
    ):
        settings = {"page_size": PAGE, "max_step_rows": 512, "can_pause": True} | (capacity or {})
        self.capacity = BackendCapacity(num_pages=pages, **settings)
        self.scheduler = TokenScheduler(
            self.capacity, SchedulerPolicy(slots, **policy), cost or calibrated(seconds)
        )
        self.slots = slots
        self.seconds = seconds
        self.checked = checked
        self.now = 0.0
        self.records = {}
        self.steps = []  # those that have ended
        self.depth = depth
        self._stages = [SimulatedStage() for _ in range(stages)]
        self._ids = count()

    def add(self, prompt, max_tokens=4, priority=0, tenant="default", timeout=None, **fields):
        number = next(self._ids)
        tokens = [1000 + number] * prompt if isinstance(prompt, int) else list(prompt)
        deadline = None if timeout is None else self.now + timeout
        sequence = Sequence(str(number), tokens, Urgency(priority, deadline, tenant), **fields)
        self.records[sequence.id] = Record(sequence, max_tokens, self.now)
        self.scheduler.add(sequence, self.now)
        self.scheduler.refill()
        self.check()
        return sequence

    def abort(self, sequence):
        self.scheduler.finish(sequence, Status.ABORTED)
        self.scheduler.refill()
        self.check()

    def step(self, layers=LAYERS, stage=0):
        """Runs a step at a stage, but pauses it after `layers` if it may be paused.

        If that stage has nothing to run, another does. Returns the step, or None.
        """
        self.scheduler.expire(self.now)
        new_steps = self.scheduler.plan(self.now, self.depth)
        self.check()
        self._send(new_steps)
        for each in self._stages[stage:] + self._stages[:stage]:
            if (id := each.active_steps.next_of(each.present)) is not None:
                return self._advance(each, each.present[id], layers)
        assert not self.scheduler.waiting, "the scheduler is idle while a request waits"
        assert not self.scheduler.running, "the scheduler is idle while a request runs"
        return None

    def lose_state(self):
        """As when a stage has been replaced."""
        self._stages[-1].memory.clear()
        self._stages[-1].present.clear()
        self.scheduler.restart()

    def _send(self, new_steps):
        """A later stage learns the active steps only from a step, or a change of best class."""
        active_steps = self.scheduler.active_steps()
        is_new_class = active_steps.best_class != self._stages[0].active_steps.best_class
        serial = self._stages[0].serial + 1
        for stage in self._stages if is_new_class else self._stages[:1]:
            stage.serial, stage.active_steps = serial, active_steps
        for step in new_steps:
            assert 0 < step.shape.rows <= self.capacity.max_step_rows
            rows = [
                (
                    list(c.sequence.tokens),
                    list(c.sequence.pages),
                    c.sequence.urgency.tenant,
                    *c[1:3],
                )
                for c in step.chunks
                if self.checked
            ]
            self._stages[0].present[step.id] = Work(step, rows)

    def _advance(self, stage, work, layers):
        step = work.step
        if step.is_starvation_step or not self.capacity.can_pause:
            layers = LAYERS
        layers = min(layers, LAYERS - work.layers_run)
        work.layers_run += layers
        self.now += self.seconds(step.shape) * layers / LAYERS / len(self._stages)
        for index in stage.active_steps.steps[step.id].indices if self.checked else ():
            is_wanted = step.id in self.scheduler.unfinished_steps and index in step.indices
            self._compute(stage.memory, is_wanted, *work.rows[index])
        if work.layers_run < LAYERS:
            work.was_paused = True
        elif stage is not self._stages[-1]:
            following = self._stages[self._stages.index(stage) + 1]
            following.present[step.id], work.layers_run = stage.present.pop(step.id), 0
            if following.serial < stage.serial:
                following.serial, following.active_steps = stage.serial, stage.active_steps
        elif stage.present.pop(step.id) and step.id in self.scheduler.unfinished_steps:
            self._apply(step, work.was_paused)
        self.check()
        return step

    def run(self, until=lambda: False, limit=100_000):
        for _ in range(limit):
            if until() or not self.step():
                return
        raise AssertionError("the requests did not end")

    def tokens_of(self, sequence):
        return len(self.records[sequence.id].token_times)

    def _compute(self, memory, is_wanted, tokens, pages, tenant, start, rows):
        """Rows that have been dropped still write, at a stage that has not heard so."""
        prefix = hash(tenant)
        for position, token in enumerate(tokens[: start + rows]):
            prefix = hash((prefix, token))
            page, slot = pages[position // PAGE], position % PAGE
            if position >= start:
                memory[page, slot] = prefix
                assert not is_wanted or self.scheduler.cache.pool.holders(page) == 1, "it is shared"
            elif is_wanted:
                assert memory[page, slot] == prefix, "read what another sequence wrote"

    def _apply(self, step, was_paused):
        self.scheduler.commit(step, self.seconds(step.shape), self.now, was_paused=was_paused)
        self.steps.append(step)
        for sequence, *_ in step.chunks:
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

        in_steps = [chunk for step in scheduler.unfinished_steps.values() for chunk in step.chunks]
        assert len({chunk.sequence for chunk in in_steps}) == len(in_steps)
        for sequence, start, *_ in in_steps:
            assert (sequence.status, sequence.computed) == (Status.RUNNING, start)
