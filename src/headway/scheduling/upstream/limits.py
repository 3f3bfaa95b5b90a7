"""Learns how much bulk work another engine can run while its urgent requests stay quick."""

from collections.abc import Hashable
from dataclasses import dataclass
from math import inf

from headway.urgency import PriorityClass, Urgency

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


MAX_SLOWDOWN = 2.0
"""Far looser than in Headway's engine: from outside, a step can be neither timed nor paused."""
NOISE_SECONDS = 0.1
STALL_SECONDS = 0.5
"""How much later than tolerable a first answer must be before bulk work is thrown away for it."""
PROMPT_TOKEN_COST = 0.1
"""In output tokens."""
_ENOUGH_TOKENS = 8
_SMOOTHING = 0.5
_FORGETTING = 0.95


@dataclass(slots=True, eq=False)
class UpstreamRequest:
    """One request to the engine."""

    urgency: Urgency
    kind: Hashable
    """Requests of one kind, such as one model's chats, take a similar time for a token."""
    prompt_tokens: float
    streams: bool
    sent_at: float | None = None
    """None while it waits, also after it was withdrawn."""
    answered_at: float | None = None
    """When its caller had the first part of the reply."""
    was_withdrawn: bool = False
    beside: int = 0
    """For an urgent one, the most bulk requests that were in flight with it."""

    @property
    def is_bulk(self) -> bool:
        return self.urgency.priority_class is PriorityClass.BULK

    def work(self, output_tokens: float) -> float:
        return 1 + PROMPT_TOKEN_COST * self.prompt_tokens + output_tokens


@dataclass(slots=True)
class _Usual:
    pace: float
    """Seconds for a unit of work, with no bulk work in the way."""
    longest: float = 0.0
    """The tokens in the longest of the recent replies."""

    def learn(self, pace: float, output_tokens: int, *, was_alone: bool) -> None:
        """Beside bulk work, a request can only show that the engine is faster than was thought."""
        if was_alone:
            self.pace = pace
        elif pace < self.pace:
            self.pace = min(self.pace + _SMOOTHING * (pace - self.pace), MAX_SLOWDOWN * pace)
        self.longest = max(output_tokens, _FORGETTING * self.longest)


class BulkConcurrencyLimit:
    """`size` grows with each urgent request that was quick, and halves with one that was not.

    At nothing, where it starts, an urgent request runs alone and shows what quick means.
    """

    def __init__(self) -> None:
        self.size = 0
        self._usual: dict[Hashable, _Usual] = {}
        self._cut_at = -inf

    def is_stalled(self, flight: UpstreamRequest, now: float) -> bool:
        """Whether an urgent request's first answer is overdue, counting from the last cut."""
        assert flight.sent_at is not None
        usual = self._usual.get(flight.kind, _Usual(0))
        expected = usual.pace * flight.work(0 if flight.streams else usual.longest)
        waited = now - max(flight.sent_at, self._cut_at)
        return flight.answered_at is None and waited > MAX_SLOWDOWN * expected + STALL_SECONDS

    def cut(self, in_flight: int, now: float) -> None:
        self.size, self._cut_at = min(self.size, in_flight // 2), now

    def finished(self, flight: UpstreamRequest, output_tokens: int, now: float) -> None:
        """An urgent request has had its whole reply."""
        assert flight.sent_at is not None
        seconds, work = now - flight.sent_at, flight.work(output_tokens)
        pace = seconds / work
        if not flight.beside and flight.streams and output_tokens >= _ENOUGH_TOKENS:
            # Its first token may have waited for work that had been withdrawn, but had not stopped.
            assert flight.answered_at is not None
            pace = min(pace, (now - flight.answered_at) / output_tokens)
        usual = self._usual.setdefault(flight.kind, _Usual(pace))
        was_slow = seconds > MAX_SLOWDOWN * usual.pace * work + NOISE_SECONDS
        usual.learn(pace, output_tokens, was_alone=not flight.beside)

        if flight.sent_at <= self._cut_at:
            return  # it says nothing of the present size
        if was_slow and flight.beside:
            self.cut(flight.beside, now)
        elif flight.beside >= self.size:
            self.size += 1 + self.size // 8
