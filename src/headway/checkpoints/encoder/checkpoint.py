"""An encoder's files, found, checked and ready to load."""

import os
from dataclasses import dataclass

from headway.checkpoints.documents import read_object
from headway.checkpoints.encoder.architecture import EncoderConfig, Head
from headway.checkpoints.encoder.config import FAMILIES, parse_config
from headway.checkpoints.encoder.modules import read_head, read_modules, unsupported_module
from headway.checkpoints.encoder.text import TextSettings, read_text_settings
from headway.checkpoints.encoder.tokenizer import EncoderTokenizer
from headway.checkpoints.encoder.weights import EncoderWeights
from headway.checkpoints.opening import opened
from headway.checkpoints.source import Source


def is_encoder(model: str | os.PathLike[str]) -> bool:
    """Whether a model is for `EncoderCheckpoint`. Reads no weights. Raises `CheckpointError`.

    Any model of sentence-transformers counts, so that one of another family is refused as an
    encoder rather than served as a language model.
    """
    with opened(model) as source:
        if source.gguf:
            return False
        family = read_object(source.require("config.json")).get("model_type")
        return family in FAMILIES or source.find("modules.json") is not None


@dataclass(frozen=True)
class EncoderCheckpoint:
    config: EncoderConfig
    text: TextSettings
    tokenizer: EncoderTokenizer
    weights: EncoderWeights
    head: Head

    @staticmethod
    def open(model: str | os.PathLike[str]) -> "EncoderCheckpoint":
        """Opens a folder, or a model on the hub, which is downloaded unless it is cached.

        The layers' tensors are checked here and read later. Raises `CheckpointError`.
        """
        with opened(model) as source:
            return _read(source)


def _read(source: Source) -> EncoderCheckpoint:
    config = parse_config(read_object(source.require("config.json")))
    text = read_text_settings(source, config.max_len)
    tokenizer = EncoderTokenizer(source.require("tokenizer.json"), config, lowercase=text.lowercase)
    modules, head = read_modules(source), None
    if config.kind == "embedder":
        has_prompts = any(text.prompts.values())
        head = read_head(source, modules, config.hidden_size, has_prompts=has_prompts)
    elif modules:
        raise unsupported_module(modules[0])
    # Last, so that a model that will be refused costs no long download.
    weights = EncoderWeights(source, config)
    return EncoderCheckpoint(config, text, tokenizer, weights, head or weights.classifier())
