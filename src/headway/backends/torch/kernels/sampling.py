"""Samples a token from each row of logits, as `headway.backends.sampling` defines it.

Nothing is sorted. A token's *score* is its logit less the highest, over the temperature, and each
filter comes down to a threshold on the score. `top_k` and `top_p` find it by bisection.
"""

import math
from typing import NamedTuple, Self

import triton
import triton.language as tl
from torch import Tensor

from headway.backends.interface import SampleRequest
from headway.backends.sampling import uniform
from headway.backends.torch.device import TorchDevice
from headway.backends.torch.kernels.pdl import pdl_options, wait_for_inputs
from headway.backends.torch.kernels.step import StepTensors

NOT_FINITE = -1
"""Written in place of a token for a row that holds NaN or infinity."""

_LOWEST_SCORE = -87.0  # Below this, exp() leaves float32's normal range.
_MIN_TEMPERATURE = 1e-30  # The inverse of a temperature must be finite in float32.


class SampleSettings(NamedTuple):
    """A `SampleRequest` as the kernel reads it. The defaults take the likeliest token."""

    inverse_temperature: float = -1.0
    threshold: float = 0.0
    top_k: float = 0.0
    top_p: float = 1.0
    uniform: float = 0.0

    @classmethod
    def of(cls, request: SampleRequest) -> Self:
        sampling = request.sampling
        if sampling.temperature == 0:
            return cls()
        return cls(
            1 / max(sampling.temperature, _MIN_TEMPERATURE),
            max(math.log(sampling.min_p), _LOWEST_SCORE) if sampling.min_p else _LOWEST_SCORE,
            min(sampling.top_k, 2**24),
            sampling.top_p,
            uniform(sampling.seed, len(request.history)),
        )


