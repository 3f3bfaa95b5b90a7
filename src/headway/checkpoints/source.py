"""Where a checkpoint's files come from."""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from headway.exceptions import CheckpointError


class Source(ABC):
    """A checkpoint's files: a local folder, or a repository on the hub."""

    def __init__(self, name: str, gguf: str | None = None) -> None:
        self.name = name
        self.gguf = gguf
        """The name of the model's GGUF file, or of one of its parts. None for safetensors."""

    @abstractmethod
    def find(self, filename: str) -> Path | None:
        """The file's local path, or None if the checkpoint has no such file.

        Raises `CheckpointError` if the hub cannot be asked, since a default may change the results.
        """

    def find_if_known(self, filename: str) -> Path | None:
        """As `find`, but None if the hub cannot be asked. For a file that has an alternative."""
        return self.find(filename)

    def find_supplement(self, filename: str) -> Path | None:
        """As `find_if_known`, for a file that seldom adds anything to the others. If its download
        fails and the weights are cached, the model opens without it."""
        return self.find_if_known(filename)

    @abstractmethod
    def missing(self, what: str) -> CheckpointError:
        """The error for a required file that was not found."""

    def require(self, filename: str) -> Path:
        if (path := self.find_if_known(filename)) is None:
            raise self.missing(filename)
        return path


class Folder(Source):
    def __init__(self, name: str, path: Path, gguf: str | None = None) -> None:
        super().__init__(name, gguf)
        # Weights are read later, perhaps from another working directory.
        self._path = path.absolute()

    def find(self, filename: str) -> Path | None:
        path = self._path / filename
        # A dangling link counts as found, so that the load fails rather than using a default.
        return path if path.exists() or path.is_symlink() else None

    def missing(self, what: str) -> CheckpointError:
        if self.gguf:
            return CheckpointError(f"the folder has no {what}; copy every part of the model")
        if files := sorted(path.name for path in self._path.glob("*.gguf")):
            return CheckpointError(
                f"the folder has no {what}; give the path of a GGUF file in it: {', '.join(files)}"
            )
        return CheckpointError(
            f"the folder has no {what}; copy the whole model, as transformers saves it"
        )


def damaged(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(f"{path} is damaged ({cause!s:.200}); delete it and download it again")


def read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"not JSON: {error}") from error


def read_object(path: Path | None) -> dict[str, Any]:
    """The JSON object in a file. An optional file that is absent reads as an empty object."""
    if path is None:
        return {}
    if not isinstance(content := read_json(path), dict):
        raise damaged(path, "not a JSON object")
    return content
