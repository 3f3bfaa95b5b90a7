"""A decoder as the backends see it: one shape and one set of tensors for every model family."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from headway.checkpoints.quantised import Stored

Matrix = NDArray[Any]
"""(outputs, inputs), C-contiguous, in the checkpoint's own type: bfloat16, float16 or float32."""

Vector = NDArray[np.float32]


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


class Weights(Protocol):
    """Those of a run of layers. It holds no tensor: each call reads new arrays, for the caller."""

    has_embedding: bool
    has_head: bool
    is_quantised: bool
    """Whether any matrix is."""
    dtype: np.dtype[Any]
    """The matrices' type, or one that can stand in for them all."""
    nbytes: int
    """The memory that all of them take on a CPU."""
    layer_nbytes: int
    table_nbytes: int
    """Of the embedding, and of the head."""

    def embedding(self) -> Stored: ...

    def head(self) -> Stored | None:
        """None if `embedding` serves as the head too."""

    def final_norm(self) -> Vector: ...

    def layer(self, index: int) -> LayerWeights:
        """`index` counts from the first of the run."""
