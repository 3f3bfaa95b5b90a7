"""Reads JSON a byte at a time, and keeps the items of each array that must not repeat one."""

import json
import math
from bisect import bisect_left
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

_QUOTE, _BACKSLASH, _COMMA = b'"\\,'
_EXACT_CHARACTERS = 12
"""With its next token, a longer number may round to a float whose digits begin otherwise."""
_SEARCHED_CHARACTERS = 40
"""Past this length, the search tries only one spelling of each number."""


class _Set(NamedTuple):
    depth: int
    """How many arrays and objects are open around its items."""
    items: tuple[bytes, ...] = ()
    """In sorted order."""
    item: bytes = b""
    """The start of the next."""

    def has(self, start: bytes, *, is_whole: bool = False) -> bool:
        index = bisect_left(self.items, start)
        found = self.items[index : index + 1]
        return found == (start,) if is_whole else bool(found) and found[0].startswith(start)


class SetPosition(NamedTuple):
    """Where a reply stands in its open sets. Their items are kept with no whitespace, and with one
    spelling for each number and escape, so that equal values have equal text."""

    sets: tuple[_Set, ...] = ()
    depth: int = 0
    is_in_string: bool = False
    pending: bytes = b""
    """A number or an escape that has yet to end, and is not in the items."""

    @property
    def may_repeat(self) -> bool:
        """Whether an item so far is the start of one that its set has."""
        digits = b"" if self.is_in_string else _first_digits(self.pending)
        return any(each.has(each.item + digits) for each in self.sets)

    @property
    def search_key(self) -> object:
        """Equal for positions that need not both be searched, so that a search ends."""
        if self.is_in_string or not (number := self.pending):
            return self
        shape = min(len(number), _SEARCHED_CHARACTERS), number.translate(None, b"0123456789")
        return self._replace(pending=_number(number)), shape

    def after(self, byte: int, opens_set: bool) -> "SetPosition | None":
        """None if the byte completes a repeat."""
        sets, depth, is_in_string, pending = self
        text = bytes([byte])
        if is_in_string:
            if pending or byte == _BACKSLASH:
                pending += text
                if len(pending) < (6 if pending.startswith(b"\\u") else 2):
                    return SetPosition(sets, depth, True, pending)
                return SetPosition(_extended(sets, _escape(pending)), depth, True)
            return SetPosition(_extended(sets, text), depth, byte != _QUOTE)
        if byte in (b"0123456789.eE+-" if pending else b"0123456789-"):
            return SetPosition(sets, depth, False, pending + text)
        if pending:
            sets = _extended(sets, _number(pending))
        if text.isspace():
            return SetPosition(sets, depth)
        if byte in b",]" and depth == sets[-1].depth:
            *outer, (_, items, item) = sets
            if sets[-1].has(by_key := _sorted_by_key(item), is_whole=True):
                return None
            if byte != _COMMA:
                return SetPosition(_extended(outer, text), depth - 1)._unless_repeated()
            following = _Set(depth, tuple(sorted((*items, *{item, by_key}))))
            return SetPosition((*_extended(outer, text), following), depth)
        depth += (byte in b"[{") - (byte in b"]}")
        sets = _extended(sets, text)
        position = SetPosition((*sets, _Set(depth)) if opens_set else sets, depth, byte == _QUOTE)
        return position._unless_repeated() if byte in b"]}" else position

    def _unless_repeated(self) -> "SetPosition | None":
        """After a closing bracket. Objects can be equal though their keys' orders differ."""
        for each in self.sets[-1:]:
            if each.depth == self.depth and each.has(_sorted_by_key(each.item), is_whole=True):
                return None
        return self


def _extended(sets: Sequence[_Set], text: bytes) -> tuple[_Set, ...]:
    return tuple([_Set(depth, items, item + text) for depth, items, item in sets])


def _number(text: bytes) -> bytes:
    """The float's shortest digits, with no exponent. An integer keeps all of its own."""
    if text.lstrip(b"-").isdigit():
        return b"0" if text == b"-0" else text
    try:
        value = float(text) + 0.0  # which turns -0.0 into 0.0
    except ValueError:
        return text
    if not math.isfinite(value):
        return b"-1e999" if value < 0 else b"1e999"
    digits = int(value) if value.is_integer() else f"{Decimal(repr(value)):f}"
    return str(digits).encode()


def _first_digits(start: bytes) -> bytes:
    """How `_number` begins for the numbers that begin so and have no exponent, if that is known."""
    if not start.strip(b"-0.") or len(start) > _EXACT_CHARACTERS or b"e" in start.lower():
        return b""
    return _number(start)


def _escape(text: bytes) -> bytes:
    try:
        return json.dumps(json.loads(b'"%s"' % text), ensure_ascii=False)[1:-1].encode()
    except ValueError:  # half of a surrogate pair
        return text.lower()


def _sorted_by_key(item: bytes) -> bytes:
    if b'":' not in item:
        return item
    try:
        value = json.loads(item)
    except ValueError:  # the token that is being tried is one that the grammar forbids
        return item
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return text.encode(errors="backslashreplace")
