"""A decoder's weights, quantised as they are read."""

from dataclasses import replace

from headway.checkpoints.architecture import LayerWeights, Vector, Weights
from headway.checkpoints.quantised import INT8_BYTES, Stored, to_int8


class Int8Weights(Weights):
    def __init__(self, whole: Weights) -> None:
        self._whole = whole
        self.has_embedding, self.has_head = whole.has_embedding, whole.has_head
        self.dtype, self.is_quantised = whole.dtype, True
        share = INT8_BYTES / whole.dtype.itemsize
        self.nbytes = int(whole.nbytes * share)
        self.layer_nbytes = int(whole.layer_nbytes * share)
        self.table_nbytes = int(whole.table_nbytes * share)

    def embedding(self) -> Stored:
        return to_int8(self._whole.embedding())

    def head(self) -> Stored | None:
        return None if (head := self._whole.head()) is None else to_int8(head)

    def final_norm(self) -> Vector:
        return self._whole.final_norm()

    def layer(self, index: int) -> LayerWeights:
        layer = self._whole.layer(index)
        qkv = tuple(map(to_int8, layer.qkv))
        o, gate, up, down = map(to_int8, (layer.o, layer.gate, layer.up, layer.down))
        return replace(layer, qkv=qkv, o=o, gate=gate, up=up, down=down)
