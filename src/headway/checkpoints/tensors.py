"""Where each tensor lies in a checkpoint's safetensors files, and how to read it."""

import json
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from headway.checkpoints.documents import Document, parse, read_object, unsupported
from headway.checkpoints.source import Source, damaged
from headway.exceptions import CheckpointError

DTYPES: dict[str, np.dtype[Any]] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
}

_SINGLE_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
_COMPARED_ROWS = 256


@dataclass(frozen=True, slots=True)
class StoredTensor:
    path: Path
    offset: int
    """In bytes, from the start of the file."""
    dtype: str
    """As safetensors spells it."""
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class _ShardIndex(Document):
    weight_map: dict[str, str]


def list_tensors(source: Source, wanted: Container[str] | None = None) -> dict[str, StoredTensor]:
    """Tensors by name, from the files' headers alone. A shard with none that is `wanted` is not
    fetched."""
    # transformers would apply the adapter.
    if find_spec("peft") and source.find_if_known("adapter_config.json"):
        raise unsupported("adapter_config.json", "merge the adapter into the model, or remove it")
    if single := source.find_if_known(_SINGLE_FILE):
        return read_header(single)
    index = source.find_if_known(_SHARD_INDEX)
    if index is None:
        raise source.missing(f"{_SINGLE_FILE} (pickled .bin and .pt weights are never loaded)")

    tensors: dict[str, StoredTensor] = {}
    weight_map = parse(_ShardIndex, read_object(index), _SHARD_INDEX).weight_map
    for shard in sorted({s for name, s in weight_map.items() if wanted is None or name in wanted}):
        if Path(shard).name != shard or not shard.isprintable():
            raise damaged(index, f"{shard!r} is not the name of a file beside it")
        tensors |= read_header(source.require(shard))
    return tensors


def require_tensor(
    stored: Mapping[str, StoredTensor], name: str, shape: tuple[int, ...]
) -> StoredTensor:
    tensor = stored.get(name)
    if tensor is None:
        raise mismatch(f"the weights lack {name}")
    if tensor.dtype not in DTYPES:
        raise unsupported(
            f"the type {tensor.dtype} of {name}", "choose a checkpoint in BF16, F16 or F32"
        )
    if tensor.shape != shape:
        raise mismatch(f"{name} has the shape {tensor.shape}, not {shape}")
    return tensor


def mismatch(cause: str) -> CheckpointError:
    return CheckpointError(f"{cause}; check that config.json and the weights belong together")


def read_stacked(tensors: Sequence[StoredTensor]) -> NDArray[Any]:
    """Reads tensors of one type into one new array, each below the last."""
    rows = sum(tensor.shape[0] for tensor in tensors)
    stacked = np.empty((rows, *tensors[0].shape[1:]), DTYPES[tensors[0].dtype])
    unfilled = stacked.reshape(-1).view(np.uint8).data
    for tensor in tensors:
        nbytes = tensor.size * stacked.itemsize
        read_into(unfilled[:nbytes], tensor.path, tensor.offset)
        unfilled = unfilled[nbytes:]
    return stacked


def read_floats(tensors: Sequence[StoredTensor]) -> NDArray[np.float32]:
    """Reads tensors of any types into one float32 array, each below the last."""
    return np.concatenate([read_stacked([tensor]).astype(np.float32) for tensor in tensors])


def are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    """Whether two matrices of one shape hold the same values. It reads a few rows at a time."""
    for start in range(0, first.shape[0], _COMPARED_ROWS):
        ours, theirs = (_read_rows(tensor, start, _COMPARED_ROWS) for tensor in (first, second))
        if first.dtype == second.dtype:  # as integers, which NumPy compares far faster
            ours, theirs = (rows.view(f"u{rows.itemsize}") for rows in (ours, theirs))
        else:
            ours, theirs = (rows.astype(np.float32) for rows in (ours, theirs))
        if not np.array_equal(ours, theirs):
            return False
    return True


def _read_rows(matrix: StoredTensor, start: int, most: int) -> NDArray[Any]:
    rows, width = matrix.shape
    offset = matrix.offset + start * width * DTYPES[matrix.dtype].itemsize
    return read_stacked([replace(matrix, offset=offset, shape=(min(most, rows - start), width))])


def read_into(place: memoryview, path: Path, offset: int) -> None:
    """The bytes go straight from the file to their place. Pages of a mapped file would count toward
    the process's memory beside the copy that a backend packs."""
    try:
        with path.open("rb") as file:
            file.seek(offset)
            if file.readinto(place) != len(place):
                raise damaged(path, "it shrank while it was being loaded")
    except OSError as error:
        raise damaged(path, error.strerror) from error


def read_header(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        # The library checks the header against the file, but does not give out the offsets.
        try:
            with safe_open(path, framework="numpy") as checked:
                names = checked.keys()
        except SafetensorError as error:
            raise damaged(path, f"truncated, or not safetensors: {error}") from error
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
    return {
        name: StoredTensor(
            path,
            data_start + header[name]["data_offsets"][0],
            header[name]["dtype"],
            tuple(header[name]["shape"]),
        )
        for name in names
    }
