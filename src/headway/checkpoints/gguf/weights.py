"""A file's tensors under the names and in the layout that backends use."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from headway.checkpoints.architecture import LayerWeights, ModelConfig, Vector
from headway.checkpoints.documents import unsupported
from headway.checkpoints.families import Family
from headway.checkpoints.gguf.blocks import SUPPORTED, Bytes, unpack
from headway.checkpoints.gguf.header import Tensor
from headway.checkpoints.gguf.names import OTHER_QUANTISATION
from headway.checkpoints.gguf.settings import inconsistent
from headway.checkpoints.quantised import Stored, floats
from headway.checkpoints.tensors import DTYPES, read_into

Shapes = dict[str, tuple[int, ...]]

_EMBEDDING = "token_embd.weight"
_FINAL_NORM = "output_norm.weight"
_HEAD = "output.weight"

_MATRICES = {"o": "attn_output", "gate": "ffn_gate", "up": "ffn_up", "down": "ffn_down"}
_NORMS = {
    "attention_norm": "attn_norm",
    "mlp_norm": "ffn_norm",
    "q_norm": "attn_q_norm",
    "k_norm": "attn_k_norm",
    "post_attention_norm": "post_attention_norm",
    "post_mlp_norm": "post_ffw_norm",
}
"""Each holds its gains: the converter has already added Gemma's 1."""


class GgufWeights:
    """With `interleaved`, the rows of each query and key head are stored as 0, n/2, 1, n/2 + 1…"""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        config: ModelConfig,
        family: Family,
        layers: range,
        *,
        interleaved: bool,
    ) -> None:
        self.has_embedding = 0 in layers
        self.has_head = len(config.layers) - 1 in layers
        self._tensors, self._layers = tensors, layers
        self._pairs = config.head_dim // 2 if interleaved else 1
        self._head = _HEAD if _HEAD in tensors else _EMBEDDING

        table = (config.vocab_size, config.hidden_size)
        first: Shapes = {_EMBEDDING: table}
        last: Shapes = {self._head: table, _FINAL_NORM: (config.hidden_size,)}
        blocks = [_layer_shapes(config, family, index) for index in range(len(config.layers))]
        _verify(tensors, first | last | {n: s for block in blocks for n, s in block.items()})

        types = {tensor.type for tensor in tensors.values() if len(tensor.shape) == 2}
        self.is_quantised = not types <= DTYPES.keys()
        is_uniform = len(types) == 1 and not self.is_quantised
        self.dtype: np.dtype[Any] = DTYPES[types.pop() if is_uniform else "BF16"]
        ends = (first if self.has_embedding else {}) | (last if self.has_head else {})
        self.nbytes = self._size(ends) + sum(self._size(blocks[index]) for index in layers)
        self.layer_nbytes = max(map(self._size, blocks))
        self.table_nbytes = max(self._size(first), self._size(last))

    def embedding(self) -> Stored:
        return _matrix(self._tensors[_EMBEDDING])

    def head(self) -> Stored | None:
        is_shared = self._head == _EMBEDDING and self.has_embedding
        return None if is_shared else _matrix(self._tensors[self._head])

    def final_norm(self) -> Vector:
        return read_vector(self._tensors[_FINAL_NORM])

    def layer(self, index: int) -> LayerWeights:
        block = f"blk.{self._layers[index]}"
        parts: dict[str, Any] = {"qkv": self._qkv(block)}
        for field, name in (_MATRICES | _NORMS).items():
            if tensor := self._tensors.get(f"{block}.{name}.weight"):
                parts[field] = _matrix(tensor) if field in _MATRICES else read_vector(tensor)
        if f"{block}.attn_q.bias" in self._tensors:
            biases = [read_vector(self._tensors[f"{block}.attn_{x}.bias"]) for x in "qkv"]
            parts["qkv_bias"] = np.concatenate(biases)
        return LayerWeights(**parts)

    def _qkv(self, block: str) -> tuple[Stored, ...]:
        tensors = [self._tensors[f"{block}.attn_{x}.weight"] for x in "qkv"]
        q, k, v = map(_rows, tensors)
        q, k = (
            rows.reshape(-1, self._pairs, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
            for rows in (q, k)
        )
        if len({tensor.type for tensor in tensors}) == 1:
            return (unpack(np.concatenate([q, k, v]), tensors[0].type),)
        return tuple(unpack(rows, t.type) for rows, t in zip((q, k, v), tensors, strict=True))

    def _size(self, shapes: Shapes) -> int:
        return sum(self._tensors[name].nbytes for name in shapes)


def read_vector(tensor: Tensor) -> Vector:
    return floats(_matrix(tensor)).reshape(-1)


def require(tensors: Mapping[str, Tensor], name: str, shape: tuple[int, ...]) -> Tensor:
    if (tensor := tensors.get(name)) is None:
        raise inconsistent(f"there is no tensor {name}")
    if tensor.type not in SUPPORTED:
        raise unsupported(f"the type {tensor.type} of {name}", OTHER_QUANTISATION)
    if tensor.shape != shape:
        raise inconsistent(f"{name} has the shape {tensor.shape}, not {shape}")
    return tensor


def _verify(tensors: Mapping[str, Tensor], shapes: Shapes) -> None:
    for name, shape in shapes.items():
        require(tensors, name, shape)
    for name in sorted(tensors.keys() - shapes.keys()):
        raise unsupported(f"the tensor {name!r:.80}", "choose a model without it")


def _rows(tensor: Tensor) -> Bytes:
    data = np.empty(tensor.nbytes, np.uint8)
    read_into(data.data, tensor.path, tensor.offset)
    return data.reshape(tensor.shape[0] if tensor.shape[1:] else 1, -1)


def _matrix(tensor: Tensor) -> Stored:
    return unpack(_rows(tensor), tensor.type)


def _layer_shapes(config: ModelConfig, family: Family, index: int) -> Shapes:
    hidden, inner = config.hidden_size, config.intermediate_size
    queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    rows = {"q": queries, "k": keys, "v": keys}
    shapes: Shapes = {
        "attn_norm.weight": (hidden,),
        **{f"attn_{x}.weight": (rows[x], hidden) for x in "qkv"},
        "attn_output.weight": (hidden, queries),
        "ffn_norm.weight": (hidden,),
        "ffn_gate.weight": (inner, hidden),
        "ffn_up.weight": (inner, hidden),
        "ffn_down.weight": (hidden, inner),
    }
    if family.qkv_bias:
        shapes |= {f"attn_{x}.bias": (rows[x],) for x in "qkv"}
    if family.qk_norm:
        shapes |= {f"attn_{x}_norm.weight": (config.head_dim,) for x in "qk"}
    if family.sandwich_norms:
        shapes |= {f"post_{x}_norm.weight": (hidden,) for x in ("attention", "ffw")}
    return {f"blk.{index}.{name}": shape for name, shape in shapes.items()}
