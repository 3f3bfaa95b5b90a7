"""A decoder on the C kernels, and one batch's pass through it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from numpy.typing import NDArray

from headway.backends.cpu._kernels import variants
from headway.backends.cpu.blocks.recurrent import trim_slots
from headway.backends.cpu.draft_head import CpuDraftHead
from headway.backends.cpu.memory import (
    allocate_cache,
    explained_refusals,
    plan_capacity,
    pool_size,
    require_scratch,
)
from headway.backends.cpu.model import CpuModel, describe
from headway.backends.cpu.packing import BF16_AS_INT16, aligned_rows
from headway.backends.cpu.placement import place_threads, placements_for
from headway.backends.cpu.sampler import CpuSampler, output_rows
from headway.backends.interface import (
    Activations,
    BackendOptions,
    ForwardBatch,
    Pause,
    SequenceOutput,
    is_due,
)
from headway.checkpoints import Checkpoint
from headway.device.machine import available_memory
from headway.device.turn import Turn
from headway.models.spec import ModelSpec
from headway.scheduling.tokens.limits import BackendCapacity
from headway.scheduling.tokens.state import RecurrentState

TIMED_ROWS = 1, 32
"""A step that waits for memory and one that does not, by which the threads are chosen."""


class CpuBackend:
    """The `ModelBackend` for a CPU: a decoder or one stage of it, its KV cache and its sampler.

    `variant` defaults to the best instruction set. `turn` is taken while the threads are timed.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: BackendOptions,
        *,
        variant: str | None = None,
        turn: Turn | None = None,
    ) -> None:
        variant = variant or variants()[0]
        placements = placements_for(options.threads)
        spec, weights = checkpoint.spec, checkpoint.weights
        memory = {"weights": weights.nbytes, "available": available_memory()}
        capacity = plan_capacity(spec, options, **memory)
        self.capacity = replace(capacity, has_draft_head=spec.draft_head is not None)
        max_context = min(options.max_model_len, capacity.num_tokens)
        with explained_refusals():
            caches = _allocate_caches(spec, capacity, options.kv_cache_dtype)
            self._slots = [
                cache
                for cache, layer in zip(caches, spec.layers, strict=True)
                if isinstance(layer.state, RecurrentState)
            ]
            self._model = CpuModel(
                spec,
                weights,
                caches,
                variant=variant,
                threads=placements[-1].threads,
                max_rows=capacity.max_step_rows,
                max_context=max_context,
                dtype=BF16_AS_INT16,
            )
            rows = [min(count, capacity.max_step_rows, max_context) for count in TIMED_ROWS]
            threads = place_threads(self._model, placements, turn, nbytes=weights.nbytes, rows=rows)
            self.description = describe(variant, threads, int8=weights.is_int8)
            kernels = self._model.kernels
            self._sampler = CpuSampler(kernels, options, spec.vocab_size) if spec.head else None
            scratch, self._draft_head = kernels.scratch_bytes(), None
            if spec.draft_head:
                self._draft_head = CpuDraftHead(self._model, weights, options, capacity)
                scratch += self._draft_head.kernels.scratch_bytes()
        require_scratch(spec, options, capacity, scratch=scratch, **memory)

    def begin(self, batch: ForwardBatch) -> "CpuPass":
        model = self._model
        hidden = aligned_rows(len(batch.tokens), model.columns)
        layers, draft_head = range(len(model.spec.layers)), self._draft_head
        embedded = None
        if batch.trimmed_slots:
            for slots in self._slots:
                trim_slots(slots, batch.trimmed_slots)
            layers, draft_head = range(0), None
        elif batch.hidden is None:
            model.embed(hidden, batch.tokens)
            embedded = hidden.copy() if draft_head else None
        else:
            hidden[:, : batch.hidden.shape[1]] = batch.hidden
        return CpuPass(
            model, self._sampler, draft_head, replace(batch, hidden=hidden), layers, embedded
        )


def _allocate_caches(spec: ModelSpec, capacity: BackendCapacity, dtype: str) -> list[NDArray[Any]]:
    """Each layer's pages or slots. A layer that shares keys and values gets their layer's pages."""
    caches: list[NDArray[Any]] = []
    for layer in spec.layers:
        size, back = pool_size(layer.mixer.state, capacity), layer.shares_kv
        caches.append(caches[-back] if back else allocate_cache(layer.mixer, size, dtype))
    return caches


@dataclass
class CpuPass:
    model: CpuModel
    sampler: CpuSampler | None  # None in a stage before the last
    draft_head: CpuDraftHead | None
    batch: ForwardBatch  # the layers work on its `hidden` in place
    layers: range  # those still to run
    embedded: Activations | None  # the first layer's input, which saves a draft head a look-up

    def advance(self, pause: Pause | None) -> bool:
        batch, hidden = self.batch, self.activations()
        if self.layers:
            # A draft head reads every row's output, so the last layer can drop none.
            outputs = output_rows(batch) if self.sampler and not self.draft_head else None
            reached = self.model.run(hidden, batch, outputs, self.layers, pause)
            self.layers = range(reached, self.layers.stop)
        if self.layers or (self.draft_head and is_due(pause)):
            return False
        if head := self.draft_head:
            embedded = head.embed(batch.tokens) if self.embedded is None else self.embedded
            head.store(batch, embedded, hidden)
        return True

    def keep(self, sequences: Sequence[int]) -> None:
        self.batch, self.embedded = self.batch.only(sequences), None

    def results(self) -> list[SequenceOutput]:
        assert self.sampler
        hidden = self.activations()
        if self.draft_head:
            hidden = hidden[output_rows(self.batch)]
        return self.sampler.sample(self.batch, hidden)

    def draft(self, results: Sequence[SequenceOutput], pause: Pause | None) -> None:
        assert self.draft_head
        self.draft_head.draft(self.batch, self.activations(), results, pause)

    def activations(self) -> Activations:
        assert self.batch.hidden is not None
        return self.batch.hidden
