"""A model loaded for the C kernels, and one batch's pass through it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from headway.backends.cpu import _kernels
from headway.backends.cpu.decoder import load_decoder, reserve_cache
from headway.backends.cpu.memory import PAGE_SIZE, count_pages, explained_refusals
from headway.backends.cpu.packing import DecoderPacker
from headway.backends.cpu.sampler import CpuSampler, rows_to_read
from headway.backends.interface import (
    Activations,
    BackendOptions,
    ForwardBatch,
    Pause,
    SequenceResult,
)
from headway.checkpoints import Checkpoint
from headway.checkpoints.int8 import Int8Weights
from headway.device.machine import available_memory, usable_cores
from headway.scheduling.tokens.limits import BackendCapacity

MAX_STEP_ROWS = 512
"""Past this a step is no more efficient, only longer."""


def describe(variant: str, threads: int, *, int8: bool) -> str:
    return f"{threads} {'core' if threads == 1 else 'cores'}, {variant}" + ", int8" * int8


class CpuBackend:
    """`variant` and `threads` default to the best instruction set and every usable core."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: BackendOptions,
        *,
        variant: str | None = None,
        threads: int | None = None,
    ) -> None:
        variant = variant or _kernels.variants()[0]
        threads = threads or usable_cores()
        self._config = config = checkpoint.config
        pages = count_pages(
            config,
            options,
            weights=checkpoint.weights.nbytes,
            available=available_memory(),
        )
        rows = max(MAX_STEP_ROWS, options.max_num_seqs)
        self.capacity = BackendCapacity(pages, PAGE_SIZE, max_step_rows=rows, can_pause=True)
        int8 = isinstance(checkpoint.weights, Int8Weights)
        self.description = describe(variant, threads, int8=int8)
        with explained_refusals():
            self._load(checkpoint, options, variant, threads)

    def _load(
        self, checkpoint: Checkpoint, options: BackendOptions, variant: str, threads: int
    ) -> None:
        config, weights = checkpoint.config, checkpoint.weights
        self._packer = packer = DecoderPacker(config)
        head = None
        if weights.has_head and (table := weights.head()) is not None:
            head, table = packer.matrix(packer.width, table), None
        if weights.has_embedding:
            self._embedding = packer.matrix(packer.width, weights.embedding())
            if weights.has_head and head is None:
                head = self._embedding

        self._decoder = load_decoder(
            config,
            weights,
            packer,
            list(reserve_cache(config, len(config.layers), self.capacity.num_pages)),
            head,
            variant=variant,
            threads=threads,
            max_rows=self.capacity.max_step_rows,
            max_context=min(options.max_model_len, self.capacity.num_tokens),
        )
        self._readout = None
        if head is not None:
            width = head.data.shape[1] * _kernels.PANEL
            self._readout = CpuSampler(
                self._decoder, options, vocab_size=config.vocab_size, width=width
            )

    def begin(self, batch: ForwardBatch) -> "CpuPass":
        if batch.hidden is None:
            hidden = self._embedding.rows(batch.tokens)
            if self._config.embedding_scale != 1:
                hidden *= self._config.embedding_scale
        else:
            hidden = np.zeros((len(batch.tokens), self._packer.width), np.float32)
            hidden[:, : batch.hidden.shape[1]] = batch.hidden
        batch = replace(batch, hidden=hidden)
        return CpuPass(self._decoder, self._readout, batch, range(len(self._config.layers)))


@dataclass
class CpuPass:
    decoder: _kernels.Decoder
    readout: CpuSampler | None
    batch: ForwardBatch  # the layers work on its activations in place
    layers: range  # those still to run

    def advance(self, pause: Pause | None) -> bool:
        batch = self.batch
        reached = self.decoder.run(
            self.activations(),
            batch.starts,
            batch.counts,
            rows_to_read(batch),
            batch.pages,
            self.layers.start,
            self.layers.stop,
            pause.word if pause else None,
            pause.below if pause else 0,
        )
        self.layers = range(reached, self.layers.stop)
        return not self.layers

    def keep(self, sequences: Sequence[int]) -> None:
        self.batch = self.batch.only(sequences)

    def results(self) -> list[SequenceResult]:
        assert self.readout
        return self.readout.read(self.batch, self.activations())

    def activations(self) -> Activations:
        assert self.batch.hidden is not None
        return self.batch.hidden
