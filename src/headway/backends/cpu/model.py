"""A `ModelSpec` and its weights, packed and handed to the C block loop."""

from collections.abc import Sequence
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from headway.backends.cpu._kernels import PANEL, Transformer
from headway.backends.cpu.blocks.attention import pack_attention
from headway.backends.cpu.blocks.basic import BlockPacker, Packed
from headway.backends.cpu.blocks.feed_forward import pack_feed_forward
from headway.backends.cpu.blocks.recurrent import pack_delta_rule, pack_short_conv
from headway.backends.cpu.packing import PackedMatrix, Packer, padded, round_up
from headway.backends.interface import Activations, ForwardBatch, Indices, Pause
from headway.checkpoints.quantised import Quantised, floats
from headway.checkpoints.weights import Tensors, Weights
from headway.models.blocks.attention import Attention
from headway.models.blocks.recurrent import DeltaRule, ShortConv
from headway.models.spec import LayerSpec, Mixer, ModelSpec


def describe(variant: str, threads: int, *, int8: bool) -> str:
    return f"{threads} {'core' if threads == 1 else 'cores'}, {variant}" + ", int8" * int8


class CpuModel:
    """A decoder, one stage of a decoder, or an encoder, on the C kernels.

    `caches` has each layer's KV pages. `dtype` is a type to convert the layers' matrices to.
    """

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        caches: Sequence[NDArray[np.uint16]],
        *,
        variant: str,
        threads: int,
        max_rows: int,
        max_context: int,
        dtype: str | None = None,
    ) -> None:
        self.spec = spec
        self.width = round_up(spec.hidden_size, PANEL)
        """The residual stream's columns, which the kernels need padded to whole panels."""
        self._packer, self._dtype = Packer(), dtype
        own_head = embedding_norm = head = None
        if spec.head and (table := weights.head()) is not None:
            own_head = self._packer.matrix(self.width, table)
            del table  # before the embedding, which is as large, is read
        if spec.embedding:
            self._load_embedding(weights.embedding(), is_tied=bool(spec.head and not own_head))
            embedding_norm = self._block_packer(self._embedding).norm(spec.embedding.norm, "norm")
        if spec.head:
            norm = self._block_packer(weights.final_norm()).norm(spec.final_norm, "")
            weight = own_head or self._tokens
            head = {"norm": norm, "weight": weight, "bias": None, "scale": spec.head.scale}
        self.kernels = Transformer(
            variant,
            threads=threads,
            max_rows=max_rows,
            max_context=max_context,
            hidden_size=spec.hidden_size,
            embedding_norm=embedding_norm,
            layers=tuple(
                self._pack_layer(layer, weights.layer(index), caches[index])
                for index, layer in enumerate(spec.layers)
            ),
            head=head,
        )

    def embed(
        self,
        out: Activations,
        tokens: Indices,
        segments: Indices | None = None,
        positions: NDArray[np.intp] | None = None,
    ) -> None:
        """Writes the first layer's input. The kernels apply the embedding's norm."""
        embedding, table = self.spec.embedding, self._tokens
        assert embedding
        # `take` starts several microseconds sooner than indexing, which a short text notices.
        out[:] = table.rows(tokens) if isinstance(table, PackedMatrix) else table.take(tokens, 0)
        if embedding.scale != 1:
            out *= embedding.scale
        if embedding.segments:
            assert segments is not None
            out += self._embedding["segments.weight"].take(segments, 0)
        if embedding.positions:
            assert positions is not None
            out += self._embedding["positions.weight"].take(positions, 0)

    def run(
        self,
        hidden: Activations,
        batch: ForwardBatch,
        output_rows: Indices | None,
        layers: range,
        pause: Pause | None,
    ) -> int:
        """Calls `transformer_run` in `csrc/transformer.c`, without the GIL. That stops between
        layers once the pause is due, and returns the first of `layers` that has not run."""
        sequences = batch.starts, batch.counts, batch.pages, batch.window_pages
        slots = batch.read_slots, batch.write_slots
        until = (pause.word, pause.below) if pause else (None, 0)
        return self.kernels.run(
            hidden, *sequences, *slots, output_rows, layers.start, layers.stop, *until
        )

    def _load_embedding(self, tensors: Tensors, *, is_tied: bool) -> None:
        table = tensors.pop("tokens.weight")
        self._tokens: PackedMatrix | NDArray[Any]
        if is_tied or isinstance(table, Quantised):
            self._tokens = self._packer.matrix(self.width, table)
        else:  # rows are quickest to look up as they are stored
            self._tokens = padded(table, len(table), self.width)
        self._embedding = {name: floats(tensor) for name, tensor in tensors.items()}

    def _block_packer(self, tensors: Tensors) -> BlockPacker:
        return BlockPacker(self._packer, tensors, "", self.width, self._dtype)

    def _pack_layer(self, layer: LayerSpec, tensors: Tensors, cache: NDArray[Any]) -> Packed:
        packer = self._block_packer(tensors)
        branches = {
            "mixer": _pack_mixer(layer.mixer, packer.part("mixer"), cache),
            "ffn": pack_feed_forward(layer.ffn, packer.part("ffn")),
        }
        norms = {"before": layer.before, "after": layer.after, "after_sum": layer.after_sum}
        for name, fields in branches.items():
            fields["residual_scale"] = layer.residual_scale
            for place, norm in norms.items():
                fields[place] = packer.norm(norm, f"{name}.{place}")
        return branches


def _pack_mixer(mixer: Mixer, packer: BlockPacker, cache: NDArray[Any]) -> Packed:
    match mixer:
        case Attention():
            return pack_attention(mixer, packer, cache)
        case DeltaRule():
            return pack_delta_rule(mixer, packer, cache)
        case ShortConv():
            return pack_short_conv(mixer, packer, cache)
        case _:
            assert_never(mixer)
