"""An encoder's files, found, checked and ready to load."""

import os
from dataclasses import dataclass
from typing import Any

from headway.checkpoints.config import model_config
from headway.checkpoints.documents import read_object, unsupported
from headway.checkpoints.encoder.architecture import EncoderConfig, Head, Kind
from headway.checkpoints.encoder.causal import Causal, check_end_token, parse_causal_spec
from headway.checkpoints.encoder.config import FAMILIES, parse_config
from headway.checkpoints.encoder.modules import read_head, read_modules, unsupported_module
from headway.checkpoints.encoder.tokenizer import EncoderTokenizer, TextSettings, read_text_settings
from headway.checkpoints.encoder.weights import EncoderWeights
from headway.checkpoints.families import FAMILIES as CAUSAL_FAMILIES
from headway.checkpoints.opening import opened
from headway.checkpoints.source import Source, damaged
from headway.checkpoints.weights import SafetensorsWeights


def is_encoder(model: str | os.PathLike[str]) -> bool:
    """Whether a model is for `EncoderCheckpoint`. Reads no weights. Raises `CheckpointError`.

    Any model of sentence-transformers counts, so that one of another family is refused as an
    encoder rather than served as a language model.
    """
    with opened(model, or_gguf=True) as source:
        if source.gguf:
            return False
        family = read_object(source.require("config.json")).get("model_type")
        return family in FAMILIES or source.find_if_known("modules.json") is not None


@dataclass(frozen=True)
class Bert:
    config: EncoderConfig
    weights: EncoderWeights


@dataclass(frozen=True)
class EncoderCheckpoint:
    kind: Kind
    text: TextSettings
    tokenizer: EncoderTokenizer
    body: Bert | Causal
    head: Head

    @staticmethod
    def open(model: str | os.PathLike[str]) -> "EncoderCheckpoint":
        """Opens a folder, or a model on the hub, which is downloaded unless it is cached.

        The layers' tensors are checked here and read later. They come last, so that a model that
        will be refused costs no long download. Raises `CheckpointError`.
        """
        with opened(model) as source:
            fields = read_object(source.require("config.json"))
            family, known = fields.get("model_type"), (*FAMILIES, *CAUSAL_FAMILIES)
            if family not in known:
                raise unsupported(
                    f"the architecture {family!r:.60}",
                    f"choose an encoder whose model_type is one of {', '.join(known)}",
                )
            return (_read_bert if family in FAMILIES else _read_causal)(source, fields)


def _read_bert(source: Source, fields: dict[str, Any]) -> EncoderCheckpoint:
    config = parse_config(fields)
    text = read_text_settings(source, config.max_len)
    tokenizer = EncoderTokenizer(
        source,
        config.vocab_size,
        text,
        is_pair=config.kind == "reranker",
        num_segments=config.num_segments,
    )
    if not tokenizer.template.num_special:
        raise damaged(source.require("tokenizer.json"), "it puts no special tokens around a text")
    modules, head = read_modules(source), None
    if config.kind == "embedder":
        head = read_head(source, modules, config.hidden_size, has_prompts=text.has_prompts)
    elif modules:
        raise unsupported_module(modules[0])
    weights = EncoderWeights(source, config)
    head = head or weights.classifier()
    return EncoderCheckpoint(config.kind, text, tokenizer, Bert(config, weights), head)


def _read_causal(source: Source, fields: dict[str, Any]) -> EncoderCheckpoint:
    spec = parse_causal_spec(fields)
    config = model_config(spec)
    text = read_text_settings(source, config.max_len)
    tokenizer = EncoderTokenizer(source, config.vocab_size, text)
    check_end_token(source, tokenizer.template)
    if not (modules := read_modules(source)):
        raise unsupported(
            "a language model with no Pooling in modules.json, as an embedder",
            "choose one that sentence-transformers has saved",
        )
    head = read_head(source, modules, config.hidden_size, has_prompts=text.has_prompts)
    weights = SafetensorsWeights(source, config, spec.family, range(len(config.layers)), "unused")
    return EncoderCheckpoint("embedder", text, tokenizer, Causal(config, weights), head)
