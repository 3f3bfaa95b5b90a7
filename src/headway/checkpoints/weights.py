"""The loader: reads the tensors that a `ModelSpec` lists, from files of any format."""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from headway.checkpoints.layout import Layout, Location, Locations
from headway.checkpoints.quantised import BLOCK, DTYPES, INT8_BYTES, Stored, Vector
from headway.checkpoints.tensors import MatrixReader, MatrixStack, StoredTensor
from headway.exceptions import CheckpointError
from headway.models.blocks.basic import Shapes
from headway.models.parsing import unsupported
from headway.models.spec import ModelSpec

Tensors = dict[str, Any]
"""A block's weights, by the names in its `tensors`.

A matrix is `Stored`, and a stack of them is a `MatrixStack`. A table is the tuple of the
`StoredTensor`s that hold its rows. Every other tensor is a float32 array.
"""


class TensorFiles(Protocol):
    """A checkpoint's weights in one file format."""

    norm_offset: float
    """What must be added to the stored weights of each norm."""

    def layout(self) -> Layout: ...

    def embedding_and_head(self, embedding: str, head: str, stage: ModelSpec) -> tuple[str, str]:
        """The tensors that serve as the embedding and as the head, which may be the same one."""

    def check(self, wanted: Shapes, known: Shapes) -> Mapping[str, StoredTensor]:
        """Finds and checks at least the `wanted` tensors, and refuses any that is not `known`."""

    def mismatch(self, cause: str) -> CheckpointError:
        """The error for tensors that disagree with the model's settings."""


