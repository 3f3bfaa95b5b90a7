"""Enforces `uniqueItems`, which no grammar can, by taking tokens out of llguidance's masks.

A token is taken out if it completes an item that its set already has, or if every way on from it
does. So a reply never reaches a dead end: when the items run out, the comma is taken out too.

A second matcher follows the reply byte by byte, to say which bytes may come next. Its grammar also
allows `_PROBE` in place of each set, and by that it tells sets from other arrays and from prose.
"""

import json
import re
from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from copy import copy
from typing import Self

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from headway.engine.grammars.set_positions import SetPosition
from headway.engine.schemas.rewriting import SET_MARK
from headway.engine.structured_outputs import GrammarDefinition
from headway.validation.values import Json

_PROBE = {"type": "object", "properties": {"\x7f": {}}, "required": ["\x7f"]}
_PROBE_TEXT = b'{"\x7f\x7f'
"""Only `_PROBE` takes all but the last byte of this. Prose takes more, and other JSON less."""
_BRACKET = ord("[")
_CLOSER = re.compile(rb"[,\]}]")
_STRING_CLOSER = re.compile(rb'".*[,\]}]', re.DOTALL)
_OPENER = re.compile(rb"\[[^\]].*,", re.DOTALL)


def with_probes(definition: GrammarDefinition) -> GrammarDefinition | None:
    """The second matcher's grammar, or None if there are no sets."""
    if SET_MARK not in (text := json.dumps(definition)):
        return None

    def probed(schema: Json) -> Json:
        if schema.get(SET_MARK) is not True:
            return schema
        of_root: Json = {key: schema.pop(key) for key in ("$defs", "x-guidance") if key in schema}
        return {"anyOf": [schema, _PROBE], **of_root}

    grammars: GrammarDefinition = json.loads(text, object_hook=probed)
    return grammars


class TokenIndex:
    """A vocabulary, arranged to find the few tokens that could repeat an item."""

    def __init__(self, tokens: Sequence[bytes], special: Collection[int], ends: list[int]) -> None:
        self.texts = [b"" if token in special else text for token, text in enumerate(tokens)]
        """By token. A special token has none."""
        self.ordered = array("i", sorted(range(len(tokens)), key=self.texts.__getitem__))
        self.closers = [token for token, text in enumerate(self.texts) if _CLOSER.search(text)]
        """The tokens that can end an item."""
        self.string_closers = [t for t in self.closers if _STRING_CLOSER.search(self.texts[t])]
        """Those that can from within a string."""
        self.openers = [t for t in self.closers if _OPENER.search(self.texts[t])]
        """Those that can from outside any set."""
        view = _ByteView(tokens, special, ends)
        self.first_byte = len(tokens)
        self.byte_vocabulary = LLTokenizer(TokenizerWrapper(view), eos_token=ends, slices=[])
        view.tokens.clear()

    def of_bytes(self, text: bytes) -> list[int]:
        """The text in tokens of `byte_vocabulary`."""
        return [self.first_byte + byte for byte in text]


class _ByteView:
    """A tokenizer with a model's special tokens at their own ids, and after them the bytes."""

    bos_token_id = None

    def __init__(self, tokens: Sequence[bytes], special: Collection[int], ends: list[int]) -> None:
        self._first_byte = len(tokens)
        self.tokens = [text if token in special else b"" for token, text in enumerate(tokens)]
        self.tokens += [bytes([byte]) for byte in range(256)]
        self.eos_token_id = ends[0]
        self.special_token_ids = sorted(special)

    def __call__(self, text: str | bytes) -> list[int]:
        data = text.encode() if isinstance(text, str) else text
        return [self._first_byte + byte for byte in data]


