"""Draws a token from each row of logits, as `headway.backends.sampling` defines it.

Nothing is sorted. A token's *score* is its logit less the highest, over the temperature, and each
filter comes down to a floor on the score. `top_k` and `top_p` find theirs by bisection.
"""

import math
from typing import NamedTuple, Self

import triton
import triton.language as tl
from torch import Tensor

from headway.backends.interface import SampleRequest
from headway.backends.sampling import uniform
from headway.backends.torch.device import Device
from headway.backends.torch.kernels.pdl import overlap_options, wait_for_inputs
from headway.backends.torch.kernels.step import Step

NOT_FINITE = -1
"""Drawn in place of a token from a row that holds NaN or infinity."""

_LOWEST_SCORE = -87.0  # Below this, exp() leaves float32's normal range.
_COLDEST = 1e-30  # The inverse of a temperature must be finite in float32.


class DrawSettings(NamedTuple):
    """One draw as the kernel reads it. The defaults take the likeliest token."""

    inverse_temperature: float = -1.0
    floor: float = 0.0
    top_k: float = 0.0
    top_p: float = 1.0
    uniform: float = 0.0

    @classmethod
    def of(cls, draw: SampleRequest) -> Self:
        sampling = draw.sampling
        if sampling.temperature == 0:
            return cls()
        return cls(
            1 / max(sampling.temperature, _COLDEST),
            max(math.log(sampling.min_p), _LOWEST_SCORE) if sampling.min_p else _LOWEST_SCORE,
            min(sampling.top_k, 2**24),
            sampling.top_p,
            uniform(sampling.seed, len(draw.history)),
        )


