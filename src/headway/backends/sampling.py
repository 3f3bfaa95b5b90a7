"""The meaning of sampling, which every backend shares.

A token is sampled in this order: the repetition penalty, the additive penalties and `logit_bias`, a
grammar, the temperature, `min_p`, `top_k`, then `top_p`. A filter keeps every token that ties with
the last one it keeps. The draw takes the first id at which the running sum of probabilities passes
`uniform(seed, position)`, so it depends on nothing but the seed, the position and the history.
Logprobs are the model's own, from before any of these steps.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

LOWEST_LOGPROB = -9999.0
"""Stands in for minus infinity, which JSON lacks."""


@dataclass(frozen=True, slots=True)
class Sampling:
    seed: int
    temperature: float = 1.0
    """0 takes the likeliest token, and the lowest id among equals."""
    top_k: int = 0
    """0 keeps all."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    @property
    def adjusts_logits(self) -> bool:
        return bool(
            self.repetition_penalty != 1
            or self.presence_penalty
            or self.frequency_penalty
            or self.logit_bias
        )


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]
    """The likeliest tokens at this position with their logprobs, best first."""


@dataclass(frozen=True, slots=True)
class Adjustment:
    """The penalties and biases of one sample, over distinct ids.

    Each logit `x` becomes `(x / penalty if x > 0 else x * penalty) + offset`.
    """

    ids: NDArray[np.int64]
    penalties: NDArray[np.float32]
    offsets: NDArray[np.float32]


def adjustment(sampling: Sampling, history: Sequence[int], prompt_len: int) -> Adjustment:
    """The repetition penalty counts the prompt too. The other two count only the output."""
    tokens = np.array(history, np.int64)
    biased = np.fromiter(sampling.logit_bias, np.int64)
    ids, slots = _distinct(np.concatenate([tokens, biased]))

    penalties = np.ones(len(ids), np.float32)
    penalties[slots[: len(tokens)]] = sampling.repetition_penalty
    counts = np.bincount(slots[prompt_len : len(tokens)], minlength=len(ids))
    offsets = -sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
    offsets = offsets.astype(np.float32)
    offsets[slots[len(tokens) :]] += np.fromiter(sampling.logit_bias.values(), np.float32)
    return Adjustment(ids, penalties, offsets)


def _distinct(tokens: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """As `np.unique` with `return_inverse`, but with no sort, which a better class would wait for
    at every draft of a long sequence."""
    is_present = np.zeros(tokens.max(initial=0) + 1, np.bool_)
    is_present[tokens] = True
    ids, slots = np.flatnonzero(is_present), np.empty(len(is_present), np.int32)
    slots[ids] = np.arange(len(ids))
    return ids, slots[tokens]


def unpack(allowed: bytes, count: int) -> NDArray[np.uint8]:
    """A 0 or a 1 for each of `count` tokens."""
    return np.unpackbits(np.frombuffer(allowed, np.uint8), count=count, bitorder="little")


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1) that is exact in float32."""
    digest = blake2b(b"%d %d" % (seed, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24