def sample_tokens(
    tokens: Tensor, logits: Tensor, can_sample: Tensor, step: StepTensors, device: TorchDevice
) -> None:
    """`can_sample` has a byte for each id of the vocabulary, which is 0 to rule the id out."""
    block = min(2**14, triton.next_power_of_2(len(can_sample)))
    _sample[(len(step.sample_rows),)](
        tokens,
        logits,
        can_sample,
        step.sample_settings,
        step.num_samples,
        SETTINGS=len(SampleSettings._fields),
        NOT_FINITE=NOT_FINITE,
        VOCAB=len(can_sample),
        BLOCK=block,
        num_warps=max(1, block // 512),
        **pdl_options(device),
    )


@triton.jit
def _sample(
    tokens: tl.tensor,  # (samples,)
    logits: tl.tensor,  # (samples, VOCAB)
    can_sample: tl.tensor,  # (VOCAB,)
    settings: tl.tensor,  # (samples, SETTINGS)
    num_samples: tl.tensor,
    SETTINGS: tl.constexpr,
    NOT_FINITE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    if index >= tl.load(num_samples):
        return
    logits += index.to(tl.int64) * VOCAB
    settings += index * SETTINGS
    inverse_temperature, threshold = tl.load(settings), tl.load(settings + 1)
    top_k, top_p, uniform = tl.load(settings + 2), tl.load(settings + 3), tl.load(settings + 4)
    wait_for_inputs(PDL)

    row_max, token = _argmax(logits, can_sample, VOCAB, BLOCK)
    if row_max == float("inf"):
        token = tl.full((), NOT_FINITE, tl.int32)
    elif inverse_temperature >= 0:
        row = (logits, can_sample, row_max, inverse_temperature)
        if top_k > 0:
            threshold = _raise_threshold(row, threshold, top_k, False, VOCAB, BLOCK)
        if top_p < 1:
            target = top_p * _total_weight(row, threshold, VOCAB, BLOCK)
            threshold = _raise_threshold(row, threshold, target, True, VOCAB, BLOCK)
        target = uniform * _total_weight(row, threshold, VOCAB, BLOCK)
        token = _search_cdf(row, threshold, target, VOCAB, BLOCK)
    tl.store(tokens + index, token)


@triton.jit
def _argmax(
    logits: tl.tensor, can_sample: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The highest logit that may be sampled, and its lowest id. Infinity if any is not finite."""
    row_max = tl.full((), -float("inf"), tl.float32)
    token = tl.zeros((), tl.int32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = tl.load(logits + ids, ids < VOCAB, 0.0)
        allowed = tl.where(tl.load(can_sample + ids, ids < VOCAB, 0) != 0, x, -float("inf"))
        allowed = tl.where(tl.abs(x) < float("inf"), allowed, float("inf"))
        best, index = tl.max(allowed, 0, return_indices=True)
        token = tl.where(best > row_max, start + index, token)
        row_max = tl.maximum(row_max, best)
    return row_max, token


@triton.jit
def _scores(row: tl.tuple, start: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    logits, can_sample, row_max, inverse_temperature = row
    ids = start + tl.arange(0, BLOCK)
    scores = (tl.load(logits + ids, ids < VOCAB, 0.0) - row_max) * inverse_temperature
    return tl.where(tl.load(can_sample + ids, ids < VOCAB, 0) != 0, scores, -float("inf"))


@triton.jit
def _weights(
    row: tl.tuple, threshold: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    scores = _scores(row, start, VOCAB, BLOCK)
    return tl.where(scores >= threshold, tl.exp(scores), 0.0)


@triton.jit
def _total_weight(
    row: tl.tuple, threshold: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    total = tl.zeros((), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        total += tl.sum(_weights(row, threshold, start, VOCAB, BLOCK))
    return total


@triton.jit
def _raise_threshold(
    row: tl.tuple,
    threshold: tl.tensor,
    target: tl.tensor,
    BY_WEIGHT: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest threshold that keeps `target` tokens, or that much weight.

    Each bound moves to the nearest score on its side of the pivot. So the search is exact, and it
    ends as soon as no other score lies between the two.
    """
    upper = tl.zeros((), tl.float32)
    while threshold < upper:
        pivot = (threshold + upper) / 2
        pivot = tl.where(pivot < upper, pivot, threshold)  # Between neighbours it may round up.
        kept = tl.zeros((), tl.float32)
        above = upper
        below = tl.full((), -float("inf"), tl.float32)
        for start in range(0, VOCAB, BLOCK):
            scores = _scores(row, start, VOCAB, BLOCK)
            is_kept = scores > pivot
            kept += tl.sum(tl.where(is_kept, tl.exp(scores) if BY_WEIGHT else 1.0, 0.0))
            above = tl.minimum(above, tl.min(tl.where(is_kept, scores, 0.0)))
            below = tl.maximum(below, tl.max(tl.where(is_kept, -float("inf"), scores)))
        threshold = tl.where(kept >= target, above, threshold)
        upper = tl.where(kept >= target, upper, below)
    return threshold


@triton.jit
def _search_cdf(
    row: tl.tuple, threshold: tl.tensor, target: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The first id at which the running sum of weights passes `target`.

    The search finds the block, then the id. The two sums round differently, so the second may fall
    short, and then the block's last id of any weight is taken.
    """
    running = tl.zeros((), tl.float32)
    found = tl.zeros((), tl.int32)
    before = tl.zeros((), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        weight = tl.sum(_weights(row, threshold, start, VOCAB, BLOCK))
        may_hold = (weight > 0) & (running <= target)
        found = tl.where(may_hold, start, found)
        before = tl.where(may_hold, running, before)
        running += weight
    weights = _weights(row, threshold, tl.multiple_of(found, BLOCK), VOCAB, BLOCK)
    ids = found + tl.arange(0, BLOCK)
    last = tl.max(tl.where(weights > 0, ids, 0))
    # In float32, the smallest weights would add nothing to the sum.
    is_past = before + tl.cumsum(weights.to(tl.float64)) > target
    return tl.min(tl.where((weights > 0) & is_past, ids, last))
