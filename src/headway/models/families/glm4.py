"""GLM-4.7-Flash: latent attention, and experts after the first layer. In GGUF it has DeepSeek's
architecture, whose other models load only if they have no option that GLM lacks."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field, PositiveFloat

from headway.models.blocks.attention import LatentAttention
from headway.models.blocks.basic import RMSNorm
from headway.models.blocks.feed_forward import Experts
from headway.models.decoder import DECODER_TENSORS, DecoderConfig, expert_tensors
from headway.models.family import Family, Names, Place, rope_order
from headway.models.gguf import SIGMOID_GATING, GgufConfig, inconsistent
from headway.models.parsing import Count, NotBuiltIn, Size, require_multiple, unsupported
from headway.models.rope import read_rope
from headway.models.spec import FeedForward, LayerSpec, ModelSpec

_LARGEST_SIZES = {
    "q_lora_rank": 65_536,
    "kv_lora_rank": 768,
    "qk_nope_head_dim": 512,
    "qk_rope_head_dim": 256,
    "v_head_dim": 512,
}


class Glm4MoeLiteConfig(DecoderConfig):
    neutral_values: ClassVar[Mapping[str, object]] = {
        **DecoderConfig.neutral_values,
        "rope_interleave": True,
        "scoring_func": "sigmoid",
    }
    left_to_transformers = ("attention_bias", "rope_interleave")

    max_position_embeddings: Size = 202_752
    rms_norm_eps: PositiveFloat = 1e-5

    q_lora_rank: Size | None = 768
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Size = 192
    qk_rope_head_dim: Size = 64
    v_head_dim: Size = 256
    latent_norm_eps: PositiveFloat = Field(1e-6, alias="attention.latent_norm_eps")
    """Of the two norms inside attention. llama.cpp gives them the model's epsilon, and transformers
    a constant."""

    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    first_k_dense_replace: Count = 1
    moe_intermediate_size: Size = 1536
    n_routed_experts: Size = Field(
        64, validation_alias=AliasChoices("num_local_experts", "n_routed_experts")
    )
    n_shared_experts: Count = 1
    num_experts_per_tok: Size = 4
    n_group: Size = 1
    topk_group: Size = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1.8

    def describe(self) -> ModelSpec:
        kinds = self.mlp_layer_types or [
            "dense" if layer < self.first_k_dense_replace else "sparse"
            for layer in range(self.num_hidden_layers)
        ]
        mixer = self._mixer()
        ffns: dict[str, FeedForward] = {"dense": self.dense(), "sparse": self._experts()}
        layers = self.per_layer("mlp_layer_types", kinds)
        return self.model([LayerSpec(mixer, ffns[kind], before=self.norm) for kind in layers])

    def _mixer(self) -> LatentAttention:
        if self.q_lora_rank is None:
            raise NotBuiltIn("latent attention without q_lora_rank")
        for name, most in _LARGEST_SIZES.items():
            require_multiple(name, getattr(self, name), 32, up_to=most)
        settings = self.rope_settings(sliding=False)
        if (kind := settings.get("rope_type", settings.get("type", "default"))) != "default":
            raise NotBuiltIn(f"RoPE scaling of the type {kind!r:.60} with latent attention")
        rope, _ = read_rope(settings, self.qk_rope_head_dim)
        return LatentAttention(
            heads=self.num_attention_heads,
            q_rank=self.q_lora_rank,
            kv_rank=self.kv_lora_rank,
            plain_dim=self.qk_nope_head_dim,
            value_dim=self.v_head_dim,
            scale=(self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5,
            rope=rope,
            norm=RMSNorm(self.latent_norm_eps),
        )

    def _experts(self) -> Experts:
        if self.topk_group < self.n_group:
            raise NotBuiltIn(f"routing to {self.topk_group} of {self.n_group} groups of experts")
        size = self.moe_intermediate_size
        return self.experts(
            self.n_routed_experts,
            self.num_experts_per_tok,
            size,
            scoring="sigmoid",
            selection_bias=True,
            normalise=self.norm_topk_prob,
            sum_eps=1e-20,
            scale=self.routed_scaling_factor,
            shared=self.dense(size=size * self.n_shared_experts) if self.n_shared_experts else None,
        )


class Deepseek2Gguf(GgufConfig):
    architecture = "deepseek2"
    refused_keys = ("attention.sliding_window", "attention.rope_pattern", "attention.scale")

    q_rank: Size | None = Field(None, alias="attention.q_lora_rank")
    kv_rank: Size = Field(alias="attention.kv_lora_rank")
    query_dim: Size | None = Field(None, alias="attention.key_length_mla")
    value_dim: Size | None = Field(None, alias="attention.value_length_mla")
    rope_length: Size = Field(alias="rope.dimension_count")
    yarn_log_multiplier: float = Field(0, alias="rope.scaling.yarn_log_multiplier")
    """Changes only YaRN, which is refused."""

    leading_dense_block_count: Count = 0
    expert_count: Size
    expert_used_count: Size
    expert_shared_count: Count
    expert_feed_forward_length: Size
    expert_group_count: Count = 1
    expert_group_used_count: Count = 1
    expert_gating_func: int = 0
    expert_weights_scale: float = Field(0, ge=0)
    expert_weights_norm: bool = False

    def config_fields(self, vocab_size: int) -> dict[str, Any]:
        if self.query_dim is None or self.value_dim is None:
            raise unsupported(
                "a deepseek2 file with attn_kv_b in one piece",
                "choose one that was converted after April 2025",
            )
        # GLM's files do not state their function. Only routers with a sigmoid have a bias.
        has_bias = any(name.endswith(".exp_probs_b.bias") for name in self.tensor_names)
        if not has_bias or self.expert_gating_func not in (0, SIGMOID_GATING):
            raise unsupported("a deepseek2 file whose router is not a sigmoid with a bias")
        return super().config_fields(vocab_size) | {
            "q_lora_rank": self.q_rank,
            "kv_lora_rank": self.kv_rank,
            "qk_nope_head_dim": self.query_dim - self.rope_length,
            "qk_rope_head_dim": self.rope_length,
            "v_head_dim": self.value_dim,
            "attention.latent_norm_eps": self.norm_eps,
            "first_k_dense_replace": self.leading_dense_block_count,
            "moe_intermediate_size": self.expert_feed_forward_length,
            "n_routed_experts": self.expert_count,
            "n_shared_experts": self.expert_shared_count,
            "num_experts_per_tok": self.expert_used_count,
            "n_group": self.expert_group_count or 1,
            "topk_group": self.expert_group_used_count or 1,
            "norm_topk_prob": self.expert_weights_norm,
            "routed_scaling_factor": self.expert_weights_scale or 1,
        }

    def check_head_sizes(self) -> None:
        cached = self.kv_rank + self.rope_length, self.kv_rank
        if (stated := (self.key_length, self.value_length)) != cached:
            raise inconsistent(f"keys and values have the sizes {stated}, not {cached}")


def _with_paired_rope(
    safetensors: str, gguf: str, plain: Callable[[LatentAttention], int]
) -> Names:
    """Both formats store the rows that turn pair by pair, after a head's `plain` rows."""

    def order(mixer: LatentAttention) -> list[int]:
        return rope_order(plain(mixer), mixer.rope_dim)

    return Names(Place(safetensors, order=order), Place(gguf, order=order))


