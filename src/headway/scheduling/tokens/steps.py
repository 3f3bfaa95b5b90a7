"""Chooses the rows of a step: decodes first, then short prompts, then drafts and worse work."""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import NamedTuple

from headway.scheduling.tokens.cost import ONE_TOKEN, CostModel, StepShape
from headway.scheduling.tokens.draft_lengths import DraftPlanner
from headway.scheduling.tokens.kv_cache import KVCacheManager
from headway.scheduling.tokens.limits import BackendCapacity, SchedulerPolicy
from headway.scheduling.tokens.sequence import Sequence
from headway.urgency import PriorityClass

STREAM_STRETCH = 4
"""Prompts may make a step this many times as long as its decodes alone, so streams keep flowing."""
WORTH_LONG_STEPS = 1.5
"""Prompts take long steps instead if that makes them this many times as fast, as it does with many
experts, which a short step reads for few rows. The decodes then run alone to make up the time."""
LONG_STEP = 16
"""In one-token steps: how long a step of prompts may be. That is the longest that a newcomer of its
class waits, and a pause between layers comes after a small part of it. A model with many
experts gets longer if it needs that to be efficient."""
SHORT_STEP = 4
"""The same, for a step that holds up better work because it cannot be paused."""
OLDEST_PERIOD = 4
"""One step with prompts in this many takes the oldest first, so short ones cannot starve it."""
SCORED_ROWS = 24
"""The most rows of a bulk step that give prompt logprobs. That part of a step cannot pause."""
PROBE_PERIOD = 50
PROBE_ROWS = 2
"""One guarded step in `PROBE_PERIOD` takes this many rows more, to correct a high estimate."""


class ScheduledChunk(NamedTuple):
    sequence: Sequence
    start: int
    rows: int
    drafts: tuple[int, ...] = ()
    """The tokens of its last rows, which follow the sequence's own."""

    @property
    def ends_sequence(self) -> bool:
        """Whether its rows give the sequence's next token."""
        return self.start + self.rows >= len(self.sequence.tokens)

    @property
    def samples(self) -> int:
        scores = self.sequence.scores_prompt and self.start < self.sequence.prompt_len
        return self.rows if scores else self.ends_sequence + len(self.drafts)


@dataclass(slots=True, eq=False)
class ScheduledStep:
    id: int
    priority_class: PriorityClass
    """Of the work that leads it. Worse work may piggyback on it."""
    is_starvation_step: bool = False
    """Whether it is the starved priorities' turn, which nothing pauses."""
    chunks: list[ScheduledChunk] = field(default_factory=list)
    indices: list[int] = field(default_factory=list)
    """Where each of the chunks stood when the step was planned."""
    shape: StepShape = field(default_factory=StepShape)
    has_shrunk: bool = False

    def start_with_decodes(self, sequences: list[Sequence]) -> None:
        """Like an `add` for each, but quicker. Most steps hold nothing else."""
        self.chunks = [ScheduledChunk(sequence, sequence.computed, 1) for sequence in sequences]
        self.indices = list(range(count := len(sequences)))
        self.shape = StepShape.of_decodes(count, count + sum(each.computed for each in sequences))

    def add(self, chunk: ScheduledChunk) -> None:
        self.indices.append(len(self.chunks))
        self.chunks.append(chunk)
        self.shape = self.shape.plus(chunk.start, chunk.rows, chunk.samples)

    def add_drafts(self, index: int, drafts: tuple[int, ...]) -> None:
        sequence, start, rows, _ = self.chunks[index]
        self.chunks[index] = ScheduledChunk(sequence, start, rows + len(drafts), drafts)
        self.shape = self.shape.plus_drafts(start + rows, len(drafts))

    def drop(self, sequence: Sequence) -> None:
        for index, chunk in enumerate(self.chunks):
            if chunk.sequence is sequence:
                del self.chunks[index], self.indices[index]
                self.has_shrunk = True
                return


class ActiveStep(NamedTuple):
    priority: float
    is_starvation_step: bool
    indices: tuple[int, ...]
    """Which of the sequences that it was planned with it still has."""


