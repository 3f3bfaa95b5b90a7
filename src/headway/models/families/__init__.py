"""The model families that Headway's own backends run, and how a checkpoint is matched to one."""

from collections.abc import Mapping
from typing import Any

from headway.exceptions import CheckpointError
from headway.models.families import bert, gemma3, granite, llama, qwen, smollm3
from headway.models.family import Family
from headway.models.gguf import GgufConfig
from headway.models.parsing import not_built_in, unsupported

_MODULES = (bert, llama, smollm3, qwen, gemma3, granite)

FAMILIES: dict[str, Family] = {f.model_type: f for module in _MODULES for f in module.FAMILIES}
"""By the `model_type` in config.json."""


def find_family(fields: Mapping[str, Any]) -> Family | None:
    """The family that a config.json names, if it is built in."""
    model_type = fields.get("model_type")
    return FAMILIES.get(model_type) if isinstance(model_type, str) else None


def decoder_family(fields: Mapping[str, Any]) -> Family:
    """The family of a language model's config.json. Raises `NotBuiltIn` if there is none."""
    if fields.get("model_type") is None:
        raise CheckpointError(
            "config.json lacks model_type; choose a model in transformers' format"
        )
    if fields.get("quantization_config"):
        raise unsupported("quantization_config", "choose the model's unquantised checkpoint")
    family = find_family(fields)
    if family is None or family.is_encoder:
        decoders = (name for name, each in FAMILIES.items() if not each.is_encoder)
        raise not_built_in(
            f"the architecture {fields['model_type']!r:.60}",
            f"choose a model whose model_type is one of {', '.join(decoders)}",
        )
    return family


def gguf_family(metadata: Mapping[str, Any]) -> tuple[Family, type[GgufConfig]]:
    """The family of a GGUF file, and the class that reads its keys."""
    name, kind = metadata.get("general.architecture"), metadata.get("general.type", "model")
    if kind != "model":
        raise unsupported(f"a file of the type {kind!r:.60}", "choose a whole language model")
    if metadata.get(f"{name}.pooling_type"):
        raise unsupported(
            "an embedder or a reranker in a GGUF file", "choose its safetensors checkpoint"
        )
    known = {f.gguf.architecture: (f, f.gguf) for f in FAMILIES.values() if f.gguf}
    if not isinstance(name, str) or name not in known:
        raise unsupported(
            f"the architecture {name!r:.60} in a GGUF file",
            f"choose one of {', '.join(known)}, or the model's safetensors checkpoint",
        )
    return known[name]