class Weights:
    """The weights of one stage of a model, or of all of it.

    Tensors are checked on construction, and none is held: each call reads new arrays, which the
    caller owns. The quirks of the file format are undone, so a backend sees one layout. A draft
    head is left out until `with_draft_head`.
    """

    def __init__(self, files: TensorFiles, model: ModelSpec, layers: range) -> None:
        self._stated_draft_head, model = model.draft_head, replace(model, draft_head=None)
        self.model, self.stage, self._files = model, model.stage(layers), files
        self._layer_range = layers
        self._draft_head: tuple[Locations, ...] = ()  # its own tensors, and then its layer's
        layout, width = files.layout(), model.hidden_size
        self._ends = {  # the blocks before and after the layers
            part: layout.locate_part(part, block, block.tensors(width))
            for part in ("embedding", "final_norm", "head", "classifier")
            if (block := getattr(model, part))
        }
        self._model_layers = [
            layout.locate_layer(index, layer, width) for index, layer in enumerate(model.layers)
        ]
        self._layers = self._model_layers[layers.start : layers.stop]
        if model.head:
            self._tie_embeddings()

        own_ends = [block for part, block in self._ends.items() if getattr(self.stage, part)]
        self._blocks = [*own_ends, *self._layers]
        self._check()

        matrices = (location for _, location in _items(self._blocks) if location.may_round)
        types = {tensor.dtype for location in matrices for tensor in self._tensors(location)}
        floats = [dtype for dtype in types if dtype in DTYPES]
        self.is_quantised = len(floats) < len(types)
        self.is_int8 = False
        """Whether float matrices are rounded to int8 as they are read."""
        self.dtype: np.dtype[Any] = DTYPES[floats[0] if len(floats) == 1 else "BF16"]
        """The stored float matrices' type, or one that can stand in for them all."""

    def as_int8(self) -> "Weights":
        rounded = copy.copy(self)
        rounded.is_int8 = rounded.is_quantised = True
        return rounded

    def with_draft_head(self) -> "Weights":
        """These weights, and the model's draft head if the files have one.

        Only the last stage checks and downloads its tensors, and so may raise `CheckpointError`.
        """
        if not (head := self._stated_draft_head):
            return self
        layout, weights = self._files.layout(), copy.copy(self)
        weights._draft_head = layout.locate_draft_head(len(self.model.layers), head)
        if not any(name in layout.stored for name in _stored_shapes(weights._draft_head)):
            return self
        weights.model = replace(self.model, draft_head=head)
        weights.stage = weights.model.stage(self._layer_range)
        if weights.stage.draft_head:
            weights._blocks = [*self._blocks, self._ends["embedding"], *weights._draft_head]
            weights._check()
        return weights

    @property
    def nbytes(self) -> int:
        """The memory that this stage's weights take on a CPU."""
        return self._nbytes(self._blocks)

    @property
    def layer_nbytes(self) -> list[int]:
        """For each layer of the whole model, so that one stage's files suffice for a plan."""
        return [self._nbytes([layer]) for layer in self._model_layers]

    @property
    def embedding_nbytes(self) -> int:
        return self._nbytes([self._ends["embedding"]])

    @property
    def head_nbytes(self) -> int:
        """What the last stage holds beside its layers: the head with its norm, also if it is tied
        to the embedding, and any draft head with the embedding that it reads."""
        parts = ["final_norm", "head", "embedding"] if self._draft_head else ["final_norm", "head"]
        return self._nbytes([*(self._ends.get(part, {}) for part in parts), *self._draft_head])

    def embedding(self) -> Tensors:
        return self._read_all(self._ends["embedding"])

    def layer(self, index: int) -> Tensors:
        """`index` counts from the stage's first layer."""
        return self._read_all(self._layers[index])

    def final_norm(self) -> Tensors:
        return self._read_all(self._ends["final_norm"])

    def head(self) -> Stored | None:
        """None if this stage's token embedding serves as the head too."""
        head = self._ends["head"]
        if self.stage.embedding and head["weight"].names == self._tokens.names:
            return None
        matrix: Stored = self._read("weight", head["weight"])
        return matrix

    def classifier(self) -> Tensors:
        return self._read_all(self._ends["classifier"])

    def draft_head(self) -> tuple[Tensors, Tensors]:
        """Its own tensors, and its layer's."""
        own, layer = map(self._read_all, self._draft_head)
        return own, layer

    @property
    def _tokens(self) -> Location:
        return self._ends["embedding"]["tokens.weight"]

    def _tie_embeddings(self) -> None:
        tokens, logits = self._tokens, self._ends["head"]["weight"]
        first, last = self._files.embedding_and_head(tokens.names[0], logits.names[0], self.stage)
        self._ends["embedding"]["tokens.weight"] = replace(tokens, names=(first,))
        self._ends["head"]["weight"] = replace(logits, names=(last,))

    def _check(self) -> None:
        known = _stored_shapes([*self._ends.values(), *self._model_layers, *self._draft_head])
        self._stored = self._files.check(_stored_shapes(self._blocks), known)
        for _, location in _items(self._blocks):
            name, tensors = location.names[0], self._tensors(location)
            if location.place.transposed and tensors[0].dtype not in DTYPES:
                raise unsupported(f"the type {tensors[0].dtype} of {name}, which is transposed,")
            if len(types := sorted({tensor.dtype for tensor in tensors})) > 1:
                raise unsupported(
                    f"a mix of {types[0]} and {types[1]} in {location.place.name.format('*')}",
                    "save those in one type",
                )
            if location.is_table and sum(x.shape[0] for x in tensors) < location.shape[0]:
                raise self._files.mismatch(f"{name} has fewer than {location.shape[0]} rows")

    def _tensors(self, location: Location) -> tuple[StoredTensor, ...]:
        return tuple(self._stored[name] for name in location.names)

    def _nbytes(self, blocks: Iterable[Locations]) -> int:
        sizes = {  # by where they lie, so that a tied embedding and head count once
            (location.names, location.share.start): self._value_bytes(name, location)
            * math.prod(location.shape)
            for name, location in _items(blocks)
            if not location.is_table
        }
        return round(sum(sizes.values()))

    def _value_bytes(self, name: str, location: Location) -> float:
        if not location.is_matrix:
            return 4
        if self.is_int8 and location.may_round and location.shape[-1] % BLOCK == 0:
            return INT8_BYTES
        # Another stage's shard may not be here. Its matrices are taken to be like this stage's.
        for like in (location, *(layer[name] for layer in self._layers if name in layer)):
            if tensor := self._stored.get(like.names[0]):
                return tensor.nbytes / tensor.size
        return self.dtype.itemsize

    def _read_all(self, block: Locations) -> Tensors:
        return {name: self._read(name, location) for name, location in block.items()}

    def _read(self, name: str, location: Location) -> Any:
        if location.is_table:
            return self._tensors(location)
        if not location.is_matrix:
            return self._read_floats(name, location)
        readers = self._readers(location, self.is_int8 and location.may_round)
        return MatrixStack(readers) if location.is_stack else readers[0].read()

    def _read_floats(self, name: str, location: Location) -> Vector:
        items = [x.read_floats().reshape(location.stored_shape) for x in self._tensors(location)]
        joined = np.stack(items) if items[1:] else items[0]
        values = joined.take(location.share.rows(), axis=int(location.is_stack))
        if name.endswith("weight") and location.place.has_norm_offset:  # only a norm's is a vector
            values += self._files.norm_offset
        return location.place.convert(values) if location.place.convert else values

    def _readers(self, location: Location, as_int8: bool) -> tuple[MatrixReader, ...]:
        shape = location.stored_shape
        tensors = [replace(tensor, shape=shape) for tensor in self._tensors(location)]
        transposes = location.transposed_with_all, location.transposed_alone
        size, rows = shape[-2], location.share.rows()
        return tuple(
            MatrixReader(tensor, range(start, start + size), rows, *transposes, as_int8)
            for tensor in tensors
            for start in range(0, math.prod(shape[:-1]), size)
        )


def _items(blocks: Iterable[Locations]) -> Iterable[tuple[str, Location]]:
    return (item for block in blocks for item in block.items())


def _stored_shapes(blocks: Iterable[Locations]) -> Shapes:
    return {name: each.stored_shape for _, each in _items(blocks) for name in each.names}
