"""Where a tensor lies in a file, and what the loader needs to know of each file format."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from headway.checkpoints.gguf.blocks import Bytes, unpack
from headway.checkpoints.quantised import Stored, Vector, floats
from headway.checkpoints.source import damaged
from headway.models.family import Names
from headway.models.spec import Shapes


@dataclass(frozen=True, slots=True)
class StoredTensor:
    path: Path
    offset: int
    """In bytes, from the start of the file."""
    nbytes: int
    dtype: str
    """As the file formats spell it: "BF16", or "Q4_K"."""
    shape: tuple[int, ...]
    """In NumPy's order, which is the reverse of a GGUF file's."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read_bytes(self, rows: range | None = None) -> Bytes:
        """(rows, the bytes of a row), by default all of them. A vector is one row.

        The file is read rather than mapped. Its mapped pages would count toward the process's
        memory, beside the copy that a backend packs.
        """
        count = self.shape[0] if self.shape[1:] else 1
        rows, row_bytes = rows or range(count), self.nbytes // count
        data = np.empty((len(rows), row_bytes), np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + rows.start * row_bytes)
                if file.readinto(data.data) != data.nbytes:
                    raise damaged(self.path, "it shrank while it was being loaded")
        except OSError as error:
            raise damaged(self.path, error.strerror) from error
        return data

    def read(self, rows: range | None = None) -> Stored:
        return unpack(self.read_bytes(rows), self.dtype)

    def read_floats(self) -> Vector:
        return floats(self.read()).reshape(self.shape)


class TensorFiles(Protocol):
    """A checkpoint's weights in one file format."""

    norm_offset: float
    """What must be added to the stored weights of each norm."""
    interleaves_rope: bool
    """Whether each query and key head's rows are stored as 0, n/2, 1, n/2 + 1 and so on."""

    def name(self, names: Names) -> str:
        """The one of a module's names that this format uses."""

    def tables(
        self, embedding: str, head: str, shape: tuple[int, ...], *, needs_head: bool
    ) -> tuple[str, str]:
        """The tensors that serve as the embedding and as the head, which may be the same one."""

    def check(self, wanted: Shapes, known: Shapes) -> Mapping[str, StoredTensor]:
        """Finds and checks at least the `wanted` tensors, and refuses any that is not `known`."""
