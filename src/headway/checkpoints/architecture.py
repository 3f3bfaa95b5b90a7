"""A decoder as the backends see it: one shape and one set of tensors for every model family."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from headway.checkpoints import weights
from headway.checkpoints.quantised import Matrix as Matrix
from headway.checkpoints.quantised import Stored, stack
from headway.checkpoints.quantised import Vector as Vector
from headway.models.spec import ModelSpec


@dataclass(frozen=True)
class LayerConfig:
    """What may differ from one layer to the next."""

    rope_frequencies: tuple[float, ...]
    """head_dim / 2 angles per position, with any scaling applied. Dimension i pairs with
    i + head_dim / 2. All zeros in a layer without rotary embeddings."""
    window: int | None = None
    """How many positions a token attends to, its own included. None means all."""


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_len: int
    """The longest sequence that the model was made for, in tokens."""
    norm_eps: float
    attention_scale: float
    """Multiplies each query-key product."""
    embedding_scale: float
    activation: Literal["silu", "gelu_tanh"]
    layers: tuple[LayerConfig, ...]

    @property
    def kv_values_per_token(self) -> int:
        return 2 * len(self.layers) * self.num_kv_heads * self.head_dim

    @property
    def values_per_layer(self) -> int:
        """In its matrices."""
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_dim
        return self.hidden_size * (attention + 3 * self.intermediate_size)


@dataclass(frozen=True)
class LayerWeights:
    """One block. Every norm is RMSNorm with a plain gain, and a part that is None is skipped:

    q, k, v = split(qkv(attention_norm(x)) + qkv_bias)
    x += post_attention_norm(o(attend(rope(q_norm(q)), rope(k_norm(k)), v)))
    x += post_mlp_norm(down(activation(gate(mlp_norm(x))) * up(mlp_norm(x))))
    """

    attention_norm: Vector
    qkv: tuple[Stored, ...]
    """The query, key and value projections: stacked as one, or as three if their forms differ."""
    o: Stored
    mlp_norm: Vector
    gate: Stored
    up: Stored
    down: Stored
    qkv_bias: Vector | None = None
    q_norm: Vector | None = None
    """(head_dim,), applied to each head. Present together with `k_norm`."""
    k_norm: Vector | None = None
    post_attention_norm: Vector | None = None
    post_mlp_norm: Vector | None = None


def config_of(spec: ModelSpec) -> ModelConfig:
    first: Any = spec.layers[0]
    mixer = first.mixer
    no_rope = (0.0,) * (mixer.head_dim // 2)
    return ModelConfig(
        spec.vocab_size,
        spec.hidden_size,
        first.ffn.intermediate_size,
        mixer.heads,
        mixer.kv_heads,
        mixer.head_dim,
        spec.max_len,
        first.before.eps,
        mixer.scale,
        spec.embedding.scale if spec.embedding else 1.0,
        first.ffn.activation,
        tuple(
            LayerConfig(
                x.mixer.rope.frequencies if x.mixer.rope else no_rope,
                getattr(x.mixer, "window", None),
            )
            for x in spec.layers
        ),
    )


class Weights:
    def __init__(self, spec: ModelSpec, source: weights.Weights) -> None:
        self._source = source = copy.copy(source)
        source.is_int8 = False
        self.has_embedding, self.has_head = bool(spec.embedding), bool(spec.final_norm)
        self.is_quantised, self.dtype, self.nbytes = (
            source.is_quantised,
            source.dtype,
            source.nbytes,
        )
        self.layer_nbytes, self.table_nbytes = max(source.layer_nbytes), source.table_nbytes
        self._is_embedder = spec.head is None

    def embedding(self) -> Stored:
        table: Stored = self._source.embedding()["tokens.weight"]
        return table

    def head(self) -> Stored | None:
        return None if self._is_embedder else self._source.head()

    def final_norm(self) -> Vector:
        gain: Vector = self._source.final_norm()["weight"]
        return gain

    def layer(self, index: int) -> LayerWeights:
        t = self._source.layer(index)
        has_bias = "mixer.q.bias" in t
        return LayerWeights(
            t["mixer.before.weight"],
            stack([t[f"mixer.{x}.weight"] for x in "qkv"]),
            t["mixer.o.weight"],
            t["ffn.before.weight"],
            t["ffn.gate.weight"],
            t["ffn.up.weight"],
            t["ffn.down.weight"],
            np.concatenate([t[f"mixer.{x}.bias"] for x in "qkv"]) if has_bias else None,
            t.get("mixer.q_norm.weight"),
            t.get("mixer.k_norm.weight"),
            t.get("mixer.after.weight"),
            t.get("ffn.after.weight"),
        )
