"""Fingerprints a model's files, so that deploying new weights replaces the replicas."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from headway.deployments.control import apps
from headway.deployments.control.system_actors import call_control, start_actor
from headway.deployments.graph.pickling import fingerprint
from headway.deployments.options import DeploymentOptions
from headway.exceptions import CheckpointError, HeadwayError
from headway.runtime.api import cluster_status
from headway.runtime.cluster import NodeStatus
from headway.runtime.options import ActorOptions
from headway.runtime.session import current_backend, is_initialized

T = TypeVar("T")

_MODEL_FILES = (
    "*.safetensors",
    "*.safetensors.index.json",
    "*config*.json",
    "*token*.json",
    "*.jinja",
    "additional_chat_templates/*",
    "*.py",
    "modules.json",
    "vocab.*",
    "merges.txt",
    "[0-9]_*/*",  # the modules of sentence-transformers
)
"""What a load may read in a folder. A trainer's logs and checkpoints there change nothing."""
_GGUF_PART = re.compile(r"-\d{5}-of-\d{5}\.gguf$", re.IGNORECASE)
_SAMPLES, _SAMPLE_BYTES = 64, 1024


class FileFingerprint(NamedTuple):
    digest: str
    """A hub model's revision, or a hash of the files' sizes, times and inodes."""
    node: str | None
    """Where the files were seen. A revision is the same on every node."""
    contents: dict[str, str]
    """A revision, or a hash of samples of each weights file. It is equal for all copies."""


def fingerprint_files(
    source: str | Path, model: DeploymentOptions, *, sample: bool = False
) -> FileFingerprint | None:
    """Fingerprints the files as the model's replicas would find them.

    Returns None if there are none, and leaves the error to the replica. `sample` also reads parts
    of the weights, for `contents`.
    """
    if not is_initialized():  # the app is only being drawn
        return None
    nodes: list[str | None] = [None]
    if current_backend().is_cluster:
        rank = partial(_rank, model.actor_options().demand.amounts())
        nodes = [node["id"] for node in sorted(cluster_status()["nodes"], key=rank)]
    elif not model.ray_actor_options.get("runtime_env") and (found := _read(source, sample)):
        return found
    with suppress(HeadwayError, ValueError):  # such as a runtime_env that is refused
        for node in nodes:
            if found := call_as_replica(model, node, _fetch, source, sample):
                return found
    return None


@contextmanager
def require_unchanged(source: str | Path, since: FileFingerprint | None = None) -> Iterator[None]:
    """Wraps a load, and raises `CheckpointError` if it may have mixed two versions of the files.

    `since` is the version that the rest of a split model was loaded from.
    """
    before = _read(source)
    yield
    after, problem = _read(source, sample=bool(since)), f"cannot load {os.fspath(source)!r}"
    if before and before.node and before.digest != (after and after.digest):
        raise CheckpointError(f"{problem}: its files changed while they were read; try again")
    if since and after:
        # A node may have only the shards of its own stage.
        for name in sorted(since.contents.keys() & after.contents.keys()):
            if since.contents[name] != after.contents[name]:
                raise CheckpointError(
                    f"{problem}: its {name} is not the one that its other stages were loaded "
                    "from; give every node the same files, and deploy it again"
                )


def call_as_replica(
    model: DeploymentOptions, node: str | None, function: Callable[..., T], *arguments: Any
) -> T:
    """Calls `function` in an actor that has a replica's environment but none of its resources.

    A model's files may be only on the cluster, or may need a `runtime_env`.
    """
    options = ActorOptions().updated({"runtime_env": model.ray_actor_options.get("runtime_env")})
    options = replace(options, environment=current_backend().environment(), near=node)
    caller = start_actor(_Caller, (), options, "planner")
    result: T = apps.result(call_control(caller, _Caller.call, function, *arguments))
    return result


class _Caller:
    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(*arguments)


def _rank(needs: Mapping[str, float], node: NodeStatus) -> tuple[bool, bool, str]:
    """A stable order of nodes, since each node's copy of a file has different timestamps."""
    lacks = any(node["usage"].get(name, (0, 0))[1] < amount for name, amount in needs.items())
    return lacks, not node["is_head"], node["id"]


def _fetch(source: str | Path, sample: bool) -> FileFingerprint | None:
    """A hub model has a revision in the cache only once some file of it has been fetched."""
    if not _read(source):
        from headway.checkpoints import is_encoder

        with suppress(CheckpointError):
            is_encoder(source)
    return _read(source, sample)


def _read(source: str | Path, sample: bool = False) -> FileFingerprint | None:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - pathlib raises on an unknown user
    with suppress(OSError, ValueError):
        if source and path.exists():
            files = sorted(_files(path))
            weights = [f for f in files if path.is_file() or f.suffix == ".safetensors"]
            contents = {str(f.relative_to(path.parent)): _sample(f) for f in weights if sample}
            digest = fingerprint(list(map(_stat, files)))
            return FileFingerprint(digest, current_backend().node, contents)
        from huggingface_hub.constants import HF_HUB_CACHE  # the rest is slow to import

        folder = "models--" + os.fspath(source).partition(":")[0].replace("/", "--")
        revision = Path(HF_HUB_CACHE, folder, "refs", "main").read_text()
        return FileFingerprint(revision, None, {"revision": revision})
    return None


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        return [file for pattern in _MODEL_FILES for file in path.glob(pattern)]
    if whole := _GGUF_PART.split(path.name)[:-1]:
        return [file for file in path.parent.iterdir() if _GGUF_PART.split(file.name)[:-1] == whole]
    return [path]


def _stat(file: Path) -> tuple[object, ...]:
    """A copy can keep a file's size and its time of modification, but not its time of change."""
    stat = file.stat() if file.exists() else file.lstat()
    return file.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino


def _sample(path: Path) -> str:
    """Training changes nearly every value of a tensor, and reading them all would take long."""
    with path.open("rb") as file:
        size = path.stat().st_size
        starts = (size * n // _SAMPLES for n in range(_SAMPLES))
        return fingerprint([os.pread(file.fileno(), _SAMPLE_BYTES, start) for start in starts])
