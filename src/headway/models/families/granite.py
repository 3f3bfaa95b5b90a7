"""Dense Granite: Llama with multipliers on its embeddings, attention, residuals and logits.

Granite 4's dense models are saved as hybrids that have no Mamba layers and no experts.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import Field, PositiveFloat

from headway.models.decoder import DECODER_TENSORS, DecoderConfig
from headway.models.family import Family, Names
from headway.models.gguf import GgufConfig
from headway.models.parsing import NotBuiltIn, Size
from headway.models.spec import LayerSpec, ModelSpec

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
        ffn = self.dense()
        layers = [
            LayerSpec(mixer, ffn, before=self.norm, residual_scale=self.residual_multiplier)
            for mixer in self.attention_layers(scale=self.attention_multiplier)
        ]
        return self.model(
            layers, embedding_scale=self.embedding_multiplier, logit_scale=1 / self.logits_scaling
        )


class GraniteHybridConfig(GraniteConfig):
    left_to_transformers = ("attention_bias",)

    intermediate_size: Size = Field(1024, alias="shared_intermediate_size")
    """config.json's own `intermediate_size` is that of an expert."""
    position_embedding_type: str | None = None

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> Self:
        # If config.json is silent, transformers gives every layer Mamba and eight experts.
        kinds, experts = fields.get("layer_types"), fields.get("num_local_experts", 8)
        if not isinstance(kinds, list) or any(kind not in _ATTENTION for kind in kinds):
            raise NotBuiltIn("a Mamba layer", "choose a model with only attention layers")
        if experts != 0:
            raise NotBuiltIn(f"num_local_experts={experts!r:.60}", "choose a dense model")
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
        return super().read({k: v for k, v in metadata.items() if not k.startswith("granite.ssm.")})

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


_HYBRID_TENSORS = DECODER_TENSORS | {
    "ffn.gate": Names("shared_mlp.input_linear"),
    "ffn.up": Names("shared_mlp.input_linear"),
    "ffn.down": Names("shared_mlp.output_linear"),
}

FAMILIES = (
    Family("granite", GraniteConfig, DECODER_TENSORS, GraniteGguf, ignores_stated_tokenizer=True),
    Family("granitemoehybrid", GraniteHybridConfig, _HYBRID_TENSORS, ignores_stated_tokenizer=True),
)
