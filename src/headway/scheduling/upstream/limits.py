"""Learns two concurrency limits for an engine that has no priorities, from its response times."""

from collections.abc import Hashable
from dataclasses import dataclass
from math import inf

from headway.urgency import PriorityClass, Urgency

MAX_SLOWDOWN = 2.0
"""Far looser than in Headway's engine: from outside, a step can be neither timed nor paused."""
NOISE_SECONDS = 0.1
STALL_SECONDS = 0.5
"""How overdue an urgent request's first answer must be before bulk requests are withdrawn."""
PROMPT_TOKEN_COST = 0.1
"""The work of a prompt token, where an output token is 1."""
_ENOUGH_TOKENS = 8
_SMOOTHING = 0.5
_DECAY = 0.95

FIRST_SIZE = 8
LARGEST_SIZE = 256
WORTHWHILE_GAIN = 1.1
RESTING_ROUNDS = 16
_SHORTEST_ROUND = 8


@dataclass(slots=True, eq=False)
class UpstreamRequest:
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
    concurrent_bulk: int = 0
    """For an urgent request, the most bulk requests that were in flight with it."""

    @property
    def is_bulk(self) -> bool:
        return self.urgency.priority_class is PriorityClass.BULK

    def work(self, output_tokens: float) -> float:
        return 1 + PROMPT_TOKEN_COST * self.prompt_tokens + output_tokens


@dataclass(slots=True)
class _Baseline:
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
        self.longest = max(output_tokens, _DECAY * self.longest)


class BulkConcurrencyLimit:
    """How many bulk requests the engine can run while its urgent requests stay quick.

    `size` grows with each urgent request that was quick, and halves with one that was not. It
    starts at zero, so that the first urgent request runs alone and sets the baseline.
    """

    def __init__(self) -> None:
        self.size = 0
        self._baselines: dict[Hashable, _Baseline] = {}
        self._cut_at = -inf

    def is_stalled(self, request: UpstreamRequest, now: float) -> bool:
        """Whether an urgent request's first answer is overdue, counting from the last cut."""
        assert request.sent_at is not None
        baseline = self._baselines.get(request.kind, _Baseline(0))
        expected = baseline.pace * request.work(0 if request.streams else baseline.longest)
        waited = now - max(request.sent_at, self._cut_at)
        return request.answered_at is None and waited > MAX_SLOWDOWN * expected + STALL_SECONDS

    def cut(self, in_flight: int, now: float) -> None:
        self.size, self._cut_at = min(self.size, in_flight // 2), now

    def finished(self, request: UpstreamRequest, output_tokens: int, now: float) -> None:
        """An urgent request has had its whole reply."""
        assert request.sent_at is not None
        seconds, work = now - request.sent_at, request.work(output_tokens)
        pace = seconds / work
        if not request.concurrent_bulk and request.streams and output_tokens >= _ENOUGH_TOKENS:
            # Its first token may have waited for work that had been withdrawn, but had not stopped.
            assert request.answered_at is not None
            pace = min(pace, (now - request.answered_at) / output_tokens)
        baseline = self._baselines.setdefault(request.kind, _Baseline(pace))
        was_slow = seconds > MAX_SLOWDOWN * baseline.pace * work + NOISE_SECONDS
        baseline.learn(pace, output_tokens, was_alone=not request.concurrent_bulk)

        if request.sent_at <= self._cut_at:
            return  # it ran under an earlier limit
        if was_slow and request.concurrent_bulk:
            self.cut(request.concurrent_bulk, now)
        elif request.concurrent_bulk >= self.size:
            self.size += 1 + self.size // 8


class SaturationLimit:
    """How many requests keep the engine busy, without building a queue inside it.

    `size` doubles after each round of replies, until that no longer raises the throughput. It then
    rests, and climbs again from a quarter, since the work or the engine may have changed.
    """

    def __init__(self) -> None:
        self._resting = 0  # rounds
        self._rate_at_half = 0.0
        self._resize(FIRST_SIZE, -inf)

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
        """The engine answered that it is overloaded. A burst of refusals counts once."""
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
