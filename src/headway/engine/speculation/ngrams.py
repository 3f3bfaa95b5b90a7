"""Drafts by copying: where a sequence's last tokens have occurred before, what followed them."""

from itertools import cycle, islice

import numpy as np

from headway.engine.messages import Request
from headway.scheduling.tokens.drafts import Draft
from headway.scheduling.tokens.sequence import Sequence

ORDERS = (1, 2, 4, 8)
"""The lengths of the n-grams that are indexed."""
INDEXED_AT_ONCE = 4096
"""The most tokens of a sequence to index between two steps, which takes a fraction of a ms."""
LONG_MATCH = 6
"""After a match of this length, the reply is taken to be a copy of that passage, with edits."""
EDIT_TOKENS = 24
"""The most tokens that one edit is taken to add or to remove."""
RESUME_BONUS = 3
"""A match just after the last edit counts as this many tokens longer."""
CONFIDENCE = (0, 0.15, 0.35, 0.5, *[0.65] * 2, *[0.78] * 3, *[0.87] * 5, *[0.93] * 10, 0.965)
"""That the next token matches too, by the length of the match so far."""

_LONGEST = len(CONFIDENCE) - 1
_MULTIPLIER, _WORD = 0x9E3779B1, 2**32 - 1
_FEW_TOKENS = 16  # for which a loop is quicker than NumPy


class NgramDrafter:
    """A `Drafter` that looks in the sequence's own prompt and reply, and in no other's."""

    def __init__(self) -> None:
        self._matchers: dict[Sequence, _Matcher] = {}

    def propose(self, request: Request, sequence: Sequence, limit: int) -> Draft | None:
        if not (matcher := self._matchers.get(sequence)):
            matcher = self._matchers[sequence] = _Matcher(sequence.tokens)
        position, length = matcher.match()
        if not length:
            return None
        # A copy that reaches the sequence's end goes on with what it has copied.
        tokens = list(islice(cycle(sequence.tokens[position : position + limit]), limit))
        confidences = [*CONFIDENCE[length:], *[CONFIDENCE[-1]] * limit][:limit]
        return Draft("ngram", tokens, confidences)

    def forget(self, sequence: Sequence) -> None:
        self._matchers.pop(sequence, None)


class _Matcher:
    """Finds the position in a growing list of tokens that its end most likely repeats."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._index = _Index(tokens)
        self._seen = len(tokens)  # at the last `match`
        self._position = self._length = 0  # of the last match
        self._edit = self._edited_at = 0  # where a long match ended: in its source, and in the copy

    def match(self) -> tuple[int, int]:
        """The position of the token to guess next, and how many before it match. 0 if none do."""
        self._follow()
        candidates = self._index.candidates()
        if self._length < LONG_MATCH:
            scored = [(self._length, self._position), *self._after_edit()]
            scored += [(self._matching(position), position) for position in candidates]
            self._length, self._position = max(scored, key=lambda each: each[0])
        return self._position, self._length

    def _follow(self) -> None:
        """Moves the last match along its source, as far as the new tokens agree with it."""
        tokens = self._tokens
        for at in range(self._seen, len(tokens)) if self._length else ():
            if tokens[at] != tokens[self._position]:
                if self._length >= LONG_MATCH:
                    self._edit, self._edited_at = self._position, at
                self._length = 0
                break
            self._position += 1
            self._length += 1
        self._seen = len(tokens)

    def _after_edit(self) -> list[tuple[int, int]]:
        """The matches by which the copy may rejoin its source, the nearest first."""
        tokens, start = self._tokens, self._edit
        if not start or len(tokens) - self._edited_at > EDIT_TOKENS:
            return []
        nearby = tokens[start : min(start + EDIT_TOKENS, len(tokens) - 1)]
        positions = [at for at, token in enumerate(nearby, start + 1) if token == tokens[-1]]
        return [(self._matching(position) + RESUME_BONUS, position) for position in positions]

    def _matching(self, position: int) -> int:
        """How many of the tokens before a position equal the last ones."""
        tokens, length, most = self._tokens, 0, min(position, _LONGEST)
        while length < most and tokens[position - 1 - length] == tokens[-1 - length]:
            length += 1
        return length


class _Index:
    """A hash table from each n-gram to the position after its latest occurrence.

    It takes at most 128 bytes a token. An entry may be overwritten by that of another n-gram, so a
    position is only a candidate.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._allocate()

    def candidates(self) -> set[int]:
        """Indexes new tokens, and looks up the last ones. 0 stands for no position."""
        end = len(self._tokens)
        if 2 * len(ORDERS) * end > len(self._table):
            self._allocate()
        if end - self._next > _FEW_TOKENS:
            self._add_many(min(end, self._next + INDEXED_AT_ONCE))
        else:
            for position in range(self._next, end):
                for slot in self._slots(position):
                    self._entries[slot] = position
            self._next = end
        return {self._entries[slot] for slot in self._slots(end)}

    def _allocate(self) -> None:
        bits = (4 * len(ORDERS) * max(len(self._tokens), 256)).bit_length()
        self._table = np.zeros(2**bits, np.int32)
        self._entries = self._table.data  # quicker for one entry at a time
        self._shift = 32 - bits
        self._next = 1  # the first position that is not indexed

    def _slots(self, position: int) -> list[int]:
        """Those of the n-grams that end before a position."""
        slots, hash = [], 0
        for order in range(1, min(position, ORDERS[-1]) + 1):
            hash = (hash + self._tokens[position - order] + 1) * _MULTIPLIER & _WORD
            if order in ORDERS:
                slots.append(hash >> self._shift)
        return slots

    def _add_many(self, end: int) -> None:
        """As `_slots` would, but for all positions up to `end` at once."""
        first = max(0, self._next - ORDERS[-1])
        tokens = np.array(self._tokens[first : end - 1], np.uint32) + 1
        positions = np.arange(first + 1, end, dtype=np.int32)
        hashes = np.zeros_like(tokens)
        for order in range(1, ORDERS[-1] + 1):
            hashes = (hashes[order > 1 :] + tokens[: len(tokens) - order + 1]) * _MULTIPLIER
            if order in ORDERS:
                self._table[hashes >> self._shift] = positions[order - 1 :]
        self._next = end