class SetMatcher:
    """An `LLMatcher` whose masks let no set repeat an item."""

    def __init__(self, matcher: LLMatcher, by_byte: LLMatcher, index: TokenIndex) -> None:
        self._matcher = matcher
        self._by_byte = by_byte
        self._index = index
        self._position = SetPosition()
        self._ahead = b""  # what `_by_byte` has consumed past the reply's end, during a search
        self._is_stuck = False

    def deep_copy(self) -> Self:
        other = copy(self)
        other._matcher, other._by_byte = self._matcher.deep_copy(), self._by_byte.deep_copy()
        return other

    def is_stopped(self) -> bool:
        return self._matcher.is_stopped()

    def is_error(self) -> bool:
        return bool(self.get_error())

    def get_error(self) -> str:
        stuck = "its uniqueItems leaves no item that may come next" if self._is_stuck else ""
        return self._matcher.get_error() or self._by_byte.get_error() or stuck

    def consume_token(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            return
        text = self._index.texts[token]
        position = self._after(self._position, text)
        self._position, self._is_stuck = position or self._position, not position
        self._by_byte.consume_tokens(self._index.of_bytes(text) or [token])

    def compute_ff_bytes(self) -> bytes:
        return self._matcher.compute_ff_bytes()

    def compute_bitmask(self) -> bytes:
        mask = bytearray(self._matcher.compute_bitmask())
        verdicts: dict[bytes, bool] = {}
        dead_ends: set[object] = set()
        # In a string that is new already, what a token adds to it does not change how many new
        # items are left. So one search serves all the tokens that are alike from the quote on.
        is_new = self._position.is_in_string and not self._position.may_repeat
        for token in self._suspects():
            if not mask[token >> 3] >> (token & 7) & 1:
                continue
            text = self._index.texts[token]
            position = self._after(self._position, text)
            if position and not position.may_repeat:
                continue
            key = text[text.find(b'"') :] if is_new else text
            if position and key not in verdicts:
                verdicts[key] = self._can_be_new(position, text, dead_ends)
            if not (position and verdicts[key]):
                mask[token >> 3] &= ~(1 << (token & 7))
        self._seek(b"")
        self._is_stuck |= mask.count(0) == len(mask)
        return bytes(mask)

    def _suspects(self) -> Iterator[int]:
        """The tokens that may end an item, or go on like an earlier one."""
        index, position = self._index, self._position
        if not position.sets:
            yield from index.openers
            return
        yield from index.string_closers if position.is_in_string else index.closers
        if position.may_repeat:
            yield from self._alike(position, b"", 0, len(index.ordered))

    def _alike(
        self, position: SetPosition | None, start: bytes, low: int, high: int
    ) -> Iterator[int]:
        """Walks the tokens that begin with `start`, which are `ordered[low:high]` and lead through
        `position`, and leaves each branch at the byte that makes the item new."""
        ordered, text_of = self._index.ordered, self._index.texts.__getitem__
        while low < high:
            text = text_of(ordered[low])
            if not position or text == start:
                if text:
                    yield ordered[low]
                low += 1
                continue
            longer = text[: len(start) + 1]
            end = max(bisect_left(ordered, longer + b"\xff", low, high, key=text_of), low + 1)
            following = self._after(position, longer[-1:], start)
            if (not following or following.may_repeat) and self._takes(longer) == len(longer):
                yield from self._alike(following, longer, low, end)
            low = end

    def _can_be_new(self, position: SetPosition, ahead: bytes, dead_ends: set[object]) -> bool:
        """Whether the grammar allows some way on from `ahead` that makes every open item new."""
        tried, untried = set[object](), [(position, ahead)]
        while untried:
            position, ahead = untried.pop()
            key = position.search_key, ahead[-1:].isspace()  # a separator may need its space
            if key in tried or key in dead_ends:
                continue
            tried.add(key)
            for byte in self._next_bytes(ahead):
                if byte != b"\x7f" and (following := self._after(position, byte, ahead)):
                    may_be_probe = (ahead + byte).rstrip(b'" \n\t').endswith(b"{")
                    if not (following.may_repeat or may_be_probe):
                        return True
                    untried.append((following, ahead + byte))
        dead_ends |= tried
        return False

    def _after(self, start: SetPosition, text: bytes, ahead: bytes = b"") -> SetPosition | None:
        """The position after `text`, given the position after the reply and `ahead`."""
        position: SetPosition | None = start
        for n, byte in enumerate(text):
            if not position:
                break
            opens_set = (
                byte == _BRACKET and not position.is_in_string and self._is_set(ahead + text[:n])
            )
            if position.sets or opens_set:
                position = position.after(byte, opens_set)
        return position

    def _is_set(self, ahead: bytes) -> bool:
        return self._takes(ahead + _PROBE_TEXT) == len(ahead + _PROBE_TEXT) - 1

    def _takes(self, text: bytes) -> int:
        """How many bytes of `text` the grammar allows after the reply."""
        self._seek(b"")
        return self._by_byte.validate_tokens(self._index.of_bytes(text))

    def _next_bytes(self, ahead: bytes) -> Iterator[bytes]:
        self._seek(ahead)
        whole, bit = divmod(self._index.first_byte, 8)
        allowed = int.from_bytes(self._by_byte.compute_bitmask()[whole:], "little") >> bit
        while allowed:
            lowest = allowed & -allowed
            allowed ^= lowest
            yield bytes([lowest.bit_length() - 1])

    def _seek(self, ahead: bytes) -> None:
        shared = min(len(self._ahead), len(ahead))
        while self._ahead[:shared] != ahead[:shared]:
            shared -= 1
        if shared < len(self._ahead):
            self._by_byte.rollback(len(self._ahead) - shared)
        if shared < len(ahead):
            self._by_byte.consume_tokens(self._index.of_bytes(ahead[shared:]))
        self._ahead = ahead
