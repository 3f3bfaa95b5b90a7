"""An encoder as the backends see it: one shape and one set of tensors for every model family."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from headway.checkpoints.architecture import Matrix, Vector
from headway.checkpoints.encoder.head import Normalize, Pooling, PoolingHead, Projection
from headway.checkpoints.quantised import floats
from headway.checkpoints.weights import Weights
from headway.models.spec import ModelSpec

__all__ = ["Normalize", "Pooling"]
Kind = Literal["embedder", "reranker"]
Head = PoolingHead
Dense = Projection


@dataclass(frozen=True)
class EncoderConfig:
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


class EncoderWeights:
    def __init__(self, source: Weights, layers: int) -> None:
        self._source, self._layers, self.table_nbytes = source, layers, source.table_nbytes

    def embeddings(self) -> Embeddings:
        t = self._source.embedding()
        return Embeddings(
            t["tokens.weight"], floats(t["positions.weight"]), floats(t["segments.weight"])
        )

    def layer(self, index: int) -> EncoderLayer:
        t = self._source.layer(index)
        return EncoderLayer(
            self._norm_before(index),
            _affine(t, "mixer.q", "mixer.k", "mixer.v"),
            *(_affine(t, x) for x in ("mixer.o", "mixer.after_sum", "ffn.up", "ffn.down")),
        )

    def final_norm(self) -> Affine:
        return self._norm_before(self._layers)

    def _norm_before(self, index: int) -> Affine:
        if index:
            return _affine(self._source.layer(index - 1), "ffn.after_sum")
        return _affine(self._source.embedding(), "norm")


def _affine(t: dict[str, Any], *names: str) -> Affine:
    return Affine(
        *(np.concatenate([floats(t[f"{n}.{x}"]) for n in names]) for x in ("weight", "bias"))
    )


@dataclass(frozen=True)
class Bert:
    config: EncoderConfig
    weights: EncoderWeights


def bert_of(spec: ModelSpec, weights: Weights) -> Bert:
    first: Any = spec.layers[0]
    assert spec.embedding
    config = EncoderConfig(
        spec.vocab_size,
        spec.hidden_size,
        first.ffn.intermediate_size,
        len(spec.layers),
        first.mixer.heads,
        spec.embedding.positions,
        spec.embedding.segments,
        spec.embedding.padding_token,
        first.after_sum.eps,
        first.ffn.activation,
    )
    return Bert(config, EncoderWeights(weights, len(spec.layers)))
