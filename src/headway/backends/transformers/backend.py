"""The `ModelBackend` for a model of transformers.

A step is one forward pass for its decodes, and one for each prompt.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from headway.backends.interface import (
    Activations,
    BackendOptions,
    ForwardBatch,
    Pause,
    SampleRequest,
    Scoring,
    SequenceOutput,
    asked_pages,
    require_memory,
    useful_pages,
)
from headway.backends.logits import Candidates, adjust
from headway.backends.sampling import Sampling, TokenLogprobs, uniform
from headway.backends.transformers.cache import CacheFootprint, NoCache, SequenceInput
from headway.backends.transformers.model import ForwardInterrupted, TransformersModel
from headway.backends.transformers.probe import choose_runner
from headway.backends.transformers.runner import ModelRunner
from headway.checkpoints.transformers import TransformersCheckpoint
from headway.device.machine import available_memory, usable_cores
from headway.exceptions import OutOfMemoryError
from headway.scheduling.tokens.limits import BackendCapacity

MAX_STEP_ROWS = 256
"""Scoring makes logits for all of a step's rows at once."""

MIN_PAGE_SIZE = 16
WORKING_MEMORY = 512 << 20
DEFAULT_CACHE_SHARES = {"cpu": 0.25, "cuda": 0.6}
"""Of the memory left after the weights. A pass also copies one layer's keys and values."""

SCORED_AT_ONCE = 32
_MIN_WEIGHT = 1e-30


class TransformersBackend:
    """Loads a checkpoint onto `device`: "cpu", "cuda" or "cuda:N"."""

    def __init__(
        self, checkpoint: TransformersCheckpoint, options: BackendOptions, device: str
    ) -> None:
        target, name, free = _open_device(device, options.threads)
        dtype, left = fit_weights(checkpoint, target, free)
        self.description = f"{name}, transformers, {str(dtype).removeprefix('torch.')}"
        with _explaining_out_of_memory():
            module = checkpoint.build(dtype)
            with checkpoint.explaining("run the model"), torch.no_grad():
                self._model = TransformersModel(_own_copy(module, target), checkpoint.vocab_size)
                self._runner = choose_runner(self._model, options.num_tokens)
            pages, page_size = plan_pages(self._runner.cache.footprint, options, target, left)
            with checkpoint.explaining("make room for the KV cache"):
                self._runner.allocate(pages, page_size)
        self._sampler = TransformersSampler(options, checkpoint.vocab_size, target)
        # One pool serves every layer: sliding layers keep all of their pages.
        self.capacity = BackendCapacity(
            pages,
            page_size,
            max_step_rows=max(MAX_STEP_ROWS, options.max_num_seqs),
            can_pause=False,  # an interrupted pass starts again
            can_truncate=not self._runner.cache.has_states,
            can_share_prefixes=not self._runner.cache.has_states,
            can_piggyback=False,
            max_step_samples=0,  # no drafts: a recurrent state cannot go back to an accepted one
        )
        self.lacks = list(_lacks(self._runner, checkpoint))
        """What a built-in model can do and this one cannot, for the notice."""

    def begin(self, batch: ForwardBatch) -> "_TransformersPass":
        chunks, inputs = np.split(batch.tokens, np.cumsum(batch.counts)[:-1]), []
        for tokens, start, pages, samples, scoring in zip(
            chunks, batch.starts.tolist(), batch.pages, batch.samples, batch.scorings, strict=True
        ):
            seq = SequenceInput(tokens, start, pages, len(tokens) if scoring else len(samples))
            inputs.append((seq, partial(self._sampler.read, requests=samples, scoring=scoring)))
        return _TransformersPass(self._runner, dict(inputs))


@dataclass
class _TransformersPass:
    """A pause keeps the results of the forward passes that ended, and abandons the current one."""

    runner: ModelRunner
    inputs: dict[SequenceInput, Callable[[Tensor], SequenceOutput]]
    """Each sequence in order, with the function that samples and scores from its logits."""
    finished: dict[SequenceInput, SequenceOutput] = field(default_factory=dict)

    def advance(self, pause: Pause | None) -> bool:
        self.runner.cache.model.pause = pause
        try:
            with _explaining_out_of_memory(), torch.no_grad():
                for group in self.runner.groups(x for x in self.inputs if x not in self.finished):
                    for seq, logits in zip(group, self.runner.run(group), strict=True):
                        self.finished[seq] = self.inputs[seq](logits)
        except ForwardInterrupted:
            return False
        return True

    def keep(self, sequences: Sequence[int]) -> None:
        inputs = list(self.inputs.items())
        self.inputs = dict(inputs[index] for index in sequences)

    def results(self) -> list[SequenceOutput]:
        self.runner.commit(self.inputs)
        return [self.finished[seq] for seq in self.inputs]

    def activations(self) -> Activations:
        raise AssertionError("the model is never split")


