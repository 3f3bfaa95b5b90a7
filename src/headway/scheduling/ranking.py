"""A heap of items whose keys change."""

from collections.abc import Hashable
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Any, Generic, TypeVar

T = TypeVar("T", bound=Hashable)

SLACK = 32
"""Entries leave a heap when they surface, or when it holds this many more than twice its due."""


class Ranking(Generic[T]):
    def __init__(self) -> None:
        self._entries: dict[T, tuple[Any, int, T]] = {}
        self._heap: list[tuple[Any, int, T]] = []  # has those, and ones that are out of date
        self._ties = count()

    def set(self, item: T, key: Any) -> None:
        if (entry := self._entries.get(item)) and entry[0] == key:
            return
        entry = self._entries[item] = key, next(self._ties), item
        heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._entries) + SLACK:
            self._heap = list(self._entries.values())
            heapify(self._heap)

    def discard(self, item: T) -> None:
        self._entries.pop(item, None)

    def first(self) -> T:
        """The item with the least key. There must be one."""
        heap = self._heap
        while self._entries.get(heap[0][2]) is not heap[0]:
            heappop(heap)
        return heap[0][2]
