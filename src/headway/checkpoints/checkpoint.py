"""A model's files, found, checked and ready to load."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from headway.checkpoints.architecture import ModelConfig, Weights
from headway.checkpoints.chat_template import ChatTemplate, read_chat_template
from headway.checkpoints.config import read_config
from headway.checkpoints.generation import GenerationDefaults, read_generation_defaults
from headway.checkpoints.int8 import Int8Weights
from headway.checkpoints.opening import opened
from headway.checkpoints.source import Source
from headway.checkpoints.spec import HFConfig
from headway.checkpoints.tokenizer import Tokenizer, load_tokenizer
from headway.checkpoints.tokenizer_config import read_tokenizer_config
from headway.checkpoints.weights import HeadKind, SafetensorsWeights


@dataclass(frozen=True)
class ModelMetadata:
    """All of a model but its weights."""

    name: str
    """The hub name or the path, as it was given."""
    config: ModelConfig
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    generation: GenerationDefaults

    @staticmethod
    def open(model: str | os.PathLike[str]) -> "ModelMetadata":
        with opened(model, or_gguf=True) as source:
            return _read(source)[0]


@dataclass(frozen=True)
class Checkpoint(ModelMetadata):
    weights: Weights
    is_gguf: bool = False

    @staticmethod
    def open(model: str | os.PathLike[str], layers: range | None = None) -> "Checkpoint":
        """Opens a folder, a GGUF file, or a model on the hub, which is downloaded unless cached.

        With `layers`, the config and the weights have only those. Tensors are checked here and read
        later. Raises `CheckpointError`.
        """
        with opened(model, or_gguf=True) as source:
            outline, open_weights = _read(source)
            config = outline.config
            layers = layers or range(len(config.layers))
            # Last, so that a model that will be refused costs no long download.
            weights = open_weights(layers)
        own = replace(config, layers=config.layers[layers.start : layers.stop])
        return Checkpoint(
            **vars(replace(outline, config=own)), weights=weights, is_gguf=bool(source.gguf)
        )

    def as_int8(self) -> "Checkpoint":
        """One that is quantised already stays as it is."""
        return (
            self if self.weights.is_quantised else replace(self, weights=Int8Weights(self.weights))
        )


def _read(source: Source) -> tuple[ModelMetadata, Callable[[range], Weights]]:
    """The outline, and what opens the weights of some of its layers."""
    if source.gguf:
        from headway.checkpoints.gguf.model import GgufModel  # its library is slow to import

        file = GgufModel(source, source.gguf)
        parts = file.config, file.tokenizer, file.chat_template, file.generation
        return ModelMetadata(source.name, *parts), file.weights
    spec, config = read_config(source)
    head: HeadKind = "tied" if spec.tie_word_embeddings else "own"
    weights = partial(SafetensorsWeights, source, config, spec.family, head=head)
    return _read_outline(source, spec, config), weights


def _read_outline(source: Source, spec: HFConfig, config: ModelConfig) -> ModelMetadata:
    path, tokenizer_config = source.require("tokenizer.json"), read_tokenizer_config(source)
    tokenizer = load_tokenizer(path, tokenizer_config, config.vocab_size)
    chat_template = read_chat_template(source, tokenizer_config)
    generation = read_generation_defaults(source, spec.eos_token_id, tokenizer, tokenizer_config)
    return ModelMetadata(source.name, config, tokenizer, chat_template, generation)
