"""An embedder on the decoder's kernels."""

from functools import partial

import numpy as np

from headway.backends.cpu import _kernels
from headway.backends.cpu.backend import describe
from headway.backends.cpu.decoder import load_decoder, reserve_cache
from headway.backends.cpu.encoder import count_batch_tokens
from headway.backends.cpu.memory import PAGE_SIZE, explained_refusals, require_room_for_encoder
from headway.backends.cpu.packing import DecoderPacker
from headway.backends.cpu.pooling import read_out
from headway.backends.cpu.sampler import Floats
from headway.backends.encoding import ChunkedPass, Chunker, EncoderChunk, Vectors
from headway.backends.interface import Indices, Pause
from headway.checkpoints.encoder.architecture import Head
from headway.checkpoints.encoder.causal import Causal
from headway.checkpoints.int8 import Int8Weights
from headway.device.machine import usable_cores
from headway.urgency import PriorityClass


class CpuCausalEncoder:
    """`variant` and `threads` default to the best instruction set and every usable core."""

    def __init__(
        self,
        body: Causal,
        head: Head,
        max_model_len: int,
        *,
        int8: bool = False,
        variant: str | None = None,
        threads: int | None = None,
    ) -> None:
        variant = variant or _kernels.variants()[0]
        threads = threads or usable_cores()
        self._config = config = body.config
        self._head = head
        self.batch_tokens = count_batch_tokens(config.values_per_layer, threads)
        self.description = describe(variant, threads, int8=int8)
        self._chunker = Chunker(config, self.batch_tokens, max_model_len, PAGE_SIZE)
        weights = Int8Weights(body.weights) if int8 else body.weights
        require_room_for_encoder(weights.nbytes)
        with explained_refusals():
            packer = DecoderPacker(config)
            self._width = packer.width
            self._embedding = packer.matrix(packer.width, weights.embedding())
            self._final_norm = weights.final_norm()
            (cache,) = reserve_cache(config, 1, self._chunker.num_pages)
            self._decoder = load_decoder(
                config,
                weights,
                packer,
                [cache] * len(config.layers),
                head=None,
                variant=variant,
                threads=threads,
                max_rows=self.batch_tokens,
                max_context=max_model_len,
            )

    def begin(
        self, tokens: Indices, segments: Indices, lengths: Indices, lane: PriorityClass
    ) -> ChunkedPass:
        hidden = np.empty((len(tokens), self._width), np.float32)
        return ChunkedPass(
            self._chunker.cut(tokens, lengths, lane),
            len(self._config.layers),
            partial(self._run, hidden),
            partial(self._read_out, hidden, lengths),
        )

    def _run(self, hidden: Floats, chunk: EncoderChunk, layers: range, pause: Pause | None) -> int:
        rows, batch = chunk
        if layers.start == 0:  # only now, since a long text's lookups would outlast many layers
            hidden[rows] = self._embedding.rows(batch.tokens) * self._config.embedding_scale
        return self._decoder.run(
            hidden[rows],
            batch.starts,
            batch.counts,
            batch.counts,
            batch.pages,
            layers.start,
            layers.stop,
            pause.word if pause else None,
            pause.below if pause else 0,
        )

    def _read_out(self, hidden: Floats, lengths: Indices) -> Vectors:
        if self._head.poolings == ("lasttoken",):
            hidden, lengths = hidden[lengths.cumsum() - 1], np.ones_like(lengths)
        rows = hidden[:, : self._config.hidden_size]
        spreads = np.sqrt(np.square(rows).mean(axis=1, keepdims=True) + self._config.norm_eps)
        return read_out(self._head, rows / spreads * self._final_norm, lengths.tolist())
