"""What the token scheduler tells a model's stages, and which step each of them then runs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from headway.urgency import PriorityClass


class ActiveStep(NamedTuple):
    priority: float
    is_starvation_step: bool
    places: Sequence[int]
    """Of the sequences that it still has, among those that it was planned with."""


class ActiveSteps(NamedTuple):
    """The unfinished steps. A step that is not on it has been dropped.

    Every step travels with a roll no older than itself, and a stage obeys the newest that it has
    seen. So before a step can write a page at a stage, that stage has dropped the rows of the
    page's last owner, and the scheduler can reuse a page without waiting to hear so.
    """

    best_class: PriorityClass
    steps: Mapping[int, ActiveStep]

    def next_of(self, present: Iterable[int]) -> int | None:
        """Worse steps stay paused while a better class runs, even if its step is at another stage:
        it will be back sooner than they could stop."""
        runnable = [
            (not entry.is_starvation_step, entry.priority, id)
            for id in present
            if (entry := self.steps.get(id))
            and (entry.is_starvation_step or PriorityClass.of(entry.priority) <= self.best_class)
        ]
        return min(runnable)[-1] if runnable else None


NO_STEPS = ActiveSteps(PriorityClass.BULK, {})
