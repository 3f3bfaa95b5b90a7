"""Turns one sequence's logits into its token and logprobs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from headway.backends.interface import BackendOptions, SampleRequest, Scoring, SequenceResult
from headway.backends.logits import adjust, mask, read_logprobs
from headway.backends.sampling import Sampling, TokenLogprobs, uniform

SCORED_AT_ONCE = 32
_LEAST_WEIGHT = 1e-30


class TransformersSampler:
    def __init__(self, options: BackendOptions, vocab_size: int, device: torch.device) -> None:
        self._drawable = torch.arange(vocab_size, device=device) < options.num_tokens
        self._drawable[list(options.unused_tokens)] = False
        self._num_drawable = int(self._drawable.sum())

    def read(
        self, logits: Tensor, draw: SampleRequest | None, scoring: Scoring | None
    ) -> SequenceResult:
        """`logits` cover all of the rows of a scored sequence, and otherwise only the last."""
        result = SequenceResult()
        if (draw or scoring) and not logits.amax(dim=1).isfinite().all():
            return SequenceResult(finite=False)
        if scoring:
            result.scores = self._logprobs(logits, scoring.targets, scoring.logprobs)
        if draw:
            result.token = self._draw(logits[-1:], draw)
            if draw.logprobs is not None:
                (result.logprobs,) = self._logprobs(logits[-1:], [result.token], draw.logprobs)
        return result

    def _draw(self, logits: Tensor, draw: SampleRequest) -> int:
        # A model's minus infinity must still rank above the tokens that a grammar forbids.
        logits = logits.clamp(min=torch.finfo(logits.dtype).min / 4)
        if draw.sampling.adjusts_logits:
            logits = adjust(logits, [draw])
        if draw.allowed:
            logits = mask(logits, [draw])
        row = logits[0].where(self._drawable, -math.inf)
        if not draw.sampling.temperature:
            return int(row.argmax())
        weights = ((row.double() - row.max()) / draw.sampling.temperature).exp()
        sums = weights.where(weights >= _floor(weights, draw.sampling), 0).cumsum(0)
        goal = sums[-1] * uniform(draw.sampling.seed, len(draw.history))
        return int(torch.searchsorted(sums, goal, right=True))

    def _logprobs(self, logits: Tensor, tokens: Sequence[int], top: int) -> list[TokenLogprobs]:
        entries = []
        for start in range(0, len(tokens), SCORED_AT_ONCE):
            some = tokens[start : start + SCORED_AT_ONCE]
            counts = [min(top, self._num_drawable)] * len(some)
            entries += read_logprobs(logits[start:][: len(some)], self._drawable, some, counts)
        return entries


def _floor(weights: Tensor, sampling: Sampling) -> float:
    """The least weight that the filters keep, where the likeliest token's is 1."""
    floor = max(sampling.min_p, _LEAST_WEIGHT)
    if 0 < sampling.top_k < len(weights):
        floor = max(floor, float(weights.topk(sampling.top_k).values[-1]))
    if sampling.top_p < 1:
        kept = weights[weights >= floor].sort(descending=True).values
        sums = kept.cumsum(0)
        floor = float(kept[torch.searchsorted(sums, sums[-1] * sampling.top_p)])
    return floor
