"""Where a checkpoint's files come from."""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from headway.exceptions import CheckpointError


class Source(ABC):
    def __init__(self, name: str, gguf: str | None = None) -> None:
        self.name = name
        self.gguf = gguf
        """The file that holds the whole model, or one of its parts, if that is its format."""

    @abstractmethod
    def find(self, filename: str) -> Path | None:
        """The file's place on this machine, or None if the checkpoint has no such file.

        Raises `CheckpointError` if that cannot be told, since a default would change the results.
        """

    def find_if_known(self, filename: str) -> Path | None:
        """As `find`, but None if it cannot be told. For a file that another stands in for."""
        return self.find(filename)

    def find_supplement(self, filename: str) -> Path | None:
        """As `find_if_known`, for a file that seldom adds anything to the others. A model that is
        otherwise on this machine does without it if it cannot be fetched."""
        return self.find_if_known(filename)

    @abstractmethod
    def missing(self, what: str) -> CheckpointError:
        """The error for something that is needed and was not found."""

    def require(self, filename: str) -> Path:
        path = self.find_if_known(filename)
        if path is None:
            raise self.missing(filename)
        return path


class Folder(Source):
    def __init__(self, name: str, path: Path, gguf: str | None = None) -> None:
        super().__init__(name, gguf)
        # Weights are read later, perhaps from another working directory.
        self._path = path.absolute()

    def find(self, filename: str) -> Path | None:
        path = self._path / filename
        # A dangling link counts, so that reading it fails rather than a default taking its place.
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
    content = read_json(path)
    if not isinstance(content, dict):
        raise damaged(path, "not a JSON object")
    return content
