"""What an engine asks of a model's stages, and the case of one stage in its own process."""

from collections.abc import Sequence
from typing import Protocol

from headway.backends.interface import Indices
from headway.engine.stage import Stage, StepInput, StepOutput
from headway.scheduling.tokens.limits import BackendCapacity
from headway.scheduling.tokens.steps import ActiveSteps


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


class OneStage:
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
