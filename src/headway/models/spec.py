"""`ModelSpec`, which puts blocks together as a model, and the blocks around its layers."""

import math
from dataclasses import dataclass, replace

from headway.models.blocks.attention import Attention, LatentAttention, SlidingAttention
from headway.models.blocks.basic import Norm, RMSNorm, Shapes, TableShape, linear, part
from headway.models.blocks.feed_forward import Dense, DenseAndExperts, Experts
from headway.models.blocks.per_layer import PerLayerEmbedding, PerLayerInput
from headway.models.blocks.recurrent import DeltaRule, ShortConv
from headway.models.blocks.streams import HyperConnection, NgramInput, StreamMix
from headway.scheduling.tokens.state import LayerState, RecurrentState

Mixer = Attention | SlidingAttention | LatentAttention | DeltaRule | ShortConv
"""The part of a layer that moves information between positions."""

FeedForward = Dense | Experts | DenseAndExperts


@dataclass(frozen=True)
class LayerSpec:
    """Two residual branches, the mixer and then the feed-forward. Each of them computes

        x = after_sum(x + residual_scale * after(branch(before(x))))

    with norm weights of its own, such as "mixer.before.weight". A norm that is None is skipped.
    """

    mixer: Mixer
    ffn: FeedForward
    before: Norm | None = None
    after: Norm | None = None
    after_sum: Norm | None = None
    residual_scale: float = 1.0
    per_layer_input: PerLayerInput | None = None
    """A third residual branch, after those two."""
    output_scale: bool = False
    """If true, the residual stream is then multiplied by a learned number."""
    hyper: HyperConnection | None = None
    """If given, each of the two branches has one of these in place of its sum and its norms."""
    ngrams: NgramInput | None = None
    """Runs before the two branches. Only a layer with a recurrent mixer can have it."""

    @property
    def state(self) -> LayerState:
        """What a sequence keeps in this layer from one step to the next."""
        state = self.mixer.state
        if self.ngrams is None:
            return state
        assert isinstance(state, RecurrentState)
        return RecurrentState(state.values + self.ngrams.state_values)

    @property
    def shares_kv(self) -> int:
        """How many places before this layer the one is whose keys and values it reads, or 0."""
        return self.mixer.shares_kv if isinstance(self.mixer, Attention) else 0

    def tensors(self, width: int) -> Shapes:
        shapes = part("ngrams", self.ngrams, width)
        for name, branch in (("mixer", self.mixer), ("ffn", self.ffn)):
            shapes |= part(f"{name}.before", self.before, width)
            shapes |= part(f"{name}.hyper", self.hyper, width)
            shapes |= part(name, branch, width)
            shapes |= part(f"{name}.after", self.after, width)
            shapes |= part(f"{name}.after_sum", self.after_sum, width)
        shapes |= part("per_layer_input", self.per_layer_input, width)
        return shapes | {"output_scale": (1,)} if self.output_scale else shapes

    def matrix_values(self, width: int) -> int:
        """The size of the matrices that one token goes through, and so its multiplications."""
        ffn = self.ffn.experts if isinstance(self.ffn, DenseAndExperts) else self.ffn
        total = 0
        for name, shape in self.tensors(width).items():
            if name.endswith(".weight") and shape[1:] and not isinstance(shape, TableShape):
                if isinstance(ffn, Experts) and name.startswith("ffn.experts."):
                    shape = ffn.top_k, *shape[1:]
                total += math.prod(shape)
        return total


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
    per_layer: PerLayerEmbedding | None = None

    def tensors(self, width: int) -> Shapes:
        tables = {"tokens": self.vocab_size, "positions": self.positions, "segments": self.segments}
        shapes: Shapes = {f"{name}.weight": (rows, width) for name, rows in tables.items() if rows}
        return shapes | part("norm", self.norm, width) | part("per_layer", self.per_layer, width)


