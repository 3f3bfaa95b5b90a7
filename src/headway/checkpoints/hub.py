"""A model on the Hugging Face hub, fetched a file at a time into the hub's own cache."""

from pathlib import Path

from huggingface_hub import errors, get_cached_repo_tree, hf_hub_download, try_to_load_from_cache

from headway.checkpoints.source import Source
from headway.exceptions import CheckpointError


class HubRepo(Source):
    """Asks the network only about files of which the cache knows nothing."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._commit: str | None = None
        """Set by the first file found, so that all of them come from one revision."""
        self._unreachable: Exception | None = None
        """Why the hub did not answer. From then on, the cache is all there is."""
        self._listing = _cached_listing(name)

    def find(self, filename: str) -> Path | None:
        cached = try_to_load_from_cache(self.name, filename, revision=self._commit)
        if isinstance(cached, str):
            path: Path | None = Path(cached)
        elif cached is not None or (self._listing and filename not in self._listing):
            path = None  # the cache also records which files do not exist
        else:
            path = None if self._unreachable else self._download(filename)
        if path and not self._commit:
            self._commit = path.parent.name
        return path

    def missing(self, what: str) -> CheckpointError:
        if self._unreachable:
            return CheckpointError(
                f"the cache has no {what} and the hub cannot be reached "
                f"({self._unreachable!s:.120}); check the network and HF_HUB_OFFLINE and try "
                "again, or give a folder"
            )
        return CheckpointError(
            f"the hub has no {what} under that name; check the spelling, and choose a model "
            "in transformers' format"
        )

    def _download(self, filename: str) -> Path | None:
        try:
            return Path(hf_hub_download(self.name, filename, revision=self._commit))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise CheckpointError(
                f"the model is gated; ask for access at https://huggingface.co/{self.name}, "
                "then run `hf auth login` or set HF_TOKEN"
            ) from error
        except errors.RepositoryNotFoundError as error:
            raise CheckpointError(
                "there is no such folder, and no such model on the hub; check the spelling, or "
                "run `hf auth login` if the model is private"
            ) from error
        except errors.LocalEntryNotFoundError as error:
            cause = error.__cause__
            if isinstance(cause, errors.HfHubHTTPError) and cause.response.is_client_error:
                raise _refused(filename, cause) from error
            self._unreachable = cause if isinstance(cause, Exception) else error
            return None
        except errors.HfHubHTTPError as error:
            raise _refused(filename, error) from error
        except Exception as error:  # a transfer fails with whatever its transport raises
            raise CheckpointError(
                f"the download of {filename} failed ({error!s:.200}); check the network and the "
                "free disk space, and try again"
            ) from error


def _cached_listing(name: str) -> frozenset[str]:
    """The repository's files, if an earlier download of all of it listed them."""
    try:
        return frozenset(file.path for file in get_cached_repo_tree(name))
    except errors.CachedRepoTreeNotFoundError:
        return frozenset()
    except errors.HFValidationError as error:
        raise CheckpointError(
            "there is no such folder, and the hub allows no such name; check the spelling"
        ) from error


def _refused(filename: str, error: errors.HfHubHTTPError) -> CheckpointError:
    return CheckpointError(
        f"the hub answered HTTP {error.response.status_code} for {filename}; check the model's "
        "name and your access to it (`hf auth login`), or try again later"
    )
