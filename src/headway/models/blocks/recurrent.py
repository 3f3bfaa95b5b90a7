"""The mixers whose state has a fixed size, however long the sequence is."""

from dataclasses import dataclass
from typing import Literal

from headway.models.blocks.basic import RMSNorm, Shapes, linear, part
from headway.scheduling.tokens.state import RecurrentState


@dataclass(frozen=True, kw_only=True)
class DeltaRule:
    """Gated DeltaNet. Each value head keeps a matrix S of (key_dim, value_dim). For each token:

        q, k, v = silu(conv(qkv(x)))
        q, k = unit(q) / sqrt(key_dim), unit(k)
        S = S * exp(decay_rate * softplus(alpha(x) + dt_bias))
        S = S + outer(k, sigmoid(beta(x)) * (v - k @ S))
        o(norm(q @ S) * gate_activation(gate(x)))

    `unit(u)` is `u / sqrt(sum(u²) + 1e-6)`. It and `norm` go head by head. `conv` is causal and
    goes channel by channel, and its last tap is for the newest token. `decay_rate` is negative.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    norm: RMSNorm
    gate_activation: Literal["silu", "sigmoid"] = "silu"
    tiled_heads: bool = False
    """Whether value head j reads key head `j % key_heads`, and not `j // (value_heads //
    key_heads)`. A GGUF file has this order. The loader cannot undo it, because one quantised block
    of `o` spans several heads."""

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state(self) -> RecurrentState:
        matrices = self.value_heads * self.key_dim * self.value_dim
        return RecurrentState(matrices + (self.taps - 1) * self.channels)

    def tensors(self, width: int) -> Shapes:
        values = self.value_heads * self.value_dim
        return {
            **linear("qkv", self.channels, width),
            **linear("gate", values, width),
            **linear("beta", self.value_heads, width, sensitive=True),
            **linear("alpha", self.value_heads, width, sensitive=True),
            "conv": (self.channels, self.taps),
            "decay_rate": (self.value_heads,),
            "dt_bias": (self.value_heads,),
            **part("norm", self.norm, self.value_dim),
            **linear("o", width, values),
        }


@dataclass(frozen=True, kw_only=True)
class ShortConv:
    """`o(c * conv(b * u))`, where `b, c, u = bcu(x)` and `conv` is as in `DeltaRule`."""

    channels: int
    taps: int

    @property
    def state(self) -> RecurrentState:
        return RecurrentState((self.taps - 1) * self.channels)

    def tensors(self, width: int) -> Shapes:
        return {
            **linear("bcu", 3 * self.channels, width),
            "conv": (self.channels, self.taps),
            **linear("o", width, self.channels),
        }
