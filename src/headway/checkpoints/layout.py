"""Works out where each of a block's tensors lies, from its family's names and a file's."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np

from headway.checkpoints.tensors import Rows
from headway.models.blocks.attention import Attention
from headway.models.blocks.basic import SensitiveShape, Shapes, TableShape
from headway.models.family import Place, Places, rope_order
from headway.models.spec import DraftHead, LayerSpec

Shape = tuple[int, ...]

ANY_SIZE = -1
"""In a shape, the rows of a piece of a table. Only their sum is known."""

_ROTATED = ("mixer.q.", "mixer.k.")


@dataclass(frozen=True)
class Share:
    """Which of a stored tensor's rows belong to one of the tensors that it joins.

    The rows are listed only when they are read. Until then, the sizes may be a damaged file's.
    """

    start: int
    count: int
    run: int
    """How many of the rows are stored together."""
    stride: int
    """From the start of one run to that of the next."""
    order: Callable[[], Sequence[int]] | None

    def rows(self) -> Rows:
        rows = np.arange(self.count)
        if self.order:
            order = list(self.order())
            rows = rows.reshape(-1, len(order))[:, order].ravel()
        return self.start + rows // self.run * self.stride + rows % self.run


@dataclass(frozen=True)
class Location:
    """Where one of a block's tensors lies."""

    place: Place
    shape: Shape
    """As the block gives it."""
    is_matrix: bool
    """Whether it is a matrix, a stack of them or a table, and so may be quantised."""
    is_stack: bool
    names: tuple[str, ...]
    """One stored tensor, or one for each item of a stack or piece of a table."""
    share: Share
    """Of the `joined_rows` that the stored tensor has, or that each item of a stack has."""
    joined_rows: int
    transposed_with_all: bool = False
    """Whether the stored matrix as a whole is transposed."""

    @property
    def is_table(self) -> bool:
        return isinstance(self.shape, TableShape)

    @property
    def may_round(self) -> bool:
        """Whether `--quantize int8` applies to it."""
        return self.is_matrix and not isinstance(self.shape, TableShape | SensitiveShape)

    @property
    def transposed_alone(self) -> bool:
        return self.place.transposed and not self.transposed_with_all

    @property
    def stored_shape(self) -> Shape:
        """Of each of `names`."""
        if self.is_table:
            return ANY_SIZE, self.shape[1]
        item = self.shape[self.is_stack :]
        item = self.joined_rows, *(item[:1] if self.transposed_alone else item[1:])
        item = item[::-1] if self.transposed_with_all else item
        return (self.shape[0], *item) if self.is_stack and len(self.names) == 1 else item


Locations = dict[str, Location]
"""By the names in a block's `tensors`."""


def fits(stored: Shape, wanted: Shape) -> bool:
    """Axes of length 1 do not count, and a stack may be stored as one tall matrix.

    The last axis always counts. MLX's conversions end a convolution with an axis of 1, and nothing
    else shows that they have also changed the norms' weights.
    """
    if wanted[0] == ANY_SIZE:
        return stored[1:] == wanted[1:]
    if len(wanted) == 3 and stored == (wanted[0] * wanted[1], wanted[2]):
        return True
    squeezed = [[n for n in shape[:-1] if n != 1] for shape in (stored, wanted)]
    return stored[-1:] == wanted[-1:] and squeezed[0] == squeezed[1]


class _Tensor(NamedTuple):
    name: str
    shape: Shape
    block: Any
    place: Place

    @property
    def is_matrix(self) -> bool:
        return self.name.rpartition(".")[2] == "weight" and len(self.shape) > 1

    @property
    def is_stack(self) -> bool:
        """Whether it is a stack of matrices, or of their biases."""
        return (self.name.rpartition(".")[2], len(self.shape)) in (("weight", 3), ("bias", 2))

    def count_rows(self, transposed_with_all: bool) -> int:
        """Its share of the stored tensor's rows. A table shares with none."""
        if isinstance(self.shape, TableShape):
            return 0
        if self.place.transposed and not transposed_with_all:
            return self.shape[-1]
        return self.shape[1 if self.is_stack else 0]


