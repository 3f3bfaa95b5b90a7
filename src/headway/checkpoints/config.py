"""From a family's config.json to the one `ModelConfig` that backends run."""

import math
from collections.abc import Sequence
from typing import Literal, TypeVar

from headway.checkpoints.architecture import LayerConfig, ModelConfig
from headway.checkpoints.documents import not_built_in, read_object
from headway.checkpoints.families import Windows
from headway.checkpoints.rope import Rope, read_rope
from headway.checkpoints.source import Source
from headway.checkpoints.spec import HFConfig, parse_spec
from headway.exceptions import CheckpointError

T = TypeVar("T")

ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def read_config(source: Source) -> tuple[HFConfig, ModelConfig]:
    spec = parse_spec(read_object(source.require("config.json")))
    return spec, model_config(spec)


def model_config(spec: HFConfig) -> ModelConfig:
    head_dim = spec.head_dim or spec.hidden_size // spec.num_attention_heads
    num_kv_heads = spec.num_key_value_heads or spec.num_attention_heads
    _check_sizes(spec, head_dim, num_kv_heads)

    activation = spec.hidden_activation or spec.hidden_act
    if activation not in ACTIVATIONS:
        raise not_built_in(
            f"the activation {activation!r:.60}",
            f"choose a model with one of {', '.join(ACTIVATIONS)}",
        )

    rotary = _rotary_layers(spec)
    sliding = _sliding_layers(spec, rotary)
    kinds = {slides: read_rope(spec, head_dim, local=slides) for slides in set(sliding)}
    no_rope = Rope(frequencies=(0.0,) * (head_dim // 2))
    ropes = [kinds[s] if rotates else no_rope for s, rotates in zip(sliding, rotary, strict=True)]
    # SmolLM3 reads the switch only where `layer_types` is absent.
    overruled = spec.layer_types and spec.family.windows is Windows.LAYERS_WITHOUT_ROPE
    window = (spec.sliding_window or None) if spec.use_sliding_window or overruled else None

    return ModelConfig(
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        intermediate_size=spec.intermediate_size,
        num_heads=spec.num_attention_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        max_len=max(spec.max_position_embeddings, *(rope.extended_len for rope in ropes)),
        norm_eps=spec.rms_norm_eps,
        attention_scale=_attention_scale(spec, head_dim, ropes),
        embedding_scale=math.sqrt(spec.hidden_size) if spec.family.scales_embedding else 1.0,
        activation=ACTIVATIONS[activation],
        layers=tuple(
            LayerConfig(rope.frequencies, window if slides else None)
            for rope, slides in zip(ropes, sliding, strict=True)
        ),
    )


def _check_sizes(spec: HFConfig, head_dim: int, num_kv_heads: int) -> None:
    if head_dim % 16 or not 0 < head_dim <= 256:
        raise not_built_in(f"head_dim={head_dim}", "it must be a multiple of 16, up to 256")
    for name in ("hidden_size", "intermediate_size"):
        if getattr(spec, name) % 2:
            raise not_built_in(f"{name}={getattr(spec, name)}", "it must be even")
    if spec.num_attention_heads % num_kv_heads:
        raise CheckpointError(
            f"num_attention_heads ({spec.num_attention_heads}) in config.json is not a multiple "
            f"of num_key_value_heads ({num_kv_heads}); correct it"
        )


def _attention_scale(spec: HFConfig, head_dim: int, ropes: Sequence[Rope]) -> float:
    factors = {rope.attention_factor for rope in ropes}
    if len(factors) > 1:
        raise not_built_in(
            "yarn RoPE scaling on only some of the layers", "remove it from config.json"
        )
    # The factor lengthens both the query and the key.
    return factors.pop() ** 2 / math.sqrt(spec.query_pre_attn_scalar or head_dim)


def _rotary_layers(spec: HFConfig) -> Sequence[bool]:
    if spec.no_rope_layers is not None:
        return _per_layer(spec, "no_rope_layers", spec.no_rope_layers)
    interval = spec.no_rope_layer_interval
    return [not interval or (i + 1) % interval != 0 for i in range(spec.num_hidden_layers)]


def _sliding_layers(spec: HFConfig, rotary: Sequence[bool]) -> Sequence[bool]:
    if spec.layer_types is not None:
        kinds = _per_layer(spec, "layer_types", spec.layer_types)
        return [kind == "sliding_attention" for kind in kinds]
    layers = range(spec.num_hidden_layers)
    match spec.family.windows:
        case Windows.NEVER:
            return [False for _ in layers]
        case Windows.EVERY_LAYER:
            return [True for _ in layers]
        case Windows.UPPER_LAYERS:
            return [i >= spec.max_window_layers for i in layers]
        case Windows.LAYERS_WITHOUT_ROPE:
            return [not rotates for rotates in rotary]
        case Windows.PATTERN:
            return [(i + 1) % spec.sliding_window_pattern != 0 for i in layers]


def _per_layer(spec: HFConfig, name: str, values: Sequence[T]) -> Sequence[T]:
    if len(values) != spec.num_hidden_layers:
        raise CheckpointError(
            f"{name} in config.json has {len(values)} entries for {spec.num_hidden_layers} "
            "layers; correct it"
        )
    return values
