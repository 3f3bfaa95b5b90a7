"""What an encoder's engine asks of a backend: whole sequences in, a vector for each out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from headway.backends.interface import ForwardBatch, Indices, Pause
from headway.checkpoints.architecture import ModelConfig
from headway.urgency import PriorityClass

Vectors = NDArray[np.float32]
"""(sequences, dimensions)"""


class EncoderPass(Protocol):
    """One batch on its way through the layers. It owns its activations."""

    def advance(self, pause: Pause | None) -> bool:
        """Runs on until the pause is due, and returns whether the batch has ended.

        A batch that is worth several full ones also stops after each one's worth.
        """

    def results(self) -> Vectors:
        """Once the batch has ended."""


class EncoderBackend(Protocol):
    """An encoder on a device. One thread at a time may use it."""

    @property
    def batch_tokens(self) -> int:
        """The most in a batch, unless it is one longer sequence."""

    @property
    def description(self) -> str:
        """The device in a few words."""

    def begin(
        self, tokens: Indices, segments: Indices, lengths: Indices, lane: PriorityClass
    ) -> EncoderPass:
        """Takes whole sequences, one after another with no padding.

        An unfinished pass of the same `lane` may not be advanced again.
        """


def positions(tokens: Indices, lengths: Indices, padding_token: int | None) -> NDArray[np.intp]:
    """Each row's place in BERT's table of positions, or with `padding_token` in RoBERTa's."""
    counted = np.ones(len(tokens), bool) if padding_token is None else tokens != padding_token
    before = counted.cumsum() - counted
    places: NDArray[np.intp] = before - before[lengths.cumsum() - lengths].repeat(lengths)
    return places if padding_token is None else padding_token + (places + 1) * counted


MIN_CHUNK_ROWS = 16


class EncoderChunk(NamedTuple):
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

    def cut(self, tokens: Indices, lengths: Indices, lane: PriorityClass) -> list[EncoderChunk]:
        """One chunk, unless it is one sequence longer than a batch."""
        sizes = -(-lengths // self._page_size)
        firsts = (lane - min(PriorityClass)) * self._lane_pages + sizes.cumsum() - sizes
        offsets = np.arange(sizes.max())
        pages = ((firsts[:, None] + offsets) * (offsets < sizes[:, None])).astype(np.int32)

        def chunk(rows: slice, counts: Indices) -> EncoderChunk:
            starts, nothing = np.full_like(counts, rows.start), [None] * len(counts)
            return EncoderChunk(
                rows, ForwardBatch(tokens[rows], starts, counts, pages, nothing, nothing)
            )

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
class ChunkedPass:
    chunks: list[EncoderChunk]
    num_layers: int
    run: Callable[[EncoderChunk, range, Pause | None], int]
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
