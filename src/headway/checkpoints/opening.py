"""Finds a model's files from its name or path."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headway.checkpoints.source import Folder, Source
from headway.exceptions import CheckpointError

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