_TENSORS = {
    **DECODER_TENSORS,
    "mixer.q_a": Names("self_attn.q_a_proj", "attn_q_a"),
    "mixer.q_norm": Names("self_attn.q_a_layernorm", "attn_q_a_norm"),
    "mixer.q_b": _with_paired_rope("self_attn.q_b_proj", "attn_q_b", lambda x: x.plain_dim),
    "mixer.kv_a": _with_paired_rope(
        "self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa", lambda x: x.kv_rank
    ),
    "mixer.kv_norm": Names("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
    "mixer.k_b": Names(Place("self_attn.kv_b_proj", transposed=True), "attn_k_b"),
    "mixer.v_b": Names("self_attn.kv_b_proj", "attn_v_b"),
    "ffn.router": Names("mlp.gate", "ffn_gate_inp"),
    "ffn.selection_bias": Names("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
    **expert_tensors("mlp.experts"),
    **{
        f"ffn.shared.{part}": Names(f"mlp.shared_experts.{part}_proj", f"ffn_{part}_shexp")
        for part in ("gate", "up", "down")
    },
}

FAMILIES = (
    Family(
        "glm4_moe_lite",
        Glm4MoeLiteConfig,
        _TENSORS,
        Deepseek2Gguf,
        unused_tensors=("*rotary_emb.inv_freq", "model.layers.{layers}.*"),
    ),
)
