"""Turns one sequence's logits into its token and logprobs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from headway.backends.interface import BackendOptions, SampleRequest, Scoring, SequenceResult
from headway.backends.logits import adjust, mask, read_logprobs
from headway.backends.sampling import Sampling, TokenLogprobs, uniform

SCORED_AT_ONCE = 32
_MIN_WEIGHT = 1e-30


class TransformersSampler:
    def __init__(self, options: BackendOptions, vocab_size: int, device: torch.device) -> None:
        self._can_sample = torch.arange(vocab_size, device=device) < options.num_tokens
        self._can_sample[list(options.unused_tokens)] = False
        self._num_candidates = int(self._can_sample.sum())

    def read(
        self, logits: Tensor, request: SampleRequest | None, scoring: Scoring | None
    ) -> SequenceResult:
        """`logits` cover all of the rows of a scored sequence, and otherwise only the last."""
        result = SequenceResult()
        if (request or scoring) and not logits.amax(dim=1).isfinite().all():
            return SequenceResult(finite=False)
        if scoring:
            result.scores = self._logprobs(logits, scoring.targets, scoring.logprobs)
        if request:
            result.token = self._sample(logits[-1:], request)
            if request.logprobs is not None:
                (result.logprobs,) = self._logprobs(logits[-1:], [result.token], request.logprobs)
        return result

    def _sample(self, logits: Tensor, request: SampleRequest) -> int:
        # A model's minus infinity must still rank above the tokens that a grammar forbids.
        logits = logits.clamp(min=torch.finfo(logits.dtype).min / 4)
        if request.sampling.adjusts_logits:
            logits = adjust(logits, [request])
        if request.allowed:
            logits = mask(logits, [request])
        row = logits[0].where(self._can_sample, -math.inf)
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
            counts = [min(top, self._num_candidates)] * len(some)
            entries += read_logprobs(logits[start:][: len(some)], self._can_sample, some, counts)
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
