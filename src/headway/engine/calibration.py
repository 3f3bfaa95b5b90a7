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


def calibrate(pipeline: Pipeline, max_model_len: int) -> CostModel:
    """Must run before any request, since it overwrites the first KV pages."""
    most = min(pipeline.capacity.max_step_rows, max_model_len)
    time_prompt = partial(_time_prompt, pipeline, count(-1, -1))
    time_prompt(1)  # the first step also pays for page faults
    timings: list[tuple[StepShape, float]] = []
    for rows in ROWS:
        samples = [time_prompt(rows)]
        while len(samples) < REPEATS and sum(samples) < SECONDS:
            samples.append(time_prompt(rows))
        timings.append((StepShape().plus(0, rows, samples=1), min(samples)))
        if 4 * rows > most or (rows > 1 and min(samples) > SECONDS):
            break
    return CostModel(timings)


def _time_prompt(pipeline: Pipeline, ids: Iterator[int], rows: int) -> float:
    batch = ForwardBatch(
        tokens=np.zeros(rows, np.int32),
        starts=np.zeros(1, np.int32),
        counts=np.array([rows], np.int32),
        pages=np.arange(-(-rows // pipeline.capacity.page_size), dtype=np.int32)[None],
        draws=[SampleRequest(Sampling(seed=0, temperature=0), [0] * rows, rows, logprobs=None)],
        scorings=[None],
    )
    while True:
        id = next(ids)  # the scheduler's count up from zero
        active_steps = ActiveSteps(PriorityClass.NORMAL, {id: ActiveStep(0, False, (0,))})
        pipeline.start([StepInput(id, batch, [0])], active_steps)
        while not pipeline.lost_state():
            pipeline.pause_word[0] = PriorityClass.BULK
            for outcome in pipeline.run():
                if outcome.step == id:
                    return outcome.seconds
