"""Drafts, and how likely each of their tokens is to be accepted."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

from headway.scheduling.tokens.sequence import Sequence

LEVELS = (0.03, 0.08, 0.15, 0.25, 0.35, 0.5, 0.65, 0.78, 0.87, 0.93, 0.965, 0.985, 1.0)
"""A confidence is rounded to one of these. That is its chance until one has been measured."""
UNSEEN_RATE = 0.75
"""The share of a source's tokens that is taken to be right until that has been measured."""
PRIOR_TRIALS = 4
"""A prior counts as this many tokens."""
ENGINE_MEMORY = 0.995
SEQUENCE_MEMORY = 0.98
"""What is left of a measurement after each later one."""

_EDGES = [(low + high) / 2 for low, high in pairwise(LEVELS)]
_ANY_LEVEL = len(LEVELS)


@dataclass(slots=True)
class Draft:
    """A guess at the tokens that follow a sequence's own."""

    source: str
    """Acceptance is measured for each source apart."""
    tokens: list[int] = field(default_factory=list)
    confidences: list[float] = field(default_factory=list)
    """For each token, the source's own estimate that it is right if those before it are, from 0 to
    1. It need only rise with the true chance, which is measured for each range of confidence."""

    def append(self, token: int, confidence: float) -> None:
        self.tokens.append(token)
        self.confidences.append(confidence)


class _Tally:
    """How often one source was right at each level of confidence, with old results fading."""

    __slots__ = ("hits", "trials")

    def __init__(self) -> None:
        self.hits, self.trials = [0.0] * (_ANY_LEVEL + 1), [0.0] * (_ANY_LEVEL + 1)

    def rate(self, level: int, prior: float) -> float:
        return (self.hits[level] + PRIOR_TRIALS * prior) / (self.trials[level] + PRIOR_TRIALS)

    def update(self, level: int, memory: float, hits: int, trials: int) -> None:
        self.hits[level] = memory * self.hits[level] + hits
        self.trials[level] = memory * self.trials[level] + trials


class Acceptance:
    """Measures how often drafts are right, in the whole engine and in each sequence.

    The engine's rate is a sequence's prior. So a new request starts from what is usual for this
    model, and a request that differs, as one at a high temperature does, soon has its own rates.
    """

    def __init__(self) -> None:
        self._engine = defaultdict[str, _Tally](_Tally)
        self._sequences = defaultdict[Sequence, dict[str, _Tally]](lambda: defaultdict(_Tally))

    def chances(self, sequence: Sequence, draft: Draft, least: float = 0.0) -> tuple[float, ...]:
        """For each token, the chance that it and all before it are accepted.

        They end before the first that adds less than the share `least` to the tokens expected.
        """
        shared, own = self._tallies(sequence, draft.source)
        chances, chance, expected = [], 1.0, 1.0
        for confidence in draft.confidences:
            level = bisect_right(_EDGES, confidence)
            chance *= own.rate(level, shared.rate(level, LEVELS[level]))
            if chance < least * expected:
                break
            chances.append(chance)
            expected += chance
        return tuple(chances)

    def rate(self, sequence: Sequence, source: str) -> float:
        """The chance that a token that the source has yet to draft will be right."""
        shared, own = self._tallies(sequence, source)
        return own.rate(_ANY_LEVEL, shared.rate(_ANY_LEVEL, UNSEEN_RATE))

    def record(self, sequence: Sequence, draft: Draft, tokens: list[int]) -> None:
        """Scores a draft against the tokens that did follow, whether or not a step verified it.

        So a source that costs nothing is still measured while none of its drafts is worth a row.
        """
        for guess, confidence, token in zip(draft.tokens, draft.confidences, tokens, strict=False):
            for level in bisect_right(_EDGES, confidence), _ANY_LEVEL:
                self._update(sequence, draft.source, level, hits=guess == token, trials=1)
            if guess != token:
                return

    def skip(self, sequence: Sequence, source: str) -> None:
        """The source was not worth its time. Its rate returns to the prior until it is tried."""
        self._update(sequence, source, _ANY_LEVEL, hits=0, trials=0)

    def forget(self, sequence: Sequence) -> None:
        self._sequences.pop(sequence, None)

    def _tallies(self, sequence: Sequence, source: str) -> tuple[_Tally, _Tally]:
        return self._engine[source], self._sequences[sequence][source]

    def _update(self, sequence: Sequence, source: str, level: int, hits: int, trials: int) -> None:
        shared, own = self._tallies(sequence, source)
        shared.update(level, ENGINE_MEMORY, hits, trials)
        own.update(level, SEQUENCE_MEMORY, hits, trials)
