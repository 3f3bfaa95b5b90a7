"""What passes between a split model's scheduler and its stages."""

from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from headway.backends.interface import DraftRequest, ForwardBatch, SampleRequest
from headway.backends.sampling import Sampling
from headway.engine.pipeline import StepInput, StepOutput
from headway.scheduling.tokens.limits import BackendCapacity
from headway.scheduling.tokens.steps import ActiveStep, ActiveSteps
from headway.urgency import PriorityClass

_TABLES = "tokens", "starts", "counts", "pages", "window_pages", "read_slots", "write_slots"
_ARRAYS = dict.fromkeys(_TABLES, np.dtype(np.int32)) | {"hidden": np.dtype(np.float32)}
_arrays = attrgetter(*_ARRAYS)
_settings = attrgetter(*(field.name for field in fields(Sampling)))


class StageInfo(NamedTuple):
    """A stage's first message to a scheduler that has attached to it."""

    capacity: BackendCapacity
    description: str
    device: str
    """Stages with the same device take turns on it."""


class StreamLost:
    """A stage's stream to the next has closed, so steps that it passed on may have been lost."""


StageOutput = StepOutput | StreamLost
"""All that a stage sends its scheduler after its `StageInfo`. Only the last sends step outputs."""


class StageInput(NamedTuple):
    """All that a stage receives, from its scheduler or from the stage before."""

    serial: int
    """Greater for newer `active_steps`. Messages from the two senders can pass each other."""
    active_steps: ActiveSteps
    steps: Sequence[StepInput]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as built-in values. After a step nothing is in the CPU's caches, and pickling
        arrays and classes would be most of what a hop costs."""
        best_class, by_id = self.active_steps
        active = [(id, *entry) for id, entry in by_id.items()]
        return _restore, (self.serial, int(best_class), active, [*map(_flatten, self.steps)])


def _flatten(step: StepInput) -> tuple[Any, ...]:
    batch = step.batch
    arrays = [None if array is None else (array.tobytes(), array.shape) for array in _arrays(batch)]
    samples = [
        [(_settings(s.sampling), s.history, s.prompt_len, s.logprobs, s.allowed) for s in each]
        for each in batch.samples
    ]
    return (
        step.step_id,
        step.indices,
        step.seconds,
        step.was_paused,
        arrays,
        samples,
        batch.scorings,
        batch.trimmed_slots,
        [request and tuple(request) for request in batch.draft_requests],
    )


def _restore_step(flat: tuple[Any, ...]) -> StepInput:
    id, indices, seconds, was_paused, arrays, samples, scorings, trimmed_slots, drafts = flat
    batch = ForwardBatch(
        samples=[[SampleRequest(Sampling(*s[0]), *s[1:]) for s in each] for each in samples],
        scorings=scorings,
        trimmed_slots=trimmed_slots,
        draft_requests=[each and DraftRequest(*each) for each in drafts],
        **{
            name: array and np.ndarray(array[1], dtype, array[0])
            for (name, dtype), array in zip(_ARRAYS.items(), arrays, strict=True)
        },
    )
    return StepInput(id, batch, indices, seconds, was_paused)


def _restore(serial: int, best_class: int, active: list[Any], steps: list[Any]) -> StageInput:
    by_id = {id: ActiveStep(*entry) for id, *entry in active}
    active_steps = ActiveSteps(PriorityClass(best_class), by_id)
    return StageInput(serial, active_steps, [_restore_step(step) for step in steps])
