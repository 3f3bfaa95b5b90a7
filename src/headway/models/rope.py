"""The frequencies of rotary position embeddings, with their long-context scalings.

The arithmetic is in float32, as it was when the models were trained: an angle is a frequency
times a position, so a more exact frequency would be a different one far into a sequence.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat

from headway.exceptions import CheckpointError
from headway.models.blocks.attention import Rope
from headway.models.parsing import ConfigModel, NotBuiltIn, Size, parse, unsupported

_Floats = NDArray[np.float32]


def read_rope(
    settings: Mapping[str, Any], head_dim: int, *, may_be_partial: bool = False
) -> tuple[Rope, float]:
    """The rotary embedding, and a factor that multiplies the whole query and the whole key.

    With `may_be_partial`, `partial_rotary_factor` says how much of each head turns.
    """
    kind = settings.get("rope_type", settings.get("type", "default"))
    if not isinstance(kind, str) or kind not in _KINDS:
        raise NotBuiltIn(
            f"rope_type={kind!r:.60}", f"choose a model with one of {', '.join(_KINDS)}"
        )
    part = settings.get("partial_rotary_factor", 1)
    if part != 1 and not may_be_partial and kind != "proportional":
        raise unsupported(f"partial_rotary_factor={part!r:.60}")
    stated = parse(_KINDS[kind], settings, "config.json's RoPE settings")
    turned = stated.turned(head_dim)
    if turned % 2 or not turned:
        raise unsupported(f"RoPE on {turned} of {head_dim} dimensions", "it must be on whole pairs")
    rope, factor = stated.rope(turned)
    return (rope, factor) if turned == head_dim else (replace(rope, magnitude=factor), 1.0)


class _Plain(ConfigModel):
    rope_theta: float = Field(gt=1, lt=1e30)
    partial_rotary_factor: float = Field(1, gt=0, le=1)

    def turned(self, head_dim: int) -> int:
        """How many of a head's dimensions the frequencies are for."""
        return int(head_dim * self.partial_rotary_factor)

    def rope(self, head_dim: int) -> tuple[Rope, float]:
        return Rope(tuple(self._frequencies(head_dim).tolist())), 1.0

    def _frequencies(self, head_dim: int) -> _Floats:
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
        # Rounded from float64, because float32 powers differ from one CPU to the next.
        powers = np.asarray(self.rope_theta ** exponents.astype(np.float64), np.float32)
        return np.asarray(1 / powers, np.float32)


class _Linear(_Plain):
    factor: float = Field(ge=1, le=1e6)

    def _frequencies(self, head_dim: int) -> _Floats:
        plain = super()._frequencies(head_dim)
        share = self._unscaled_share(plain)
        return np.asarray((1 - share) * plain / self.factor + share * plain, np.float32)

    def _unscaled_share(self, frequencies: _Floats) -> _Floats:
        """For each frequency, from 0 if it is slowed by the whole factor to 1 if not at all."""
        return np.zeros_like(frequencies)


class _Proportional(_Linear):
    """Has the frequencies of a whole head, of which the slowest are zero."""

    factor: float = Field(1, ge=1, le=1e6)

    def turned(self, head_dim: int) -> int:
        return head_dim

    def _frequencies(self, head_dim: int) -> _Floats:
        frequencies = super()._frequencies(head_dim)
        frequencies[super().turned(head_dim) // 2 :] = 0
        return frequencies


class _Llama3(_Linear):
    original_max_position_embeddings: Size
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat

    def _unscaled_share(self, frequencies: _Floats) -> _Floats:
        span = self.high_freq_factor - self.low_freq_factor
        if span <= 0:
            raise CheckpointError(
                "high_freq_factor in config.json is not above low_freq_factor; correct it"
            )
        turns = self.original_max_position_embeddings / (2 * math.pi / frequencies)
        return np.clip((turns - self.low_freq_factor) / span, 0, 1).astype(np.float32)


class _Yarn(_Linear):
    original_max_position_embeddings: Size
    attention_factor: PositiveFloat | None = None
    mscale: float = Field(0, ge=0)
    mscale_all_dim: float = Field(0, ge=0)
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    truncate: bool = True

    def rope(self, head_dim: int) -> tuple[Rope, float]:
        extended_len = int(self.original_max_position_embeddings * self.factor)
        rope = Rope(tuple(self._frequencies(head_dim).tolist()), extended_len)
        return rope, self.attention_factor or self._default_attention_factor()

    def _default_attention_factor(self) -> float:
        growth = 0.1 * math.log(self.factor)
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def _unscaled_share(self, frequencies: _Floats) -> _Floats:
        pairs = len(frequencies)

        def pair_that_turns(times: float) -> float:
            inverse_frequency = self.original_max_position_embeddings / (2 * math.pi * times)
            return pairs * math.log(inverse_frequency, self.rope_theta)

        low, high = pair_that_turns(self.beta_fast), pair_that_turns(self.beta_slow)
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        ramp = (np.arange(pairs, dtype=np.float32) - low) / (high - low or 0.001)
        return np.asarray(1 - np.clip(ramp, 0, 1), np.float32)


_KINDS: dict[str, type[_Plain]] = {
    "default": _Plain,
    "linear": _Linear,
    "llama3": _Llama3,
    "proportional": _Proportional,
    "yarn": _Yarn,
}