@dataclass(frozen=True)
class LMHead:
    """`scale * (weight @ x)`: a logit for each token of the vocabulary."""

    vocab_size: int
    scale: float = 1.0
    softcap: float | None = None
    """If given, each logit then becomes `softcap * tanh(logit / softcap)`."""

    def tensors(self, width: int) -> Shapes:
        return {"weight": (self.vocab_size, width)}


@dataclass(frozen=True)
class Classifier:
    """`out(tanh(dense(x)))` of a sequence's first token: a cross-encoder's score."""

    def tensors(self, width: int) -> Shapes:
        return linear("dense", width, width, bias=True) | linear("out", 1, width, bias=True)


@dataclass(frozen=True)
class DraftHead:
    """Multi-token prediction: one more layer, which guesses the token after the model's own.

    With h[p] the model's output after its final norm, and h[-1] zero, position p computes

        g[p] = final_norm(layer(input([token_norm(embedding[p]), hidden_norm(h[p - 1])])))

    and the model's `LMHead` turns g[p] into a guess at token p + 1. For the next guess, g[p] stands
    in for h[p]. The model must have an RMS norm as its final norm, and a plain `Embedding`.
    """

    hidden_size: int
    layer: LayerSpec
    norm: RMSNorm
    """The kind of all three norms."""

    @property
    def state(self) -> RecurrentState:
        """Beside its layer's state: h of the sequence's last position."""
        return RecurrentState(self.hidden_size)

    def tensors(self, width: int) -> Shapes:
        """Without its layer's."""
        shapes = linear("input", width, 2 * width)
        for name in ("token_norm", "hidden_norm", "final_norm"):
            shapes |= part(name, self.norm, width)
        return shapes


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model, or one pipeline stage of it, as backends run it. Parts that it lacks are None."""

    vocab_size: int
    hidden_size: int
    max_len: int
    """The longest sequence that the model was made for, in tokens."""
    embedding: Embedding | None
    layers: tuple[LayerSpec, ...]
    final_norm: Norm | StreamMix | None = None
    head: LMHead | None = None
    classifier: Classifier | None = None
    draft_head: DraftHead | None = None
    received_values: int = 0
    """In a stage after the first, the size of the per-layer vectors that come with each row."""

    @property
    def streams(self) -> int:
        """How many residual streams there are. Each starts as a copy of the embedding."""
        hyper = self.layers[0].hyper
        return hyper.count if hyper else 1

    @property
    def per_layer_values(self) -> int:
        """The size of the per-layer vectors, which travel with each row beside its streams."""
        if self.embedding and (per_layer := self.embedding.per_layer):
            return per_layer.layers * per_layer.size
        return self.received_values

    @property
    def stateful_parts(self) -> tuple[LayerSpec | DraftHead, ...]:
        """All that have a `state`."""
        head = self.draft_head
        return (*self.layers, head.layer, head) if head else self.layers

    @property
    def cuts(self) -> list[int]:
        """The layers at which a stage after the first may start. A layer that shares keys and
        values must stay in one stage with the layer that computes them."""
        sources = [index - layer.shares_kv for index, layer in enumerate(self.layers)]
        return [cut for cut in range(1, len(sources)) if min(sources[cut:]) >= cut]

    @property
    def is_causal(self) -> bool:
        mixers = (layer.mixer for layer in self.layers)
        return all(mixer.causal for mixer in mixers if isinstance(mixer, Attention))

    @property
    def max_layer_values(self) -> int:
        return max(layer.matrix_values(self.hidden_size) for layer in self.layers)

    def stage(self, layers: range) -> "ModelSpec":
        """The part of the model that a pipeline stage with these layers runs. The last stage keeps
        the embedding if a draft head needs it."""
        stage = replace(self, layers=self.layers[layers.start : layers.stop])
        if layers.stop < len(self.layers):
            stage = replace(stage, final_norm=None, head=None, classifier=None, draft_head=None)
        if layers.start > 0 and not stage.draft_head:
            stage = replace(stage, embedding=None, received_values=self.per_layer_values)
        return stage
