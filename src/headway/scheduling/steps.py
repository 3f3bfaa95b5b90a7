"""Chooses the rows of a step: decodes first, then short prompts, then what the guard lets ride."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from headway.scheduling.cost import ONE_TOKEN, CostModel, Load
from headway.scheduling.kv_cache import KVCache
from headway.scheduling.limits import Capacity, Policy
from headway.scheduling.sequence import Sequence
from headway.urgency import PriorityClass

STREAM_STRETCH = 4
"""Prompts may make a step this many times as long as its decodes alone, so streams keep flowing."""
LONG_STEP = 16
"""In one-token steps: how long a step of prompts may be. That is the longest that a newcomer of its
class waits, and a pause between layers comes after a small part of it."""
SHORT_STEP = 4
"""The same, for a step that holds up better work because it cannot be paused."""
OLDEST_PERIOD = 4
"""One step with prompts in this many takes the oldest first, so short ones cannot starve it."""
SCORED_ROWS = 24
"""The most rows of a bulk step that give prompt logprobs. That part of a step cannot pause."""
PROBE_PERIOD = 50
PROBE_ROWS = 2
"""One guarded step in `PROBE_PERIOD` takes this many rows more, to correct too shy a fit."""


class Chunk(NamedTuple):
    """One sequence's rows in a step."""

    sequence: Sequence
    start: int
    rows: int

    @property
    def ends_sequence(self) -> bool:
        """Whether its last row gives the sequence's next token."""
        return self.start + self.rows == len(self.sequence.tokens)

    @property
    def draws(self) -> int:
        scores = self.sequence.scores_prompt and self.start < self.sequence.prompt_len
        return self.rows if scores else int(self.ends_sequence)


@dataclass(slots=True, eq=False)
class Step:
    priority_class: PriorityClass
    """Of the work that leads it. Worse work may ride along."""
    is_relief: bool = False
    """Whether it is the starved priorities' turn, which nothing pauses."""
    chunks: list[Chunk] = field(default_factory=list)
    load: Load = field(default_factory=Load)
    was_paused: bool = False

    def add(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        self.load = self.load.plus(chunk.start, chunk.rows, chunk.draws)


class StepPlanner:
    def __init__(
        self,
        capacity: Capacity,
        policy: Policy,
        cost: CostModel,
        cache: KVCache,
        rank: Callable[[Sequence], tuple[float, float, int]],
    ) -> None:
        self._capacity = capacity
        self._policy = policy
        self._cost = cost
        self._cache = cache
        self._rank = rank
        self._guarded_steps = 0
        self._prompt_steps = 0
        self._filling: set[bytes] = set()  # the pages that the step being planned will cache

    def plan(self, ready: list[Sequence]) -> Step:
        """A step led by the best class among `ready`, which must not be empty."""
        step = Step(PriorityClass.of(min(sequence.urgency.priority for sequence in ready)))
        leaders: list[Sequence] = []
        riders: list[Sequence] = []
        for sequence in ready:
            leads = sequence.urgency.priority_class is step.priority_class
            (leaders if leads else riders).append(sequence)

        in_the_way = step.priority_class is PriorityClass.BULK and not self._capacity.can_pause
        self._add_leaders(step, leaders, SHORT_STEP if in_the_way else LONG_STEP)
        if riders and all(chunk.sequence.is_decoding for chunk in step.chunks):
            self._add_riders(step, riders)
        return step

    def plan_relief(self, ward: Sequence, starved: list[Sequence]) -> Step:
        """A short step for `ward`, with as much of the other starved sequences as fits."""
        step = Step(ward.urgency.priority_class, is_relief=True)
        self._filling.clear()
        seconds = SHORT_STEP * self._cost.predict(ONE_TOKEN)
        self._add_within(step, [ward], seconds, at_least=1)
        self._add_within(step, self._in_order(starved), seconds)
        return step

    def _add_leaders(self, step: Step, leaders: list[Sequence], longest: int) -> None:
        self._filling.clear()
        prompts = []
        for sequence in leaders:
            if sequence.is_decoding:
                step.add(Chunk(sequence, sequence.computed, 1))
            else:
                prompts.append(sequence)
        if not prompts:
            return

        seconds = longest * self._cost.predict(ONE_TOKEN)
        if step.chunks:
            decodes = self._cost.predict(step.load)
            seconds = min(STREAM_STRETCH * decodes, decodes + seconds)
        self._prompt_steps += 1
        prompts = self._in_order(prompts, shortest=self._prompt_steps % OLDEST_PERIOD > 0)
        # At a long context one row can be over the budget, and a few cost little more than one.
        self._add_within(step, prompts, seconds, at_least=4)

    def _add_riders(self, step: Step, riders: list[Sequence]) -> None:
        """The guard: worse work joins only while the step stays within `max_slowdown`."""
        if self._policy.max_slowdown == 1:
            return
        riders = self._in_order(riders)
        seconds = self._policy.max_slowdown * self._cost.predict(step.load)
        self._guarded_steps += 1
        self._add_within(step, riders, seconds)
        if self._guarded_steps % PROBE_PERIOD == 0:
            aboard = {chunk.sequence for chunk in step.chunks}
            others = [sequence for sequence in riders if sequence not in aboard]
            self._add_within(step, others, inf, at_most=step.load.rows + PROBE_ROWS)

    def _in_order(self, sequences: list[Sequence], *, shortest: bool = True) -> list[Sequence]:
        """Decodes, then prompts by priority, tenant and what is left of them, or else arrival."""

        def key(sequence: Sequence) -> tuple[object, ...]:
            priority, served, arrival = self._rank(sequence)
            better_first = sequence.urgency.priority_class, not sequence.is_decoding
            return *better_first, priority, served, sequence.remaining if shortest else 0, arrival

        return sorted(sequences, key=key)

    def _add_within(
        self,
        step: Step,
        sequences: list[Sequence],
        seconds: float,
        *,
        at_least: int = 0,
        at_most: int | None = None,
    ) -> None:
        """Adds rows in order while the step's predicted time is within `seconds`.

        The first sequence gets `at_least` rows whatever they cost. The step ends up with
        `at_most` rows in all.
        """
        limit = min(at_most or self._capacity.max_step_rows, self._capacity.max_step_rows)
        for sequence in sequences:
            self._cache.adopt_prefix(sequence)
            digest = self._cache.next_digest(sequence)
            if digest in self._filling:
                continue  # it will adopt the page that an earlier sequence is computing
            most = min(sequence.remaining, limit - step.load.rows)
            if sequence.scores_prompt and step.priority_class is PriorityClass.BULK:
                most = min(most, max(at_least, SCORED_ROWS - step.load.draws))
            rows = max(self._rows_within(step.load, sequence, most, seconds), min(at_least, most))
            if rows:
                step.add(Chunk(sequence, sequence.computed, rows))
            if rows < sequence.remaining:
                return
            if digest:
                self._filling.add(digest)
            at_least = 0

    def _rows_within(self, load: Load, sequence: Sequence, most: int, seconds: float) -> int:
        def predicted(rows: int) -> float:
            draws = Chunk(sequence, sequence.computed, rows).draws
            return self._cost.predict(load.plus(sequence.computed, rows, draws))

        return bisect_right(range(1, most + 1), seconds, key=predicted)