class ActiveSteps(NamedTuple):
    """The scheduler's unfinished steps, as it tells the stages. Any other step has been dropped.

    Every step travels with an `ActiveSteps` no older than itself, and a stage obeys the newest that
    it has seen. So before a step can write a page at a stage, that stage has dropped the rows of
    the page's last owner, and the scheduler can reuse a page without waiting to hear so.
    """

    best_class: PriorityClass
    steps: Mapping[int, ActiveStep]

    def next_of(self, present: Iterable[int]) -> int | None:
        """The id of the step to run, among those that have reached a stage.

        Worse steps stay paused while a better class runs, even if its step is at another stage,
        since that class will be back sooner than they could stop.
        """
        runnable = [
            (not entry.is_starvation_step, entry.priority, id)
            for id in present
            if (entry := self.steps.get(id))
            and (entry.is_starvation_step or PriorityClass.of(entry.priority) <= self.best_class)
        ]
        return min(runnable)[-1] if runnable else None


NO_STEPS = ActiveSteps(PriorityClass.BULK, {})


@dataclass(slots=True)
class StepPlanner:
    """Fills a step from the sequences that are ready, within a predicted time."""

    capacity: BackendCapacity
    policy: SchedulerPolicy
    cost: CostModel
    cache: KVCacheManager
    drafts: DraftPlanner
    rank: Callable[[Sequence], tuple[float, float, int]]
    _guarded_steps: int = 0
    _prompt_steps: int = 0
    _ids: Iterator[int] = field(default_factory=itertools.count)
    _filling: set[bytes] = field(default_factory=set)  # hashes of pages that a step will cache
    _owed: dict[PriorityClass, float] = field(default_factory=dict)
    """The seconds by which a class's prompts have held up its decodes beyond `STREAM_STRETCH`."""

    def plan(self, ready: list[Sequence], ahead: list[ScheduledStep], most: int) -> ScheduledStep:
        """A step led by the best class among `ready`, with at most `most` decodes and prompts each.

        It has no chunks if its leaders all wait for pages that the steps `ahead` are computing.
        """
        best = PriorityClass.of(min(sequence.urgency.priority for sequence in ready))
        step = ScheduledStep(next(self._ids), best)
        chunks = [c for each in ahead for c in each.chunks if not c.sequence.is_decoding]
        self._filling = set(filter(None, (self.cache.next_page_hash(c.sequence) for c in chunks)))
        decodes: list[Sequence] = []
        prompts: list[Sequence] = []
        piggybacked: list[Sequence] = []
        for sequence in ready:
            if sequence.urgency.priority_class is best:
                (decodes if sequence.is_decoding else prompts).append(sequence)
            else:
                piggybacked.append(sequence)

        blocks_better = best is PriorityClass.BULK and not self.capacity.can_pause
        longest = SHORT_STEP if blocks_better else LONG_STEP
        step.start_with_decodes(decodes[:most])
        decodes_alone, owed = step.shape, self._owed.pop(best, 0)
        if owed > 0 and step.chunks:
            self._owed[best] = owed - (STREAM_STRETCH - 1) * self.cost.predict(step.shape)
        elif prompts:
            self._prompt_steps += 1
            prompts = self._in_order(prompts, shortest=self._prompt_steps % OLDEST_PERIOD > 0)
            self._add_prompts(step, prompts[:most], self._most_added(longest))
        else:
            self._add_drafts(step, ahead, others=len(ready) - len(step.chunks))
        if piggybacked and step.chunks and all(chunk.sequence.is_decoding for chunk in step.chunks):
            self._add_piggybacked(step, piggybacked, decodes_alone)
        return step

    def plan_starvation_step(self, protected: Sequence, starved: list[Sequence]) -> ScheduledStep:
        """A short step for `protected`, with as much of the other starved sequences as fits."""
        step = ScheduledStep(next(self._ids), protected.urgency.priority_class, True)
        self._filling.clear()
        seconds = SHORT_STEP * self.cost.predict(ONE_TOKEN)
        self._add_within(step, [protected], seconds, at_least=1)
        self._add_within(step, self._in_order(starved), seconds)
        return step

    def _most_added(self, longest: int) -> float:
        """The seconds that a step may take beyond its decodes: `longest` one-token steps."""
        seconds = longest * self.cost.predict(ONE_TOKEN)
        return self.cost.efficient_seconds(at_least=seconds) if longest == LONG_STEP else seconds

    def _stretched(self, step: ScheduledStep, most_added: float) -> float:
        """The time limit that keeps the step's decodes flowing evenly."""
        decodes = self.cost.predict(step.shape)
        return min(STREAM_STRETCH * decodes, decodes + most_added)

    def _add_prompts(self, step: ScheduledStep, prompts: list[Sequence], most_added: float) -> None:
        # At a long context one row can be over the budget, and a few cost little more than one.
        add_within = partial(self._add_within, step, prompts, at_least=4)
        if not step.chunks:
            add_within(most_added)
            return
        decodes = self.cost.predict(step.shape)
        short, long = self._stretched(step, most_added), decodes + most_added

        def rows_per_second(seconds: float) -> float:
            """Counting the steps of decodes alone that make up for one of this length."""
            most = self.capacity.max_step_rows - step.shape.rows
            rows = max(4, self._rows_within(step.shape, prompts[0], most, seconds))
            return rows / (seconds + (seconds - short) / (STREAM_STRETCH - 1))

        if rows_per_second(long) < WORTH_LONG_STEPS * rows_per_second(short):
            add_within(short)
        else:
            add_within(long)
            self._owed[step.priority_class] = self.cost.predict(step.shape) - short

    def _add_drafts(self, step: ScheduledStep, ahead: list[ScheduledStep], others: int) -> None:
        """Drafts take only the rows and memory that no sequence's own tokens need."""
        sequences = [chunk.sequence for chunk in step.chunks]
        if not any(sequence.drafts for sequence in sequences):
            return
        seconds = self._stretched(step, self._most_added(LONG_STEP))
        if not self.capacity.can_pause and step.priority_class > PriorityClass.INTERACTIVE:
            seconds = min(seconds, self._most_added(SHORT_STEP))
        # In a pipeline a long step holds up the others, which gain nothing unless they draft too.
        streams = len(sequences) + sum(not c.drafts for each in ahead for c in each.chunks)
        room = self.drafts.room(step.priority_class, len(sequences), others)
        counts = self.drafts.choose(step.shape, sequences, streams, room, seconds)
        for index, count in counts.items():
            if reserved := self.cache.reserve_drafts(sequences[index], count):
                step.add_drafts(index, sequences[index].drafts[:reserved])

    def _add_piggybacked(
        self, step: ScheduledStep, piggybacked: list[Sequence], decodes_alone: StepShape
    ) -> None:
        """The guard: worse work adds only the time that `max_slowdown` allows the step's decodes.

        Drafts lengthen the step, but not that time.
        """
        if self.policy.max_slowdown == 1 or not self.capacity.can_piggyback:
            return
        allowance = (self.policy.max_slowdown - 1) * self.cost.predict(decodes_alone)
        seconds = self.cost.predict(step.shape) + allowance
        piggybacked = self._in_order(piggybacked)
        self._guarded_steps += 1
        self._add_within(step, piggybacked, seconds)
        if self._guarded_steps % PROBE_PERIOD == 0:
            joined = {chunk.sequence for chunk in step.chunks}
            others = [sequence for sequence in piggybacked if sequence not in joined]
            self._add_within(step, others, inf, at_most=step.shape.rows + PROBE_ROWS)

    def _in_order(self, sequences: list[Sequence], *, shortest: bool = True) -> list[Sequence]:
        """Decodes, then prompts by priority, tenant and what is left of them, or else arrival."""

        def key(sequence: Sequence) -> tuple[object, ...]:
            priority, served, arrival = self.rank(sequence)
            better_first = sequence.urgency.priority_class, not sequence.is_decoding
            return *better_first, priority, served, sequence.remaining if shortest else 0, arrival

        return sorted(sequences, key=key)

    def _add_within(
        self,
        step: ScheduledStep,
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
        limit = min(at_most or self.capacity.max_step_rows, self.capacity.max_step_rows)
        for sequence in sequences:
            self.cache.adopt_prefix(sequence)
            page_hash = self.cache.next_page_hash(sequence)
            if page_hash in self._filling:
                continue  # it will adopt the page that an earlier sequence is computing
            most = min(sequence.remaining, limit - step.shape.rows)
            if sequence.scores_prompt and step.priority_class is PriorityClass.BULK:
                most = min(most, max(at_least, SCORED_ROWS - step.shape.samples))
            rows = max(self._rows_within(step.shape, sequence, most, seconds), min(at_least, most))
            if rows:
                step.add(ScheduledChunk(sequence, sequence.computed, rows))
                self.cache.reserve_snapshots(sequence, sequence.computed + rows)
            if rows < sequence.remaining:
                return
            if page_hash:
                self._filling.add(page_hash)
            at_least = 0

    def _rows_within(self, shape: StepShape, sequence: Sequence, most: int, seconds: float) -> int:
        def predicted(rows: int) -> float:
            samples = ScheduledChunk(sequence, sequence.computed, rows).samples
            return self.cost.predict(shape.plus(sequence.computed, rows, samples))

        return bisect_right(range(1, most + 1), seconds, key=predicted)
