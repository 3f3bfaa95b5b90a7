"""A `ModelSpec` and its weights, packed and handed to the layer loop in C."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from headway.backends.cpu._kernels import PANEL, Transformer
from headway.backends.cpu.blocks.attention import pack_attention, pack_latent_attention
from headway.backends.cpu.blocks.basic import BlockPacker, Packed
from headway.backends.cpu.blocks.feed_forward import pack_feed_forward
from headway.backends.cpu.blocks.per_layer import pack_per_layer_embedding, pack_per_layer_input
from headway.backends.cpu.blocks.recurrent import pack_delta_rule, pack_short_conv
from headway.backends.cpu.blocks.streams import NgramLookup, pack_stream_mix
from headway.backends.cpu.packing import PackedMatrix, Packer, padded, round_up
from headway.backends.cpu.table import Table
from headway.backends.interface import Activations, ForwardBatch, Indices, Pause, is_due
from headway.checkpoints.quantised import Quantised, floats
from headway.checkpoints.weights import Tensors, Weights
from headway.device.topology import Placement
from headway.models.blocks.attention import Attention, LatentAttention
from headway.models.blocks.recurrent import DeltaRule, ShortConv
from headway.models.blocks.streams import StreamMix
from headway.models.spec import Embedding, LayerSpec, LMHead, Mixer, ModelSpec


def describe(variant: str, threads: int, *, int8: bool) -> str:
    return f"{threads} {'core' if threads == 1 else 'cores'}, {variant}" + ", int8" * int8


class CpuModel:
    """A decoder, one stage of a decoder, or an encoder, on the C kernels.

    `caches` has each layer's KV pages or state slots. `dtype` is a type to convert the layers'
    matrices to.
    """

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        caches: Sequence[NDArray[Any]],
        *,
        variant: str,
        threads: int,
        max_rows: int,
        max_context: int,
        dtype: str | None = None,
    ) -> None:
        self.spec = spec
        self.width = round_up(spec.hidden_size, PANEL)
        """A residual stream's columns, which the kernels need padded to whole panels."""
        self.columns = spec.streams * self.width + spec.per_layer_values
        """Of the activations: the residual streams, and then the per-layer vectors."""
        self._packer, self._dtype, self._max_rows = Packer(variant), dtype, max_rows
        self._ngrams: dict[int, NgramLookup] = {}  # by layer, in order
        own_head = head = None
        if spec.head and (table := weights.head()) is not None:
            own_head = self._packer.matrix(self.width, table)
            del table  # before the embedding, which is as large, is read
        embedding: Packed = {"embedding_norm": None}
        if spec.embedding:
            is_tied = bool(spec.head and not own_head)
            embedding = self._load_embedding(spec.embedding, weights.embedding(), is_tied)
        if spec.head:
            head = self._pack_head(spec.head, weights.final_norm())
            head["weight"] = own_head or self._tokens
        self._head = head
        self._new_kernels = partial(
            Transformer,
            variant,
            threads=threads,
            max_rows=max_rows,
            max_context=max_context,
            hidden_size=spec.hidden_size,
        )
        self.kernels = self._new_kernels(
            streams=spec.streams,
            per_layer_values=spec.per_layer_values,
            **embedding,
            layers=tuple(
                self._pack_layer(index, layer, weights.layer(index), caches[index])
                for index, layer in enumerate(spec.layers)
            ),
            stateless_tail=len(list(takewhile(lambda x: x.shares_kv, reversed(spec.layers)))),
            head=head,
        )

    def place(self, placement: Placement) -> None:
        """Takes at most as many threads as at first. Call it before `draft_kernels`."""
        self.kernels.place_threads(placement.threads, np.array(placement.cpus, np.int32))
        self._new_kernels = partial(self._new_kernels, threads=placement.threads)

    def draft_kernels(self, own: Tensors, layer: Tensors, cache: NDArray[Any]) -> Transformer:
        """The draft head as a model of one layer, on this model's threads and output matrix. A row
        has its stream, and then the two vectors that the head's input matrix takes."""
        assert self.spec.draft_head
        assert self._head
        head, packer = self.spec.draft_head, self._block_packer(own)
        if self.width > head.hidden_size:  # each of the two vectors is padded
            halves = np.hsplit(floats(own["input.weight"]), 2)
            own["input.weight"] = np.hstack([padded(x, len(x), self.width) for x in halves])
        return self._new_kernels(
            threads_of=self.kernels,
            per_layer_values=2 * self.width,
            input=packer.linear(2 * self.width, "input"),
            embedding_norm=None,
            layers=(self._pack_layer(len(self.spec.layers), head.layer, layer, cache),),
            head=self._head | {"norm": packer.norm(head.norm, "final_norm")},
        )

    def embed(
        self,
        hidden: Activations,
        tokens: Indices,
        segments: Indices | None = None,
        positions: NDArray[np.intp] | None = None,
    ) -> None:
        """Writes the first layer's input. The kernels apply the embedding's norms and matrices."""
        embedding, table = self.spec.embedding, self._tokens
        assert embedding
        out = hidden[:, : self.width]
        # `take` starts several microseconds sooner than indexing, which a short text notices.
        out[:] = table.rows(tokens) if isinstance(table, PackedMatrix) else table.take(tokens, 0)
        if embedding.scale != 1:
            out *= embedding.scale
        if embedding.segments:
            assert segments is not None
            out += self._added_tables["segments.weight"].take(segments, 0)
        if embedding.positions:
            assert positions is not None
            out += self._added_tables["positions.weight"].take(positions, 0)
        for stream in range(1, self.spec.streams):
            hidden[:, stream * self.width : (stream + 1) * self.width] = out
        if per_layer := embedding.per_layer:
            vectors = hidden[:, self.spec.streams * self.width :]
            np.multiply(self._per_layer_table.rows(tokens), math.sqrt(per_layer.size / 2), vectors)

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
        arguments, first = (hidden, *sequences, *slots, output_rows), layers.start
        for index, ngrams in self._ngrams.items():  # such a layer first needs rows of its table
            if index in layers:
                first = self.kernels.run(*arguments, first, index, *until)
                if first < index or is_due(pause):
                    return first
                ngrams.look_up(batch)
        return self.kernels.run(*arguments, first, layers.stop, *until)

    def _load_embedding(self, embedding: Embedding, tensors: Tensors, is_tied: bool) -> Packed:
        """Keeps the tables that `embed` reads, and packs the rest for the kernels."""
        table = tensors.pop("tokens.weight")
        self._tokens: PackedMatrix | NDArray[Any]
        if is_tied or isinstance(table, Quantised):
            self._tokens = self._packer.matrix(self.width, table)
        else:  # rows are quickest to look up as they are stored
            self._tokens = padded(table, len(table), self.width)
        tables = tensors.keys() & {"segments.weight", "positions.weight"}
        self._added_tables = {name: floats(tensors[name]) for name in tables}
        packer = self._block_packer(tensors)
        packed: Packed = {"embedding_norm": packer.norm(embedding.norm, "norm")}
        if per_layer := embedding.per_layer:
            packer = packer.part("per_layer")
            self._per_layer_table = Table(packer.get("tokens.weight"))
            packed["per_layer_embedding"] = pack_per_layer_embedding(per_layer, packer)
        return packed

    def _block_packer(self, tensors: Tensors) -> BlockPacker:
        return BlockPacker(self._packer, tensors, "", self.width, self._dtype)

    def _pack_head(self, head: LMHead, final_norm: Tensors) -> Packed:
        """All but the head's matrix."""
        norm, packer = self.spec.final_norm, self._block_packer(final_norm)
        packed: Packed = {"bias": None, "scale": head.scale, "softcap": head.softcap}
        if isinstance(norm, StreamMix):
            return packed | {"mix": pack_stream_mix(norm, packer)}
        return packed | {"norm": packer.norm(norm, "")}

    def _pack_layer(
        self, index: int, layer: LayerSpec, tensors: Tensors, cache: NDArray[Any]
    ) -> Packed:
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
            if layer.hyper:
                fields["hyper"] = pack_stream_mix(layer.hyper, packer.part(f"{name}.hyper"))
        packed: Packed = dict(branches)
        if layer.ngrams:
            table = Table(packer.get("ngrams.table.weight"))
            ngrams = NgramLookup(layer.ngrams, table, slots=len(cache), max_rows=self._max_rows)
            self._ngrams[index], packed["ngrams"] = ngrams, ngrams.pack(packer.part("ngrams"))
        if block := layer.per_layer_input:
            packed["per_layer_input"] = pack_per_layer_input(block, packer.part("per_layer_input"))
        if layer.output_scale:
            packed["output_scale"] = packer.get("output_scale").item()
        return packed


def _pack_mixer(mixer: Mixer, packer: BlockPacker, cache: NDArray[Any]) -> Packed:
    match mixer:
        case Attention():
            return pack_attention(mixer, packer, cache)
        case LatentAttention():
            return pack_latent_attention(mixer, packer, cache)
        case DeltaRule():
            return pack_delta_rule(mixer, packer, cache)
        case ShortConv():
            return pack_short_conv(mixer, packer, cache)
        case _:
            assert_never(mixer)
