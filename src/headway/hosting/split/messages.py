"""What passes between a split model's scheduler and its stages."""

from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from headway.backends.interface import ForwardBatch, SampleRequest
from headway.backends.sampling import Sampling
from headway.engine.pipeline import StepInput
from headway.scheduling.tokens.limits import BackendCapacity
from headway.scheduling.tokens.steps import ActiveStep, ActiveSteps
from headway.urgency import PriorityClass

_settings = attrgetter(*(field.name for field in fields(Sampling)))


class StageInfo(NamedTuple):
    """A stage's first message to a scheduler that has attached. Outcomes follow from the last."""

    capacity: BackendCapacity
    description: str
    device: str
    """Equal for stages that take turns."""


class StreamLost:
    """From a stage: steps that it passed on may have been lost."""


class StageInput(NamedTuple):
    serial: int
    """Of the active_steps. A newer one's is greater."""
    active_steps: ActiveSteps
    work: Sequence[StepInput]

    def __reduce__(self) -> tuple[Any, ...]:
        """As built-in values. After a step nothing is in the CPU's caches, and pickling arrays and
        classes would be most of what a hop costs."""
        best_class, steps = self.active_steps
        active_steps = int(best_class), [(id, *entry) for id, entry in steps.items()]
        return _parcel, (self.serial, *active_steps, [_flatten(work) for work in self.work])


def _flatten(work: StepInput) -> tuple[Any, ...]:
    batch = work.batch
    arrays = batch.tokens, batch.starts, batch.counts, batch.pages, batch.hidden
    draws = [
        d and (_settings(d.sampling), d.history, d.prompt_len, d.logprobs, d.allowed)
        for d in batch.draws
    ]
    data = [None if array is None else array.tobytes() for array in arrays]
    return work.step, work.indices, work.seconds, work.was_paused, data, draws, batch.scorings


def _parcel(serial: int, best_class: int, entries: list[Any], works: list[Any]) -> StageInput:
    active_steps = ActiveSteps(
        PriorityClass(best_class), {id: ActiveStep(*entry) for id, *entry in entries}
    )
    work = []
    for step, indices, seconds, was_paused, (*indices, hidden), draws, scorings in works:
        tokens, starts, counts, pages = [np.frombuffer(data, np.int32) for data in indices]
        batch = ForwardBatch(
            tokens,
            starts,
            counts,
            pages.reshape(len(counts), -1),
            [draw and SampleRequest(Sampling(*draw[0]), *draw[1:]) for draw in draws],
            scorings,
            hidden and np.frombuffer(hidden, np.float32).reshape(len(tokens), -1),
        )
        work.append(StepInput(step, batch, indices, seconds, was_paused))
    return StageInput(serial, active_steps, work)
