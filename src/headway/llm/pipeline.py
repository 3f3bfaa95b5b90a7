"""What an engine asks of a model's stages, and the case of one stage in its own process."""

from collections.abc import Sequence
from typing import Protocol

from headway.backends.interface import Indices
from headway.llm.stage import Outcome, Stage, Work
from headway.scheduling.limits import Capacity
from headway.scheduling.roll import Roll


class Pipeline(Protocol):
    capacity: Capacity
    description: str
    depth: int
    """How many devices it has, and so how many steps can run at once."""
    pause_word: Indices
    """See `Turn`."""

    def run(self, fresh: Sequence[Work], roll: Roll) -> list[Outcome]:
        """Starts these steps, and returns when any step ends, on a nudge, or after a short time.

        A `HeadwayError` fails every request that the engine has, and leaves the engine running.
        """

    def nudge(self) -> None:
        """The engine has news. Any thread may call it."""

    def lost_state(self) -> bool:
        """True once after each repair: the KV pages and the unfinished steps are gone."""


class OneStage:
    """Runs on the engine's own thread."""

    depth = 1

    def __init__(self, stage: Stage) -> None:
        self.capacity = stage.backend.capacity
        self.description = stage.backend.description
        self.pause_word = stage.turn.pause_word
        self._stage = stage

    def run(self, fresh: Sequence[Work], roll: Roll) -> list[Outcome]:
        ended = self._stage.advance(fresh, roll)
        return [ended] if isinstance(ended, Outcome) else []

    def nudge(self) -> None:
        self._stage.turn.nudge()

    def lost_state(self) -> bool:
        return False
