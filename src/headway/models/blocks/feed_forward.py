"""The blocks that work on each position alone: one network, or a mixture of experts."""

from dataclasses import dataclass
from typing import Literal

from headway.models.blocks.basic import Activation, RMSNorm, Shapes, linear, part


@dataclass(frozen=True)
class ClampedSwiGLU:
    """Joins a gate and an up as `g * sigmoid(alpha * g) * (u + 1)`, where `g` is the gate but at
    most `limit`, and `u` is the up clamped to within `limit` of zero."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class Dense:
    """`down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` if it is not gated."""

    intermediate_size: int
    activation: Activation | ClampedSwiGLU
    gated: bool = True
    bias: bool = False

    def tensors(self, width: int) -> Shapes:
        return {
            **(linear("gate", self.intermediate_size, width, self.bias) if self.gated else {}),
            **linear("up", self.intermediate_size, width, self.bias),
            **linear("down", width, self.intermediate_size, self.bias),
        }


@dataclass(frozen=True, kw_only=True)
class Experts:
    """A mixture of experts, of which each token runs `top_k`:

        scores = scoring(router(x))
        chosen = the top_k largest of scores + selection_bias
        weights = scale * scores[chosen] / (sum(scores[chosen]) + sum_eps) * expert_scales[chosen]
        sum(weights * experts[chosen](x)) + sigmoid(shared_gate(x)) * shared(x)

    A term whose field is false or None is left out.
    """

    count: int
    top_k: int
    expert: Dense
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalise: bool = True
    """Whether the chosen scores are divided by their sum."""
    sum_eps: float = 0.0
    scale: float = 1.0
    router_bias: bool = False
    selection_bias: bool = False
    expert_scales: bool = False
    shared: Dense | None = None
    shared_gate: bool = False

    def tensors(self, width: int) -> Shapes:
        shapes = linear("router", self.count, width, self.router_bias, sensitive=True)
        if self.selection_bias:
            shapes["selection_bias"] = (self.count,)
        if self.expert_scales:
            shapes["expert_scales"] = (self.count,)
        for name, shape in part("experts", self.expert, width).items():
            shapes[name] = (self.count, *shape)
        shapes |= part("shared", self.shared, width)
        if self.shared_gate:
            shapes |= linear("shared_gate", 1, width, sensitive=True)
        return shapes


@dataclass(frozen=True, kw_only=True)
class DenseAndExperts:
    """`dense_after(dense(x)) + experts_after(experts(experts_before(residual)))`

    Only `dense` takes the branch's normed input. The experts norm the residual stream themselves,
    and their router takes `router_before(residual) / sqrt(width)`.
    """

    NORMS = ("dense_after", "router_before", "experts_before", "experts_after")

    dense: Dense
    experts: Experts
    norm: RMSNorm

    def tensors(self, width: int) -> Shapes:
        shapes = self.dense.tensors(width) | self.experts.tensors(width)
        for name in self.NORMS:
            shapes |= part(name, self.norm, width)
        return shapes
