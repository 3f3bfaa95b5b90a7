"""Times a few steps at start-up, so that the scheduler's first predictions are this machine's."""

import time

import numpy as np

from headway.backends.interface import Backend, Batch, Draw
from headway.backends.sampling import Sampling
from headway.scheduling.cost import CostModel, Load

ROWS = (1, 2, 4, 8, 16, 64, 256)
REPEATS = 3
SECONDS = 0.04
"""A step this long is neither repeated nor followed by a larger one. Serving refines the fit."""


def calibrate(backend: Backend, max_model_len: int) -> CostModel:
    """Must run before any request, since it overwrites the first KV pages."""
    most = min(backend.capacity.max_step_rows, max_model_len)
    _time_prompt(backend, 1)  # the first step also pays for page faults
    timings: list[tuple[Load, float]] = []
    for rows in ROWS:
        samples = [_time_prompt(backend, rows)]
        while len(samples) < REPEATS and sum(samples) < SECONDS:
            samples.append(_time_prompt(backend, rows))
        timings.append((Load().plus(0, rows, draws=1), min(samples)))
        if 4 * rows > most or (rows > 1 and min(samples) > SECONDS):
            break
    return CostModel(timings)


def _time_prompt(backend: Backend, rows: int) -> float:
    batch = Batch(
        tokens=np.zeros(rows, np.int32),
        starts=np.zeros(1, np.int32),
        counts=np.array([rows], np.int32),
        pages=np.arange(-(-rows // backend.capacity.page_size), dtype=np.int32)[None],
        draws=[Draw(Sampling(seed=0, temperature=0), [0] * rows, rows, logprobs=None)],
        scorings=[None],
    )
    work = backend.begin(batch)
    started = time.perf_counter()
    work.advance(None)
    work.results()
    return time.perf_counter() - started
