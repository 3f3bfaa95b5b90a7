"""Times a few steps at start-up, so that the scheduler's first predictions are this machine's."""

from collections.abc import Iterator
from functools import partial
from itertools import count

import numpy as np

from headway.backends.interface import ForwardBatch, SampleRequest
from headway.backends.sampling import Sampling
from headway.engine.pipeline import Pipeline, StepInput
from headway.scheduling.tokens.cost import CostModel, StepShape
from headway.scheduling.tokens.steps import ActiveStep, ActiveSteps
from headway.urgency import PriorityClass

ROWS = (1, 2, 4, 8, 16, 64, 256)
REPEATS = 3
SECONDS = 0.04
"""A step this long is neither repeated nor followed by a larger one. Serving refines the fit."""
_LARGE_PRIME = 1_000_003


def calibrate(pipeline: Pipeline, max_model_len: int, vocab_size: int) -> CostModel:
    """Must run before any request, since it overwrites the first KV pages."""
    most = min(pipeline.capacity.max_step_rows, max_model_len)
    time_prompt = partial(_time_prompt, pipeline, count(-1, -1), vocab_size)
    time_prompt(1)  # the first step also pays for page faults
    timings: list[tuple[StepShape, float]] = []
    for rows in ROWS:
        repeats = [time_prompt(rows)]
        while len(repeats) < REPEATS and sum(repeats) < SECONDS:
            repeats.append(time_prompt(rows))
        timings.append((StepShape().plus(0, rows, samples=1), min(repeats)))
        if 4 * rows > most or (rows > 1 and min(repeats) > SECONDS):
            break
    return CostModel(timings)


def _time_prompt(pipeline: Pipeline, ids: Iterator[int], vocab_size: int, rows: int) -> float:
    pages = np.arange(-(-rows // pipeline.capacity.page_size), dtype=np.int32)[None]
    batch = ForwardBatch(
        # Spread over the vocabulary, since equal tokens would all go to the same few experts.
        tokens=(np.arange(rows) * _LARGE_PRIME % vocab_size).astype(np.int32),
        starts=np.zeros(1, np.int32),
        counts=np.array([rows], np.int32),
        pages=pages,
        samples=[[SampleRequest(Sampling(0, temperature=0), range(rows), rows, logprobs=None)]],
        scorings=[None],
        window_pages=pages if pipeline.capacity.window else None,
    )
    if pipeline.capacity.num_state_slots:
        batch.read_slots = np.zeros(1, np.int32)
        batch.write_slots = np.array([-1] * (rows - 1) + [1], np.int32)
    while True:
        id = next(ids)  # negative, since the scheduler's ids count up from zero
        active_steps = ActiveSteps(PriorityClass.NORMAL, {id: ActiveStep(0, False, (0,))})
        pipeline.start([StepInput(id, batch, [0])], active_steps)
        while not pipeline.poll_state_loss():
            pipeline.pause_word[0] = PriorityClass.BULK
            for output in pipeline.run():
                if output.step_id == id:
                    return output.seconds
