"""Finds the fastest way to run a model that gives the model's own logits.

Models do not declare whether they support padding or chunked prefill, and most that lack either
give wrong logits without an error. So each way is tried on two short sequences.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from headway.backends.interface import Indices
from headway.backends.sampling import LOWEST_LOGPROB
from headway.backends.transformers.cache import (
    NativeCache,
    NoCache,
    PagedCache,
    SequenceInput,
    can_page,
)
from headway.backends.transformers.model import TransformersModel
from headway.backends.transformers.runner import ModelRunner
from headway.exceptions import CheckpointError
from headway.models.parsing import unsupported

_LENGTH = 12
_STEPS = ((6, 1), (4, 2), (1, 1), (1, 1))
"""The rows of each sequence: the start of a prompt, its second chunk, and two decodes."""
_TRIES = 3
"""A real fault fails every try. Rounding that picks another expert for a token seldom does."""
_PAGES = np.array([[0], [1]], np.int32)


def choose_runner(model: TransformersModel, num_tokens: int) -> ModelRunner:
    case = lru_cache(partial(_ProbeCase, model, num_tokens))
    if not any(case(seed).is_causal() for seed in range(_TRIES)):
        raise unsupported("attention to later tokens", "choose a causal language model")
    for runner in _candidates(model):
        with suppress(Exception):  # a model that cannot be run in this way may raise anything
            if any(case(seed).is_passed_by(runner) for seed in range(_TRIES)):
                return runner
    return ModelRunner(NoCache(model), can_batch=False, can_chunk=True)


class _ProbeCase:
    """Two random sequences, with their logits from passes that use no cache."""

    def __init__(self, model: TransformersModel, num_tokens: int, seed: int) -> None:
        self._model = model
        rng = np.random.default_rng(seed)
        self._tokens = rng.integers(num_tokens, size=(len(_PAGES), _LENGTH), dtype=np.int32)
        self._expected = [self._plain_logits(sequence) for sequence in self._tokens]
        # Rounding is judged against how much the logits differ from one sequence to the other.
        share = 0.002 if model.dtype == torch.float32 else 0.1
        self._tolerance = share * _distance(*self._expected)
        if not math.isfinite(self._tolerance):
            raise CheckpointError("its output is not finite; its weights may be damaged")

    def is_causal(self) -> bool:
        """Whether the first logits stay the same when other tokens follow."""
        spliced = self._plain_logits(np.concatenate([self._tokens[0, :2], self._tokens[1, 2:]]))
        return _distance(spliced[:2], self._expected[0][:2]) <= self._tolerance

    def is_passed_by(self, runner: ModelRunner) -> bool:
        runner.allocate(len(_PAGES), _LENGTH)
        sequences, starts = list(zip(self._tokens, _PAGES, strict=True)), [0, 0]
        for counts in _STEPS:
            inputs = [
                SequenceInput(row[start : start + count], start, pages, count)
                for (row, pages), start, count in zip(sequences, starts, counts, strict=True)
            ]
            for group in runner.groups(inputs):
                for seq, logits in zip(group, runner.run(group), strict=True):
                    expected = self._expected[inputs.index(seq)][seq.start : seq.end]
                    if not _distance(logits, expected) <= self._tolerance:
                        return False
            runner.commit(inputs)
            starts = [seq.end for seq in inputs]
        return True

    def _plain_logits(self, tokens: Indices) -> Tensor:
        return self._model.forward(tokens[None], [0], len(tokens), use_cache=False)[0][0]


def _candidates(model: TransformersModel) -> Iterator[ModelRunner]:
    _, sample = model.forward([[0, 0]], [0], 1)
    if can_page(sample):
        cache = PagedCache(model, sample)
        # Llama 4 scales queries by their column in the cache, far beyond the probe's reach.
        may_pad = not getattr(model.config, "attn_temperature_tuning", False)
        may_chunk = _chunks_read_states(cache)
        for can_batch in (True, False) if may_pad else (False,):
            for can_chunk in (True, False) if may_chunk else (False,):
                yield ModelRunner(cache, can_batch=can_batch, can_chunk=can_chunk)
    if sample is not None:
        native = NativeCache(model)
        for can_chunk in (True, False):
            yield ModelRunner(native, can_batch=False, can_chunk=can_chunk)


def _chunks_read_states(cache: PagedCache) -> bool:
    """Whether a chunk continues from the recurrent state. Some models start each from zero.

    In 16 bits that error can pass for rounding, so the state is set to NaN, which must show.
    """
    if not cache.has_states:
        return True
    tokens = np.zeros(2, np.int32)
    cache.allocate(1, _LENGTH)
    with suppress(Exception):
        _, (state,) = cache.forward([SequenceInput(tokens, 0, _PAGES[0], 1)])
        poisoned = [x.fill_(torch.nan) for key, x in state.items() if not key.is_convolution]
        logits, _ = cache.forward([SequenceInput(tokens, 2, _PAGES[0], 1, state)])
        return not poisoned or bool(logits.isnan().any())
    return False


def _distance(one: Tensor, other: Tensor) -> float:
    """The mean difference in logprobs, clamped because a model may give minus infinity."""
    one, other = (x.log_softmax(-1).clamp(min=LOWEST_LOGPROB) for x in (one, other))
    return float((one - other).abs().mean())
