"""The loader: reads the tensors that a `ModelSpec` lists, from files of any format."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from headway.checkpoints.gguf.blocks import Bytes, unpack
from headway.checkpoints.quantised import DTYPES, INT8_BYTES, Stored, Vector, floats, to_int8
from headway.checkpoints.source import damaged
from headway.models.blocks.basic import Shapes
from headway.models.spec import ModelSpec

Tensors = dict[str, Any]
"""A block's weights, by the names in its `tensors`. A vector is float32. A matrix is `Stored`."""

_ROTATED = ("mixer.q.", "mixer.k.")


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

    modules: dict[str, str]
    """This format's half of `Family.tensors`."""
    norm_offset: float
    """What must be added to the stored weights of each norm."""
    interleaves_rope: bool

    def embedding_and_head(self, embedding: str, head: str, stage: ModelSpec) -> tuple[str, str]:
        """The tensors that serve as the embedding and as the head, which may be the same one."""

    def check(self, wanted: Shapes, known: Shapes) -> Mapping[str, StoredTensor]:
        """Finds and checks at least the `wanted` tensors, and refuses any that is not `known`."""


class _Place(NamedTuple):
    """Where one of a block's tensors is stored."""

    name: str
    shape: tuple[int, ...]
    """Of the stored tensor, which may stack several."""
    rows: range


_Places = dict[str, _Place]


class Weights:
    """The weights of one stage of a model, or of all of it.

    Tensors are checked on construction, and none is held: each call reads new arrays, which the
    caller owns. The quirks of the file format are undone, so a backend sees one layout.
    """

    def __init__(self, files: TensorFiles, model: ModelSpec, layers: range) -> None:
        self.model, self._stage, self._files = model, model.stage(layers), files
        self._ends = {  # the blocks before and after the layers
            part: _locate(block.tensors(model.hidden_size), files.modules, part=part)
            for part in ("embedding", "final_norm", "head", "classifier")
            if (block := getattr(model, part))
        }
        self._model_layers = [
            _locate(layer.tensors(model.hidden_size), files.modules, layer=index)
            for index, layer in enumerate(model.layers)
        ]
        self._layers = self._model_layers[layers.start : layers.stop]
        if model.head and (self._stage.embedding or self._stage.head):
            self._tie_embeddings()

        own_ends = [places for part, places in self._ends.items() if getattr(self._stage, part)]
        self._wanted = _shapes([*own_ends, *self._layers])
        known = _shapes([*self._ends.values(), *self._model_layers])
        self._stored = files.check(self._wanted, known)

        types = {tensor.dtype for tensor in self._stored.values() if len(tensor.shape) == 2}
        self.is_quantised = not types <= DTYPES.keys()
        self.is_int8 = False
        """Whether float matrices are rounded to int8 as they are read."""
        is_uniform = len(types) == 1 and not self.is_quantised
        self.dtype: np.dtype[Any] = DTYPES[types.pop() if is_uniform else "BF16"]
        """The stored matrices' type, or one that can stand in for them all."""

    def as_int8(self) -> "Weights":
        rounded = copy.copy(self)
        rounded.is_int8 = rounded.is_quantised = True
        return rounded

    @property
    def nbytes(self) -> int:
        """The memory that this stage's weights take on a CPU."""
        return self._nbytes(self._wanted)

    @property
    def layer_nbytes(self) -> list[int]:
        """For each layer of the whole model, so that one stage's files suffice for a plan."""
        return [self._nbytes(_shapes([places])) for places in self._model_layers]

    @property
    def table_nbytes(self) -> int:
        """Of the embedding, or of the head with its norm, whichever is larger."""
        last = [self._ends.get(part, {}) for part in ("final_norm", "head")]
        return max(self._nbytes(_shapes(end)) for end in ([self._ends["embedding"]], last))

    def embedding(self) -> Tensors:
        return self._read_all(self._ends["embedding"])

    def layer(self, index: int) -> Tensors:
        """`index` counts from the stage's first layer."""
        head_dim = self._stage.layers[index].mixer.head_dim if self._files.interleaves_rope else 0
        return {
            name: self._read(name, place, head_dim if name.startswith(_ROTATED) else 0)
            for name, place in self._layers[index].items()
        }

    def final_norm(self) -> Tensors:
        return self._read_all(self._ends["final_norm"])

    def head(self) -> Stored | None:
        """None if this stage's token embedding serves as the head too."""
        place = self._ends["head"]["weight"]
        if self._stage.embedding and place == self._ends["embedding"]["tokens.weight"]:
            return None
        return self._read("weight", place)

    def classifier(self) -> Tensors:
        return self._read_all(self._ends["classifier"])

    def _tie_embeddings(self) -> None:
        embedding, head = self._ends["embedding"], self._ends["head"]
        tokens, logits = embedding["tokens.weight"], head["weight"]
        first, last = self._files.embedding_and_head(tokens.name, logits.name, self._stage)
        embedding["tokens.weight"] = tokens._replace(name=first)
        head["weight"] = logits._replace(name=last)

    def _nbytes(self, shapes: Shapes) -> int:
        total = 0
        for name, shape in shapes.items():
            if len(shape) == 1:
                total += 4 * shape[0]
            elif name in self._stored:
                total += self._stored[name].nbytes
            else:  # another stage's, in a shard that was not downloaded
                total += math.prod(shape) * self.dtype.itemsize
        return int(total * (INT8_BYTES / self.dtype.itemsize)) if self.is_int8 else total

    def _read_all(self, places: _Places) -> Tensors:
        return {name: self._read(name, place) for name, place in places.items()}

    def _read(self, name: str, place: _Place, interleaved_head_dim: int = 0) -> Stored:
        tensor = self._stored[place.name]
        if len(place.shape) == 1:
            vector = tensor.read_floats()[place.rows.start : place.rows.stop]
            if name.endswith("weight"):  # only a norm's weight is a vector
                vector += self._files.norm_offset
            return _deinterleave(vector, interleaved_head_dim)
        data = _deinterleave(tensor.read_bytes(place.rows), interleaved_head_dim)
        matrix = unpack(data, tensor.dtype)
        return to_int8(matrix) if self.is_int8 else matrix


def _locate(shapes: Shapes, modules: Mapping[str, str], part: str = "", layer: int = 0) -> _Places:
    """Names the tensors of a `part` such as "embedding", or without one, those of a `layer`."""
    prefix = "" if part else modules["layer"].format(layer) + "."
    spans, rows = {}, Counter[str]()
    for name, shape in shapes.items():
        module, _, suffix = f"{part}.{name}".removeprefix(".").rpartition(".")
        stored = f"{prefix}{modules[module]}.{suffix}"
        spans[name] = stored, range(rows[stored], rows[stored] + shape[0])
        rows[stored] += shape[0]
    return {
        name: _Place(stored, (rows[stored], *shapes[name][1:]), span)
        for name, (stored, span) in spans.items()
    }


def _shapes(parts: Iterable[_Places]) -> Shapes:
    return {place.name: place.shape for places in parts for place in places.values()}


def _deinterleave(rows: NDArray[Any], head_dim: int) -> NDArray[Any]:
    """Puts each head's rows back in transformers' order. With a `head_dim` of 0, leaves them."""
    if not head_dim:
        return rows
    return rows.reshape(-1, head_dim // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
