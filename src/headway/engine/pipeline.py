"""A model's stages, and the pipeline through which an engine sends them its steps."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from headway.backends.interface import (
    DraftingPass,
    ForwardBatch,
    ForwardPass,
    Indices,
    ModelBackend,
    Pause,
    SequenceOutput,
)
from headway.device.turn import Turn
from headway.scheduling.tokens.limits import BackendCapacity
from headway.scheduling.tokens.steps import NO_STEPS, ActiveStep, ActiveSteps
from headway.urgency import PriorityClass


@dataclass(slots=True)
class StepInput:
    """A step on its way through the stages."""

    step_id: int
    batch: ForwardBatch
    indices: Sequence[int]
    """Which of the step's sequences the batch still has."""
    seconds: float = 0.0
    was_paused: bool = False


class StepOutput(NamedTuple):
    """A step that has been through all layers."""

    step_id: int
    results: Mapping[int, SequenceOutput]
    """By the sequence's index in the step as it was planned."""
    seconds: float
    was_paused: bool
    draft_seconds: float = 0.0
    """What the draft head took for the batch's `draft_requests`. Not a part of `seconds`."""


class Stage:
    """Runs a range of a model's layers, taking its steps in order of urgency. For one thread."""

    def __init__(self, backend: ModelBackend, turn: Turn, *, is_last: bool) -> None:
        self.backend = backend
        self.turn = turn
        self._present: dict[int, StepInput] = {}
        self._is_last = is_last
        self._active_steps = NO_STEPS
        self._passes: dict[int, ForwardPass] = {}  # of the paused steps

    @property
    def can_advance(self) -> bool:
        return self._active_steps.next_of(self._present) is not None

    def receive(self, arrivals: Iterable[StepInput], active_steps: ActiveSteps) -> None:
        """Adds steps to run, and forgets those that the scheduler has dropped."""
        self._active_steps = active_steps
        self._present.update((step.step_id, step) for step in arrivals)
        for id in self._present.keys() - active_steps.steps.keys():
            del self._present[id]
            self._passes.pop(id, None)

    def advance(self) -> StepInput | StepOutput | None:
        """Runs the most urgent step, and returns it unless it paused or got no turn."""
        if (chosen := self._active_steps.next_of(self._present)) is None:
            return None
        active = self._active_steps.steps[chosen]
        if not self.turn.take(active.priority):
            return None
        try:
            return self._run(self._present[chosen], active)
        finally:
            self.turn.release()

    def _run(self, step: StepInput, active: ActiveStep) -> StepInput | StepOutput | None:
        forward = self._passes.pop(step.step_id, None) or self.backend.begin(step.batch)
        if len(active.indices) < len(step.indices):
            indices = set(active.indices)
            kept = [at for at, index in enumerate(step.indices) if index in indices]
            forward.keep(kept)
            step.batch, step.indices = step.batch.only(kept), active.indices

        started = time.perf_counter()
        pause = Pause(self.turn.pause_word, PriorityClass.of(active.priority))
        has_ended = forward.advance(None if active.is_starvation_step else pause)
        results = forward.results() if has_ended and self._is_last else None
        step.seconds += time.perf_counter() - started
        if not has_ended:
            self._passes[step.step_id], step.was_paused = forward, True
            return None
        del self._present[step.step_id]
        if results is None:
            step.batch.hidden = forward.activations()
            return step
        draft_seconds = 0.0
        # A stage that replaces a lost one may have failed to load the head.
        if any(step.batch.draft_requests) and self.backend.capacity.has_draft_head:
            assert isinstance(forward, DraftingPass)
            started = time.perf_counter()
            forward.draft(results, pause)
            draft_seconds = time.perf_counter() - started
        by_index = dict(zip(step.indices, results, strict=True))
        return StepOutput(step.step_id, by_index, step.seconds, step.was_paused, draft_seconds)


class Pipeline(Protocol):
    """All of a model's stages, as its engine sees them."""

    capacity: BackendCapacity
    description: str
    depth: int
    """How many devices it has, and so how many steps can run at once."""
    is_remote: bool
    """Whether steps run in other processes, even between calls of `run`."""
    pause_word: Indices
    """The best class that is waiting. A backend reads it between layers, and pauses for it."""

    def start(self, new_steps: Sequence[StepInput], active_steps: ActiveSteps) -> None: ...

    def run(self) -> list[StepOutput]:
        """Returns when any step ends or pauses, on `wake`, or after a short time.

        A `HeadwayError` fails every request that the engine has, and leaves the engine running.
        """

    def wake(self) -> None:
        """Makes `run` return soon, since the engine's inbox has changed. For any thread."""

    def poll_state_loss(self) -> bool:
        """True once after a lost stage is replaced: the KV pages and unfinished steps are gone."""


class LocalPipeline:
    """An unsplit model: one stage, on the engine's own thread."""

    depth = 1
    is_remote = False

    def __init__(self, stage: Stage) -> None:
        self.capacity = stage.backend.capacity
        self.description = stage.backend.description
        self.pause_word = stage.turn.pause_word
        self._stage = stage

    def start(self, new_steps: Sequence[StepInput], active_steps: ActiveSteps) -> None:
        self._stage.receive(new_steps, active_steps)

    def run(self) -> list[StepOutput]:
        ended = self._stage.advance()
        return [ended] if isinstance(ended, StepOutput) else []

    def wake(self) -> None:
        self._stage.turn.wake()

    def poll_state_loss(self) -> bool:
        return False
