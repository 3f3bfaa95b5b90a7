"""Llama, which SmolLM and many others share, and Mistral, which adds a sliding window."""

from headway.models.decoder import DECODER_TENSORS, DecoderConfig
from headway.models.family import Family
from headway.models.gguf import GgufConfig
from headway.models.parsing import Count, Size


class LlamaConfig(DecoderConfig):
    left_to_transformers = ("attention_bias", "mlp_bias")


class MistralConfig(DecoderConfig):
    can_slide = True

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: Count | None = 4096

    def is_sliding(self, layer: int) -> bool:
        return True


class LlamaGguf(GgufConfig):
    """The converter writes Mistral as this architecture too."""

    architecture = "llama"
    interleaves_rope = True
    default_window_pattern = 0


FAMILIES = (
    Family("llama", LlamaConfig, DECODER_TENSORS, LlamaGguf),
    Family(
        "mistral",
        MistralConfig,
        DECODER_TENSORS,
        ignores_stated_tokenizer=True,
        may_fix_tokenizer_regex=True,
    ),
)
