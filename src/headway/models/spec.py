"""The blocks that models are made of, and the `ModelSpec` that puts them together.

Backends switch on these types, never on a family. A block holds sizes and constants but no
weights. Its `tensors` lists the weights that it needs, under the names that backends read them by.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from headway.scheduling.tokens.state import FullKV, LayerState, SlidingWindowKV

Shapes = dict[str, tuple[int, ...]]
"""Tensors by name. A matrix is (outputs, inputs)."""

Activation = Literal["silu", "gelu", "gelu_tanh"]


@dataclass(frozen=True)
class RMSNorm:
    """`x / sqrt(mean(x²) + eps) * weight`"""

    eps: float

    def tensors(self, width: int) -> Shapes:
        return {"weight": (width,)}


@dataclass(frozen=True)
class LayerNorm:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`"""

    eps: float

    def tensors(self, width: int) -> Shapes:
        return {"weight": (width,), "bias": (width,)}


Norm = RMSNorm | LayerNorm


@dataclass(frozen=True)
class Rope:
    """Rotary position embeddings. Dimension i of a head pairs with i + head_dim / 2."""

    frequencies: tuple[float, ...]
    """The angle by which each pair turns for each position, with any scaling applied."""
    extended_len: int = 0
    """The length that the scaling reaches, since configs often leave their own limit as it was."""


@dataclass(frozen=True, kw_only=True)
class Attention:
    """`o(attend(rope(q_norm(q(x))), rope(k_norm(k(x))), v(x)))`, over the whole sequence."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    """Multiplies each product of a query and a key."""
    rope: Rope | None = None
    causal: bool = True
    """If false, a token also attends to the tokens after it."""
    qk_norm: RMSNorm | None = None
    """Applied to each head of the queries and of the keys."""
    qkv_bias: bool = False
    o_bias: bool = False

    @property
    def state(self) -> LayerState:
        """What a sequence keeps in this layer from one step to the next."""
        return FullKV(2 * self.kv_heads * self.head_dim)

    def tensors(self, width: int) -> Shapes:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            **_linear("q", queries, width, self.qkv_bias),
            **_linear("k", keys, width, self.qkv_bias),
            **_linear("v", keys, width, self.qkv_bias),
            **_part("q_norm", self.qk_norm, self.head_dim),
            **_part("k_norm", self.qk_norm, self.head_dim),
            **_linear("o", width, queries, self.o_bias),
        }


@dataclass(frozen=True, kw_only=True)
class SlidingAttention(Attention):
    """Attention over only the latest positions."""

    window: int
    """How many positions a token attends to, its own included."""

    @property
    def state(self) -> LayerState:
        return SlidingWindowKV(2 * self.kv_heads * self.head_dim, self.window)


Mixer = Attention | SlidingAttention
"""The part of a layer that moves information between positions."""


@dataclass(frozen=True)
class Dense:
    """`down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` if it is not gated."""

    intermediate_size: int
    activation: Activation
    gated: bool = True
    bias: bool = False

    def tensors(self, width: int) -> Shapes:
        return {
            **(_linear("gate", self.intermediate_size, width, self.bias) if self.gated else {}),
            **_linear("up", self.intermediate_size, width, self.bias),
            **_linear("down", width, self.intermediate_size, self.bias),
        }


@dataclass(frozen=True)
class LayerSpec:
    """Two residual branches, the mixer and then the feed-forward. Each of them computes

        x = after_sum(x + residual_scale * after(branch(before(x))))

    with norm weights of its own, such as "mixer.before.weight". A norm that is None is skipped.
    """

    mixer: Mixer
    ffn: Dense
    before: Norm | None = None
    after: Norm | None = None
    after_sum: Norm | None = None
    residual_scale: float = 1.0

    def tensors(self, width: int) -> Shapes:
        shapes: Shapes = {}
        for name, branch in (("mixer", self.mixer), ("ffn", self.ffn)):
            shapes |= _part(f"{name}.before", self.before, width)
            shapes |= _part(name, branch, width)
            shapes |= _part(f"{name}.after", self.after, width)
            shapes |= _part(f"{name}.after_sum", self.after_sum, width)
        return shapes

    def matrix_values(self, width: int) -> int:
        """The size of the layer's matrices, which is also its multiplications for each token."""
        return sum(math.prod(shape) for shape in self.tensors(width).values() if len(shape) == 2)


@dataclass(frozen=True)
class Embedding:
    """`norm(scale * tokens[token] + segments[segment] + positions[position])`

    A table with no rows, or a norm that is None, is skipped.
    """

    vocab_size: int
    scale: float = 1.0
    segments: int = 0
    positions: int = 0
    padding_token: int | None = None
    """In RoBERTa, this id is also the position of padding, and other positions count on from it."""
    norm: Norm | None = None

    def tensors(self, width: int) -> Shapes:
        tables = {"tokens": self.vocab_size, "positions": self.positions, "segments": self.segments}
        shapes: Shapes = {f"{name}.weight": (rows, width) for name, rows in tables.items() if rows}
        return shapes | _part("norm", self.norm, width)


@dataclass(frozen=True)
class LMHead:
    """`scale * (weight @ x)`: a logit for each token of the vocabulary."""

    vocab_size: int
    scale: float = 1.0

    def tensors(self, width: int) -> Shapes:
        return {"weight": (self.vocab_size, width)}


@dataclass(frozen=True)
class Classifier:
    """`out(tanh(dense(x)))` of a sequence's first token: a cross-encoder's score."""

    def tensors(self, width: int) -> Shapes:
        return _linear("dense", width, width, bias=True) | _linear("out", 1, width, bias=True)


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model, or one pipeline stage of it, as backends run it. Parts that it lacks are None."""

    vocab_size: int
    hidden_size: int
    max_len: int
    """The longest sequence that the model was made for, in tokens."""
    embedding: Embedding | None
    layers: tuple[LayerSpec, ...]
    final_norm: Norm | None = None
    head: LMHead | None = None
    classifier: Classifier | None = None

    @property
    def is_causal(self) -> bool:
        return all(layer.mixer.causal for layer in self.layers)

    @property
    def max_layer_values(self) -> int:
        return max(layer.matrix_values(self.hidden_size) for layer in self.layers)

    def stage(self, layers: range) -> "ModelSpec":
        """The part of the model that a pipeline stage with these layers runs."""
        part = replace(self, layers=self.layers[layers.start : layers.stop])
        if layers.start > 0:
            part = replace(part, embedding=None)
        if layers.stop < len(self.layers):
            part = replace(part, final_norm=None, head=None, classifier=None)
        return part


def _linear(name: str, outputs: int, inputs: int, bias: bool) -> Shapes:
    shapes: Shapes = {f"{name}.weight": (outputs, inputs)}
    return shapes | {f"{name}.bias": (outputs,)} if bias else shapes


def _part(name: str, block: Norm | Mixer | Dense | None, width: int) -> Shapes:
    return {f"{name}.{key}": s for key, s in block.tensors(width).items()} if block else {}
