"""A model's files, found, checked and ready to load."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from headway.checkpoints.architecture import ModelConfig
from headway.checkpoints.chat_template import ChatTemplate, read_chat_template
from headway.checkpoints.config import read_config
from headway.checkpoints.generation import GenerationDefaults, read_generation_defaults
from headway.checkpoints.source import Folder, Source
from headway.checkpoints.tokenizer import Tokenizer
from headway.checkpoints.tokenizer_config import read_tokenizer_config
from headway.checkpoints.weights import Weights
from headway.exceptions import CheckpointError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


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
        try:
            return _read(_locate(model))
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
        raise CheckpointError(
            "it is a file; give the folder that holds config.json and the safetensors weights"
        )
    if not (isinstance(model, str) and _HUB_NAME.fullmatch(name)):
        raise CheckpointError("there is no such folder; give a folder or a hub name (owner/model)")

    from headway.checkpoints.hub import HubRepo  # slow to import, and a folder does without it

    return HubRepo(name)


def _read(source: Source) -> Checkpoint:
    spec, config = read_config(source)
    tokenizer = Tokenizer(source.require("tokenizer.json"), config.vocab_size)
    tokenizer_config = read_tokenizer_config(source)
    chat_template = read_chat_template(source, tokenizer_config)
    generation = read_generation_defaults(source, spec, tokenizer, tokenizer_config)
    # Last, so that a model that will be refused costs no long download.
    weights = Weights(source, config, spec.family, tied=spec.tie_word_embeddings)
    return Checkpoint(source.name, config, weights, tokenizer, chat_template, generation)
