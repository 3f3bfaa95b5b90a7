"""How many calls an actor runs at once."""

import sys
from dataclasses import dataclass, field

CONTROL = -sys.float_info.max
"""The priority of the system's own calls, such as health checks. They need no slot."""


def class_index(priority: float) -> int:
    """0 for interactive, 1 for normal and 2 for bulk."""
    return 1 + (priority > 0) - (priority < 0)


@dataclass(slots=True)
class Slots:
    limit: int
    """With 0, only control calls start."""
    by_class: bool = False
    """Whether the limit for a call counts only running calls of its class or a more urgent one,
    so that less urgent work cannot hold every slot."""
    reserved_for: int | None = None
    """The index of a class whose last running call has just ended. Less urgent classes wait
    meanwhile, because that class's callers may be about to send more calls."""
    _running: list[int] = field(default_factory=lambda: [0, 0, 0])

    def has_room(self, priority: float, *, starved: bool = False) -> bool:
        if priority == CONTROL:
            return True
        index = class_index(priority)
        if self.reserved_for is not None and index > self.reserved_for and not starved:
            return False
        if not self.by_class:
            return sum(self._running) < self.limit
        return sum(self._running[index if starved else 0 : index + 1]) < self.limit

    def change(self, priority: float, taken: int) -> None:
        """Takes slots, or gives them back if `taken` is negative."""
        if priority != CONTROL:
            self._running[class_index(priority)] += taken

    @property
    def is_idle(self) -> bool:
        return not any(self._running)
