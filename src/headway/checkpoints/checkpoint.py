"""A model's files, found, checked and ready to load."""

import os
from dataclasses import dataclass

from headway.checkpoints.architecture import ModelConfig
from headway.checkpoints.chat_template import ChatTemplate, read_chat_template
from headway.checkpoints.config import read_config
from headway.checkpoints.generation import GenerationDefaults, read_generation_defaults
from headway.checkpoints.opening import opened
from headway.checkpoints.source import Source
from headway.checkpoints.tokenizer import Tokenizer
from headway.checkpoints.tokenizer_config import read_tokenizer_config
from headway.checkpoints.weights import Weights


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """The hub name or the folder, as it was given."""
    config: ModelConfig
    weights: Weights
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    generation: GenerationDefaults

    @staticmethod
    def open(model: str | os.PathLike[str]) -> "Checkpoint":
        """Opens a folder, or a model on the hub, which is downloaded unless it is cached.

        Tensors are checked here and read later. Raises `CheckpointError`.
        """
        with opened(model) as source:
            return _read(source)


def _read(source: Source) -> Checkpoint:
    spec, config = read_config(source)
    tokenizer = Tokenizer(source.require("tokenizer.json"), config.vocab_size)
    tokenizer_config = read_tokenizer_config(source)
    chat_template = read_chat_template(source, tokenizer_config)
    generation = read_generation_defaults(source, spec, tokenizer, tokenizer_config)
    # Last, so that a model that will be refused costs no long download.
    weights = Weights(source, config, spec.family, tied=spec.tie_word_embeddings)
    return Checkpoint(source.name, config, weights, tokenizer, chat_template, generation)
