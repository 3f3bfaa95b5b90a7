"""Times a few steps at load, so that the scheduler's predictions hold from the first request."""

from itertools import count
from typing import NamedTuple

import numpy as np

from headway.backends.interface import ForwardBatch, Indices, SampleRequest
from headway.backends.sampling import Sampling
from headway.engine.pipeline import Pipeline, StepInput
from headway.scheduling.tokens.cost import CostModel, StepShape
from headway.scheduling.tokens.steps import LONG_STEP, ActiveStep, ActiveSteps
from headway.urgency import PriorityClass


class Trial(NamedTuple):
    """A step to time."""

    sequences: int
    rows_each: int
    samples: int

    @property
    def rows(self) -> int:
        return self.sequences * self.rows_each


SHORT_TRIALS = (
    Trial(1, 1, 1),
    Trial(2, 1, 2),
    Trial(1, 4, 1),
    Trial(4, 1, 4),
    Trial(4, 1, 1),
    Trial(1, 2, 1),
)
"""The steps that the guard compares, the most telling first. Those of four rows differ only in
their sequences or their samples, which tells the three costs apart."""
PROMPT_TRIALS = tuple(Trial(1, rows, 1) for rows in (16, 64, 256))

FIRST_SECONDS = 4.0
"""Two short trials and one prompt are always timed, and the rest only within about this long."""
REPEATS = 2
REPEAT_SECONDS = 0.1
"""For each list. A trial's least time counts, since a longer one has had a stall or page faults."""

_PAGES_EACH = 2
_LARGE_PRIME = 1_000_003


def calibrate(
    pipeline: Pipeline, *, max_model_len: int, max_num_seqs: int, vocab_size: int
) -> CostModel:
    """Call it before any request, since it overwrites the first KV pages and state slots."""
    timer = _Timer(pipeline, max_model_len, max_num_seqs, vocab_size)
    short = list(filter(timer.can_run, SHORT_TRIALS))
    # These steps write both slots of each sequence, and so pay for most page faults.
    for _ in range(2 if pipeline.capacity.num_state_slots else 1):
        timer.run(max(short))

    timings: dict[Trial, _Timing] = {}
    for trial in short:
        if len(timings) < 2 or timer.seconds < FIRST_SECONDS:
            timings[trial] = timer.run(trial)
    _repeat(timer, timings)

    prompts: dict[Trial, _Timing] = {}
    for trial in filter(timer.can_run, PROMPT_TRIALS):
        prompts[trial] = timer.run(trial)
        is_affordable = timer.seconds + 2 * prompts[trial].seconds < FIRST_SECONDS
        if not (is_affordable and _needs_longer(prompts[trial], *timings.values())):
            break
    _repeat(timer, prompts)
    if pipeline.capacity.num_state_slots:
        timer.trim_slots()
    return CostModel((timings | prompts).values())


class _Timing(NamedTuple):
    shape: StepShape
    seconds: float


def _needs_longer(prompt: _Timing, one_token: _Timing, *short: _Timing) -> bool:
    """Whether a step may well have four times the prompt's rows: either that takes no longer than
    `LONG_STEP`, or rows are still getting cheaper, as they do with experts."""

    def per_extra_row(timing: _Timing) -> float:
        return (timing.seconds - one_token.seconds) / (timing.shape.rows - 1)

    is_quick = 4 * prompt.seconds < LONG_STEP * one_token.seconds
    return is_quick or per_extra_row(prompt) < min(map(per_extra_row, short))


def _repeat(timer: "_Timer", timings: dict[Trial, _Timing]) -> None:
    """The trials take turns, so that a slow spell of the machine does not fall on one alone."""
    end = timer.seconds + REPEAT_SECONDS
    for trial in REPEATS * list(timings):
        if timer.seconds + timings[trial].seconds < end:
            timings[trial] = min(timings[trial], timer.run(trial), key=lambda each: each.seconds)


