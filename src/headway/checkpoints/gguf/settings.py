"""From a file's metadata to the config.json that would say the same."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import Field, PositiveFloat

from headway.checkpoints.documents import Document, parse, unsupported
from headway.checkpoints.spec import HFConfig, Size
from headway.exceptions import CheckpointError

METADATA = "the file's metadata"


class Architecture(NamedTuple):
    model_type: str
    interleaves_rope: bool = False
    """The converter reorders each head's query and key rows, so that neighbours rotate together."""
    window_period: int | None = None
    """Where the file has a window but no pattern. As `_Settings.window_pattern`."""
    no_rope_period: int | None = None


ARCHITECTURES = {
    "llama": Architecture("llama", interleaves_rope=True, window_period=0),
    "smollm3": Architecture("smollm3", interleaves_rope=True, no_rope_period=4),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "gemma3": Architecture("gemma3_text", window_period=6),
}
"""By `general.architecture`. Mistral and SmolLM are written as llama."""

_GEMMA_27B_LAYERS = 62
"""It alone scales attention by its width, and files leave that to be known by its depth."""

_NEUTRAL_VALUES: dict[str, object] = {
    "attention.causal": True,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
"""Of keys that are not implemented. Any other that is unknown must be zero."""


class _Settings(Document):
    """The keys that start with the architecture's name."""

    vocab_size: Size | None = None
    context_length: Size
    embedding_length: Size
    feed_forward_length: Size
    block_count: int = Field(gt=0, le=1024)

    heads: Size = Field(alias="attention.head_count")
    kv_heads: Size | None = Field(None, alias="attention.head_count_kv")
    key_length: Size | None = Field(None, alias="attention.key_length")
    value_length: Size | None = Field(None, alias="attention.value_length")
    norm_eps: PositiveFloat = Field(alias="attention.layer_norm_rms_epsilon")
    scale: float = Field(0, ge=0, le=1e6, alias="attention.scale")
    window: int = Field(0, ge=0, le=2**30, alias="attention.sliding_window")
    window_pattern: list[bool] | int | None = Field(None, alias="attention.sliding_window_pattern")
    """Which layers have the window. A number n means all but every nth, and 0 all."""
    rope_pattern: list[bool] | None = Field(None, alias="attention.rope_pattern")

    rope_length: Size | None = Field(None, alias="rope.dimension_count")
    theta: float = Field(10_000, gt=1, lt=1e30, alias="rope.freq_base")
    local_theta: float | None = Field(None, gt=1, lt=1e30, alias="rope.freq_base_swa")
    scaling: str = Field("linear", alias="rope.scaling.type")
    factor: float = Field(0, alias="rope.scaling.factor")
    old_factor: float = Field(0, alias="rope.scale_linear")
    original_length: Size | None = Field(None, alias="rope.scaling.original_context_length")
    finetuned: bool = Field(False, alias="rope.scaling.finetuned")
    """Changes nothing."""
    beta_fast: PositiveFloat | None = Field(None, alias="rope.scaling.yarn_beta_fast")
    beta_slow: PositiveFloat | None = Field(None, alias="rope.scaling.yarn_beta_slow")
    truncate: bool = Field(True, alias="rope.scaling.yarn_truncate")


def section(metadata: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}


def inconsistent(cause: str) -> CheckpointError:
    return CheckpointError(f"{cause}; the file is inconsistent, so download or convert it again")


def read_architecture(metadata: Mapping[str, Any]) -> str:
    name, kind = metadata.get("general.architecture"), metadata.get("general.type", "model")
    if kind != "model":
        raise unsupported(f"a file of the type {kind!r:.60}", "choose a whole language model")
    if metadata.get(f"{name}.pooling_type"):
        raise unsupported(
            "an embedder or a reranker in a GGUF file", "choose its safetensors checkpoint"
        )
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise unsupported(
            f"the architecture {name!r:.60} in a GGUF file",
            f"choose one of {', '.join(ARCHITECTURES)}, or the model's safetensors checkpoint",
        )
    return name


def read_spec(metadata: Mapping[str, Any], name: str, vocab_size: int) -> HFConfig:
    fields, architecture = section(metadata, f"{name}."), ARCHITECTURES[name]
    _refuse_unknown(fields, name)
    settings = parse(_Settings, fields, METADATA)
    head_dim = settings.key_length or settings.embedding_length // settings.heads
    _check_sizes(settings, head_dim, vocab_size)

    sliding = _sliding_layers(settings, architecture)
    rotary = _layers(settings.rope_pattern or architecture.no_rope_period or 0, settings)
    rope = _rope(settings)
    local = rope | {"rope_theta": settings.local_theta or settings.theta}
    query_scalar = settings.scale**-2 if settings.scale else None
    if is_gemma := name == "gemma3":
        local = {"rope_theta": settings.local_theta or 10_000}
        if settings.block_count == _GEMMA_27B_LAYERS and not query_scalar:
            query_scalar = settings.embedding_length // settings.heads
    if settings.scaling == "yarn" and (not all(rotary) or (is_gemma and any(sliding))):
        raise unsupported(
            "yarn RoPE scaling on only some of the layers", "choose a file without it"
        )

    config = {
        "model_type": architecture.model_type,
        "vocab_size": vocab_size,
        "hidden_size": settings.embedding_length,
        "intermediate_size": settings.feed_forward_length,
        "num_hidden_layers": settings.block_count,
        "num_attention_heads": settings.heads,
        "num_key_value_heads": settings.kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": settings.context_length,
        "rms_norm_eps": settings.norm_eps,
        "hidden_act": "gelu_pytorch_tanh" if is_gemma else "silu",
        "query_pre_attn_scalar": query_scalar,
        "rope_parameters": {"full_attention": rope, "sliding_attention": local},
        "no_rope_layers": rotary,
        "layer_types": ["sliding_attention" if s else "full_attention" for s in sliding],
        "sliding_window": settings.window,
    }
    return parse(HFConfig, config, METADATA)


def _refuse_unknown(fields: Mapping[str, Any], name: str) -> None:
    """Every key of an architecture is there to change its maths."""
    known = {field.alias or key for key, field in _Settings.model_fields.items()}
    for key, value in fields.items():
        if key not in known and value != _NEUTRAL_VALUES.get(key, 0):
            raise unsupported(f"{name}.{key:.60}={value!r:.60}", "choose a model without it")


def _check_sizes(settings: _Settings, head_dim: int, vocab_size: int) -> None:
    for key, size in [
        ("attention.value_length", settings.value_length),
        ("rope.dimension_count", settings.rope_length),
    ]:
        if size not in (None, head_dim):
            raise unsupported(f"{key}={size} with keys of {head_dim}", "choose a model without it")
    if settings.heads % (settings.kv_heads or 1):
        raise inconsistent(f"{settings.heads} heads cannot share {settings.kv_heads} KV heads")
    if settings.vocab_size not in (None, vocab_size):
        raise inconsistent(f"vocab_size is {settings.vocab_size}, with {vocab_size} tokens")


def _sliding_layers(settings: _Settings, architecture: Architecture) -> list[bool]:
    if not settings.window:
        return [False] * settings.block_count
    stated = settings.window_pattern
    if (pattern := architecture.window_period if stated is None else stated) is None:
        raise unsupported(
            "attention.sliding_window without attention.sliding_window_pattern",
            "choose the model's safetensors checkpoint",
        )
    return _layers(pattern, settings)


def _layers(pattern: list[bool] | int, settings: _Settings) -> list[bool]:
    if isinstance(pattern, int):
        return [not pattern or (i + 1) % pattern != 0 for i in range(settings.block_count)]
    if len(pattern) != settings.block_count:
        raise inconsistent(
            f"a pattern has {len(pattern)} entries for {settings.block_count} layers"
        )
    return pattern


def _rope(settings: _Settings) -> dict[str, Any]:
    if settings.scaling not in ("none", "linear", "yarn"):
        raise unsupported(
            f"rope.scaling.type={settings.scaling!r:.60}", "choose a model with linear or yarn"
        )
    factor = settings.factor or settings.old_factor
    if settings.scaling == "none" or not factor:
        return {"rope_theta": settings.theta}
    if not 1 <= factor <= 1e6:
        raise inconsistent(f"rope.scaling.factor is {factor}")
    return {
        "rope_theta": settings.theta,
        "rope_type": settings.scaling,
        "factor": factor,
        "original_max_position_embeddings": settings.original_length,
        **settings.model_dump(include={"beta_fast", "beta_slow", "truncate"}),
    }
