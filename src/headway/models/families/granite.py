"""Granite: Llama with multipliers on its embeddings, attention, residuals and logits, dense or with
experts.

Granite 4 is saved as a hybrid even where it has no Mamba layers.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Self

from pydantic import Field, PositiveFloat

from headway.models.blocks.feed_forward import Dense
from headway.models.decoder import DECODER_TENSORS, DecoderConfig
from headway.models.family import Family, Names
from headway.models.gguf import GgufConfig
from headway.models.parsing import Count, NotBuiltIn, Size
from headway.models.spec import FeedForward, LayerSpec, ModelSpec

_ATTENTION = ("attention", "full_attention")
"""As older and newer releases of transformers spell it in `layer_types`."""


class GraniteConfig(DecoderConfig):
    left_to_transformers: ClassVar[tuple[str, ...]] = ("attention_bias", "mlp_bias")

    embedding_multiplier: PositiveFloat = 1.0
    attention_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0
    """Divides the logits."""

    def describe(self) -> ModelSpec:
        ffn = self.feed_forward()
        layers = [
            LayerSpec(mixer, ffn, before=self.norm, residual_scale=self.residual_multiplier)
            for mixer in self.attention_layers(scale=self.attention_multiplier)
        ]
        return self.model(
            layers, embedding_scale=self.embedding_multiplier, logit_scale=1 / self.logits_scaling
        )

    def feed_forward(self) -> FeedForward:
        return self.dense()


class GraniteMoeConfig(GraniteConfig):
    """`intermediate_size` is that of one expert."""

    left_to_transformers = ("attention_bias",)

    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2

    @property
    def shared(self) -> Dense | None:
        return None

    def feed_forward(self) -> FeedForward:
        if self.shared and not self.num_local_experts:
            return self.shared
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        return self.experts(*sizes, shared=self.shared)


class GraniteSharedConfig(GraniteMoeConfig):
    shared_intermediate_size: Count = 0

    @property
    def shared(self) -> Dense | None:
        size = self.shared_intermediate_size
        return self.dense(size=size) if size else None


class GraniteHybridConfig(GraniteSharedConfig):
    shared_intermediate_size: Size = 1024
    position_embedding_type: str | None = None

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> Self:
        kinds = fields.get("layer_types")  # without them, transformers gives every layer Mamba
        if not isinstance(kinds, list) or any(kind not in _ATTENTION for kind in kinds):
            raise NotBuiltIn("a Mamba layer", "choose a model with only attention layers")
        return super().read({**fields, "layer_types": ["full_attention"] * len(kinds)})

    def is_rotary(self, layer: int) -> bool:
        return self.position_embedding_type == "rope"


class GraniteGguf(GgufConfig):
    """The converter writes a dense hybrid as this architecture too, with its unused Mamba keys."""

    architecture = "granite"
    interleaves_rope = True

    embedding_scale: PositiveFloat = 1.0
    residual_scale: PositiveFloat = 1.0
    logit_scale: PositiveFloat
    expert_shared_feed_forward_length: Size | None = None
    finetuned: bool = Field(True, alias="rope.scaling.finetuned")
    """For Granite, llama.cpp takes this to say whether there are rotary embeddings at all."""

    @classmethod
    def read(cls, metadata: Mapping[str, Any]) -> Self:
        mamba = f"{cls.architecture}.ssm."
        return super().read({k: v for k, v in metadata.items() if not k.startswith(mamba)})

    def config_fields(self, vocab_size: int) -> dict[str, Any]:
        fields = super().config_fields(vocab_size)
        if not self.finetuned:
            fields["attention.rope_pattern"] = [False] * self.layer_count
        if self.expert_shared_feed_forward_length:
            fields["intermediate_size"] = self.expert_shared_feed_forward_length
        return fields | {
            "embedding_multiplier": self.embedding_scale,
            "attention_multiplier": self.scale or self.head_dim**-0.5,
            "residual_multiplier": self.residual_scale,
            "logits_scaling": self.logit_scale,
        }


class GraniteMoeGguf(GraniteGguf):
    architecture = "granitemoe"

    expert_count: Count
    expert_used_count: Size

    def config_fields(self, vocab_size: int) -> dict[str, Any]:
        return super().config_fields(vocab_size) | {
            "intermediate_size": max(self.per_layer(self.feed_forward_length)),
            "shared_intermediate_size": self.expert_shared_feed_forward_length or 0,
            "num_local_experts": self.expert_count,
            "num_experts_per_tok": self.expert_used_count,
        }


# transformers has renamed these three, but saves them under their first names unless told not to.
_ROUTER = "block_sparse_moe.router.layer", "block_sparse_moe.router"
_GATE_UP = "block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"
_DOWN = "block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"

_MOE_TENSORS = DECODER_TENSORS | {
    "ffn.router": Names(_ROUTER, "ffn_gate_inp"),
    "ffn.experts.gate.weight": Names(_GATE_UP, "ffn_gate_exps.weight"),
    "ffn.experts.up.weight": Names(_GATE_UP, "ffn_up_exps.weight"),
    "ffn.experts.down.weight": Names(_DOWN, "ffn_down_exps.weight"),
    "ffn.shared.gate": Names("shared_mlp.input_linear", "ffn_gate_shexp"),
    "ffn.shared.up": Names("shared_mlp.input_linear", "ffn_up_shexp"),
    "ffn.shared.down": Names("shared_mlp.output_linear", "ffn_down_shexp"),
    "ffn.gate": Names("shared_mlp.input_linear", "ffn_gate"),
    "ffn.up": Names("shared_mlp.input_linear", "ffn_up"),
    "ffn.down": Names("shared_mlp.output_linear", "ffn_down"),
}

_family = partial(Family, ignores_stated_tokenizer=True)

FAMILIES = (
    _family("granite", GraniteConfig, DECODER_TENSORS, GraniteGguf),
    _family("granitemoe", GraniteMoeConfig, _MOE_TENSORS),
    _family("granitemoeshared", GraniteSharedConfig, _MOE_TENSORS, GraniteMoeGguf),
    _family("granitemoehybrid", GraniteHybridConfig, _MOE_TENSORS),
)
