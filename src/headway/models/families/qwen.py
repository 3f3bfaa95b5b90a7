"""Qwen2 and 2.5, which add biases to Llama's q, k and v, and Qwen3, which norms q and k instead
and may have experts."""

from typing import Any

from pydantic import AliasChoices, Field

from headway.models.decoder import DECODER_TENSORS, DecoderConfig, expert_tensors
from headway.models.family import Family, Names
from headway.models.gguf import GgufConfig
from headway.models.parsing import Count, Size
from headway.models.spec import FeedForward, LayerSpec, ModelSpec


class Qwen2Config(DecoderConfig):
    can_slide = True

    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: int = 28

    def describe(self) -> ModelSpec:
        return self.llama_model(self.attention_layers(qkv_bias=True))

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def is_sliding(self, layer: int) -> bool:
        return layer >= self.max_window_layers


class Qwen3Config(Qwen2Config):
    left_to_transformers = ("attention_bias",)

    head_dim: Size | None = 128

    def describe(self) -> ModelSpec:
        return self.llama_model(self.attention_layers(qk_norm=self.norm))


class Qwen3MoeConfig(Qwen3Config):
    head_dim: Size | None = None
    num_key_value_heads: Size | None = 4
    intermediate_size: Size = 6144
    moe_intermediate_size: Size = 768
    num_experts: Count = Field(
        128, validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: Size = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] | None = None

    def describe(self) -> ModelSpec:
        # transformers gives every layer the window, whatever `layer_types` says.
        mixer = self.attention(sliding=True, qk_norm=self.norm)
        layers = range(self.num_hidden_layers)
        return self.model([LayerSpec(mixer, self._ffn(i), before=self.norm) for i in layers])

    def _ffn(self, layer: int) -> FeedForward:
        is_dense = layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step
        if is_dense or not self.num_experts:
            return self.dense()
        sizes = self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        return self.experts(*sizes, normalise=self.norm_topk_prob)


class Qwen2Gguf(GgufConfig):
    architecture = "qwen2"


class Qwen3Gguf(GgufConfig):
    architecture = "qwen3"


class Qwen3MoeGguf(GgufConfig):
    architecture = "qwen3moe"
    refused_keys = ("attention.sliding_window", "attention.rope_pattern")

    expert_count: Size
    expert_used_count: Size
    expert_feed_forward_length: Size

    def config_fields(self, vocab_size: int) -> dict[str, Any]:
        return super().config_fields(vocab_size) | {
            "num_experts": self.expert_count,
            "num_experts_per_tok": self.expert_used_count,
            "moe_intermediate_size": self.expert_feed_forward_length,
            "norm_topk_prob": True,  # the file has no key for it, and llama.cpp always normalises
        }


_MOE_TENSORS = {
    **DECODER_TENSORS,
    "ffn.router": Names("mlp.gate", "ffn_gate_inp"),
    **expert_tensors("mlp.experts"),
}

FAMILIES = (
    Family(
        "qwen2",
        Qwen2Config,
        DECODER_TENSORS,
        Qwen2Gguf,
        tokenizer_class="Qwen2Tokenizer",
        ignores_stated_tokenizer=True,
    ),
    Family("qwen3", Qwen3Config, DECODER_TENSORS, Qwen3Gguf, tokenizer_class="Qwen2Tokenizer"),
    Family(
        "qwen3_moe", Qwen3MoeConfig, _MOE_TENSORS, Qwen3MoeGguf, tokenizer_class="Qwen2Tokenizer"
    ),
)
