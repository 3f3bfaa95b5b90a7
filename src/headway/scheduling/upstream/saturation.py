"""Finds how many requests keep another engine busy, without building a queue inside it."""

FIRST_SIZE = 8
LARGEST_SIZE = 256
WORTHWHILE_GAIN = 1.1
RESTING_ROUNDS = 16
_SHORTEST_ROUND = 8


class Saturation:
    """`size` doubles after each *round* of replies, until that no longer raises the throughput.

    It then rests, and climbs again from a quarter, since the work or the engine may have changed.
    """

    def __init__(self) -> None:
        self._resting = 0  # rounds
        self._rate_at_half = 0.0
        self._resize(FIRST_SIZE, float("-inf"))

    def finished(self, sent_at: float, work: float, now: float) -> None:
        """A reply came while `size` requests were in flight."""
        if sent_at < self._since:
            return
        self._replies += 1
        self._work += work
        self._seconds += now - sent_at
        if self._replies >= max(self.size, _SHORTEST_ROUND) and self._seconds:
            self._end_round(self.size * self._work / self._seconds, now)  # Little's law

    def refused(self, sent_at: float, in_flight: int, now: float) -> None:
        """The engine said that it has too much. A burst of refusals counts once."""
        if sent_at >= self._since:
            self._resting, self._rate_at_half = 0, 0.0
            self._resize(min(self.size, in_flight) // 2, now)

    def _end_round(self, rate: float, now: float) -> None:
        size = self.size
        if self._resting:
            self._resting -= 1
            size = size if self._resting else size // 4
        elif rate > WORTHWHILE_GAIN * self._rate_at_half and size < LARGEST_SIZE:
            self._rate_at_half, size = rate, 2 * size
        else:
            self._resting, self._rate_at_half = RESTING_ROUNDS, 0.0
        self._resize(size, now)

    def _resize(self, size: int, now: float) -> None:
        self.size = min(max(1, size), LARGEST_SIZE)
        self._since = now
        self._replies, self._work, self._seconds = 0, 0.0, 0.0
