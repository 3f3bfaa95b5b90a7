"""What an engine asks of a model's stages, and the case of one stage in its own process."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from headway.backends.interface import (
    ForwardBatch,
    ForwardPass,
    Indices,
    ModelBackend,
    Pause,
    SequenceOutput,
    SequenceResult,
)
from headway.device.turn import Turn
from headway.scheduling.tokens.limits import BackendCapacity
from headway.scheduling.tokens.steps import NO_STEPS, ActiveStep, ActiveSteps
from headway.urgency import PriorityClass


@dataclass(slots=True)
class StepInput:
    """A step on its way through the stages."""

    step: int
    batch: ForwardBatch
    indices: Sequence[int]
    """Which of the step's sequences the batch still has."""
    seconds: float = 0.0
    was_paused: bool = False


class StepOutput(NamedTuple):
    """A step that has been through all layers."""

    step: int
    results: Mapping[int, SequenceOutput]
    """By place."""
    seconds: float
    was_paused: bool


class Stage:
    """For one thread."""

    def __init__(self, backend: ModelBackend, turn: Turn, *, is_last: bool) -> None:
        self.backend = backend
        self.turn = turn
        self._present: dict[int, StepInput] = {}
        self._is_last = is_last
        self._active_steps = NO_STEPS
        self._passes: dict[int, ForwardPass] = {}  # of those that have begun

    @property
    def can_advance(self) -> bool:
        return self._active_steps.next_of(self._present) is not None

    def take(self, arrivals: Iterable[StepInput], active_steps: ActiveSteps) -> None:
        self._active_steps = active_steps
        self._present.update((work.step, work) for work in arrivals)
        for id in self._present.keys() - active_steps.steps.keys():
            del self._present[id]
            self._passes.pop(id, None)

    def advance(self) -> StepInput | StepOutput | None:
        """Runs the most urgent step, and returns it unless it paused or got no turn."""
        if (chosen := self._active_steps.next_of(self._present)) is None:
            return None
        entry = self._active_steps.steps[chosen]
        if not self.turn.take(entry.priority):
            return None
        try:
            return self._run(self._present[chosen], entry)
        finally:
            self.turn.release()

    def _run(self, work: StepInput, entry: ActiveStep) -> StepInput | StepOutput | None:
        begun = self._passes.pop(work.step, None) or self.backend.begin(work.batch)
        if len(entry.indices) < len(work.indices):
            indices = set(entry.indices)
            kept = [index for index, place in enumerate(work.indices) if place in indices]
            begun.keep(kept)
            work.batch, work.indices = work.batch.only(kept), entry.indices

        started = time.perf_counter()
        pause = Pause(self.turn.pause_word, PriorityClass.of(entry.priority))
        has_ended = begun.advance(None if entry.is_starvation_step else pause)
        results = begun.results() if has_ended and self._is_last else None
        work.seconds += time.perf_counter() - started
        if not has_ended:
            self._passes[work.step], work.was_paused = begun, True
            return None
        del self._present[work.step]
        if results is None:
            work.batch.hidden = begun.activations()
            return work
        by_place = dict(zip(work.indices, map(_new, results), strict=True))
        return StepOutput(work.step, by_place, work.seconds, work.was_paused)


def _new(out: SequenceOutput | SequenceResult) -> SequenceOutput:
    if isinstance(out, SequenceOutput):
        return out
    tokens = [] if out.token is None else [out.token]
    return SequenceOutput(tokens, [out.logprobs] if out.logprobs else [], out.scores, out.finite)


class Pipeline(Protocol):
    capacity: BackendCapacity
    description: str
    depth: int
    """How many devices it has, and so how many steps can run at once."""
    is_remote: bool
    """Whether steps run without `run`."""
    pause_word: Indices
    """See `Turn`."""

    def start(self, fresh: Sequence[StepInput], active_steps: ActiveSteps) -> None: ...

    def run(self) -> list[StepOutput]:
        """Returns when any step ends or pauses, on a wake, or after a short time.

        A `HeadwayError` fails every request that the engine has, and leaves the engine running.
        """

    def wake(self) -> None:
        """The engine has news. Any thread may call it."""

    def lost_state(self) -> bool:
        """True once after each repair: the KV pages and the unfinished steps are gone."""


class LocalPipeline:
    """Runs on the engine's own thread."""

    depth = 1
    is_remote = False

    def __init__(self, stage: Stage) -> None:
        self.capacity = stage.backend.capacity
        self.description = stage.backend.description
        self.pause_word = stage.turn.pause_word
        self._stage = stage

    def start(self, fresh: Sequence[StepInput], active_steps: ActiveSteps) -> None:
        self._stage.take(fresh, active_steps)

    def run(self) -> list[StepOutput]:
        ended = self._stage.advance()
        return [ended] if isinstance(ended, StepOutput) else []

    def wake(self) -> None:
        self._stage.turn.wake()

    def lost_state(self) -> bool:
        return False
