"""Which replicas hold the start of a prompt in their caches, as far as one caller can tell."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from typing import Generic, TypeVar

R = TypeVar("R", bound=Hashable)

PrefixHashes = tuple[int, ...]
"""Hashes of ever longer prefixes of one prompt."""

MAX_PREFIX_HASHES = 128
MAX_INDEXED_PREFIXES = 32_768
FORKS_PER_HOLDER = 2
"""A prefix that more prompts than this have branched from is worth a copy on another replica."""
_PIECE = 64
_ENDS = list(
    accumulate(range(MAX_PREFIX_HASHES), lambda end, _: end + max(_PIECE, end // 8), initial=_PIECE)
)
"""Pieces grow with their distance from the start."""


def hash_prefixes(parts: Iterable[Sequence[Hashable]]) -> PrefixHashes:
    """`parts` are a prompt's texts or token ids, in order. The cost does not grow with their size.

    Each part ends with a mark, so a chat's next turn has all the prefix_hashes of this one.
    """
    return tuple(accumulate(hash_segments(parts), lambda before, sample: hash((before, sample))))


def hash_segments(parts: Iterable[Sequence[Hashable]]) -> list[int]:
    """A hash of each piece. Sorted by these, prompts that start alike come together."""
    return list(islice(chain.from_iterable(map(_samples, parts)), MAX_PREFIX_HASHES))


def _samples(part: Sequence[Hashable]) -> list[int]:
    """Only the end of each piece is read."""
    size = len(part)
    pieces = [part[end - _PIECE : end] for end in _ENDS[: bisect_left(_ENDS, size)]]
    pieces += [part[-_PIECE:]] * (size > 0)
    texts = pieces if isinstance(part, str) else map(str, pieces)
    return list(map(hash, zip(chain(_ENDS[: len(pieces) - 1], [size]), texts, strict=False)))


@dataclass(slots=True)
class _Prefix(Generic[R]):
    holders: tuple[R, ...] = ()
    forks: int = 0
    """How many prompts had this, and no more, in common with those before them."""


class PrefixIndex(Generic[R]):
    """Tenants do not share a cache, so they do not share prefixes."""

    def __init__(self) -> None:
        self._known = OrderedDict[tuple[str, int], _Prefix[R]]()  # the least recently used first

    def holders(self, tenant: str, prefix_hashes: PrefixHashes, among: Collection[R]) -> list[R]:
        """Those with the longest prefix; or none, if it is so common that it should spread."""
        for each in reversed(prefix_hashes):
            prefix = self._known.get((tenant, each))
            if prefix and (found := [holder for holder in prefix.holders if holder in among]):
                if each == prefix_hashes[-1]:
                    return found
                prefix.forks += 1
                return found if prefix.forks <= FORKS_PER_HOLDER * len(found) else []
        return []

    def sent(self, tenant: str, prefix_hashes: PrefixHashes, to: R, living: Collection[R]) -> None:
        for each in reversed(prefix_hashes):  # so that a prompt is forgotten from its end
            prefix = self._known.pop((tenant, each), None) or _Prefix()
            if to not in prefix.holders:
                prefix.holders = (*(holder for holder in prefix.holders if holder in living), to)
            self._known[tenant, each] = prefix
        while len(self._known) > MAX_INDEXED_PREFIXES:
            self._known.popitem(last=False)
