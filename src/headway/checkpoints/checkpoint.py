"""Finds a model's files from its name or path, and opens those of a language model."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from headway.checkpoints.chat_template import ChatTemplate, read_chat_template
from headway.checkpoints.generation import GenerationDefaults, read_generation_defaults
from headway.checkpoints.safetensors import SafetensorsFiles
from headway.checkpoints.source import Folder, Source, read_object
from headway.checkpoints.tokenizer import Tokenizer, load_tokenizer
from headway.checkpoints.tokenizer_config import read_tokenizer_config
from headway.checkpoints.weights import TensorFiles, Weights
from headway.exceptions import CheckpointError
from headway.models.families import decoder_family
from headway.models.family import Family, HFConfig
from headway.models.parsing import NotBuiltIn
from headway.models.spec import ModelSpec

logger = logging.getLogger("headway.llm.loading")

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*(:.+)?)?", re.ASCII)


@contextmanager
def opened(model: str | os.PathLike[str], *, or_gguf: bool = False) -> Iterator[Source]:
    """Locates a folder, a file or a model on the hub. An error in the `with` block becomes a
    `CheckpointError` of one line, which names the model.

    GGUF is refused without `or_gguf`, because the caller would read the files beside it instead.
    """
    try:
        source = _locate(model)
        if source.gguf and not or_gguf:
            raise CheckpointError(
                "GGUF is only for language models; choose a safetensors checkpoint"
            )
        yield source
    except CheckpointError as error:
        # Causes quote libraries and files, whose text may run over several lines.
        cause = " ".join(str(error).split())
        raise CheckpointError(f"cannot load {os.fspath(model)!r}: {cause}") from error.__cause__
    except OSError as error:
        raise CheckpointError(f"cannot load {os.fspath(model)!r}: {error}") from error


def _locate(model: str | os.PathLike[str]) -> Source:
    name = os.fspath(model)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - pathlib raises on an unknown user
    if name and path.is_dir():
        return Folder(name, path)
    if path.is_file():
        if not _is_gguf(path):
            raise CheckpointError(
                "it is a file, and not GGUF; give the folder that holds config.json and the "
                "safetensors weights"
            )
        return Folder(name, path.parent, gguf=path.name)
    if path.suffix.lower() == ".gguf" and ":" not in name:
        raise CheckpointError(
            "there is no such file; give its path, or owner/model:FILE on the hub"
        )
    if not (isinstance(model, str) and _HUB_NAME.fullmatch(name)):
        raise CheckpointError("there is no such folder; give a folder or a hub name (owner/model)")

    from headway.checkpoints.hub import HubRepo  # slow to import, and not needed for a folder

    return HubRepo(name)


def _is_gguf(path: Path) -> bool:
    with path.open("rb") as file:  # caches name a file by its hash
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


@dataclass(frozen=True)
class ModelMetadata:
    """What an engine needs to know of a language model, whichever backend runs its layers."""

    name: str
    """The hub name or the path, as it was given."""
    vocab_size: int
    max_len: int
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    generation: GenerationDefaults

    @staticmethod
    def open(model: str | os.PathLike[str]) -> "ModelMetadata":
        """Downloads no safetensors weights. Raises `CheckpointError`."""
        with opened(model, or_gguf=True) as source:
            return _read(source)[0]


@dataclass(frozen=True)
class Checkpoint(ModelMetadata):
    """A language model of a built-in family, or one pipeline stage of it."""

    spec: ModelSpec
    """Of this stage. `weights.model` is the whole model's."""
    weights: Weights
    is_gguf: bool

    @staticmethod
    def open(model: str | os.PathLike[str], layers: range | None = None) -> "Checkpoint":
        """Opens a folder, a GGUF file, or a model on the hub, which is downloaded unless cached.

        With `layers`, the spec and the weights have only those layers. Tensors are checked here and
        read later. Raises `CheckpointError`.
        """
        with opened(model, or_gguf=True) as source:
            metadata, spec, files = _read(source)
            layers = layers or range(len(spec.layers))
            # Last, so that a model that will be refused costs no long download.
            weights = Weights(files, spec, layers)
        return Checkpoint(
            **vars(metadata), spec=weights.stage, weights=weights, is_gguf=bool(source.gguf)
        )

    def as_int8(self) -> "Checkpoint":
        """A checkpoint that is quantised already stays as it is."""
        return self if self.weights.is_quantised else replace(self, weights=self.weights.as_int8())

    def with_draft_head(self) -> "Checkpoint":
        """Adds the model's draft head, if the files have one. The model needs none, so one that
        cannot be loaded costs only a warning."""
        try:
            weights = self.weights.with_draft_head()
        except (CheckpointError, OSError) as error:
            cause = " ".join(str(error).split())
            logger.warning("%s runs without its draft head: %s", self.name, cause)
            return self
        return replace(self, spec=weights.stage, weights=weights)


def find_unsupported_feature(model: str | os.PathLike[str]) -> str | None:
    """What a model needs that only transformers may have, such as "the architecture 'gpt2'".

    None if Headway's own backends lack nothing, or if the model has other faults.
    """
    with suppress(CheckpointError), opened(model) as source:
        try:
            _read_config(source)[1].describe()
        except NotBuiltIn as error:
            return error.what
        has = source.find_if_known
        if not has("tokenizer.json") and has("vocab.json") and has("merges.txt"):
            return "a tokenizer without tokenizer.json"
    return None


def _read(source: Source) -> tuple[ModelMetadata, ModelSpec, TensorFiles]:
    files: TensorFiles
    if source.gguf:
        from headway.checkpoints.gguf.model import GgufModel  # its library is slow to import

        files = file = GgufModel(source, source.gguf)
        spec = file.spec
        tokenizer, template, generation = file.tokenizer, file.chat_template, file.generation
    else:
        family, config = _read_config(source)
        files, spec = SafetensorsFiles(source, family, config), config.describe()
        path, settings = source.require("tokenizer.json"), read_tokenizer_config(source)
        tokenizer = load_tokenizer(path, settings, spec.vocab_size)
        template = read_chat_template(source, settings)
        generation = read_generation_defaults(source, config.eos_token_id, tokenizer, settings)
    sizes = spec.vocab_size, spec.max_len
    return ModelMetadata(source.name, *sizes, tokenizer, template, generation), spec, files


def _read_config(source: Source) -> tuple[Family, HFConfig]:
    fields = read_object(source.require("config.json"))
    family = decoder_family(fields)
    return family, family.read_config(fields)
