"""From the config.json of BERT or its kin to the one `EncoderConfig` that backends run."""

from typing import Any, Literal

from pydantic import Field, PositiveFloat

from headway.checkpoints.config import ACTIVATIONS
from headway.checkpoints.documents import Document, parse, refuse_options, unsupported
from headway.checkpoints.encoder.architecture import EncoderConfig, Kind
from headway.checkpoints.spec import Size

FAMILIES = ("bert", "roberta", "xlm-roberta")

_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh", "gelu"]] = {"gelu": "gelu", **ACTIVATIONS}
_NEUTRAL_VALUES = {
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "is_causal": False,
    "add_cross_attention": False,
    "pruned_heads": {},
    "quantization_config": {},
    "auto_map": {},  # the model's own code, which may compute anything under a familiar name
}
_EMBEDDER_SUFFIXES = ("Model", "ForMaskedLM", "ForPreTraining")


class _Spec(Document):
    """The defaults are those of transformers."""

    model_type: str
    architectures: list[str] | None = None
    vocab_size: int = Field(gt=0, le=2**22)
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: int = Field(gt=0, le=1024)
    num_attention_heads: Size
    max_position_embeddings: int = Field(512, gt=0, le=2**14)
    type_vocab_size: Size = 2
    pad_token_id: int | None = Field(1, ge=0)
    layer_norm_eps: PositiveFloat = 1e-12
    hidden_act: str = "gelu"
    id2label: dict[str, Any] | None = None
    num_labels: int = 2


def parse_config(fields: dict[str, Any]) -> EncoderConfig:
    refuse_options(fields, _NEUTRAL_VALUES)
    spec = parse(_Spec, fields, "config.json")
    _check_sizes(spec)
    if spec.hidden_act not in _ACTIVATIONS:
        raise unsupported(
            f"the activation {spec.hidden_act!r:.60}",
            f"choose a model with one of {', '.join(_ACTIVATIONS)}",
        )
    return EncoderConfig(
        kind=_kind(spec),
        family=spec.model_type,
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        intermediate_size=spec.intermediate_size,
        num_layers=spec.num_hidden_layers,
        num_heads=spec.num_attention_heads,
        num_positions=spec.max_position_embeddings,
        num_segments=spec.type_vocab_size,
        padding_token=None if spec.model_type == "bert" else spec.pad_token_id,
        norm_eps=spec.layer_norm_eps,
        activation=_ACTIVATIONS[spec.hidden_act],
    )


def _check_sizes(spec: _Spec) -> None:
    for name in ("hidden_size", "intermediate_size"):
        if getattr(spec, name) % 32:
            raise unsupported(f"{name}={getattr(spec, name)}", "it must be a multiple of 32")
    head_dim = spec.hidden_size / spec.num_attention_heads
    if head_dim % 16 or head_dim > 256:
        raise unsupported(f"a head size of {head_dim:g}", "it must be a multiple of 16, up to 256")


def _kind(spec: _Spec) -> Kind:
    architecture = spec.architectures[0] if spec.architectures else "Model"
    if architecture.endswith(_EMBEDDER_SUFFIXES):
        return "embedder"
    if not architecture.endswith("ForSequenceClassification"):
        raise unsupported(
            f"the architecture {architecture!r:.60}",
            "choose an embedder (...Model) or a cross-encoder (...ForSequenceClassification)",
        )
    labels = len(spec.id2label) if spec.id2label else spec.num_labels
    if labels != 1:
        raise unsupported(f"a classifier with {labels} labels", "choose a cross-encoder with one")
    return "reranker"
