"""gpt-oss: experts with biases, attention with sinks, and a short window in every other layer."""

from typing import Any

from pydantic import Field, PositiveFloat

from headway.models.blocks.feed_forward import ClampedSwiGLU, Dense
from headway.models.decoder import DECODER_TENSORS, DecoderConfig
from headway.models.family import Family, Names, Place
from headway.models.gguf import GgufConfig
from headway.models.parsing import Count, Size
from headway.models.spec import LayerSpec, ModelSpec

_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


class GptOssConfig(DecoderConfig):
    can_slide = True

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Size = 131072
    rms_norm_eps: PositiveFloat = 1e-5
    rope_theta: float = 150_000.0
    sliding_window: Count | None = 128
    attention_bias: bool = True
    num_local_experts: Size = 128
    num_experts_per_tok: Size = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0

    def describe(self) -> ModelSpec:
        activation = ClampedSwiGLU(self.swiglu_alpha, self.swiglu_limit)
        ffn = self.experts(
            self.num_local_experts,
            self.num_experts_per_tok,
            self.intermediate_size,
            expert=Dense(self.intermediate_size, activation, bias=True),
            router_bias=True,
        )
        bias = self.attention_bias
        mixers = self.attention_layers(sinks=True, qkv_bias=bias, o_bias=bias)
        return self.model([LayerSpec(mixer, ffn, before=self.norm) for mixer in mixers])

    def is_sliding(self, layer: int) -> bool:
        return layer % 2 == 0

    def rope_settings(self, sliding: bool) -> dict[str, Any]:
        if self.rope_parameters is None and not self.rope_scaling:
            return self.with_rope_defaults(_YARN, self.rope_theta)
        return super().rope_settings(sliding)


class GptOssGguf(GgufConfig):
    architecture = "gpt-oss"
    default_window_pattern = 2

    expert_count: Size
    expert_used_count: Size
    expert_feed_forward_length: Size
    truncate: bool = Field(False, alias="rope.scaling.yarn_truncate")
    """Most files are older than this key. The models were trained without truncation."""

    def config_fields(self, vocab_size: int) -> dict[str, Any]:
        return super().config_fields(vocab_size) | {
            "num_local_experts": self.expert_count,
            "num_experts_per_tok": self.expert_used_count,
            "intermediate_size": self.expert_feed_forward_length,
        }


def _experts(name: str, interleave: int = 0) -> tuple[Place, Place]:
    """In MXFP4 as published, or in floats, which transformers stores transposed."""
    stored = f"mlp.experts.{name}"
    return (
        Place(f"{stored}_blocks", interleave=interleave),
        Place(stored, interleave=interleave, transposed=True),
    )


_GATE_UP = _experts("gate_up_proj", interleave=1)
_GATE_UP_BIAS = Place("mlp.experts.gate_up_proj_bias", interleave=1)
_TENSORS = DECODER_TENSORS | {
    "mixer.sinks": Names("self_attn.sinks", "attn_sinks.weight"),
    "ffn.before": Names("post_attention_layernorm", "post_attention_norm"),
    "ffn.router": Names("mlp.router", "ffn_gate_inp"),
    "ffn.experts.gate.weight": Names(_GATE_UP, "ffn_gate_exps.weight"),
    "ffn.experts.up.weight": Names(_GATE_UP, "ffn_up_exps.weight"),
    "ffn.experts.down.weight": Names(_experts("down_proj"), "ffn_down_exps.weight"),
    "ffn.experts.gate.bias": Names(_GATE_UP_BIAS, "ffn_gate_exps.bias"),
    "ffn.experts.up.bias": Names(_GATE_UP_BIAS, "ffn_up_exps.bias"),
    "ffn.experts.down.bias": Names("mlp.experts.down_proj_bias", "ffn_down_exps.bias"),
}

FAMILIES = (Family("gpt_oss", GptOssConfig, _TENSORS, GptOssGguf, quant_method="mxfp4"),)
