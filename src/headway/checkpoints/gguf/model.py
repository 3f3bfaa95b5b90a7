"""All that a GGUF file holds, in the forms that a folder's files are read into."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from headway.checkpoints.architecture import ModelConfig, Vector, Weights
from headway.checkpoints.chat_template import ChatTemplate
from headway.checkpoints.config import model_config
from headway.checkpoints.documents import Document, parse
from headway.checkpoints.generation import GenerationDefaults, parse_generation_defaults
from headway.checkpoints.gguf.header import Header, Tensor, read_header
from headway.checkpoints.gguf.names import part
from headway.checkpoints.gguf.settings import (
    ARCHITECTURES,
    METADATA,
    inconsistent,
    read_architecture,
    read_spec,
    section,
)
from headway.checkpoints.gguf.vocabulary import read_vocabulary
from headway.checkpoints.gguf.weights import GgufWeights, read_vector, require
from headway.checkpoints.source import Source
from headway.checkpoints.tokenizer import Tokenizer
from headway.exceptions import CheckpointError

_ROPE_FACTORS = "rope_freqs.weight"
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}


class _Split(Document):
    no: int = 0
    count: int = 1


class _Template(Document):
    chat_template: str = ""


class GgufModel:
    def __init__(self, source: Source, filename: str) -> None:
        filename = part(filename, 0) or filename
        first = read_header(source.require(filename))
        metadata = first.metadata
        if _split(first).no:
            raise _misnamed()
        name = read_architecture(metadata)
        vocabulary = read_vocabulary(metadata)
        spec = read_spec(metadata, name, len(vocabulary.tokens))
        self._family, self._interleaved = spec.family, ARCHITECTURES[name].interleaves_rope

        self.config = model_config(spec)
        self.tokenizer = Tokenizer(vocabulary.tokenizer(), spec.vocab_size)
        text = parse(_Template, section(metadata, "tokenizer."), METADATA).chat_template
        self.chat_template = ChatTemplate(text, vocabulary.special_tokens()) if text else None
        self.generation = replace(_sampling(metadata), eos_token_ids=vocabulary.end_ids())

        # Last, so that a model that will be refused costs no more downloads.
        self._tensors = _list_tensors(source, filename, first)
        if _ROPE_FACTORS in self._tensors:
            factors = require(self._tensors, _ROPE_FACTORS, (self.config.head_dim // 2,))
            self.config = _slowed(self.config, read_vector(factors))
            del self._tensors[_ROPE_FACTORS]

    def weights(self, layers: range) -> Weights:
        return GgufWeights(
            self._tensors, self.config, self._family, layers, interleaved=self._interleaved
        )


def _sampling(metadata: Mapping[str, Any]) -> GenerationDefaults:
    stated = section(metadata, "general.sampling.")
    return parse_generation_defaults({_SAMPLING.get(k, k): v for k, v in stated.items()}, METADATA)


def _split(header: Header) -> _Split:
    return parse(_Split, section(header.metadata, "split."), METADATA)


def _list_tensors(source: Source, filename: str, first: Header) -> dict[str, Tensor]:
    tensors, count = dict(first.tensors), _split(first).count
    for index in range(1, count):
        if not (name := part(filename, index)):
            raise _misnamed()
        header = read_header(source.require(name))
        if _split(header) != _Split(no=index, count=count) or tensors.keys() & header.tensors:
            raise CheckpointError(
                f"{name} is not part {index + 1} of the same {count}; download them all again"
            )
        tensors |= header.tensors
    return tensors


def _misnamed() -> CheckpointError:
    return CheckpointError(
        "it is one part of a split model; name the parts NAME-00001-of-0000N.gguf and so on"
    )


def _slowed(config: ModelConfig, factors: Vector) -> ModelConfig:
    """Llama 3's scaling is stored as what each frequency is divided by."""
    if not (np.isfinite(factors) & (factors > 0)).all():
        raise inconsistent(f"{_ROPE_FACTORS} holds a factor that is not a positive number")
    layers = (
        replace(x, rope_frequencies=tuple((np.array(x.rope_frequencies, "f4") / factors).tolist()))
        for x in config.layers
    )
    return replace(config, layers=tuple(layers))
