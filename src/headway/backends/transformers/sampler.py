"""Turns one sequence's logits into its token and logprobs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from headway.backends.interface import BackendOptions, SampleRequest, Scoring, SequenceOutput
from headway.backends.logits import Candidates, adjust
from headway.backends.sampling import Sampling, TokenLogprobs, uniform

SCORED_AT_ONCE = 32
_MIN_WEIGHT = 1e-30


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
