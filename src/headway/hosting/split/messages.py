"""What passes between a split model's scheduler and its stages."""

from collections.abc import Sequence
from typing import NamedTuple

from headway.llm.stage import Work
from headway.scheduling.limits import Capacity
from headway.scheduling.roll import Roll


class Welcome(NamedTuple):
    """A stage's first message to a scheduler that has attached. Outcomes follow from the last."""

    capacity: Capacity
    description: str
    device: str
    """Equal for stages that take turns."""


class Severed:
    """From a stage: steps that it passed on may have been lost."""


class Parcel(NamedTuple):
    serial: int
    """Of the roll. A newer one's is greater."""
    roll: Roll
    work: Sequence[Work]
