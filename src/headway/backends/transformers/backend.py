"""The `Backend` for a model of transformers. A step is one forward pass for its decodes, and one
for each prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from headway.backends.interface import (
    Activations,
    BackendOptions,
    ForwardBatch,
    Pause,
    SequenceResult,
)
from headway.backends.memory import asked_pages, require_memory, useful_pages
from headway.backends.transformers.cache import Feed, Footprint, NoCacheStore
from headway.backends.transformers.model import Model, Paused
from headway.backends.transformers.probe import choose_runner
from headway.backends.transformers.runner import Runner
from headway.backends.transformers.sampler import TransformersSampler
from headway.checkpoints.transformers import TransformersCheckpoint
from headway.checkpoints.transformers_config import Extent
from headway.device.machine import available_memory, usable_cores
from headway.exceptions import OutOfMemoryError
from headway.scheduling.tokens.limits import BackendCapacity

SMALLEST_PAGE = 16
WORKING_MEMORY = 512 << 20
DEFAULT_SHARES = {"cpu": 0.25, "cuda": 0.6}
"""Of the memory left after the weights. A pass also copies one layer's keys and values."""


def free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return available_memory()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def fit_weights(
    checkpoint: TransformersCheckpoint, device: torch.device, free: int
) -> tuple[torch.dtype, int]:
    """Their type, and the bytes that they leave for the cache.

    Most CPUs are far slower in 16 bits, so they get float32 unless that takes half of the memory.
    """
    widens = device.type == "cpu" and checkpoint.num_parameters * 4 < free / 2
    dtype = torch.float32 if widens else checkpoint.dtype
    needed = checkpoint.num_parameters * dtype.itemsize + WORKING_MEMORY
    require_memory(needed, free, f"or choose a model that fits on {device}")
    return dtype, free - needed


def plan_pages(
    footprint: Footprint, options: BackendOptions, device: torch.device, left: int
) -> tuple[int, int]:
    """The number of pages, and the tokens in each.

    Any page may be a sequence's only one, so each is charged for a state. A page's keys and values
    take about as much as that, which wastes at most half.
    """
    size = footprint.per_sequence // footprint.per_token if footprint.per_token else 2**30
    size = min(max(size, SMALLEST_PAGE), options.max_model_len)
    page = size * footprint.per_token + footprint.per_sequence
    if left < page:
        raise OutOfMemoryError(
            "the model leaves no memory for the KV cache; free some, or choose a smaller model"
        )
    if options.kv_cache_memory is not None:
        return asked_pages(options.kv_cache_memory, page, left), size
    pages = max(1, int(left * DEFAULT_SHARES[device.type]) // page)
    return min(pages, useful_pages(options, size)), size


MAX_STEP_ROWS = 256
"""Scoring makes logits for all of a step's rows at once."""


class TransformersBackend:
    """Loads a checkpoint onto `device`: "cpu", "cuda" or "cuda:N"."""

    def __init__(
        self, checkpoint: TransformersCheckpoint, options: BackendOptions, device: str
    ) -> None:
        place, name = _open_device(device)
        dtype, left = fit_weights(checkpoint, place, free_memory(place))
        self.description = f"{name}, transformers, {str(dtype).removeprefix('torch.')}"
        try:
            module = checkpoint.build(dtype)
            with checkpoint.explaining("run the model"), torch.no_grad():
                self._model = Model(_own_copy(module, place), checkpoint.config.vocab_size)
                self._runner = choose_runner(self._model, options.num_tokens)
            pages, page_size = plan_pages(self._runner.store.footprint, options, place, left)
            with checkpoint.explaining("make room for the KV cache"):
                self._runner.allocate(pages, page_size)
        except (MemoryError, torch.OutOfMemoryError):
            raise _out_of_memory() from None
        self._readout = TransformersSampler(options, checkpoint.config.vocab_size, place)
        self.capacity = BackendCapacity(
            pages,
            page_size,
            max_step_rows=max(MAX_STEP_ROWS, options.max_num_seqs),
            can_pause=False,  # a pass that gives way starts again
            can_truncate=not self._runner.store.has_states,
            can_share_prefixes=not self._runner.store.has_states,
            can_piggyback=False,
        )
        self.lacks = list(_lacks(self._runner, checkpoint.config))
        """What a built-in model can do and this one cannot, for the notice."""

    def begin(self, batch: ForwardBatch) -> "_Pass":
        chunks = np.split(batch.tokens, np.cumsum(batch.counts)[:-1])
        wishes = zip(chunks, batch.draws, batch.scorings, strict=True)
        wanted = [len(rows) if scoring else int(bool(draw)) for rows, draw, scoring in wishes]
        feeds = list(map(Feed, chunks, batch.starts.tolist(), batch.pages, wanted))
        return _Pass(self._model, self._runner, self._readout, batch, feeds)


@dataclass
class _Pass:
    """At a pause it keeps the forward passes that have ended, and gives up the one under way."""

    model: Model
    runner: Runner
    readout: TransformersSampler
    batch: ForwardBatch
    feeds: list[Feed]
    found: dict[Feed, SequenceResult] = field(default_factory=dict)

    def advance(self, pause: Pause | None) -> bool:
        self.model.pause = pause
        wishes = zip(self.batch.draws, self.batch.scorings, strict=True)
        asked = dict(zip(self.feeds, wishes, strict=True))
        try:
            with torch.no_grad():
                for group in self.runner.groups(f for f in self.feeds if f not in self.found):
                    for feed, logits in zip(group, self.runner.run(group), strict=True):
                        self.found[feed] = self.readout.read(logits, *asked[feed])
        except Paused:
            return False
        except (MemoryError, torch.OutOfMemoryError):
            raise _out_of_memory() from None
        return True

    def keep(self, sequences: Sequence[int]) -> None:
        self.batch = self.batch.only(sequences)
        self.feeds = [self.feeds[index] for index in sequences]

    def results(self) -> list[SequenceResult]:
        self.runner.commit(self.feeds)
        return [self.found[feed] for feed in self.feeds]

    def activations(self) -> Activations:
        raise AssertionError("the model is never split")


def _lacks(runner: Runner, extent: Extent) -> Iterator[str]:
    if isinstance(runner.store, NoCacheStore):
        yield "a KV cache"
    if runner.store.has_states:
        yield "the prefix cache"
    if not runner.batches:
        yield "batched decodes"
    if not runner.chunks:
        yield "fast prefill of long prompts"
    if extent.is_shortened:
        yield f"its RoPE scaling past {extent.max_len:,} tokens"
    yield from ("steps that mix priority classes", "batch invariance", "int8", "stages")


def _own_copy(module: torch.nn.Module, place: torch.device) -> torch.nn.Module:
    """transformers leaves weights mapped from their files, where an overwrite would change them."""
    if place.type == "cpu":
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.data = tensor.data.clone()
    return module.to(place)


def _open_device(device: str) -> tuple[torch.device, str]:
    if device == "cpu":
        cores = min(torch.get_num_threads(), usable_cores())
        torch.set_num_threads(cores)
        return torch.device("cpu"), f"{cores} {'core' if cores == 1 else 'cores'}"
    from headway.backends.torch.device import open_device  # needs Triton, which a CPU does not

    gpu = open_device(device)
    return gpu.place, gpu.name


def _out_of_memory() -> OutOfMemoryError:
    return OutOfMemoryError(
        "the device ran out of memory; lower kv_cache_memory, max_model_len or max_num_seqs, or "
        "choose a smaller model"
    )
