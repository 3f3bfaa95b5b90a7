"""An encoder as the backends see it: one shape and one set of tensors for every model family."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from headway.checkpoints.architecture import Matrix, Vector

Kind = Literal["embedder", "reranker"]
Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclass(frozen=True)
class EncoderConfig:
    kind: Kind
    family: str
    """The `model_type` of config.json."""
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_positions: int
    num_segments: int
    padding_token: int | None
    """In RoBERTa, this id is also the position of padding, and other positions count on from it."""
    norm_eps: float
    activation: Literal["silu", "gelu_tanh", "gelu"]

    @property
    def max_len(self) -> int:
        """The longest sequence that has positions, in tokens."""
        return self.num_positions - (0 if self.padding_token is None else self.padding_token + 1)

    @property
    def values_per_layer(self) -> int:
        """In its matrices."""
        return self.hidden_size * (4 * self.hidden_size + 2 * self.intermediate_size)


class Affine(NamedTuple):
    """A linear map's matrix or a LayerNorm's gain, and the bias that follows it."""

    weight: Matrix
    bias: Vector


class Embeddings(NamedTuple):
    """Tables whose rows add up to the first layer's input."""

    tokens: Matrix
    positions: Matrix
    segments: Matrix


class EncoderLayer(NamedTuple):
    """One block. BERT's norms follow their branches; here each begins the next branch instead, so
    the first is the embeddings' own, and one is left over at the end:

    x = attention_norm(x); x += o(attend(*split(qkv(x))))
    x = mlp_norm(x); x += down(activation(up(x)))
    """

    attention_norm: Affine
    qkv: Affine
    o: Affine
    mlp_norm: Affine
    up: Affine
    down: Affine


@dataclass(frozen=True)
class Dense:
    linear: Affine  # in float32
    tanh: bool


@dataclass(frozen=True)
class Normalize:
    """Scales a vector to a length of 1."""


@dataclass(frozen=True)
class Head:
    """From a sequence's last rows to its vector. A reranker's has one value, the logit."""

    poolings: tuple[Pooling, ...]
    """Their results are joined, and then go through `steps`."""
    steps: tuple[Dense | Normalize, ...]
    dimensions: int

    @property
    def normalizes(self) -> bool:
        return bool(self.steps) and isinstance(self.steps[-1], Normalize)
