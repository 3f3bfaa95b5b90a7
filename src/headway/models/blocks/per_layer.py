"""Per-layer embeddings: each token brings a short vector of its own to every layer."""

from dataclasses import dataclass

from headway.models.blocks.basic import Activation, RMSNorm, Shapes, TableShape, linear, part


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding:
    """`(norm(projection(x) / sqrt(width)) + sqrt(size) * tokens[token]) / sqrt(2)`

    `x` is the first layer's input. The result is a vector of `size` for each of the model's layers,
    and `norm` goes vector by vector.
    """

    vocab_size: int
    layers: int
    size: int
    """A multiple of 16."""
    norm: RMSNorm

    def tensors(self, width: int) -> Shapes:
        return {
            "tokens.weight": TableShape(self.vocab_size, self.layers * self.size),
            **linear("projection", self.layers * self.size, width),
            **part("norm", self.norm, self.size),
        }


@dataclass(frozen=True, kw_only=True)
class PerLayerInput:
    """`after(out(activation(gate(x)) * the layer's vector))`, where `x` is the residual stream."""

    index: int
    """Which of the vectors of the model's `PerLayerEmbedding` is this layer's."""
    size: int
    activation: Activation
    after: RMSNorm

    def tensors(self, width: int) -> Shapes:
        shapes = linear("gate", self.size, width) | linear("out", width, self.size)
        return shapes | part("after", self.after, width)
