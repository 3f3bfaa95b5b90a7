"""config.json as transformers writes it, and the options in it that Headway refuses."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat

from headway.checkpoints.documents import Document, not_built_in, parse, refuse_options, unsupported
from headway.checkpoints.families import FAMILIES, Family, Windows
from headway.exceptions import CheckpointError

Size = Annotated[int, Field(gt=0, le=2**30)]

_NEUTRAL_VALUES: dict[str, object] = {
    "attention_bias": False,
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "use_bidirectional_attention": False,
    "is_causal": True,
    "per_layer_config": {},
    "transformers_weights": None,  # names other weights than the usual files
}
"""Options that are not implemented, each with the value at which it changes nothing."""
_FAMILY_FIELDS = {name for family in FAMILIES.values() for name in family.own_fields}


class HFConfig(Document):
    """The defaults are Llama's."""

    model_type: str
    architectures: list[str] | None = None
    vocab_size: int = Field(gt=0, le=2**22)
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: int = Field(gt=0, le=1024)
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: str = "silu"
    hidden_activation: str | None = None
    query_pre_attn_scalar: PositiveFloat | None = None
    tie_word_embeddings: bool = False
    eos_token_id: list[int] | int | None = None

    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float = 10_000.0
    rope_local_base_freq: float = 10_000.0
    original_max_position_embeddings: Size | None = None
    no_rope_layers: list[bool] | None = None
    """Despite its name, true for the layers that do have rotary embeddings."""
    no_rope_layer_interval: Size | None = None

    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    use_sliding_window: bool = True
    sliding_window: int | None = Field(None, ge=0, le=2**30)
    sliding_window_pattern: Size = 6
    max_window_layers: int = 28

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]


def parse_spec(fields: dict[str, Any]) -> HFConfig:
    model_type = fields.get("model_type")
    if model_type is None:
        raise CheckpointError(
            "config.json lacks model_type; choose a model in transformers' format"
        )
    if fields.get("quantization_config"):
        raise unsupported("quantization_config", "choose the model's unquantised checkpoint")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise not_built_in(
            f"the architecture {model_type!r:.60}",
            f"choose a model whose model_type is one of {', '.join(FAMILIES)}",
        )
    family = FAMILIES[model_type]
    elsewhere = family.left_to_transformers
    refuse_options(fields, {k: v for k, v in _NEUTRAL_VALUES.items() if k not in elsewhere})

    # A converted model may keep another family's fields, which transformers passes over.
    read = {k: v for k, v in fields.items() if k in family.own_fields or k not in _FAMILY_FIELDS}
    spec = parse(HFConfig, {**family.defaults, **read}, "config.json")
    if spec.architectures and not any(name.endswith("ForCausalLM") for name in spec.architectures):
        raise unsupported(
            f"the architecture {spec.architectures[0]!r:.60}",
            "choose a model that generates text (...ForCausalLM)",
        )
    slides = spec.sliding_window and "sliding_attention" in (spec.layer_types or ())
    if slides and family.windows is Windows.NEVER:  # in transformers, only decoding would slide
        raise unsupported(
            f"sliding_attention in the layer_types of {model_type}",
            "remove layer_types, or give the model_type mistral if it was trained with a window",
        )
    for option in elsewhere:
        if fields.get(option) not in (None, _NEUTRAL_VALUES[option]):
            raise not_built_in(f"{option}={fields[option]!r:.60}", "choose a model without it")
    return spec
