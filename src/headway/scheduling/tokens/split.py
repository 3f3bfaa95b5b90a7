"""Divides a model's layers among stages, and the stages among nodes."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from headway.scheduling.tokens.limits import BackendCapacity

OVERHEAD = 250 * 10**6
"""The bytes that a stage takes beside its weights and KV pages."""
UNLIMITED = 2**60
TOLERANCE = 100 * 10**6
"""How many bytes of layers past an even share a stage may take to balance the time."""


@dataclass(frozen=True)
class ModelFootprint:
    """The memory that a model's parts take, in bytes, and the time."""

    weights: Sequence[int]
    """Of each layer."""
    cache: Sequence[int]
    """The least KV cache that each layer needs."""
    embedding: int
    head: int
    work: Sequence[int]
    """Each layer's multiplications for one token. Experts take much memory and little of these."""
    head_work: int
    cuts: Collection[int]
    """The layers at which a stage after the first may start."""

    def fixed(self, layers: range) -> int:
        """All that a stage with these layers takes, except its KV cache."""
        ends = self.embedding * (layers.start == 0) + self.head * (layers.stop == len(self.weights))
        return OVERHEAD + _total(self.weights, layers) + ends


class StageAssignment(NamedTuple):
    layers: range
    nodes: tuple[str, ...]
    """One for each pipeline."""
    budget: int
    """The bytes that the stage may use on each node."""


@dataclass(frozen=True)
class StagePlan:
    request: str
    """Identifies the options that were planned for, so that an unchanged model keeps its plan."""
    layers: range
    nodes: tuple[str, ...]
    device: str
    memory: int
    """The bytes that each replica reserves."""
    capacity: BackendCapacity | None
    """The whole model's, if every stage is on a CPU."""
    kv_cache_memory: int | None
    """Otherwise the stage's part of the option, if that was given."""


def split(
    model: ModelFootprint, stages: int, pipelines: int, free: Mapping[str, int]
) -> list[StageAssignment]:
    """Returns nothing if the model does not fit. There must be two stages, and enough cuts."""
    for nodes, budgets in _placements(stages, pipelines, free):
        if ranges := _partition(model, budgets):
            return [StageAssignment(*each) for each in zip(ranges, nodes, budgets, strict=True)]
    return []


class _Partition(NamedTuple):
    """Some stages, which hold the model's first layers. Of two partitions, the lesser is better."""

    excess: int
    """How many layers take their stage past an even share of the weights and `TOLERANCE`."""
    imbalance: int
    """The sum of the squares of the stages' times."""
    stops: tuple[int, ...]
    """Where each stage's layers end. In a tie the first stage, with its embedding, takes fewer."""


def _partition(model: ModelFootprint, budgets: Sequence[int]) -> list[range]:
    """The best consecutive layers for stages with these `budgets`, or nothing if none fit."""
    count = len(model.weights)
    share = sum(model.weights) // len(budgets) + TOLERANCE
    best = {0: _Partition(0, 0, ())}  # by the number of layers that the stages so far hold
    for budget in budgets:
        longer: dict[int, _Partition] = {}
        for start, before in best.items():
            excess = before.excess
            for stop in range(start + 1, count + 1):
                layers = range(start, stop)
                if model.fixed(layers) + _total(model.cache, layers) > budget:
                    break
                excess += _total(model.weights, layers) > share
                if stop < count and stop not in model.cuts:
                    continue
                time = _total(model.work, layers) + model.head_work * (stop == count)
                candidate = _Partition(excess, before.imbalance + time**2, (*before.stops, stop))
                longer[stop] = min(candidate, longer.get(stop, candidate))
        best = longer
    return [range(*ends) for ends in pairwise((0, *best[count].stops))] if count in best else []


def _total(sizes: Sequence[int], layers: range) -> int:
    return sum(sizes[layers.start : layers.stop])


def _placements(
    stages: int, pipelines: int, free: Mapping[str, int]
) -> Iterator[tuple[list[tuple[str, ...]], list[int]]]:
    """Candidates for each stage's nodes and budget. Those that use the most nodes come first."""
    preferences: list[Callable[[int, int], tuple[int, ...]]] = [
        lambda size, taken: (-taken, size),
        lambda size, taken: (size // (taken + 1),),
    ]
    for preference in preferences if free else []:
        taken = Counter[str]()
        for _ in range(stages * pipelines):
            taken[max((preference(size, taken[node]), node) for node, size in free.items())[1]] += 1
        budget = {node: free[node] // count for node, count in taken.items()}
        slots = sorted(taken.elements(), key=budget.__getitem__, reverse=True)
        strided = [slots[index::stages] for index in range(stages)]
        grouped = [slots[start : start + pipelines] for start in range(0, len(slots), pipelines)]
        for first, last, *middle in (strided, grouped):  # the ends also hold the tables
            nodes = [tuple(each) for each in (first, *middle, last)]
            yield nodes, [budget[each[-1]] for each in nodes]
