"""A decoder on the C kernels, and one batch's pass through it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headway.backends.cpu._kernels import variants
from headway.backends.cpu.blocks.recurrent import trim_slots
from headway.backends.cpu.memory import (
    allocate_cache,
    explained_refusals,
    plan_capacity,
    pool_size,
    require_scratch,
)
from headway.backends.cpu.model import CpuModel, describe
from headway.backends.cpu.sampler import CpuSampler, output_rows
from headway.backends.interface import (
    Activations,
    BackendOptions,
    ForwardBatch,
    Pause,
    SequenceOutput,
)
from headway.checkpoints import Checkpoint
from headway.device.machine import available_memory, usable_cores
from headway.models.spec import ModelSpec
from headway.scheduling.tokens.limits import BackendCapacity
from headway.scheduling.tokens.state import RecurrentState


class CpuBackend:
    """The `ModelBackend` for a CPU: a decoder or one stage of it, its KV cache and its sampler.

    `variant` and `threads` default to the best instruction set and every usable core.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: BackendOptions,
        *,
        variant: str | None = None,
        threads: int | None = None,
    ) -> None:
        variant = variant or variants()[0]
        threads = threads or usable_cores()
        spec, weights = checkpoint.spec, checkpoint.weights
        self.description = describe(variant, threads, int8=weights.is_int8)
        memory = {"weights": weights.nbytes, "available": available_memory()}
        self.capacity = capacity = plan_capacity(spec, options, **memory)
        with explained_refusals():
            caches = _allocate_caches(spec, capacity)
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
                threads=threads,
                max_rows=capacity.max_step_rows,
                max_context=min(options.max_model_len, capacity.num_tokens),
            )
            kernels = self._model.kernels
            self._sampler = CpuSampler(kernels, options, spec.vocab_size) if spec.head else None
        require_scratch(spec, capacity, scratch=kernels.scratch_bytes(), **memory)

    def begin(self, batch: ForwardBatch) -> "CpuPass":
        model = self._model
        hidden = np.zeros((len(batch.tokens), model.columns), np.float32)
        layers = range(len(model.spec.layers))
        if batch.trimmed_slots:
            for slots in self._slots:
                trim_slots(slots, batch.trimmed_slots)
            layers = range(0)
        elif batch.hidden is None:
            model.embed(hidden, batch.tokens)
        else:
            hidden[:, : batch.hidden.shape[1]] = batch.hidden
        return CpuPass(model, self._sampler, replace(batch, hidden=hidden), layers)


def _allocate_caches(spec: ModelSpec, capacity: BackendCapacity) -> list[NDArray[Any]]:
    """Each layer's pages or slots. A layer that shares keys and values gets their layer's pages."""
    caches: list[NDArray[Any]] = []
    for layer in spec.layers:
        size, back = pool_size(layer.mixer.state, capacity), layer.shares_kv
        caches.append(caches[-back] if back else allocate_cache(layer.mixer, size))
    return caches


@dataclass
class CpuPass:
    model: CpuModel
    sampler: CpuSampler | None  # None in a stage before the last
    batch: ForwardBatch  # the layers work on its `hidden` in place
    layers: range  # those still to run

    def advance(self, pause: Pause | None) -> bool:
        if not self.layers:
            return True
        outputs = output_rows(self.batch) if self.sampler else None
        reached = self.model.run(self.activations(), self.batch, outputs, self.layers, pause)
        self.layers = range(reached, self.layers.stop)
        return not self.layers

    def keep(self, sequences: Sequence[int]) -> None:
        self.batch = self.batch.only(sequences)

    def results(self) -> list[SequenceOutput]:
        assert self.sampler
        return self.sampler.sample(self.batch, self.activations())

    def activations(self) -> Activations:
        assert self.batch.hidden is not None
        return self.batch.hidden