@dataclass(frozen=True)
class Layout:
    """How a checkpoint's files arrange a family's tensors."""

    places: Mapping[str, Places]
    """This format's half of `Family.tensors`."""
    stored: Container[str]
    """The names of the tensors in the files, whether those have been downloaded or not."""
    fusions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    interleaves_rope: bool = False

    def layer_prefix(self, index: int) -> str:
        return f"{self.places['layer']}.".format(index)

    def locate_part(self, part: str, block: Any, shapes: Shapes) -> Locations:
        """For a block outside the layers, such as "embedding"."""
        return self._locate(
            [
                _Tensor(name, shape, block, self._choose(f"{part}.{name}", block, prefix=""))
                for name, shape in shapes.items()
            ]
        )

    def locate_layer(self, index: int, layer: LayerSpec, width: int) -> Locations:
        if isinstance(mixer := layer.mixer, Attention) and mixer.shares_kv:
            # A file may hold the layer's unread k and v after all, fused with its q.
            unshared = replace(layer, mixer=replace(mixer, shares_kv=0))
            located = self.locate_layer(index, unshared, width)
            return {name: located[name] for name in layer.tensors(width)}
        tensors, prefix = [], self.layer_prefix(index)
        for name, shape in layer.tensors(width).items():
            block = getattr(layer, name.partition(".")[0])
            place = self._choose(name, block, prefix)
            if self.interleaves_rope and name.startswith(_ROTATED):
                place = replace(place, order=lambda attention: rope_order(0, attention.head_dim))
            tensors.append(_Tensor(name, shape, block, place))
        return self._locate(tensors)

    def locate_draft_head(self, index: int, head: DraftHead) -> tuple[Locations, Locations]:
        """The head's own tensors, and its layer's. `index` is the number of the model's layers."""
        own = {
            key: str(name).format(index)
            for key, name in self.places.items()
            if key.startswith("draft_head.")
        }
        layout = replace(self, places={**self.places, **own, "layer": own["draft_head.layer"]})
        return (
            layout.locate_part("draft_head", head, head.tensors(head.hidden_size)),
            layout.locate_layer(index, head.layer, head.hidden_size),
        )

    def _choose(self, name: str, block: Any, prefix: str) -> Place:
        """The first alternative that is stored, with its whole name."""
        key, suffix = next(each for each in _keys(name, block) if each[0] in self.places)
        stated, places = self.places[key], []
        for each in stated if isinstance(stated, tuple) else [stated]:
            place = Place(each) if isinstance(each, str) else each
            places.append(replace(place, name=prefix * place.in_layer + place.name + suffix))
        return next((place for place in places if place.name.format(0) in self.stored), places[0])

    def _locate(self, tensors: list[_Tensor]) -> Locations:
        by_stored_name = defaultdict(list)
        for tensor in tensors:
            by_stored_name[tensor.place.name].append(tensor)
        located: Locations = {}
        for group in by_stored_name.values():
            located |= self._join(group)
        return {tensor.name: self._fused(located[tensor.name], located) for tensor in tensors}

    def _join(self, group: list[_Tensor]) -> Locations:
        """Shares out the rows of one stored tensor."""
        all_transposed = all(tensor.place.transposed for tensor in group)
        sizes = [tensor.count_rows(all_transposed) for tensor in group]
        located = {}
        for index, tensor in enumerate(group):
            place, size = tensor.place, sizes[index]
            order = place.order and partial(place.order, tensor.block)
            run = place.interleave(tensor.block) if callable(place.interleave) else place.interleave
            if run:
                share = Share(index * run, size, run, len(group) * run, order)
            else:
                share = Share(sum(sizes[:index]), size, run=1, stride=1, order=order)
            located[tensor.name] = Location(
                place,
                tensor.shape,
                tensor.is_matrix,
                tensor.is_stack,
                self._names(tensor),
                share,
                sum(sizes),
                all_transposed,
            )
        return located

    def _names(self, tensor: _Tensor) -> tuple[str, ...]:
        name = tensor.place.name
        if "{}" not in name:
            return (name,)
        if tensor.is_stack:
            return tuple(map(name.format, range(tensor.shape[0])))
        later = takewhile(lambda piece: piece in self.stored, map(name.format, count(1)))
        return name.format(0), *later

    def _fused(self, location: Location, block: Locations) -> Location:
        """Moves a tensor that the files lack into a fusion that they have."""
        name = location.names[0]
        if name in self.stored:
            return location
        for fusion, modules in self.fusions.items():
            for index, module in enumerate(modules):
                before, found, after = name.partition(f".{module}.")
                if found and (fused := f"{before}.{fusion}.{after}") in self.stored:
                    rows = {each.names[0]: each.joined_rows for each in block.values()}
                    sizes = [rows.get(f"{before}.{each}.{after}", 0) for each in modules]
                    share = replace(location.share, start=location.share.start + sum(sizes[:index]))
                    return replace(location, names=(fused,), share=share, joined_rows=sum(sizes))
        return location


def _keys(name: str, block: object) -> Iterator[tuple[str, str]]:
    """The keys of `Family.tensors` that may name a tensor, the most specific first. Each comes with
    the suffix that it leaves out."""
    rest = name.partition(".")[2]
    for whole in [*(f"{kind.__name__}.{rest}" for kind in type(block).__mro__), name]:
        module, _, suffix = whole.rpartition(".")
        yield whole, ""
        yield module, f".{suffix}"
