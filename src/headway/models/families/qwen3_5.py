"""Qwen3.5, 3.6 and 3.8, dense or with experts: three layers in four are gated DeltaNet."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from headway.models.blocks.attention import Attention
from headway.models.blocks.feed_forward import Experts
from headway.models.blocks.recurrent import DeltaRule
from headway.models.decoder import DECODER_TENSORS, DecoderConfig, expert_tensors
from headway.models.family import Family, Names, Place, read_activation
from headway.models.gguf import GgufConfig, inconsistent
from headway.models.parsing import (
    Count,
    NotBuiltIn,
    Size,
    VocabSize,
    require_multiple,
    require_range,
)
from headway.models.spec import DraftHead, FeedForward, LayerSpec, Mixer, ModelSpec


class Qwen35Config(DecoderConfig):
    neutral_values: ClassVar[Mapping[str, object]] = {
        **DecoderConfig.neutral_values,
        "attn_output_gate": True,
        "output_gate_type": ("silu", "swish"),
    }
    left_to_transformers = ("attention_bias",)
    has_partial_rope = True
    layer_kinds: ClassVar[tuple[str, ...]] = ("full_attention", "linear_attention")

    vocab_size: VocabSize = 248320
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 32768
    partial_rotary_factor: float | None = 0.25
    full_attention_interval: Size = 4
    linear_conv_kernel_dim: Size = 4
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    mtp_num_hidden_layers: Count | None = 1
    """Fine-tunes often keep this and lose the tensors, so only those show that there is a head."""
    tiled_heads: bool = Field(False, alias="ssm.tiled_heads")

    def describe(self) -> ModelSpec:
        ffn = self.feed_forward()
        model = self.model([LayerSpec(mixer, ffn, before=self.norm) for mixer in self.mixers()])
        if self.mtp_num_hidden_layers != 1:
            return model
        layer = LayerSpec(self.gated_attention(), ffn, before=self.norm)
        return replace(model, draft_head=DraftHead(self.hidden_size, layer, self.norm))

    def mixers(self) -> list[Mixer]:
        usual = [
            "linear_attention" if (layer + 1) % self.full_attention_interval else "full_attention"
            for layer in range(self.num_hidden_layers)
        ]
        linear, full = self.delta_rule(), self.gated_attention()
        kinds = self.per_layer("layer_types", self.layer_types or usual)
        return [linear if kind == "linear_attention" else full for kind in kinds]

    def gated_attention(self) -> Attention:
        return self.attention(qk_norm=self.norm, output_gate=True)

    def delta_rule(self) -> DeltaRule:
        keys, values = self.linear_num_key_heads, self.linear_num_value_heads
        require_multiple("linear_num_value_heads", values, keys, up_to=256)
        require_multiple("linear_key_head_dim", self.linear_key_head_dim, 16, up_to=512)
        require_multiple("linear_value_head_dim", self.linear_value_head_dim, 16, up_to=512)
        require_range("linear_conv_kernel_dim", self.linear_conv_kernel_dim, 2, 16)
        if read_activation(self.hidden_act, gated=True) != "silu":
            raise NotBuiltIn(f"the activation {self.hidden_act!r} in DeltaNet", "it must be silu")
        return DeltaRule(
            key_heads=keys,
            value_heads=values,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
            norm=self.norm,
            tiled_heads=self.tiled_heads,
        )

    def feed_forward(self) -> FeedForward:
        return self.dense()

    def rope_settings(self, sliding: bool) -> dict[str, Any]:
        """The sections of mrope are left out, because a text token has one position in them all."""
        part = self.partial_rotary_factor
        return {"partial_rotary_factor": 1 if part is None else part} | super().rope_settings(False)


class Qwen35MoeConfig(Qwen35Config):
    num_key_value_heads: Size | None = 2
    intermediate_size: Size = Field(512, alias="moe_intermediate_size")
    shared_expert_intermediate_size: Size = 512
    num_experts: Size = 256
    num_experts_per_tok: Size = 8

    def feed_forward(self) -> Experts:
        shared = self.dense(size=self.shared_expert_intermediate_size)
        sizes = self.num_experts, self.num_experts_per_tok, self.intermediate_size
        return self.experts(*sizes, shared=shared, shared_gate=True)


class Qwen35Gguf(GgufConfig):
    architecture = "qwen35"
    refused_keys = ("attention.sliding_window", "attention.rope_pattern")
    has_partial_rope = True

    sections: list[Count] = Field([], alias="rope.dimension_sections")
    """Of mrope. They change nothing for text."""
    full_attention_interval: Size = 4
    recurrent_layers: list[bool] | None = Field(None, alias="attention.recurrent_layers")
    taps: Size = Field(alias="ssm.conv_kernel")
    key_dim: Size = Field(alias="ssm.state_size")
    key_heads: Size = Field(alias="ssm.group_count")
    value_heads: Size = Field(alias="ssm.time_step_rank")
    values: Size = Field(alias="ssm.inner_size")

    def config_fields(self, vocab_size: int) -> dict[str, Any]:
        if self.values % self.value_heads:
            raise inconsistent(f"{self.value_heads} heads cannot share {self.values} values")
        recurrent = self.expand_pattern(self.recurrent_layers or self.full_attention_interval)
        return super().config_fields(vocab_size) | {
            "layer_types": ["linear_attention" if x else "full_attention" for x in recurrent],
            "partial_rotary_factor": None,  # not the default, since the RoPE's settings have it
            "linear_conv_kernel_dim": self.taps,
            "linear_key_head_dim": self.key_dim,
            "linear_value_head_dim": self.values // self.value_heads,
            "linear_num_key_heads": self.key_heads,
            "linear_num_value_heads": self.value_heads,
            "mtp_num_hidden_layers": self.nextn_predict_layers,
            "ssm.tiled_heads": True,
        }


class Qwen35MoeGguf(Qwen35Gguf):
    architecture = "qwen35moe"

    expert_count: Size
    expert_used_count: Size
    expert_feed_forward_length: Size
    expert_shared_feed_forward_length: Size

    def config_fields(self, vocab_size: int) -> dict[str, Any]:
        return super().config_fields(vocab_size) | {
            "num_experts": self.expert_count,
            "num_experts_per_tok": self.expert_used_count,
            "moe_intermediate_size": self.expert_feed_forward_length,
            "shared_expert_intermediate_size": self.expert_shared_feed_forward_length,
        }


def _head_dim(attention: Attention) -> int:
    return attention.head_dim


_QUERY_AND_GATE = Names(
    Place("self_attn.q_proj", interleave=_head_dim), Place("attn_q", interleave=_head_dim)
)

TENSORS = {
    **DECODER_TENSORS,
    "mixer.q": _QUERY_AND_GATE,
    "mixer.gate": _QUERY_AND_GATE,
    "DeltaRule.qkv": Names("linear_attn.in_proj_qkv", "attn_qkv"),
    "DeltaRule.gate": Names("linear_attn.in_proj_z", "attn_gate"),
    "DeltaRule.beta": Names("linear_attn.in_proj_b", "ssm_beta"),
    "DeltaRule.alpha": Names("linear_attn.in_proj_a", "ssm_alpha"),
    "DeltaRule.conv": Names("linear_attn.conv1d.weight", "ssm_conv1d.weight"),
    "DeltaRule.decay_rate": Names(
        Place("linear_attn.A_log", convert=lambda x: -np.exp(x)), "ssm_a"
    ),
    "DeltaRule.dt_bias": Names("linear_attn.dt_bias", "ssm_dt.bias"),
    "DeltaRule.norm": Names(Place("linear_attn.norm", has_norm_offset=False), "ssm_norm"),
    "DeltaRule.o": Names("linear_attn.out_proj", "ssm_out"),
    "ffn.before": Names("post_attention_layernorm", "post_attention_norm"),
    "ffn.router": Names("mlp.gate", "ffn_gate_inp"),
    **expert_tensors("mlp.experts"),
    "ffn.shared.gate": Names("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    "ffn.shared.up": Names("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    "ffn.shared.down": Names("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    "ffn.shared_gate": Names("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    "draft_head.layer": Names("mtp.layers.0", "blk.{}"),
    "draft_head.input": Names("mtp.fc", "blk.{}.nextn.eh_proj"),
    "draft_head.token_norm": Names("mtp.pre_fc_norm_embedding", "blk.{}.nextn.enorm"),
    "draft_head.hidden_norm": Names("mtp.pre_fc_norm_hidden", "blk.{}.nextn.hnorm"),
    "draft_head.final_norm": Names("mtp.norm", "blk.{}.nextn.shared_head_norm"),
}

UNUSED_TENSORS = ("visual.*", "model.visual.*", "mtp.*")
"""The vision tower, and the draft head, which is read only for speculation."""

_family = partial(
    Family,
    tensors=TENSORS,
    unused_tensors=UNUSED_TENSORS,
    safetensors_norm_offset=1.0,
    tokenizer_class="Qwen3_5Tokenizer",
    ignores_stated_tokenizer=True,
)

FAMILIES = (
    _family("qwen3_5", Qwen35Config, is_multimodal=True),
    _family("qwen3_5_text", Qwen35Config, gguf=Qwen35Gguf, ignores_stated_tokenizer=False),
    _family("qwen3_5_moe", Qwen35MoeConfig, is_multimodal=True),
    _family("qwen3_5_moe_text", Qwen35MoeConfig, gguf=Qwen35MoeGguf),
)
