"""An embedder or a reranker on the C kernels, whether it is BERT or a causal language model."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from headway.backends.cpu._kernels import encoder_dtype, variants
from headway.backends.cpu.blocks.attention import allocate_pages
from headway.backends.cpu.memory import (
    PAGE_SIZE,
    WORKING_MEMORY,
    explained_refusals,
)
from headway.backends.cpu.model import CpuModel, describe
from headway.backends.cpu.placement import place_threads, placements_for
from headway.backends.encoding import (
    ChunkedPass,
    Chunker,
    EncoderChunk,
    Vectors,
    attention_layers,
    positions,
)
from headway.backends.interface import Activations, Indices, Pause, require_memory
from headway.checkpoints import EncoderCheckpoint
from headway.checkpoints.encoder.head import Normalize, Pooling, PoolingHead, Projection
from headway.checkpoints.quantised import INT8_BYTES, Vector
from headway.device.machine import available_memory
from headway.device.turn import Turn
from headway.models.blocks.basic import RMSNorm
from headway.urgency import PriorityClass

PRODUCTS_PER_CORE = 500_000_000
"""The multiplications in one layer of a full batch: about 10 ms of a core with AVX2. More urgent
work waits for at most one layer."""
MIN_BATCH_TOKENS = 64
"""With fewer, a batch would spend its time fetching the weights."""
MAX_BATCH_TOKENS = 2048
TIMED_ROWS = 16, 256
"""A query and a passage, by which the threads are chosen."""


class CpuEncoder:
    """The `EncoderBackend` for a CPU.

    `variant` and `threads` default to the best instruction set and the number that proves fastest.
    `turn` is taken while they are timed.
    """

    def __init__(
        self,
        checkpoint: EncoderCheckpoint,
        max_model_len: int,
        *,
        int8: bool = False,
        variant: str | None = None,
        threads: int | None = None,
        turn: Turn | None = None,
    ) -> None:
        variant = variant or variants()[0]
        placements = placements_for(threads)
        threads = placements[-1].threads
        spec, weights, self._head = checkpoint.spec, checkpoint.weights, checkpoint.head
        tokens = PRODUCTS_PER_CORE * threads // spec.max_layer_values
        self.batch_tokens = min(max(tokens, MIN_BATCH_TOKENS), MAX_BATCH_TOKENS)
        self._chunker = Chunker(spec, self.batch_tokens, max_model_len, PAGE_SIZE)
        self._first_row_only = self._head.poolings == ("cls",) and not spec.is_causal

        if spec.is_causal:
            weights = weights.as_int8() if int8 else weights
            dtype, nbytes, max_rows = None, weights.nbytes, self.batch_tokens
        else:  # BERT's matrices take 16 bits whatever their stored type: it barely moves a vector
            dtype = "int8" if int8 else encoder_dtype(variant)
            values = sum(layer.matrix_values(spec.hidden_size) for layer in spec.layers)
            nbytes = int(values * (INT8_BYTES if int8 else 2)) + weights.embedding_nbytes
            max_rows = max(self.batch_tokens, max_model_len)
        advice = "use int8, or choose a smaller one"
        require_memory(nbytes + WORKING_MEMORY, available_memory(), advice)
        with explained_refusals():
            # No layer's keys and values outlive it, so layers of one shape share their pages.
            mixers = attention_layers(spec)
            shapes = {(mixer.kv_heads, mixer.head_dim): mixer for mixer in mixers}
            # Integers would change the last bits of stored vectors.
            pages = self._chunker.num_pages
            caches = {key: allocate_pages(m, pages, np.float16) for key, m in shapes.items()}
            self._model = CpuModel(
                spec,
                weights,
                [caches[mixer.kv_heads, mixer.head_dim] for mixer in mixers],
                variant=variant,
                threads=threads,
                max_rows=max_rows,
                max_context=max_model_len,
                dtype=dtype,
            )
            self._final_norm = weights.final_norm() if spec.final_norm else {}
            rows = [min(count, self.batch_tokens, max_model_len) for count in TIMED_ROWS]
            threads = place_threads(self._model, placements, turn, nbytes=nbytes, rows=rows)
        self.description = describe(variant, threads, int8=int8)

    def begin(
        self, tokens: Indices, segments: Indices, lengths: Indices, priority_class: PriorityClass
    ) -> ChunkedPass:
        hidden = np.empty((len(tokens), self._model.width), np.float32)
        return ChunkedPass(
            self._chunker.cut(tokens, lengths, priority_class),
            len(self._model.spec.layers),
            partial(self._run, hidden, segments),
            partial(self._read_out, hidden, lengths),
        )

    def _run(
        self,
        hidden: Activations,
        segments: Indices,
        chunk: EncoderChunk,
        layers: range,
        pause: Pause | None,
    ) -> int:
        rows, batch = chunk
        # Embedded only now, since looking up all of a long text would outlast many layers.
        if layers.start == 0 and (embedding := self._model.spec.embedding):
            ids = None
            if embedding.positions:
                ids = positions(batch.tokens, batch.counts, embedding.padding_token)
            self._model.embed(hidden[rows], batch.tokens, segments[rows], ids)
        counts = batch.counts
        outputs = counts.cumsum(dtype=np.int32) - counts if self._first_row_only else None
        return self._model.run(hidden[rows], batch, outputs, layers, pause)

    def _read_out(self, hidden: Activations, lengths: Indices) -> Vectors:
        spec = self._model.spec
        if self._first_row_only:
            lengths = np.ones_like(lengths)
        elif self._head.poolings == ("lasttoken",):
            hidden, lengths = hidden[lengths.cumsum() - 1], np.ones_like(lengths)
        rows = hidden[:, : spec.hidden_size]
        if norm := spec.final_norm:
            assert isinstance(norm, RMSNorm)
            rms = np.sqrt(np.square(rows).mean(axis=1, keepdims=True) + norm.eps)
            rows = rows / rms * self._final_norm["weight"]
        return read_out(self._head, rows, lengths.tolist())


def read_out(head: PoolingHead, hidden: Activations, counts: Sequence[int]) -> Vectors:
    """Pools each sequence's `counts` rows of `hidden` into a vector, and applies the head.

    It takes one sequence at a time and avoids BLAS, whose sums vary with the batch.
    """
    vectors = np.empty((len(counts), head.dimensions), np.float32)
    start = 0
    for index, count in enumerate(counts):
        rows = hidden[start : start + count]
        vector = np.concatenate([_POOLINGS[pooling](rows) for pooling in head.poolings])
        for step in head.steps:
            vector = _apply(step, vector)
        vectors[index] = vector
        start += count
    return vectors


def _apply(step: Projection | Normalize, vector: Vector) -> Vector:
    if isinstance(step, Normalize):
        return vector / max(float(np.square(vector).sum()) ** 0.5, 1e-12)
    out: Vector = np.einsum("oi,i->o", step.weight, vector) + step.bias
    return np.tanh(out) if step.tanh else out


def _weighted_mean(rows: Activations) -> Vector:
    weights = np.arange(1, len(rows) + 1, dtype=np.float32)
    mean: Vector = np.einsum("r,rc->c", weights / weights.sum(), rows)
    return mean


_POOLINGS: dict[Pooling, Callable[[Activations], Vector]] = {
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.max(axis=0),
    "mean": lambda rows: rows.sum(axis=0) / len(rows),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(axis=0) / len(rows) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda rows: rows[-1],
}