class _Timer:
    """Runs trials on a few sequences, each of which goes on from where its last trial ended.

    A sequence's first row would cost less than a decode, since it reads no recurrent state.
    """

    def __init__(
        self, pipeline: Pipeline, max_model_len: int, max_num_seqs: int, vocab_size: int
    ) -> None:
        self.seconds = 0.0
        """Of all steps so far."""
        self._pipeline, self._vocab_size = pipeline, vocab_size
        capacity = pipeline.capacity
        pages = min(capacity.num_pages, capacity.num_window_pages or capacity.num_pages)
        fitting = min(capacity.max_running(max_num_seqs), pages // _PAGES_EACH)
        self._lengths = np.zeros(max(1, fitting), np.int32)
        self._read_slots = 2 * np.arange(len(self._lengths), dtype=np.int32)
        self._most_rows = min(capacity.max_step_rows, max_model_len)
        self._room = min(_PAGES_EACH * capacity.page_size, max_model_len)
        self._step_ids = count(-1, -1)  # the scheduler's count up from zero
        self._rows_run = 0

    def can_run(self, trial: Trial) -> bool:
        return trial.sequences <= len(self._lengths) and trial.rows <= self._most_rows

    def run(self, trial: Trial) -> _Timing:
        """A trial of more rows than a sequence's own pages hold overwrites those of the others."""
        lengths = self._lengths[: trial.sequences]
        lengths[lengths + trial.rows_each > self._room] = 0
        batch, shape = self._batch(trial, lengths.copy()), StepShape()
        for start, samples in zip(lengths.tolist(), batch.samples, strict=True):
            shape = shape.plus(start, trial.rows_each, len(samples))
        self.seconds += (seconds := self._time(batch))
        lengths += trial.rows_each
        self._read_slots[: trial.sequences] ^= 1
        self._rows_run += trial.rows
        return _Timing(shape, seconds)

    def trim_slots(self) -> None:
        """The trials' slots may take a gigabyte, which an idle model should not hold."""
        self._time(ForwardBatch.trimming(range(2 * len(self._lengths))))

    def _batch(self, trial: Trial, starts: Indices) -> ForwardBatch:
        capacity, (sequences, rows, samples) = self._pipeline.capacity, trial
        ends = starts + rows
        columns = np.arange(-(-int(ends.max()) // capacity.page_size))
        pages = (_PAGES_EACH * np.arange(sequences)[:, None] + columns).astype(np.int32)
        # Spread over the vocabulary, since equal tokens would all go to the same few experts.
        tokens = (self._rows_run + np.arange(trial.rows)) * _LARGE_PRIME % self._vocab_size
        greedy = Sampling(0, temperature=0)
        batch = ForwardBatch(
            tokens=tokens.astype(np.int32),
            starts=starts,
            counts=np.full(sequences, rows, np.int32),
            pages=pages,
            samples=[
                [SampleRequest(greedy, range(end), end, logprobs=None)] if index < samples else []
                for index, end in enumerate(ends.tolist())
            ],
            scorings=[None] * sequences,
            window_pages=pages if capacity.window else None,
        )
        if capacity.num_state_slots:
            batch.read_slots = self._read_slots[:sequences].copy()
            batch.write_slots = np.full(trial.rows, -1, np.int32)
            batch.write_slots[rows - 1 :: rows] = batch.read_slots ^ 1
        return batch

    def _time(self, batch: ForwardBatch) -> float:
        pipeline, indices = self._pipeline, tuple(range(len(batch.counts)))
        while True:
            id = next(self._step_ids)
            active_steps = ActiveSteps(PriorityClass.NORMAL, {id: ActiveStep(0, False, indices)})
            pipeline.start([StepInput(id, batch, indices)], active_steps)
            while not pipeline.poll_state_loss():
                pipeline.pause_word[0] = PriorityClass.BULK
                for output in pipeline.run():
                    if output.step_id == id:
                        return output.seconds
