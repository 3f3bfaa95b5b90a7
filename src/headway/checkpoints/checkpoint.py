"""A language model's files, found, checked and ready to load."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from headway.checkpoints.chat_template import ChatTemplate, read_chat_template
from headway.checkpoints.generation import GenerationDefaults, read_generation_defaults
from headway.checkpoints.opening import opened
from headway.checkpoints.safetensors import SafetensorsFiles
from headway.checkpoints.source import Source, read_object
from headway.checkpoints.tensors import TensorFiles
from headway.checkpoints.tokenizer import Tokenizer, load_tokenizer
from headway.checkpoints.tokenizer_config import read_tokenizer_config
from headway.checkpoints.weights import Weights
from headway.exceptions import CheckpointError
from headway.models.families import decoder_family
from headway.models.family import Family, HFConfig
from headway.models.parsing import NotBuiltIn
from headway.models.spec import ModelSpec


@dataclass(frozen=True)
class ModelMetadata:
    """What an engine needs to know of a language model, whichever backend runs its layers."""

    name: str
    """The hub name or the path, as it was given."""
    vocab_size: int
    max_len: int
    """The longest sequence that the model was made for, in tokens."""
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    generation: GenerationDefaults

    @staticmethod
    def open(model: str | os.PathLike[str]) -> "ModelMetadata":
        """Downloads no safetensors weights. Raises `CheckpointError`."""
        with opened(model, or_gguf=True) as source:
            return _read(source).metadata


@dataclass(frozen=True)
class Checkpoint(ModelMetadata):
    """A language model of a built-in family, or one pipeline stage of it."""

    spec: ModelSpec
    weights: Weights
    is_gguf: bool

    @staticmethod
    def open(model: str | os.PathLike[str], layers: range | None = None) -> "Checkpoint":
        """Opens a folder, a GGUF file, or a model on the hub, which is downloaded unless cached.

        With `layers`, the spec and the weights have only those layers. Tensors are checked here and
        read later. Raises `CheckpointError`.
        """
        with opened(model, or_gguf=True) as source:
            metadata, family, spec, files = _read(source)
            layers = layers or range(len(spec.layers))
            # Last, so that a model that will be refused costs no long download.
            weights = Weights(files, family.tensors, spec, layers)
        return Checkpoint(
            **vars(metadata),
            spec=spec.stage(layers),
            weights=weights,
            is_gguf=bool(source.gguf),
        )

    def as_int8(self) -> "Checkpoint":
        """A checkpoint that is quantised already stays as it is."""
        if self.weights.is_quantised:
            return self
        return replace(self, weights=self.weights.as_int8())


def read_spec(model: str | os.PathLike[str]) -> ModelSpec:
    """The whole model's. Downloads no safetensors weights. Raises `CheckpointError`."""
    with opened(model, or_gguf=True) as source:
        return _read(source).spec


def find_unsupported_feature(model: str | os.PathLike[str]) -> str | None:
    """What a model needs that only transformers may have, such as "the architecture 'gpt2'".

    None if Headway's own backends lack nothing, or if the model has other faults.
    """
    with suppress(CheckpointError), opened(model) as source:
        try:
            _read_config(source)[1].describe()
        except NotBuiltIn as error:
            return error.what
    return None


class _Contents(NamedTuple):
    metadata: ModelMetadata
    family: Family
    spec: ModelSpec
    files: TensorFiles


def _read(source: Source) -> _Contents:
    files: TensorFiles
    if source.gguf:
        from headway.checkpoints.gguf.model import GgufModel  # its library is slow to import

        files = file = GgufModel(source, source.gguf)
        family, spec = file.family, file.spec
        tokenizer, template, generation = file.tokenizer, file.chat_template, file.generation
    else:
        family, config = _read_config(source)
        files, spec = SafetensorsFiles(source, family, config), config.describe()
        path, settings = source.require("tokenizer.json"), read_tokenizer_config(source)
        tokenizer = load_tokenizer(path, settings, spec.vocab_size)
        template = read_chat_template(source, settings)
        generation = read_generation_defaults(source, config.eos_token_id, tokenizer, settings)
    sizes = spec.vocab_size, spec.max_len
    metadata = ModelMetadata(source.name, *sizes, tokenizer, template, generation)
    return _Contents(metadata, family, spec, files)


def _read_config(source: Source) -> tuple[Family, HFConfig]:
    fields = read_object(source.require("config.json"))
    family = decoder_family(fields)
    return family, family.config.read(fields)
