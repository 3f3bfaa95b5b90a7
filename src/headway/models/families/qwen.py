"""Qwen2 and 2.5, which add biases to Llama's q, k and v, and Qwen3, which norms q and k instead."""

from headway.models.decoder import DECODER_TENSORS, DecoderConfig, Window
from headway.models.family import Family
from headway.models.gguf import GgufConfig
from headway.models.parsing import Size
from headway.models.spec import ModelSpec


class Qwen2Config(DecoderConfig):
    can_slide = True

    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Window | None = 4096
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


class Qwen2Gguf(GgufConfig):
    architecture = "qwen2"


class Qwen3Gguf(GgufConfig):
    architecture = "qwen3"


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
)
