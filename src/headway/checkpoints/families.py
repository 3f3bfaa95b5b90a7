"""The model families, as a table of the ways in which each departs from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto


class Windows(Enum):
    """Which layers attend through a sliding window, where the config has no `layer_types`."""

    NEVER = auto()
    EVERY_LAYER = auto()
    UPPER_LAYERS = auto()
    """Those from `max_window_layers` on."""
    LAYERS_WITHOUT_ROPE = auto()
    PATTERN = auto()
    """All but the last of every `sliding_window_pattern`."""


@dataclass(frozen=True, kw_only=True)
class Family:
    windows: Windows = Windows.NEVER
    qkv_bias: bool = False
    qk_norm: bool = False
    sandwich_norms: bool = False
    """Attention and the MLP each have a norm after them as well as before."""
    gain_offset: float = 0.0
    """What a norm adds to its stored weights to get its gains."""
    scales_embedding: bool = False
    local_rope: bool = False
    """Layers with a window have rotary settings of their own."""
    own_fields: tuple[str, ...] = ()
    """The fields of config.json that transformers reads for this family but not for Llama."""
    left_to_transformers: tuple[str, ...] = ()
    """The options that only transformers implements for this family. It would ignore others."""
    defaults: Mapping[str, object] = field(default_factory=dict)
    """What transformers assumes where config.json is silent, if not what it does for Llama."""


_QWEN_FIELDS = ("use_sliding_window", "max_window_layers")
_QWEN_DEFAULTS = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
}

FAMILIES = {
    "llama": Family(left_to_transformers=("attention_bias", "mlp_bias")),
    "mistral": Family(
        windows=Windows.EVERY_LAYER,
        defaults={
            "num_key_value_heads": 8,
            "max_position_embeddings": 131072,
            "sliding_window": 4096,
        },
    ),
    "smollm3": Family(
        windows=Windows.LAYERS_WITHOUT_ROPE,
        own_fields=("use_sliding_window", "no_rope_layers", "no_rope_layer_interval"),
        left_to_transformers=("attention_bias", "mlp_bias"),
        defaults={
            "num_key_value_heads": 4,
            "max_position_embeddings": 32768,
            "rope_theta": 2e6,
            "no_rope_layer_interval": 4,
            "use_sliding_window": False,
            "tie_word_embeddings": True,
        },
    ),
    "qwen2": Family(
        windows=Windows.UPPER_LAYERS,
        qkv_bias=True,
        own_fields=_QWEN_FIELDS,
        defaults=_QWEN_DEFAULTS,
    ),
    "qwen3": Family(
        windows=Windows.UPPER_LAYERS,
        qk_norm=True,
        own_fields=_QWEN_FIELDS,
        left_to_transformers=("attention_bias",),
        defaults={**_QWEN_DEFAULTS, "head_dim": 128},
    ),
    "gemma3_text": Family(
        windows=Windows.PATTERN,
        qk_norm=True,
        sandwich_norms=True,
        gain_offset=1.0,
        scales_embedding=True,
        local_rope=True,
        own_fields=("sliding_window_pattern", "hidden_activation", "query_pre_attn_scalar"),
        left_to_transformers=("attention_bias", "final_logit_softcapping"),
        defaults={
            "vocab_size": 262208,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131072,
            "hidden_activation": "gelu_pytorch_tanh",
            "query_pre_attn_scalar": 256,
            "rope_theta": 1e6,
            "sliding_window": 4096,
            "tie_word_embeddings": True,
        },
    ),
}
"""By the `model_type` in config.json."""
