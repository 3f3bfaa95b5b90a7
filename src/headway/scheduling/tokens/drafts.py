"""Drafts, and how likely each of their tokens is to be accepted."""

from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul

from headway.scheduling.tokens.sequence import Sequence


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

    def truncate(self, length: int) -> None:
        del self.tokens[length:], self.confidences[length:]


class Acceptance:
    def chances(self, sequence: Sequence, draft: Draft) -> tuple[float, ...]:
        """For each token, the chance that it and all before it are accepted."""
        return tuple(accumulate(draft.confidences, mul))

    def record(self, sequence: Sequence, draft: Draft, tokens: list[int]) -> None:
        """Scores a draft against the tokens that did follow, whether or not it was verified."""
