"""Keeps a small share of the time for priorities that more urgent work would shut out for ever."""

from collections import OrderedDict
from collections.abc import Iterable


class Starvation:
    """Tracks when each waiting priority was last served, and when a starved one is due to run.

    A priority is *starved* once it has gone `seconds` without being served in the normal order,
    and stays starved until it is served that way again. Meanwhile the starved priorities take
    *starvation turns* in rotation, which add up to `share` of the time. Each priority has its own
    timer, so serving a middle priority does not hide the wait of a less urgent one.
    """

    def __init__(self, seconds: float, share: float) -> None:
        self._seconds = seconds
        self._share = share
        # A plain dict would scan past its deleted entries to find its first key.
        self._served_at: OrderedDict[float, float] = OrderedDict()  # longest unserved first
        self._starved: OrderedDict[float, None] = OrderedDict()  # in the order of their turns
        self._credit = 0.0  # seconds owed to the starved; negative after a starvation turn

    def arrived(self, priority: float, now: float) -> None:
        if priority not in self._starved:
            self._served_at.setdefault(priority, now)

    def left(self, priority: float) -> None:
        """The last item with this priority is gone."""
        if self._served_at.pop(priority, None) is None:
            self._starved.pop(priority, None)

    def served(self, priorities: Iterable[float], seconds: float, now: float) -> None:
        """These priorities were served in the normal order, in work that took `seconds`."""
        for priority in priorities:
            if self._starved:
                self._starved.pop(priority, None)
            self._served_at[priority] = now
            self._served_at.move_to_end(priority)
        if self._credit < 0:  # credit is not saved up while nobody needs it
            self._credit += seconds * self._share

    def served_starved(self, priorities: Iterable[float], seconds: float) -> None:
        """These priorities had a starvation turn, and move to the back of the rotation."""
        for priority in priorities:
            if priority in self._starved:
                self._starved.move_to_end(priority)
        self._credit -= seconds * (1 - self._share)

    def is_starved(self, priority: float) -> bool:
        return priority in self._starved

    def due(self, now: float) -> float | None:
        """The starved priority that runs next, if a starvation turn is owed."""
        while self._served_at:
            priority = next(iter(self._served_at))
            if now - self._served_at[priority] < self._seconds:
                break
            del self._served_at[priority]
            self._starved[priority] = None
        if self._starved and self._share and self._credit >= 0:
            return next(iter(self._starved))
        return None
