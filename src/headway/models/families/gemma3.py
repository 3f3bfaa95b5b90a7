"""Gemma 3's text model: norms on both sides of each branch, and five sliding layers in six."""

import math
from functools import partial
from typing import Any

from pydantic import PositiveFloat

from headway.models.decoder import DECODER_TENSORS, DecoderConfig
from headway.models.family import Family, Names
from headway.models.gguf import GgufConfig
from headway.models.parsing import Count, Size, VocabSize, unsupported
from headway.models.spec import LayerSpec, ModelSpec

_LAYERS_OF_27B = 62


class Gemma3Config(DecoderConfig):
    left_to_transformers = ("attention_bias", "final_logit_softcapping")
    can_slide = True

    vocab_size: VocabSize = 262208
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    hidden_activation: str | None = "gelu_pytorch_tanh"
    query_pre_attn_scalar: PositiveFloat | None = 256
    rope_theta: float = 1e6
    rope_local_base_freq: float = 10_000.0
    sliding_window: Count | None = 4096
    sliding_window_pattern: Size = 6

    def describe(self) -> ModelSpec:
        scale = self.query_pre_attn_scalar and 1 / math.sqrt(self.query_pre_attn_scalar)
        mixers = self.attention_layers(scale=scale, qk_norm=self.norm)
        ffn = self.dense(self.hidden_activation)
        layers = [LayerSpec(mixer, ffn, before=self.norm, after=self.norm) for mixer in mixers]
        return self.model(layers, embedding_scale=math.sqrt(self.hidden_size))

    def is_sliding(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    def rope_settings(self, sliding: bool) -> dict[str, Any]:
        """The sliding layers have a base of their own, and `rope_scaling` is not for them."""
        stated = self.rope_parameters_by_type(sliding)
        if stated is None and self.rope_parameters:  # transformers would ignore them all
            raise unsupported(
                "one set of rope_parameters for all of this family's layers",
                "put them under full_attention and sliding_attention",
            )
        if stated is None:
            stated = {"rope_type": "default"}
        if sliding:
            return self.with_rope_defaults(stated, self.rope_local_base_freq)
        return self.with_rope_defaults(stated | (self.rope_scaling or {}), self.rope_theta)


class Gemma3Gguf(GgufConfig):
    architecture = "gemma3"
    default_window_pattern = 6

    def config_fields(self, vocab_size: int) -> dict[str, Any]:
        # Only the 27B model scales attention by its width, and only its depth tells it apart.
        scalar = self.embedding_length // self.heads if self.block_count == _LAYERS_OF_27B else None
        return super().config_fields(vocab_size) | {"query_pre_attn_scalar": scalar or None}

    def sliding_rope(self) -> dict[str, Any]:
        return {"rope_theta": self.sliding_theta or 10_000}


GEMMA_TENSORS = DECODER_TENSORS | {
    "mixer.after": Names("post_attention_layernorm", "post_attention_norm"),
    "ffn.before": Names("pre_feedforward_layernorm", "ffn_norm"),
    "ffn.after": Names("post_feedforward_layernorm", "post_ffw_norm"),
}

_family = partial(
    Family,
    config=Gemma3Config,
    tensors=GEMMA_TENSORS,
    safetensors_norm_offset=1.0,
    tokenizer_class="GemmaTokenizer",
)
_TOWER = ("*vision_tower.*", "*multi_modal_projector.*")

FAMILIES = (
    _family("gemma3", is_multimodal=True, unused_tensors=_TOWER),
    _family("gemma3_text", gguf=Gemma3Gguf),
)
