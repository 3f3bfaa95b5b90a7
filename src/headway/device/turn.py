"""An engine's turn on a device that it may share with other models."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from headway.urgency import PriorityClass


class Turn(Protocol):
    """A priority lock on a device. One thread takes and releases it, and any thread may `wake`."""

    @property
    def pause_word(self) -> NDArray[np.int32]:
        """One number: the best class that wants the device. Worse work pauses on seeing it.

        The engine resets it before it plans a step. Any thread or process may lower it.
        """

    def take(self, priority: float) -> bool:
        """Blocks until the device is this engine's. Returns False if woken first."""

    def release(self) -> None: ...

    def wake(self) -> None:
        """Ends a wait in `take`, because the engine may now have better work."""


class SoleTurn:
    """For an engine that has its device to itself."""

    def __init__(self) -> None:
        self.pause_word = np.full(1, PriorityClass.BULK, np.int32)

    def take(self, priority: float) -> bool:
        return True

    def release(self) -> None:
        pass

    def wake(self) -> None:
        pass
