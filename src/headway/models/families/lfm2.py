"""LFM2 and LFM2.5, dense and with experts: short gated convolutions replace most attention."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import AliasChoices, Field, PositiveFloat

from headway.models.blocks.feed_forward import Dense, Experts
from headway.models.blocks.recurrent import ShortConv
from headway.models.decoder import DECODER_TENSORS, DecoderConfig, expert_tensors
from headway.models.family import Family, Names
from headway.models.gguf import SIGMOID_GATING, GgufConfig
from headway.models.parsing import (
    Count,
    NotBuiltIn,
    Size,
    require_multiple,
    require_range,
    unsupported,
)
from headway.models.spec import LayerSpec, ModelSpec


class _Lfm2BaseConfig(DecoderConfig):
    """What the dense models and those with experts share."""

    neutral_values: ClassVar[Mapping[str, object]] = {
        **DecoderConfig.neutral_values,
        "conv_bias": False,
    }
    left_to_transformers = ("conv_bias",)
    layer_kinds = ("full_attention", "conv")

    num_key_value_heads: Size = 8
    max_position_embeddings: Size = 128_000
    rms_norm_eps: PositiveFloat = Field(1e-5, alias="norm_eps")
    rope_theta: float = 1e6
    tie_word_embeddings: bool = Field(
        True, validation_alias=AliasChoices("tie_embedding", "tie_word_embeddings")
    )
    taps: Size = Field(3, alias="conv_L_cache")
    full_attn_idxs: list[int] | None = None
    """The layers with attention, in configs that are older than `layer_types`."""

    def describe(self) -> ModelSpec:
        return self.model(
            [
                LayerSpec(
                    attention if self._attends(index) else self._short_conv(),
                    self.feed_forward(index),
                    before=self.norm,
                )
                for index, attention in enumerate(self.attention_layers(qk_norm=self.norm))
            ]
        )

    def feed_forward(self, layer: int) -> Dense | Experts:
        return self.dense("silu")

    def _attends(self, layer: int) -> bool:
        if self.layer_types is not None:
            return self.layer_types[layer] != "conv"
        return self.full_attn_idxs is None or layer in self.full_attn_idxs

    def _short_conv(self) -> ShortConv:
        require_multiple("hidden_size", self.hidden_size, 16)
        require_range("conv_L_cache", self.taps, 2, 16)
        return ShortConv(channels=self.hidden_size, taps=self.taps)


class Lfm2Config(_Lfm2BaseConfig):
    intermediate_size: Size = Field(
        12_288, validation_alias=AliasChoices("block_ff_dim", "intermediate_size")
    )
    block_auto_adjust_ff_dim: bool = True
    """If true, the feed-forward has about two thirds of `intermediate_size`."""
    block_ffn_dim_multiplier: float | None = Field(1.0, gt=0, le=1024)
    block_multiple_of: Size = 256

    def feed_forward(self, layer: int) -> Dense:
        size = self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            size = 2 * size // 3
            if self.block_ffn_dim_multiplier is not None:
                size = int(self.block_ffn_dim_multiplier * size)
                size += -size % self.block_multiple_of
        return self.dense("silu", size)


class Lfm2VlConfig(Lfm2Config):
    tie_word_embeddings: bool = True
    """The outer config decides this, whatever `tie_embedding` says in `text_config`."""

    @classmethod
    def read(cls, fields: Mapping[str, Any]) -> Self:
        if "num_experts" in fields:
            raise NotBuiltIn("a language model with experts inside lfm2_vl")
        return super().read(fields)


class Lfm2MoeConfig(_Lfm2BaseConfig):
    layer_types: list[str]
    num_dense_layers: Count = 2
    num_experts: Size = 32
    num_experts_per_tok: Size = 4
    moe_intermediate_size: Size = 1792
    use_expert_bias: bool = True
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1.0

    def feed_forward(self, layer: int) -> Dense | Experts:
        if layer < self.num_dense_layers:
            return super().feed_forward(layer)
        return self.experts(
            self.num_experts,
            self.num_experts_per_tok,
            self.moe_intermediate_size,
            scoring="sigmoid",
            selection_bias=self.use_expert_bias,
            normalise=self.norm_topk_prob,
            sum_eps=1e-6,
            scale=self.routed_scaling_factor,
        )


class Lfm2Gguf(GgufConfig):
    """A layer with no KV heads is a convolution."""

    architecture = "lfm2"
    refused_keys = ("attention.sliding_window",)
    sizes_vary_by_layer = True

    taps: Size = Field(alias="shortconv.l_cache")

    def config_fields(self, vocab_size: int) -> dict[str, Any]:
        kv_heads = self.per_layer(self.heads if self.kv_heads is None else self.kv_heads)
        return super().config_fields(vocab_size) | {
            "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
            "conv_L_cache": self.taps,
            "norm_eps": self.norm_eps,
            "block_auto_adjust_ff_dim": False,
        }


class Lfm2MoeGguf(Lfm2Gguf):
    architecture = "lfm2moe"

    leading_dense_block_count: Count = 0
    expert_count: Size
    expert_used_count: Size
    expert_feed_forward_length: Size
    expert_gating_func: int

    def config_fields(self, vocab_size: int) -> dict[str, Any]:
        if self.expert_gating_func != SIGMOID_GATING:
            raise unsupported(f"{self.architecture}.expert_gating_func={self.expert_gating_func}")
        return super().config_fields(vocab_size) | {
            "num_dense_layers": self.leading_dense_block_count,
            "num_experts": self.expert_count,
            "num_experts_per_tok": self.expert_used_count,
            "moe_intermediate_size": self.expert_feed_forward_length,
        }


_TENSORS = DECODER_TENSORS | {
    "mixer.before": Names("operator_norm", "attn_norm"),
    "mixer.q_norm": Names("self_attn.q_layernorm", "attn_q_norm"),
    "mixer.k_norm": Names("self_attn.k_layernorm", "attn_k_norm"),
    "mixer.o": Names("self_attn.out_proj", "attn_output"),
    "ShortConv.bcu": Names("conv.in_proj", "shortconv.in_proj"),
    "ShortConv.conv": Names("conv.conv.weight", "shortconv.conv.weight"),
    "ShortConv.o": Names("conv.out_proj", "shortconv.out_proj"),
    "ffn.before": Names("ffn_norm", "ffn_norm"),
    "ffn.gate": Names("feed_forward.w1", "ffn_gate"),
    "ffn.up": Names("feed_forward.w3", "ffn_up"),
    "ffn.down": Names("feed_forward.w2", "ffn_down"),
    "ffn.router": Names("feed_forward.gate", "ffn_gate_inp"),
    "ffn.selection_bias": Names("feed_forward.expert_bias", "exp_probs_b.bias"),
    **expert_tensors("feed_forward.experts", ("w1", "w3", "w2")),
    # Despite its names, this norm follows the last layer.
    "final_norm": Names("model.embedding_norm", "token_embd_norm"),
}

FAMILIES = (
    Family("lfm2", Lfm2Config, _TENSORS, Lfm2Gguf),
    Family("lfm2_moe", Lfm2MoeConfig, _TENSORS, Lfm2MoeGguf),
    Family(
        "lfm2_vl",
        Lfm2VlConfig,
        _TENSORS,
        is_multimodal=True,
        unused_tensors=("model.vision_tower.*", "model.multi_modal_projector.*"),
    ),
)