def draw_tokens(
    tokens: Tensor, logits: Tensor, drawable: Tensor, step: Step, device: Device
) -> None:
    """`drawable` has a byte for each id of the vocabulary, which is 0 if it may not be drawn."""
    block = min(2**14, triton.next_power_of_2(len(drawable)))
    _draw[(len(step.draw_rows),)](
        tokens,
        logits,
        drawable,
        step.draw_settings,
        step.num_draws,
        SETTINGS=len(DrawSettings._fields),
        NOT_FINITE=NOT_FINITE,
        VOCAB=len(drawable),
        BLOCK=block,
        num_warps=max(1, block // 512),
        **overlap_options(device),
    )


@triton.jit
def _draw(
    tokens: tl.tensor,  # (draws,)
    logits: tl.tensor,  # (draws, VOCAB)
    drawable: tl.tensor,  # (VOCAB,)
    settings: tl.tensor,  # (draws, SETTINGS)
    num_draws: tl.tensor,
    SETTINGS: tl.constexpr,
    NOT_FINITE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    draw = tl.program_id(0)
    if draw >= tl.load(num_draws):
        return
    logits += draw.to(tl.int64) * VOCAB
    settings += draw * SETTINGS
    inverse_temperature, floor = tl.load(settings), tl.load(settings + 1)
    top_k, top_p, uniform = tl.load(settings + 2), tl.load(settings + 3), tl.load(settings + 4)
    wait_for_inputs(OVERLAP)

    peak, token = _likeliest(logits, drawable, VOCAB, BLOCK)
    if peak == float("inf"):
        token = tl.full((), NOT_FINITE, tl.int32)
    elif inverse_temperature >= 0:
        row = (logits, drawable, peak, inverse_temperature)
        if top_k > 0:
            floor = _raise_floor(row, floor, top_k, False, VOCAB, BLOCK)
        if top_p < 1:
            goal = top_p * _total_weight(row, floor, VOCAB, BLOCK)
            floor = _raise_floor(row, floor, goal, True, VOCAB, BLOCK)
        goal = uniform * _total_weight(row, floor, VOCAB, BLOCK)
        token = _first_past(row, floor, goal, VOCAB, BLOCK)
    tl.store(tokens + draw, token)


@triton.jit
def _likeliest(
    logits: tl.tensor, drawable: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The highest drawable logit and its lowest id. It is infinity if any logit is not finite."""
    peak = tl.full((), -float("inf"), tl.float32)
    token = tl.zeros((), tl.int32)
    for start in range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = tl.load(logits + ids, ids < VOCAB, 0.0)
        allowed = tl.where(tl.load(drawable + ids, ids < VOCAB, 0) != 0, x, -float("inf"))
        allowed = tl.where(tl.abs(x) < float("inf"), allowed, float("inf"))
        best, index = tl.max(allowed, 0, return_indices=True)
        token = tl.where(best > peak, start + index, token)
        peak = tl.maximum(peak, best)
    return peak, token


@triton.jit
def _scores(row: tl.tuple, start: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    logits, drawable, peak, inverse_temperature = row
    ids = start + tl.arange(0, BLOCK)
    scores = (tl.load(logits + ids, ids < VOCAB, 0.0) - peak) * inverse_temperature
    return tl.where(tl.load(drawable + ids, ids < VOCAB, 0) != 0, scores, -float("inf"))


@triton.jit
def _weights(
    row: tl.tuple, floor: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    scores = _scores(row, start, VOCAB, BLOCK)
    return tl.where(scores >= floor, tl.exp(scores), 0.0)


@triton.jit
def _total_weight(
    row: tl.tuple, floor: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    total = tl.zeros((), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        total += tl.sum(_weights(row, floor, start, VOCAB, BLOCK))
    return total


@triton.jit
def _raise_floor(
    row: tl.tuple,
    floor: tl.tensor,
    goal: tl.tensor,
    BY_WEIGHT: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest floor that keeps `goal` tokens, or that much weight.

    Each bound moves to the nearest score on its side of the pivot. So the search is exact, and it
    ends as soon as no other score lies between the two.
    """
    ceiling = tl.zeros((), tl.float32)
    while floor < ceiling:
        pivot = (floor + ceiling) / 2
        pivot = tl.where(pivot < ceiling, pivot, floor)  # Between neighbours it may round up.
        kept = tl.zeros((), tl.float32)
        above = ceiling
        below = tl.full((), -float("inf"), tl.float32)
        for start in range(0, VOCAB, BLOCK):
            scores = _scores(row, start, VOCAB, BLOCK)
            is_kept = scores > pivot
            kept += tl.sum(tl.where(is_kept, tl.exp(scores) if BY_WEIGHT else 1.0, 0.0))
            above = tl.minimum(above, tl.min(tl.where(is_kept, scores, 0.0)))
            below = tl.maximum(below, tl.max(tl.where(is_kept, -float("inf"), scores)))
        floor = tl.where(kept >= goal, above, floor)
        ceiling = tl.where(kept >= goal, ceiling, below)
    return floor


@triton.jit
def _first_past(
    row: tl.tuple, floor: tl.tensor, goal: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The first id at which the running sum of weights passes `goal`.

    It finds the block, then the id. The two sums round differently, so the second may fall short,
    and then the block's last id of any weight is taken.
    """
    running = tl.zeros((), tl.float32)
    found = tl.zeros((), tl.int32)
    before = tl.zeros((), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        weight = tl.sum(_weights(row, floor, start, VOCAB, BLOCK))
        may_hold = (weight > 0) & (running <= goal)
        found = tl.where(may_hold, start, found)
        before = tl.where(may_hold, running, before)
        running += weight
    weights = _weights(row, floor, tl.multiple_of(found, BLOCK), VOCAB, BLOCK)
    ids = found + tl.arange(0, BLOCK)
    last = tl.max(tl.where(weights > 0, ids, 0))
    # In float32, the smallest weights would add nothing to the sum.
    is_past = before + tl.cumsum(weights.to(tl.float64)) > goal
    return tl.min(tl.where((weights > 0) & is_past, ids, last))
