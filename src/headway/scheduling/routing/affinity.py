"""Which replicas have cached a prompt's start, or hold a model, as far as one caller knows."""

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
MAX_EXPECTED_MODELS = 64
FORKS_PER_HOLDER = 2
"""A prefix that more prompts than this have branched from is worth a copy on another replica."""
_WINDOW = 64
_SEGMENT_ENDS = list(
    accumulate([_WINDOW] * (MAX_PREFIX_HASHES + 1), lambda end, least: end + max(least, end // 8))
)
"""Where the segments of a part end. They grow with their distance from its start."""


def hash_prefixes(parts: Iterable[Sequence[Hashable]]) -> PrefixHashes:
    """`parts` are a prompt's texts or token ids, in order. The cost does not grow with their size.

    Each part ends a prefix, so a chat's next turn has all the hashes of the turn before.
    """
    return tuple(accumulate(hash_segments(parts), lambda before, segment: hash((before, segment))))


def hash_segments(parts: Iterable[Sequence[Hashable]]) -> list[int]:
    """A hash of each segment. Sorted by these, prompts that start alike come together."""
    return list(islice(chain.from_iterable(map(_hash_part, parts)), MAX_PREFIX_HASHES))


def _hash_part(part: Sequence[Hashable]) -> list[int]:
    """Only the last `_WINDOW` items of each segment are read."""
    size = len(part)
    ends = _SEGMENT_ENDS[: bisect_left(_SEGMENT_ENDS, size)]
    windows = [part[end - _WINDOW : end] for end in ends] + [part[-_WINDOW:]] * (size > 0)
    texts = windows if isinstance(part, str) else map(str, windows)
    return list(map(hash, zip([*ends, size], texts, strict=False)))


@dataclass(slots=True)
class _Prefix(Generic[R]):
    holders: tuple[R, ...] = ()
    forks: int = 0
    """How many prompts shared exactly this prefix with earlier prompts."""


class PrefixIndex(Generic[R]):
    """The replicas that each prefix was sent to. Like the KV cache, it is private to a tenant."""

    def __init__(self) -> None:
        self._known = OrderedDict[tuple[str, int], _Prefix[R]]()  # the least recently used first

    def holders(self, tenant: str, hashes: PrefixHashes, among: Collection[R]) -> list[R]:
        """The replicas with the longest prefix, or none if it is common enough to spread."""
        for each in reversed(hashes):
            prefix = self._known.get((tenant, each))
            if prefix and (found := [holder for holder in prefix.holders if holder in among]):
                if each == hashes[-1]:
                    return found
                prefix.forks += 1
                return found if prefix.forks <= FORKS_PER_HOLDER * len(found) else []
        return []

    def sent(self, tenant: str, hashes: PrefixHashes, to: R, living: Collection[R]) -> None:
        for each in reversed(hashes):  # so that a prompt is forgotten from its end
            prefix = self._known.pop((tenant, each), None) or _Prefix()
            if to not in prefix.holders:
                prefix.holders = (*(holder for holder in prefix.holders if holder in living), to)
            self._known[tenant, each] = prefix
        while len(self._known) > MAX_INDEXED_PREFIXES:
            self._known.popitem(last=False)


class ModelIndex(Generic[R]):
    """The multiplexed models at each replica, by the hashes of their ids. Tenants share them."""

    def __init__(self) -> None:
        self._reported: dict[R, frozenset[int]] = {}
        self._expected: dict[R, dict[int, None]] = {}
        """Models that calls were sent for, and that the replica has not yet reported."""

    def report(self, replica: R, models: frozenset[int]) -> None:
        self._reported[replica] = models
        expected = self._expected.get(replica, ())
        self._expected[replica] = {model: None for model in expected if model not in models}

    def forget(self, replica: R) -> None:
        self._reported.pop(replica, None)
        self._expected.pop(replica, None)

    def sent(self, model: int, to: R) -> None:
        if not self.holds(to, model):
            expected = self._expected.setdefault(to, {})
            expected[model] = None
            if len(expected) > MAX_EXPECTED_MODELS:
                del expected[next(iter(expected))]

    def holds(self, replica: R, model: int) -> bool:
        return model in self._reported.get(replica, ()) or model in self._expected.get(replica, ())

    def may_hold(self, replica: R, model: int) -> bool:
        return replica not in self._reported or self.holds(replica, model)

    def count(self, replica: R) -> int:
        return len(self._reported.get(replica, ())) + len(self._expected.get(replica, ()))
