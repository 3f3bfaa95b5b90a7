"""Which blocks and options the torch backend runs. Whatever is not listed here, it refuses."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass

from headway.exceptions import EngineError
from headway.models.blocks.attention import Attention, Rope, SlidingAttention
from headway.models.blocks.basic import LayerNorm, Norm, RMSNorm
from headway.models.blocks.feed_forward import Dense
from headway.models.spec import Classifier, Embedding, LayerSpec, LMHead, ModelSpec

_ATTENTION = "heads kv_heads head_dim scale rope causal qk_norm qkv_bias o_bias"
_IMPLEMENTED: dict[type, str] = {
    ModelSpec: "vocab_size hidden_size max_len embedding layers final_norm head classifier",
    Embedding: "vocab_size scale segments positions padding_token norm",
    LayerSpec: "mixer ffn before after after_sum residual_scale",
    Attention: _ATTENTION,
    SlidingAttention: f"{_ATTENTION} window",
    Rope: "frequencies extended_len",
    Dense: "intermediate_size activation gated bias",
    RMSNorm: "eps",
    LayerNorm: "eps",
    LMHead: "vocab_size scale",
    Classifier: "",
}
"""The fields of each block that plain torch implements. Any other must have its default, so an
option that a block gains later is refused until it is implemented."""


class KernelError(EngineError):
    """The kernels cannot be used on this device, though plain torch may work there."""


def require_plain(spec: ModelSpec) -> None:
    """Raises `KernelError` if `PlainModel` lacks one of the model's blocks or options."""
    if lacking := next(_lacking(spec), None):
        raise KernelError(f"the GPU kernels lack {lacking}")


def require_kernels(spec: ModelSpec) -> None:
    """Raises `KernelError` if `TritonDecoder` does. It runs a part of what plain torch runs."""
    require_plain(spec)
    for index, layer in enumerate(spec.layers):
        match layer:
            case LayerSpec(
                mixer=Attention(causal=True, o_bias=False),
                ffn=Dense(activation="silu" | "gelu_tanh", gated=True, bias=False),
                before=RMSNorm(),
                after=RMSNorm() | None,
                after_sum=None,
            ):
                pass
            case _:
                raise KernelError(f"the GPU kernels lack a block that layer {index} has")
    match spec.embedding, spec.final_norm:
        case (None | Embedding(segments=0, positions=0, norm=None), None | RMSNorm()):
            pass
        case _:
            raise KernelError("the GPU kernels lack the model's embedding or its final norm")


def attention_of(layer: LayerSpec) -> Attention:
    """The mixer of a layer that has passed `require_plain`."""
    assert isinstance(layer.mixer, Attention)
    return layer.mixer


def dense_of(layer: LayerSpec) -> Dense:
    """The feed-forward of a layer that has passed `require_plain`."""
    assert isinstance(layer.ffn, Dense)
    return layer.ffn


def final_norm_of(spec: ModelSpec) -> Norm | None:
    """Of a model that has passed `require_plain`."""
    assert isinstance(spec.final_norm, Norm | None)
    return spec.final_norm


def _lacking(value: object) -> Iterator[str]:
    """Names what plain torch lacks in a block and in the blocks that it holds."""
    if isinstance(value, tuple):
        for item in value:
            yield from _lacking(item)
    if not is_dataclass(value):
        return
    kind = type(value)
    if kind not in _IMPLEMENTED:
        yield f"the block {kind.__name__}"
        return
    for field in fields(value):
        if field.name in _IMPLEMENTED[kind].split():
            yield from _lacking(getattr(value, field.name))
        elif getattr(value, field.name) != field.default:
            yield f"the option {kind.__name__}.{field.name}"
    match value:
        case Attention(rope=Rope(frequencies), head_dim=size) if 2 * len(frequencies) != size:
            yield "RoPE on a part of each head"
