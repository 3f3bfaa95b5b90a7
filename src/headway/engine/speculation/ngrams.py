"""Drafts by copying: where a sequence's last tokens have occurred before, what followed them."""

from collections.abc import Iterator
from itertools import cycle, islice, takewhile

import numpy as np

from headway.engine.messages import Request
from headway.scheduling.tokens.drafts import Draft
from headway.scheduling.tokens.sequence import Sequence

ORDERS = (1, 2, 4)
"""The lengths of the n-grams that are indexed."""
INDEXED_AT_ONCE = 4096
"""The most tokens of a sequence to index between two steps, which takes a fraction of a ms."""
LONG_MATCH = 6
"""After a match of this length, the reply is taken to be a copy of that passage, with edits."""
EDIT_TOKENS = 16
"""The most tokens that one edit is taken to add or to remove."""
MAX_REPLACED = 4
"""A longer edit is not expected to recur."""
RESUME_BONUS = 2
"""A match just after the last edit counts as this many tokens longer."""
CONFIDENCE = {
    "prompt": {1: 0.15, 2: 0.5, 3: 0.65, 4: 0.78, 5: 0.87, 9: 0.93, 18: 0.965, 32: 0.985},
    "reply": {1: 0.15, 2: 0.35, 3: 0.5, 6: 0.65, 12: 0.78, 16: 0.87, 24: 0.93, 32: 0.965},
}
"""That a match goes on for one more token, by where its source is and by the length that it has
reached. A model copies long passages from its prompt, and from its reply mostly phrases."""

_LONGEST = 32
_BY_LENGTH = {
    source: [
        max(c for n, c in {0: 0.0, **steps}.items() if n <= length)
        for length in range(_LONGEST + 1)
    ]
    for source, steps in CONFIDENCE.items()
}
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
        copied = islice(cycle(matcher.copy()), limit)
        tokens = list(takewhile(lambda token: token not in request.stop_token_ids, copied))
        source = "prompt" if position < sequence.prompt_len else "reply"
        by_length = _BY_LENGTH[source]
        return Draft(source, tokens, [*by_length[length:], *by_length[-1:] * limit][: len(tokens)])

    def forget(self, sequence: Sequence) -> None:
        self._matchers.pop(sequence, None)


class _Matcher:
    """Finds the position in a growing list of tokens that its end most likely repeats.

    A short edit that the copy has made, as in renaming a variable, is expected to be made again.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._index = _Index(tokens)
        self._seen = len(tokens)  # at the last `match`
        self._position = self._length = 0  # of the last match
        self._written = 0  # how many tokens of a replacement at `_position` the copy has already
        self._edit = self._edited_at = 0  # where a long match ended: in its source, and in the copy
        self._replacements: dict[int, tuple[list[int], list[int]]] = {}  # by the first old token

    def match(self) -> tuple[int, int]:
        """The position of the token to guess next, and how many before it match. 0 if none do."""
        self._follow()
        self._index.update()
        if self._length < LONG_MATCH and not self._written:
            rejoined = self._after_edit()
            scored = [(self._length, self._position), *rejoined]
            scored += [(self._matching(position), position) for position in self._index.lookup()]
            self._length, self._position = best = max(scored, key=lambda each: each[0])
            if best in rejoined:
                self._note_replacement()
        return self._position, self._length

    def copy(self) -> Iterator[int]:
        """The tokens from the last match on, with the replacements made."""
        position, skipped = self._position, self._written
        while position < len(self._tokens):
            old, new = self._replacement(position)
            yield from new[skipped:]
            position, skipped = position + len(old), 0

    def _follow(self) -> None:
        """Moves the last match along its source, as far as the new tokens agree with it."""
        for at in range(self._seen, len(self._tokens)) if self._length else ():
            old, new = self._replacement(self._position)
            if self._tokens[at] != new[self._written]:
                if old != new:
                    del self._replacements[old[0]]
                if self._length >= LONG_MATCH:
                    self._edit, self._edited_at = self._position, at - self._written
                self._length = self._written = 0
                break
            self._length += 1
            self._written = (self._written + 1) % len(new)
            self._position += 0 if self._written else len(old)
        self._seen = len(self._tokens)

    def _replacement(self, position: int) -> tuple[list[int], list[int]]:
        """The source's next tokens, and what the copy is expected to have in their place."""
        same = [self._tokens[position]]
        old, new = self._replacements.get(same[0], (same, same))
        end = position + len(old)  # a deletion must not take the source past its copy
        return (
            (old, new) if end < self._seen and self._tokens[position:end] == old else (same, same)
        )

    def _note_replacement(self) -> None:
        """The copy has rejoined its source at `_position`."""
        tokens, start, copy_start = self._tokens, self._edit, self._edited_at
        old, new = tokens[start : self._position], tokens[copy_start:]
        while old and new and old[-1] == new[-1]:
            del old[-1], new[-1]
        if (old or new) and max(len(old), len(new)) <= MAX_REPLACED:
            before = [] if old and new else [tokens[start - 1]]  # tells where to insert or delete
            self._replacements[(before + old)[0]] = before + old, before + new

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

    It takes at most 96 bytes a token. An entry may be overwritten by that of another n-gram, so a
    position is only a candidate.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._allocate()

    def _allocate(self) -> None:
        bits = (4 * len(ORDERS) * max(len(self._tokens), 256)).bit_length()
        self._table = np.zeros(2**bits, np.int32)
        self._entries = self._table.data  # quicker for one entry at a time
        self._shift = 32 - bits
        self._next = 1  # the first position that is not indexed

    def lookup(self) -> list[int]:
        """The positions for the n-grams that end the tokens, the longest first. 0 is none."""
        return [self._entries[slot] for slot in reversed(self._slots(len(self._tokens)))]

    def update(self) -> None:
        """Indexes new tokens. A long prompt takes several calls."""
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

    def _slots(self, position: int) -> list[int]:
        """Those of the n-grams that end before a position."""
        slots, hashed = [], 0
        for order in range(1, min(position, ORDERS[-1]) + 1):
            hashed = (hashed + self._tokens[position - order] + 1) * _MULTIPLIER & _WORD
            if order in ORDERS:
                slots.append(hashed >> self._shift)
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
