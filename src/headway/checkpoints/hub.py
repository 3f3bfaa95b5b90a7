"""A model on the Hugging Face hub, fetched a file at a time into the hub's own cache."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import (
    errors,
    get_cached_repo_tree,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils.tqdm import disable_progress_bars

from headway.checkpoints.gguf import names
from headway.checkpoints.source import Source
from headway.exceptions import CheckpointError
from headway.telemetry import logs

logs.take_over("huggingface_hub")
logger = logging.getLogger("headway.checkpoints.hub")


class HubRepo(Source):
    """The repository `owner/model`, or with `owner/model:TAG`, one of its GGUF files.

    Uses the network only for files of which the cache has no record.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._repo, _, tag = name.partition(":")
        self._commit: str | None = None
        """Set by the first file found, so that all of them come from one revision."""
        self._unreachable = False
        """Whether the hub has failed to answer. From then on, only the cache is used."""
        self._snapshot: Path | None = None
        """The revision's folder in the cache, once the hub has been asked for its files."""
        with _explained(tag or "config.json"):
            self._listing = self._cached_listing()
            if tag and not self._listing:
                self._fetch_listing()
        if tag:
            self.gguf = self._choose_gguf(tag)

    def find(self, filename: str) -> Path | None:
        path = self.find_if_known(filename)
        if path is None and self._unreachable and not self._is_known_absent(filename):
            raise CheckpointError(
                f"the cache has no {filename}, which would change the results, and the hub cannot "
                "be reached to ask for it; open the model once with the network (check "
                "HF_HUB_OFFLINE), or if it has no such file, give its folder: "
                f"{self._snapshot}"
            )
        return path

    def find_if_known(self, filename: str) -> Path | None:
        cached = try_to_load_from_cache(self._repo, filename, revision=self._commit)
        if cached is None:
            with _explained(filename):
                cached = self._download(filename)
        if not (self.gguf or self._unreachable):
            self._refuse_gguf_only()
        if not isinstance(cached, str):  # the cache may also record that there is no such file
            return None
        path = Path(cached)
        self._commit = self._commit or path.parents[filename.count("/")].name
        return path

    def find_supplement(self, filename: str) -> Path | None:
        try:
            return self.find_if_known(filename)
        except CheckpointError:
            if not any(self.require("config.json").parent.glob("*.safetensors")):
                raise
        logger.warning("%s opens without its %s, which could not be fetched.", self.name, filename)
        return None

    def missing(self, what: str) -> CheckpointError:
        if self._unreachable:
            return _unreachable(what)
        if self.gguf:
            return CheckpointError(f"the hub has no {what}; choose another of the model's files")
        return CheckpointError(
            f"the hub has no {what} under that name; check the spelling, and choose a model "
            "in transformers' format"
        )

    def _is_known_absent(self, filename: str) -> bool:
        """The hub's client records in its cache each file that the repository lacked."""
        return try_to_load_from_cache(self._repo, filename, revision=self._commit) is not None

    def _choose_gguf(self, tag: str) -> str:
        files = names.model_files(self._listing)
        if self._unreachable and not names.matching(files, tag):
            raise _unreachable(tag)
        if not files:
            raise CheckpointError(
                f"the repository has no GGUF file; leave out :{tag}, or name one that has"
            )
        return names.choose(files, tag)

    def _refuse_gguf_only(self) -> None:
        # GGUF repositories often have a config.json too, so the listing has to identify them.
        files = names.model_files(self._listing)
        if files and not any(name.endswith(".safetensors") for name in self._listing):
            raise CheckpointError(
                f"the repository holds only GGUF files; give {self._repo}:TAG with one of "
                + names.choices(files)
            )

    def _download(self, filename: str) -> str | None:
        if not (self._listing or self._unreachable):
            self._fetch_listing()
        if self._unreachable or filename not in self._listing:
            return None
        return hf_hub_download(self._repo, filename, revision=self._commit)

    def _fetch_listing(self) -> None:
        # A snapshot, however small, leaves a list of the repository's files in the cache, so that
        # no later start has to ask about optional ones. An offline snapshot leaves no list.
        with disable_progress_bars():
            folder = Path(
                snapshot_download(self._repo, revision=self._commit, allow_patterns="config.json")
            )
        self._commit, self._snapshot = folder.name, folder
        self._listing = self._cached_listing()
        if not self._listing:
            self._unreachable = True
            self._listing = frozenset(f.relative_to(folder).as_posix() for f in folder.rglob("*"))

    def _cached_listing(self) -> frozenset[str]:
        try:
            files = get_cached_repo_tree(self._repo, revision=self._commit)
        except errors.CachedRepoTreeNotFoundError:
            return frozenset()
        return frozenset(file.path for file in files)


@contextmanager
def _explained(filename: str) -> Iterator[None]:
    try:
        yield
    except errors.LocalEntryNotFoundError as error:
        # The client reports most failures as a miss in the cache, with the real one as the cause.
        if isinstance(error.__cause__, errors.HfHubHTTPError):
            raise _explain(error.__cause__, filename) from error
        raise _unreachable(filename) from error
    except Exception as error:  # a transfer fails with whatever its transport raises
        raise _explain(error, filename) from error


def _explain(error: Exception, filename: str) -> CheckpointError:
    match error:
        case errors.GatedRepoError():
            return CheckpointError(
                "the model is gated; ask for access on its page at huggingface.co, then run "
                "`hf auth login` or set HF_TOKEN"
            )
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return CheckpointError(
                "there is no such folder, and no such model on the hub; check the spelling, or "
                "run `hf auth login` if the model is private"
            )
        case errors.HfHubHTTPError():
            return CheckpointError(
                f"the hub answered HTTP {error.response.status_code} for {filename}; check the "
                "model's name and your access to it (`hf auth login`), or try again later"
            )
    return CheckpointError(
        f"the download of {filename} failed ({error!s:.200}); check the network and the free "
        "disk space, and try again"
    )


def _unreachable(what: str) -> CheckpointError:
    return CheckpointError(
        f"the cache has no {what} and the hub cannot be reached; check the network and "
        "HF_HUB_OFFLINE and try again, or give a folder"
    )
