"""An embedder's or a reranker's files, found, checked and ready to load."""

import os
from dataclasses import dataclass, replace
from typing import Any, Literal

from headway.checkpoints.checkpoint import opened
from headway.checkpoints.encoder.head import (
    PoolingHead,
    classifier_head,
    read_head,
    read_modules,
    unsupported_module,
)
from headway.checkpoints.encoder.tokenizer import (
    EncoderTokenizer,
    InputSettings,
    read_text_settings,
)
from headway.checkpoints.safetensors import SafetensorsFiles
from headway.checkpoints.source import Source, damaged, read_object
from headway.checkpoints.weights import Weights
from headway.exceptions import CheckpointError
from headway.models.blocks.attention import Attention
from headway.models.families import MODEL_TYPES, decoder_family, find_family
from headway.models.family import HFConfig
from headway.models.parsing import refuse_options, unsupported
from headway.models.spec import ModelSpec

EncoderKind = Literal["embedder", "reranker"]


def is_encoder(model: str | os.PathLike[str]) -> bool:
    """Whether a model is for `EncoderCheckpoint`. Reads no weights. Raises `CheckpointError`.

    Every sentence-transformers model counts, so that one of an unknown family is refused as an
    encoder rather than served as a language model.
    """
    with opened(model, or_gguf=True) as source:
        if source.gguf:
            return False
        family = find_family(read_object(source.require("config.json")).get("model_type"))
        return bool(family and family.is_encoder) or bool(source.find_if_known("modules.json"))


@dataclass(frozen=True)
class EncoderCheckpoint:
    """An encoder such as BERT, or a language model without its head, as Qwen3-Embedding is."""

    text: InputSettings
    tokenizer: EncoderTokenizer
    spec: ModelSpec
    weights: Weights
    head: PoolingHead

    @property
    def kind(self) -> EncoderKind:
        return "reranker" if self.spec.classifier else "embedder"

    @staticmethod
    def open(model: str | os.PathLike[str]) -> "EncoderCheckpoint":
        """Opens a folder, or a model on the hub, which is downloaded unless it is cached.

        The layers' tensors are checked here and read later. Raises `CheckpointError`.
        """
        with opened(model) as source:
            fields = read_object(source.require("config.json"))
            if (family := find_family(fields.get("model_type"))) is None:
                raise unsupported(
                    f"the architecture {fields.get('model_type')!r:.60}",
                    f"choose an encoder whose model_type is one of {', '.join(MODEL_TYPES)}",
                )
            config = family.config.read(fields) if family.is_encoder else _read_headless(fields)
            spec = replace(config.describe(), head=None)
            _require_plain_layers(spec, family.model_type)
            text = read_text_settings(source, spec.max_len)
            tokenizer = _read_tokenizer(source, spec, text)
            head = _read_pooling_head(source, spec, text)
            # Last, so that a model that will be refused costs no long download.
            files = SafetensorsFiles(source, family, config)
            weights = Weights(files, spec, range(len(spec.layers)))
            head = head or classifier_head(weights.classifier())
        return EncoderCheckpoint(text, tokenizer, spec, weights, head)


def _read_headless(fields: dict[str, Any]) -> HFConfig:
    """The config of a language model that serves as an embedder."""
    # Such an embedder's own code often removes the causal mask, but keeps the model_type.
    refuse_options(fields, {"auto_map": {}})
    names = fields.get("architectures")
    if names and isinstance(names, list) and not str(names[0]).endswith(("Model", "ForCausalLM")):
        raise unsupported(
            f"the architecture {names[0]!r:.60}", "choose an embedder (...Model or ...ForCausalLM)"
        )
    return decoder_family(fields).read_config(fields | {"architectures": None})


def _require_plain_layers(spec: ModelSpec, model_type: str) -> None:
    """The encoder backends keep one residual stream, and only keys and values beside it."""
    is_plain = all(
        isinstance(layer.mixer, Attention) and not (layer.mixer.shares_kv or layer.mixer.indexer)
        for layer in spec.layers
    )
    if not is_plain or spec.streams > 1 or spec.per_layer_values:
        raise unsupported(
            f"this {model_type} model as an embedder", "choose one whose layers are plain attention"
        )


def _read_tokenizer(source: Source, spec: ModelSpec, text: InputSettings) -> EncoderTokenizer:
    if spec.is_causal:
        tokenizer = EncoderTokenizer(source, spec.vocab_size, text)
        # Releases of transformers differ on which file wins, and the vector is often that token's.
        adds_eos = read_object(source.find("tokenizer_config.json")).get("add_eos_token")
        if adds_eos and not tokenizer.template.pieces[-1].special_tokens:
            raise CheckpointError(
                "tokenizer_config.json has add_eos_token, but tokenizer.json puts no token after a "
                "text; add it to the post_processor there, or remove add_eos_token"
            )
        return tokenizer
    assert spec.embedding
    is_pair, segments = spec.classifier is not None, spec.embedding.segments
    tokenizer = EncoderTokenizer(
        source, spec.vocab_size, text, is_pair=is_pair, num_segments=segments
    )
    if not tokenizer.template.num_special:
        raise damaged(source.require("tokenizer.json"), "it puts no special tokens around a text")
    return tokenizer


def _read_pooling_head(source: Source, spec: ModelSpec, text: InputSettings) -> PoolingHead | None:
    """None for a reranker, whose head is among the model's own weights."""
    modules = read_modules(source)
    if spec.classifier:
        if modules:
            raise unsupported_module(modules[0])
        return None
    if spec.is_causal and not modules:
        raise unsupported(
            "a language model with no Pooling in modules.json, as an embedder",
            "choose one that sentence-transformers has saved",
        )
    return read_head(source, modules, spec.hidden_size, has_prompts=text.has_prompts)
