"""Qwen2 and 2.5, which add biases to Llama's q, k and v, and Qwen3, which norms q and k instead."""

from headway.models.decoder import DECODER_TENSORS, DecoderConfig, Window
from headway.models.family import Family
from headway.models.gguf import GgufConfig
from headway.models.parsing import Size
from headway.models.spec import ModelSpec, RMSNorm


class Qwen2Config(DecoderConfig):
    can_slide = True

    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    sliding_window: Window | None = 4096
    max_window_layers: int = 28

    def describe(self) -> ModelSpec:
        return self._describe(qkv_bias=True)

    def _describe(self, *, qkv_bias: bool = False, qk_norm: RMSNorm | None = None) -> ModelSpec:
        mixers = self.attention_layers(
            slides=lambda layer: layer >= self.max_window_layers,
            use_window=self.use_sliding_window,
            qkv_bias=qkv_bias,
            qk_norm=qk_norm,
        )
        return self.model(self.llama_layers(mixers))


class Qwen3Config(Qwen2Config):
    left_to_transformers = ("attention_bias",)

    head_dim: Size | None = 128

    def describe(self) -> ModelSpec:
        return self._describe(qk_norm=self.norm)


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
