"""How a decoder's layers embed texts, on any device.

A long text is cut into *chunks*, and all of them go through one layer before any goes through the
next. No token is generated, so nothing reads a layer's keys and values after that. All the layers
therefore share one layer's KV pages, and each priority class has a *lane* of those to itself.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from headway.backends.encoding import Vectors
from headway.backends.interface import ForwardBatch, Indices, Pause
from headway.checkpoints.architecture import ModelConfig
from headway.urgency import PriorityClass

MIN_CHUNK_ROWS = 16


class Chunk(NamedTuple):
    rows: slice
    """Its part of the pass's activations."""
    batch: ForwardBatch


class Chunker:
    def __init__(
        self, config: ModelConfig, batch_tokens: int, max_model_len: int, page_size: int
    ) -> None:
        self._batch_tokens = batch_tokens
        self._page_size = page_size
        self._row_cost = config.values_per_layer
        self._position_cost = 2 * config.num_heads * config.head_dim
        # A batch may be all of sequences of one token, and each takes a page.
        self._lane_pages = max(batch_tokens, -(-max_model_len // page_size))
        self.num_pages = len(PriorityClass) * self._lane_pages

    def cut(self, tokens: Indices, lengths: Indices, lane: PriorityClass) -> list[Chunk]:
        """One chunk, unless it is one sequence longer than a batch."""
        sizes = -(-lengths // self._page_size)
        firsts = (lane - min(PriorityClass)) * self._lane_pages + sizes.cumsum() - sizes
        offsets = np.arange(sizes.max())
        pages = ((firsts[:, None] + offsets) * (offsets < sizes[:, None])).astype(np.int32)

        def chunk(rows: slice, counts: Indices) -> Chunk:
            starts, nothing = np.full_like(counts, rows.start), [None] * len(counts)
            return Chunk(rows, ForwardBatch(tokens[rows], starts, counts, pages, nothing, nothing))

        if len(tokens) <= self._batch_tokens:
            return [chunk(slice(0, len(tokens)), lengths)]
        (length,) = lengths.tolist()
        return [chunk(s, np.array([s.stop - s.start], np.int32)) for s in self._spans(length)]

    def _spans(self, length: int) -> Iterator[slice]:
        """Later rows attend to more, so it takes fewer of them to cost what a full batch does."""
        start, budget = 0, self._batch_tokens * self._row_cost
        while start < length:
            rows = max(budget // (self._row_cost + start * self._position_cost), MIN_CHUNK_ROWS)
            yield slice(start, min(start + rows, length))
            start += rows


@dataclass
class CausalPass:
    chunks: list[Chunk]
    num_layers: int
    run: Callable[[Chunk, range, Pause | None], int]
    """Takes a chunk through layers, and returns the first that has not run."""
    read_out: Callable[[], Vectors]
    done: int = field(default=0, init=False)
    """How many times a chunk has been through a layer."""

    def advance(self, pause: Pause | None) -> bool:
        total = self.num_layers * len(self.chunks)
        stop = min(self.done + self.num_layers, total)
        while self.done < stop:
            layer, index = divmod(self.done, len(self.chunks))
            layers = range(layer, self.num_layers if len(self.chunks) == 1 else layer + 1)
            reached = self.run(self.chunks[index], layers, pause)
            self.done += reached - layer
            if reached < layers.stop:
                break
        return self.done == total

    def results(self) -> Vectors:
        return self.read_out()
