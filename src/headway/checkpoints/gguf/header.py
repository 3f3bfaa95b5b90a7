"""A GGUF file's metadata, and where each of its tensors lies."""

import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFReader, GGUFValueType, ReaderField
from numpy.typing import DTypeLike, NDArray

from headway.checkpoints.gguf.names import OTHER_QUANTISATION
from headway.checkpoints.source import damaged
from headway.checkpoints.tensors import StoredTensor
from headway.exceptions import CheckpointError
from headway.models.parsing import unsupported

_START = struct.Struct("<4sI")


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


def read_header(path: Path) -> GgufHeader:
    """No part of the file stays mapped afterwards."""
    _check_start(path)
    try:
        with np.errstate(over="raise"):
            reader = _Reader(path)
        metadata = {name: _value(field) for name, field in reader.fields.items()}
    except EOFError as error:
        size, (needed,) = path.stat().st_size, error.args
        raise damaged(path, f"truncated: it has {size:,} bytes of at least {needed:,}") from None
    except (ArithmeticError, LookupError, RecursionError, ValueError) as error:
        if "valid GGMLQuantizationType" in str(error):
            raise unsupported("a tensor of an unknown type", OTHER_QUANTISATION) from None
        raise damaged(path, f"its header is inconsistent: {error}") from None

    tensors = {
        t.name: StoredTensor(
            path, t.data_offset, t.n_bytes, t.tensor_type.name, tuple(t.shape[::-1].tolist())
        )
        for t in reader.tensors
    }
    for before, after in pairwise(sorted(tensors.values(), key=lambda tensor: tensor.offset)):
        if before.offset + before.nbytes > after.offset:
            raise damaged(path, "its tensors overlap")
    return GgufHeader(metadata, tensors)


def _check_start(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(_START.size)
    magic, version = _START.unpack(start.ljust(_START.size, b"\0"))
    if start.startswith(b"version "):
        raise CheckpointError(f"{path} is only a Git LFS pointer; run `git lfs pull`")
    if magic != b"GGUF" or len(start) < _START.size:
        raise damaged(path, "it does not start as a GGUF file does")
    if version not in (2, 3):
        what = f"GGUF version {version}" if version & 0xFFFF else "a big-endian file"
        raise unsupported(what, "choose a little-endian file of version 2 or 3")


def _value(field: ReaderField) -> Any:
    if field.types == [GGUFValueType.ARRAY]:
        return field.parts[-1]
    if field.types == [GGUFValueType.FLOAT32]:
        return float(str(field.parts[-1][0]))  # 0.7 as it was typed, not 0.699999988
    if field.types == [GGUFValueType.STRING]:
        return field.parts[-1].tobytes().decode()
    return field.contents()


class _Reader(GGUFReader):
    """Reads each array into one list, and raises `EOFError` for what lies past the end.

    The library makes NumPy views for every item of an array, which for a large vocabulary takes
    many seconds and hundreds of megabytes.
    """

    def _get(
        self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None
    ) -> NDArray[Any]:
        if (end := int(offset) + int(count) * np.dtype(dtype).itemsize) > len(self.data):
            raise EOFError(end)
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        if kind == GGUFValueType.STRING:
            items, end = _strings(self.data.data, start, count)
        else:
            array = self._get(start, self.gguf_scalar_to_np[kind], count)
            items, end = array.tolist(), start + array.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY]


def _strings(data: memoryview, end: int, count: int) -> tuple[list[str], int]:
    strings = []
    for _ in range(count):
        start = end + 8
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise EOFError(end)
        strings.append(str(data[start:end], "utf-8"))
    return strings, end
