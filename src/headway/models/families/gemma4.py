"""Gemma 4's text model: Gemma 3's layers, with larger heads in those that have no window.

Each size adds some of these:

| size | addition |
|---|---|
| E2B, E4B | Per-layer embeddings. Late layers read earlier layers' keys and values. |
| E2B | Those late layers have a feed-forward of twice the width. |
| 12B, 26B-A4B, 31B | Layers without a window have one projection for keys and values. |
| 26B-A4B | Experts beside the dense feed-forward. |
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from pydantic import Field, PositiveFloat

from headway.exceptions import CheckpointError
from headway.models.blocks.attention import Attention
from headway.models.blocks.feed_forward import DenseAndExperts
from headway.models.blocks.per_layer import PerLayerEmbedding, PerLayerInput
from headway.models.decoder import DecoderConfig, expert_tensors
from headway.models.families.gemma3 import GEMMA_TENSORS
from headway.models.family import Family, Names, read_activation
from headway.models.gguf import GgufConfig, inconsistent
from headway.models.parsing import (
    ConfigModel,
    Count,
    NotBuiltIn,
    Size,
    VocabSize,
    parse,
    require_multiple,
    unsupported,
)
from headway.models.spec import FeedForward, LayerSpec, LMHead, ModelSpec

_ROPE: dict[str, dict[str, Any]] = {
    "sliding_attention": {"rope_theta": 10_000.0},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}


class _HeadSizes(ConfigModel):
    head_dim: Size | None = None
    kv_heads: Size | None = Field(None, alias="num_key_value_heads")


class Gemma4Config(DecoderConfig):
    neutral_values: ClassVar[Mapping[str, object]] = {
        **DecoderConfig.neutral_values,
        "use_bidirectional_attention": "vision",  # only within an image
    }
    left_to_transformers = ("attention_bias",)
    can_slide = True

    vocab_size: VocabSize = 262144
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    hidden_act: str = Field("gelu_pytorch_tanh", alias="hidden_activation")
    sliding_window: Count | None = 512
    final_logit_softcapping: PositiveFloat | None = None

    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[int, dict[str, Any]] | None = None
    """transformers saves this in place of the two fields above, and then ignores them."""
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: bool = False

    hidden_size_per_layer_input: Count = 256
    vocab_size_per_layer_input: Count = 262144

    enable_moe_block: bool = False
    num_experts: Size | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None

    def describe(self) -> ModelSpec:
        layers = [
            LayerSpec(
                mixer,
                self._feed_forward(is_wide=self.use_double_wide_mlp and mixer.shares_kv > 0),
                before=self.norm,
                after=self.norm,
                per_layer_input=self._per_layer_input(index),
                output_scale=True,
            )
            for index, mixer in enumerate(self._mixers())
        ]
        model = self.model(layers, embedding_scale=math.sqrt(self.hidden_size))
        assert model.embedding
        return replace(
            model,
            embedding=replace(model.embedding, per_layer=self._per_layer_embedding()),
            head=LMHead(self.vocab_size, softcap=self.final_logit_softcapping),
        )

    def is_sliding(self, layer: int) -> bool:
        return (layer + 1) % 6 != 0

    def rope_settings(self, sliding: bool) -> dict[str, Any]:
        if self.rope_parameters is None and not self.rope_scaling:
            return _ROPE["sliding_attention" if sliding else "full_attention"]
        if self.rope_scaling or not (stated := self.rope_parameters_by_type(sliding)):
            raise unsupported(
                "one set of RoPE settings for all of this family's layers",
                "put them in rope_parameters, under full_attention and sliding_attention",
            )
        return self.with_rope_defaults(stated, self.rope_theta)

    def _mixers(self) -> list[Attention]:
        sliding = self.sliding_layers()
        if sliding[-1]:  # transformers would take its window away
            raise NotBuiltIn("a window in the last layer")
        first_shared = len(sliding) - self.num_kv_shared_layers
        sources = {kind: index for index, kind in enumerate(sliding) if index < first_shared}
        mixers: list[Attention] = []
        for index, kind in enumerate(sliding):
            mixer = self.attention(
                sliding=kind,
                scale=1.0,
                qk_norm=self.norm,
                v_norm=self.norm,
                k_as_v=self.attention_k_eq_v and not kind,
                **self._head_sizes(index, kind),
            )
            if index >= first_shared:
                if kind not in sources or mixers[sources[kind]] != mixer:
                    raise CheckpointError(
                        f"layer {index} is to share keys and values, and no earlier layer has its "
                        "type and sizes; correct the number of shared layers"
                    )
                mixer = replace(mixer, shares_kv=index - sources[kind])
            mixers.append(mixer)
        return mixers

    def _head_sizes(self, layer: int, sliding: bool) -> dict[str, Any]:
        """Those in which the layer differs from the config's own."""
        stated: dict[str, Any] = {}
        if "per_layer_config" in self.model_fields_set:
            stated = (self.per_layer_config or {}).get(layer, {})
        elif not sliding:
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            stated = {"head_dim": self.global_head_dim, "num_key_value_heads": kv_heads}
        for name in sorted(stated.keys() - {"head_dim", "num_key_value_heads"}):
            raise NotBuiltIn(f"{name!r:.60} in per_layer_config")
        return parse(_HeadSizes, stated, "per_layer_config").model_dump(exclude_none=True)

    def _feed_forward(self, *, is_wide: bool) -> FeedForward:
        dense = self.dense(size=self.intermediate_size * (2 if is_wide else 1))
        if not self.enable_moe_block:
            return dense
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise CheckpointError(
                "config.json has enable_moe_block, and lacks num_experts, top_k_experts or "
                "moe_intermediate_size; add them"
            )
        sizes = self.num_experts, self.top_k_experts, self.moe_intermediate_size
        experts = self.experts(*sizes, expert_scales=True)
        return DenseAndExperts(dense=dense, experts=experts, norm=self.norm)

    def _per_layer_embedding(self) -> PerLayerEmbedding | None:
        if not (size := self.hidden_size_per_layer_input):
            return None
        require_multiple("hidden_size_per_layer_input", size, 16)
        if (rows := self.vocab_size_per_layer_input) < self.vocab_size:
            raise unsupported(f"vocab_size_per_layer_input={rows} with {self.vocab_size} tokens")
        layers = self.num_hidden_layers
        return PerLayerEmbedding(vocab_size=rows, layers=layers, size=size, norm=self.norm)

    def _per_layer_input(self, layer: int) -> PerLayerInput | None:
        if not (size := self.hidden_size_per_layer_input):
            return None
        activation = read_activation(self.hidden_act, gated=True)
        return PerLayerInput(index=layer, size=size, activation=activation, after=self.norm)