class TransformersSampler:
    def __init__(self, options: BackendOptions, vocab_size: int, device: torch.device) -> None:
        self._candidates = Candidates(options, vocab_size, device)

    def read(
        self, logits: Tensor, requests: Sequence[SampleRequest], scoring: Scoring | None
    ) -> SequenceOutput:
        """`logits` cover all of the rows of a scored sequence, and otherwise only the last."""
        output = SequenceOutput()
        if (requests or scoring) and not logits.amax(dim=1).isfinite().all():
            return SequenceOutput(finite=False)
        if scoring:
            output.scores = self._logprobs(logits, scoring.targets, scoring.logprobs)
        if requests:
            (request,) = requests  # the backend's capacity allows no drafts
            output.tokens = [self._sample(logits[-1:], request)]
            if request.logprobs is not None:
                output.logprobs = self._logprobs(logits[-1:], output.tokens, request.logprobs)
        return output

    def _sample(self, logits: Tensor, request: SampleRequest) -> int:
        # A model's minus infinity must still rank above the tokens that a grammar forbids.
        logits = logits.clamp(min=torch.finfo(logits.dtype).min / 4)
        row = adjust(logits, [request])[0].where(self._candidates.mask != 0, -math.inf)
        if not request.sampling.temperature:
            return int(row.argmax())
        weights = ((row.double() - row.max()) / request.sampling.temperature).exp()
        sums = weights.where(weights >= _threshold(weights, request.sampling), 0).cumsum(0)
        target = sums[-1] * uniform(request.sampling.seed, len(request.history))
        return int(torch.searchsorted(sums, target, right=True))

    def _logprobs(self, logits: Tensor, tokens: Sequence[int], top: int) -> list[TokenLogprobs]:
        entries = []
        for start in range(0, len(tokens), SCORED_AT_ONCE):
            some = tokens[start : start + SCORED_AT_ONCE]
            rows = logits[start : start + len(some)]
            entries += self._candidates.logprobs(rows, some, [top] * len(some))
        return entries


def _threshold(weights: Tensor, sampling: Sampling) -> float:
    """The least weight that the filters keep, where the likeliest token's is 1."""
    threshold = max(sampling.min_p, _MIN_WEIGHT)
    if 0 < sampling.top_k < len(weights):
        threshold = max(threshold, float(weights.topk(sampling.top_k).values[-1]))
    if sampling.top_p < 1:
        kept = weights[weights >= threshold].sort(descending=True).values
        sums = kept.cumsum(0)
        threshold = float(kept[torch.searchsorted(sums, sums[-1] * sampling.top_p)])
    return threshold


def fit_weights(
    checkpoint: TransformersCheckpoint, device: torch.device, free: int
) -> tuple[torch.dtype, int]:
    """Returns the weights' type, and the bytes that they leave for the cache.

    Most CPUs are far slower in 16 bits, so they get float32 unless that takes half of the memory.
    """
    widens = device.type == "cpu" and checkpoint.num_parameters * 4 < free / 2
    dtype = torch.float32 if widens else checkpoint.dtype
    needed = checkpoint.num_parameters * dtype.itemsize + WORKING_MEMORY
    require_memory(needed, free, f"or choose a model that fits on {device}")
    return dtype, free - needed


def plan_pages(
    footprint: CacheFootprint, options: BackendOptions, device: torch.device, left: int
) -> tuple[int, int]:
    """The number of pages, and the tokens in each.

    Any page may be a sequence's only one, so each is charged for a whole state. A page is sized so
    that its keys and values take about as much as a state, which wastes at most half.
    """
    size = footprint.per_sequence // footprint.per_token if footprint.per_token else 2**30
    size = min(max(size, MIN_PAGE_SIZE), options.max_model_len)
    page = size * footprint.per_token + footprint.per_sequence
    if left < page:
        raise OutOfMemoryError(
            "the model leaves no memory for the KV cache; free some, or choose a smaller model"
        )
    if options.kv_cache_memory is not None:
        return asked_pages(options.kv_cache_memory, page, left), size
    pages = max(1, int(left * DEFAULT_CACHE_SHARES[device.type]) // page)
    return min(pages, useful_pages(options, size)), size


def _lacks(runner: ModelRunner, checkpoint: TransformersCheckpoint) -> Iterator[str]:
    if isinstance(runner.cache, NoCache):
        yield "a KV cache"
    if runner.cache.has_states:
        yield "the prefix cache"
    if not runner.can_batch:
        yield "batched decodes"
    if not runner.can_chunk:
        yield "fast prefill of long prompts"
    if checkpoint.is_shortened:
        yield f"its RoPE scaling past {checkpoint.max_len:,} tokens"
    yield from ("steps that mix priority classes", "batch invariance", "int8", "stages")


def _own_copy(module: torch.nn.Module, device: torch.device) -> torch.nn.Module:
    """transformers leaves weights mapped from their files, where an overwrite would change them."""
    if device.type == "cpu":
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.data = tensor.data.clone()
    return module.to(device)


def _open_device(device: str, threads: int | None) -> tuple[torch.device, str, int]:
    """Returns the device, its name, and its free memory."""
    if device == "cpu":
        cores = threads or min(torch.get_num_threads(), usable_cores())
        torch.set_num_threads(cores)
        name = f"{cores} {'core' if cores == 1 else 'cores'}"
        return torch.device("cpu"), name, available_memory()
    from headway.backends.torch.device import open_device  # needs Triton, which a CPU does not

    gpu = open_device(device)
    return gpu.torch_device, gpu.name, gpu.free_memory()


@contextmanager
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise OutOfMemoryError(
            "the device ran out of memory; lower kv_cache_memory, max_model_len or max_num_seqs, "
            "or choose a smaller model"
        ) from None
