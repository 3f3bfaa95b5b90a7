"""SmolLM3: Llama, with no rotary embeddings in every fourth layer."""

from headway.models.decoder import DECODER_TENSORS, DecoderConfig
from headway.models.family import Family
from headway.models.gguf import GgufConfig
from headway.models.parsing import Size


class SmolLM3Config(DecoderConfig):
    left_to_transformers = ("attention_bias", "mlp_bias")
    can_slide = True

    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32768
    tie_word_embeddings: bool = True
    rope_theta: float = 2e6
    no_rope_layers: list[bool] | None = None
    """Despite its name, true for the layers that do have rotary embeddings."""
    no_rope_layer_interval: Size | None = 4
    use_sliding_window: bool = False

    @property
    def window(self) -> int | None:
        # transformers reads `use_sliding_window` only if `layer_types` is absent.
        return self.sliding_window if self.use_sliding_window or self.layer_types else None

    def is_sliding(self, layer: int) -> bool:
        return not self.is_rotary(layer)

    def is_rotary(self, layer: int) -> bool:
        if self.no_rope_layers is not None:
            return self.per_layer("no_rope_layers", self.no_rope_layers)[layer]
        return not self.no_rope_layer_interval or (layer + 1) % self.no_rope_layer_interval != 0


class SmolLM3Gguf(GgufConfig):
    architecture = "smollm3"
    interleaves_rope = True
    default_rope_pattern = 4


FAMILIES = (Family("smollm3", SmolLM3Config, DECODER_TENSORS, SmolLM3Gguf),)
