"""A checkpoint's tensors under the names and in the layout that backends use."""

import math
from collections.abc import Collection, Mapping
from typing import Any, Literal

import numpy as np

from headway.checkpoints.architecture import LayerWeights, Matrix, ModelConfig, Vector
from headway.checkpoints.documents import unsupported
from headway.checkpoints.families import Family
from headway.checkpoints.source import Source
from headway.checkpoints.tensors import (
    DTYPES,
    StoredTensor,
    are_equal,
    list_tensors,
    mismatch,
    read_floats,
    read_stacked,
    require_tensor,
)

Shapes = dict[str, tuple[int, ...]]
"""Stored tensors by name. Several are stacked, in order."""
HeadKind = Literal["own", "tied", "unused"]
"""What config.json says of the output head, or "unused" in an embedder."""

_EMBEDDING = "model.embed_tokens.weight"
_FINAL_NORM = "model.norm.weight"
_HEAD = "lm_head.weight"
_BARE = ("embed_tokens.", "layers.", "norm.")
"""How names begin in a model that was saved without its head, as embedders are."""


class SafetensorsWeights:
    is_quantised = False

    def __init__(
        self, source: Source, config: ModelConfig, family: Family, layers: range, head: HeadKind
    ) -> None:
        self.has_embedding = 0 in layers
        self.has_head = len(config.layers) - 1 in layers
        self._family = family
        layouts = [_layer_layout(config, family, index) for index in range(len(config.layers))]
        self._layers = layouts[layers.start : layers.stop]

        table = (config.vocab_size, config.hidden_size)
        self._embedding, self._head = _EMBEDDING, _HEAD if head == "own" else _EMBEDDING
        if head == "tied" and (self.has_embedding or self.has_head):
            self._embedding, self._head = _tied_tables(source, table, compare=self.has_head)
        first: Shapes = {self._embedding: table}
        last: Shapes = {self._head: table, _FINAL_NORM: (config.hidden_size,)}
        wanted = (first if self.has_embedding else {}) | (last if self.has_head else {})
        wanted |= _tensors(self._layers)
        self._stored = _list(source, wanted)
        stored_as = _verify(self._stored, wanted, first | last | _tensors(layouts))

        self.dtype: np.dtype[Any] = DTYPES[stored_as]
        self.nbytes = self._size(wanted)
        self.layer_nbytes = self._size(_tensors(layouts[:1]))
        self.table_nbytes = self._size(first)

    def embedding(self) -> Matrix:
        return self._read(self._embedding)

    def head(self) -> Matrix | None:
        is_shared = self._head == self._embedding and self.has_embedding
        return None if is_shared else self._read(self._head)

    def final_norm(self) -> Vector:
        return self._read(_FINAL_NORM)

    def layer(self, index: int) -> LayerWeights:
        parts: dict[str, Any] = {part: self._read(*x) for part, x in self._layers[index].items()}
        return LayerWeights(qkv=(parts.pop("qkv"),), **parts)

    def _size(self, shapes: Shapes) -> int:
        return sum(math.prod(s) * (self.dtype.itemsize if s[1:] else 4) for s in shapes.values())

    def _read(self, *names: str) -> Matrix:
        tensors = [self._stored[name] for name in names]
        if len(tensors[0].shape) == 2:
            return read_stacked(tensors)
        vector = read_floats(tensors)
        if names[0].endswith("norm.weight"):
            vector += self._family.gain_offset
        return vector


def _list(source: Source, wanted: Collection[str]) -> dict[str, StoredTensor]:
    stored = list_tensors(source, {*wanted, *(name.removeprefix("model.") for name in wanted)})
    if any(name.startswith(_BARE) for name in stored):
        # Embedders are saved so, and only this file tells one from a language model.
        source.find("modules.json")  # raises if the cache cannot tell
    return {"model." * name.startswith(_BARE) + name: tensor for name, tensor in stored.items()}


def _tied_tables(source: Source, shape: tuple[int, ...], *, compare: bool) -> tuple[str, str]:
    """The names of the embedding and the head, where config.json ties them.

    As in transformers, either one serves as both if it is stored alone, and two that differ are
    not tied: a fine-tune often trains the head and leaves the config as it was.
    """
    stored = _list(source, (_EMBEDDING, _HEAD))
    if _HEAD in stored and _EMBEDDING not in stored:
        return _HEAD, _HEAD
    if _HEAD in stored and compare:
        tables = (require_tensor(stored, name, shape) for name in (_EMBEDDING, _HEAD))
        if not are_equal(*tables):
            return _EMBEDDING, _HEAD
    return _EMBEDDING, _EMBEDDING


def _layer_layout(config: ModelConfig, family: Family, index: int) -> dict[str, Shapes]:
    """The stored tensors that make up each field of one layer's `LayerWeights`."""
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    rows = {"q": queries, "k": keys, "v": keys}
    layout: dict[str, Shapes] = {
        "attention_norm": {"input_layernorm.weight": (hidden,)},
        "qkv": {f"self_attn.{x}_proj.weight": (rows[x], hidden) for x in "qkv"},
        "o": {"self_attn.o_proj.weight": (hidden, queries)},
        "mlp_norm": {"post_attention_layernorm.weight": (hidden,)},
        "gate": {"mlp.gate_proj.weight": (inner, hidden)},
        "up": {"mlp.up_proj.weight": (inner, hidden)},
        "down": {"mlp.down_proj.weight": (hidden, inner)},
    }
    if family.qkv_bias:
        layout["qkv_bias"] = {f"self_attn.{x}_proj.bias": (rows[x],) for x in "qkv"}
    if family.qk_norm:
        layout["q_norm"] = {"self_attn.q_norm.weight": (config.head_dim,)}
        layout["k_norm"] = {"self_attn.k_norm.weight": (config.head_dim,)}
    if family.sandwich_norms:
        # Here the name that Llama gives to the MLP's norm means what it says.
        layout["post_attention_norm"] = layout["mlp_norm"]
        layout["mlp_norm"] = {"pre_feedforward_layernorm.weight": (hidden,)}
        layout["post_mlp_norm"] = {"post_feedforward_layernorm.weight": (hidden,)}
    return {
        part: {f"model.layers.{index}.{name}": shape for name, shape in shapes.items()}
        for part, shapes in layout.items()
    }


def _tensors(layouts: list[dict[str, Shapes]]) -> Shapes:
    return {
        name: shape for each in layouts for part in each.values() for name, shape in part.items()
    }


def _verify(stored: Mapping[str, StoredTensor], wanted: Shapes, known: Shapes) -> str:
    """Returns the type of the matrices."""
    dtype = ""
    for name, shape in wanted.items():
        tensor = require_tensor(stored, name, shape)
        if len(shape) == 2 and tensor.dtype != (dtype := dtype or tensor.dtype):
            raise unsupported(
                f"a mix of {dtype} and {tensor.dtype} matrices ({name})",
                "save the model in one type",
            )
    # Some checkpoints store a copy of a tied head, or frequencies that the config determines.
    for name in sorted(stored.keys() - known.keys() - {_HEAD}):
        if not name.endswith("rotary_emb.inv_freq"):
            raise mismatch(f"the weights hold {name}, which the model has no place for")
    return dtype
