"""The model families that Headway's own backends run, and how a checkpoint is matched to one."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any

from headway.exceptions import CheckpointError
from headway.models.family import Family
from headway.models.gguf import GgufConfig
from headway.models.parsing import NotBuiltIn, unsupported

MODEL_TYPES = {
    **dict.fromkeys(["bert", "roberta", "xlm-roberta"], "bert"),
    **dict.fromkeys(["llama", "mistral"], "llama"),
    "smollm3": "smollm3",
    **dict.fromkeys(["lfm2", "lfm2_moe", "lfm2_vl"], "lfm2"),
    **dict.fromkeys(["qwen2", "qwen3", "qwen3_moe"], "qwen"),
    **dict.fromkeys(["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"], "qwen3_5"),
    **dict.fromkeys(["gemma3", "gemma3_text"], "gemma3"),
    **dict.fromkeys(["gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"], "gemma4"),
    "glm4_moe_lite": "glm4",
    "gpt_oss": "gpt_oss",
    **dict.fromkeys(["qwen4_exp", "qwen4_exp_text"], "qwen4"),
    **dict.fromkeys(["granite", "granitemoe", "granitemoeshared", "granitemoehybrid"], "granite"),
}
"""The module that holds each family. It is imported on demand, so that more families do not slow
down the start of every model."""

_OLLAMA_ARCHITECTURES = ("gptoss", "glm4moelite")
"""Ollama's files of other families have the usual name, and a vision tower inside."""


def find_family(model_type: object) -> Family | None:
    if not isinstance(model_type, str) or model_type not in MODEL_TYPES:
        return None
    module = import_module(f"{__name__}.{MODEL_TYPES[model_type]}")
    families: dict[str, Family] = {family.model_type: family for family in module.FAMILIES}
    return families[model_type]


def _all_families() -> Iterator[Family]:
    return filter(None, map(find_family, MODEL_TYPES))


def decoder_family(fields: Mapping[str, Any]) -> Family:
    """The family of a language model's config.json. Raises `NotBuiltIn` if there is none."""
    if fields.get("model_type") is None:
        raise CheckpointError(
            "config.json lacks model_type; choose a model in transformers' format"
        )
    family = find_family(fields["model_type"])
    if quantisation := fields.get("quantization_config"):
        method = isinstance(quantisation, dict) and quantisation.get("quant_method")
        if not (family and family.quant_method and method == family.quant_method):
            raise unsupported("quantization_config", "choose the model's unquantised checkpoint")
    if family is None or family.is_encoder:
        decoders = (each.model_type for each in _all_families() if not each.is_encoder)
        raise NotBuiltIn(
            f"the architecture {fields['model_type']!r:.60}",
            f"choose a model whose model_type is one of {', '.join(decoders)}",
        )
    return family


def gguf_family(metadata: Mapping[str, Any]) -> tuple[Family, type[GgufConfig]]:
    """The family of a GGUF file, and the class that reads its keys."""
    name, kind = metadata.get("general.architecture"), metadata.get("general.type", "model")
    if name == "clip" or kind == "mmproj":
        raise unsupported("an image or audio encoder (mmproj)", "choose the language model's file")
    if name in _OLLAMA_ARCHITECTURES or any(key.startswith(f"{name}.vision.") for key in metadata):
        raise unsupported(
            "a GGUF file in Ollama's own layout",
            "choose one that llama.cpp's converter wrote, as those on the hub are",
        )
    if kind != "model":
        raise unsupported(f"a file of the type {kind!r:.60}", "choose a whole language model")
    if metadata.get(f"{name}.pooling_type"):
        raise unsupported(
            "an embedder or a reranker in a GGUF file", "choose its safetensors checkpoint"
        )
    for family in _all_families():
        if family.gguf and family.gguf.architecture == name:
            return family, family.gguf
    known = (family.gguf.architecture for family in _all_families() if family.gguf)
    raise unsupported(
        f"the architecture {name!r:.60} in a GGUF file",
        f"choose one of {', '.join(known)}, or the model's safetensors checkpoint",
    )
