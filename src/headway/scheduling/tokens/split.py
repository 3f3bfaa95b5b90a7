"""Divides a model's layers among stages, and the stages among nodes."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

OVERHEAD = 250 * 10**6
"""The bytes that a stage takes beside its weights and KV pages."""
AMPLE = 2**60
"""For a node whose memory is not the limit."""
LEEWAY = 100 * 10**6
"""How many bytes of layers past an even share a stage may take to balance the time."""


@dataclass(frozen=True)
class ModelFootprint:
    """In bytes. A step's time goes with the weights that it multiplies by."""

    layers: int
    layer: int
    table: int
    """The embedding, which the first stage holds, or the head, which the last one also runs."""
    kv_per_layer: int
    """The least that will do."""


class Share(NamedTuple):
    layers: range
    nodes: tuple[str, ...]
    """One for each pipeline."""
    room: int
    """The bytes that it may use on each."""


@dataclass(frozen=True)
class StagePlan:
    request: str
    """Equal for models that were asked for in the same words."""
    layers: range
    nodes: tuple[str, ...]
    device: str
    memory: int
    """The bytes that each replica reserves."""
    kv_cache_memory: int | None


def split(
    model: ModelFootprint, stages: int, pipelines: int, free: Mapping[str, int]
) -> list[Share]:
    """Returns nothing if the model does not fit. There must be two stages, and a layer for each."""
    for nodes, rooms in _placements(stages, pipelines, free):
        tables = [model.table * (index in (0, stages - 1)) for index in range(stages)]
        limits = [
            (room - OVERHEAD - table) // (model.layer + model.kv_per_layer)
            for room, table in zip(rooms, tables, strict=True)
        ]
        if min(limits) >= 1 and sum(limits) >= model.layers:
            bounds = pairwise(accumulate(_balance(model, limits), initial=0))
            return [Share(range(*b), n, r) for b, n, r in zip(bounds, nodes, rooms, strict=True)]
    return []


def _balance(model: ModelFootprint, limits: list[int]) -> list[int]:
    """Each layer goes to the stage that is quickest so far, among those with room."""
    counts, last = [1] * len(limits), len(limits) - 1
    even = (model.layers * model.layer // len(limits) + LEEWAY) // model.layer

    def burden(index: int) -> tuple[bool, int, bool]:
        time = counts[index] * model.layer + model.table * (index == last)
        return counts[index] >= even, time, index == 0

    for _ in range(model.layers - len(limits)):
        counts[min((i for i, n in enumerate(counts) if n < limits[i]), key=burden)] += 1
    return counts


def _placements(
    stages: int, pipelines: int, free: Mapping[str, int]
) -> Iterator[tuple[list[tuple[str, ...]], list[int]]]:
    """Each stage's nodes and room. Those that spread the work and the risk most come first."""
    preferences: list[Callable[[int, int], tuple[int, ...]]] = [
        lambda size, taken: (-taken, size),
        lambda size, taken: (size // (taken + 1),),
    ]
    for preference in preferences if free else []:
        taken = Counter[str]()
        for _ in range(stages * pipelines):
            taken[max((preference(size, taken[node]), node) for node, size in free.items())[1]] += 1
        room = {node: free[node] // count for node, count in taken.items()}
        slots = sorted(taken.elements(), key=room.__getitem__, reverse=True)
        dealt = [slots[index::stages] for index in range(stages)]
        alike = [slots[start : start + pipelines] for start in range(0, len(slots), pipelines)]
        for first, last, *middle in (dealt, alike):  # the ends hold the tables
            nodes = [tuple(each) for each in (first, *middle, last)]
            yield nodes, [room[each[-1]] for each in nodes]