class Gemma4UnifiedConfig(Gemma4Config):
    """The 12B model, which differs in how it reads images and sound."""

    max_position_embeddings: Size = 262144
    sliding_window: Count | None = 1024
    hidden_size_per_layer_input: Count = 0


class Gemma4Gguf(GgufConfig):
    """The keys without "_swa" are for the layers that have no window."""

    architecture = "gemma4"
    refused_keys = ("attention.rope_pattern",)
    sizes_vary_by_layer = True
    scales_sliding_rope = False

    sliding_key_length: Size = Field(alias="attention.key_length_swa")
    sliding_value_length: Size = Field(alias="attention.value_length_swa")
    sliding_rope_length: Size | None = Field(None, alias="rope.dimension_count_swa")
    shared_kv_layers: Count = Field(0, alias="attention.shared_kv_layers")
    embedding_length_per_layer_input: Count = 0
    final_logit_softcapping: float = Field(0, ge=0)
    expert_count: Count = 0
    expert_used_count: Count = 0
    expert_feed_forward_length: Count = 0

    def config_fields(self, vocab_size: int) -> dict[str, Any]:
        fields = super().config_fields(vocab_size)
        full = [i for i, kind in enumerate(fields["layer_types"]) if kind == "full_attention"]
        if "rope_freqs.weight" not in self.tensor_names:  # it says which dimensions do not turn
            raise inconsistent("there is no tensor rope_freqs.weight")
        heads = {
            layer: {
                "head_dim": self.head_dim if layer in full else self.sliding_key_length,
                "num_key_value_heads": kv_heads,
            }
            for layer, kv_heads in enumerate(self.per_layer(self.kv_heads or self.heads))
        }
        values = (f"blk.{layer}.attn_{name}.weight" for layer in full for name in ("v", "qkv"))
        widths = self.per_layer(self.feed_forward_length)
        return fields | {
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],  # the tensors' shapes check the rest
            "per_layer_config": heads,
            "attention_k_eq_v": self.tensor_names.isdisjoint(values),
            "num_kv_shared_layers": self.shared_kv_layers,
            "hidden_size_per_layer_input": self.embedding_length_per_layer_input,
            "vocab_size_per_layer_input": vocab_size,
            "final_logit_softcapping": self.final_logit_softcapping or None,
            "enable_moe_block": self.expert_count > 0,
            "num_experts": self.expert_count or None,
            "top_k_experts": self.expert_used_count or None,
            "moe_intermediate_size": self.expert_feed_forward_length or None,
        }

    def sliding_rope(self) -> dict[str, Any]:
        return {"rope_theta": self.sliding_theta or 10_000}

    def check_head_sizes(self) -> None:
        super().check_head_sizes()
        for key, size in [
            ("attention.value_length_swa", self.sliding_value_length),
            ("rope.dimension_count_swa", self.sliding_rope_length),
        ]:
            if size not in (None, self.sliding_key_length):
                raise unsupported(f"{key}={size} with keys of {self.sliding_key_length}")


