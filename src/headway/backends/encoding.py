"""What an encoder's engine asks of a backend: whole sequences in, a vector for each out.

A causal embedder cuts a long text into chunks, and every chunk goes through one layer before any
goes through the next. An encoder generates no token, so nothing reads a layer's keys and values
after that. All layers therefore share one layer's KV pages. Each priority class has its own range
of those pages, so that a paused batch keeps its keys and values.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from headway.backends.interface import ForwardBatch, Indices, Pause
from headway.models.blocks.attention import Attention
from headway.models.spec import ModelSpec
from headway.urgency import PriorityClass

Vectors = NDArray[np.float32]
"""(sequences, dimensions)"""

MIN_CHUNK_ROWS = 16


class EncoderPass(Protocol):
    """One batch on its way through the layers. It owns its activations."""

    def advance(self, pause: Pause | None) -> bool:
        """Runs until the pause is due, and returns whether the batch has ended.

        A text longer than `batch_tokens` may also stop after each full batch's worth of work.
        """

    def results(self) -> Vectors:
        """Called once the batch has ended."""


class EncoderBackend(Protocol):
    """An encoder on a device. One thread at a time may use it."""

    @property
    def batch_tokens(self) -> int:
        """The most tokens in a batch. A longer sequence gets a batch to itself."""

    @property
    def description(self) -> str:
        """The device in a few words."""

    def begin(
        self, tokens: Indices, segments: Indices, lengths: Indices, priority_class: PriorityClass
    ) -> EncoderPass:
        """Takes whole sequences, one after another with no padding.

        This abandons any unfinished pass of the same class, which must not be advanced again.
        """


def positions(tokens: Indices, lengths: Indices, padding_token: int | None) -> NDArray[np.intp]:
    """Each row's index in BERT's table of positions, or with `padding_token` in RoBERTa's."""
    if padding_token is None:
        return np.concatenate([np.arange(length) for length in lengths.tolist()])
    firsts = (lengths.cumsum() - lengths).repeat(lengths)
    counted = tokens != padding_token
    before = counted.cumsum() - counted
    indices: NDArray[np.intp] = padding_token + (before - before[firsts] + 1) * counted
    return indices


def attention_layers(spec: ModelSpec) -> list[Attention]:
    """Each layer's mixer. An encoder with any other kind is refused when it is opened."""
    mixers = [layer.mixer for layer in spec.layers if isinstance(layer.mixer, Attention)]
    assert len(mixers) == len(spec.layers)
    return mixers


class EncoderChunk(NamedTuple):
    rows: slice  # of the pass's activations
    batch: ForwardBatch


class Chunker:
    """Gives an encoder's sequences their KV pages, and cuts a long causal text into chunks."""

    def __init__(
        self, spec: ModelSpec, batch_tokens: int, max_model_len: int, page_size: int
    ) -> None:
        self._batch_tokens = batch_tokens
        self._page_size = page_size
        self._can_cut = spec.is_causal
        self._row_cost = spec.max_layer_values
        self._position_cost = max(2 * x.heads * x.head_dim for x in attention_layers(spec))
        # Every sequence in a batch may have one token, and each takes a page.
        class_pages = max(batch_tokens, -(-max_model_len // page_size))
        self._first_pages = {each: i * class_pages for i, each in enumerate(PriorityClass)}
        self.num_pages = len(PriorityClass) * class_pages

    def cut(
        self, tokens: Indices, lengths: Indices, priority_class: PriorityClass
    ) -> list[EncoderChunk]:
        """One chunk, unless the batch is a single causal sequence longer than `batch_tokens`."""
        sizes = [-(-length // self._page_size) for length in lengths.tolist()]
        pages = np.zeros((len(sizes), max(sizes)), np.int32)
        page = self._first_pages[priority_class]
        for index, size in enumerate(sizes):
            pages[index, :size] = np.arange(page, page + size, dtype=np.int32)
            page += size

        def chunk(rows: slice, counts: Indices) -> EncoderChunk:
            count = len(counts)
            starts = np.array([rows.start] * count, np.int32)
            batch = ForwardBatch(tokens[rows], starts, counts, pages, [()] * count, [None] * count)
            return EncoderChunk(rows, batch)

        if len(tokens) <= self._batch_tokens or not self._can_cut:
            return [chunk(slice(0, len(tokens)), lengths)]
        (length,) = lengths.tolist()
        return [chunk(s, np.array([s.stop - s.start], np.int32)) for s in self._spans(length)]

    def _spans(self, length: int) -> Iterator[slice]:
        """Each costs about as much as a full batch. Later rows attend to more, so chunks shrink."""
        start, budget = 0, self._batch_tokens * self._row_cost
        while start < length:
            rows = max(budget // (self._row_cost + start * self._position_cost), MIN_CHUNK_ROWS)
            yield slice(start, min(start + rows, length))
            start += rows


@dataclass
class ChunkedPass:
    """An `EncoderPass` that takes its chunks through the layers, one layer at a time."""

    chunks: list[EncoderChunk]
    num_layers: int
    run: Callable[[EncoderChunk, range, Pause | None], int]
    """Takes a chunk through layers, and returns the first that has not run."""
    results: Callable[[], Vectors]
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