_TENSORS = GEMMA_TENSORS | {
    "embedding.per_layer.tokens": Names("model.embed_tokens_per_layer", "per_layer_token_embd"),
    "embedding.per_layer.projection": Names(
        "model.per_layer_model_projection", "per_layer_model_proj"
    ),
    "embedding.per_layer.norm": Names("model.per_layer_projection_norm", "per_layer_proj_norm"),
    "ffn.dense_after": Names("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    "ffn.router_before.weight": Names("router.scale", "ffn_gate_inp.scale"),
    "ffn.router": Names("router.proj", "ffn_gate_inp"),
    "ffn.expert_scales": Names("router.per_expert_scale", "ffn_down_exps.scale"),
    "ffn.experts_before": Names("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    **expert_tensors("experts"),
    "ffn.experts_after": Names("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    "per_layer_input.gate": Names("per_layer_input_gate", "inp_gate"),
    "per_layer_input.out": Names("per_layer_projection", "proj"),
    "per_layer_input.after": Names("post_per_layer_input_norm", "post_norm"),
    "output_scale": Names("layer_scalar", "layer_output_scale.weight"),
}
_UNUSED = (
    *("model.vision_*", "model.audio_tower.*", "model.embed_vision.*", "model.embed_audio.*"),
    # Google's files have these even in the layers that read another layer's keys and values.
    *("*.self_attn.[kv]_proj.weight", "*.self_attn.k_norm.weight"),
    *("blk.*.attn_[kv].weight", "blk.*.attn_k_norm.weight"),
)

_family = partial(Family, tensors=_TENSORS, unused_tensors=_UNUSED)

FAMILIES = (
    _family("gemma4", Gemma4Config, is_multimodal=True),
    _family("gemma4_text", Gemma4Config, gguf=Gemma4Gguf),
    _family("gemma4_unified", Gemma4UnifiedConfig, is_multimodal=True),
    _family("gemma4_unified_text", Gemma4UnifiedConfig),
)
