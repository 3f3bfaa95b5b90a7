"""A `ModelSpec` and its weights, packed and handed to the C block loop."""

import math
from collections.abc import Sequence
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from headway.backends.cpu._kernels import PANEL, STRIP, Transformer
from headway.backends.cpu.packing import PackedMatrix, Packer, pack_by_output, padded, round_up
from headway.backends.interface import Activations, ForwardBatch, Indices, Pause
from headway.checkpoints.quantised import Quantised, Stored, floats, stack
from headway.checkpoints.weights import Tensors, Weights
from headway.models.blocks.attention import Attention, Rope, SlidingAttention
from headway.models.blocks.basic import LayerNorm, Norm
from headway.models.blocks.feed_forward import Dense
from headway.models.spec import LayerSpec, ModelSpec

Packed = dict[str, Any]
"""A block's sizes and packed weights, as `csrc/module.c` reads them."""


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
        self._frequencies: dict[Rope, NDArray[np.float32]] = {}
        own_head = embedding_norm = head = None
        if spec.head and (table := weights.head()) is not None:
            own_head = self._packer.matrix(self.width, table)
            del table  # before the embedding, which is as large, is read
        if spec.embedding:
            self._load_embedding(weights.embedding(), is_tied=bool(spec.head and not own_head))
            embedding_norm = _pack_norm(spec.embedding.norm, self._embedding, "norm.", self.width)
        if spec.head:
            norm = _pack_norm(spec.final_norm, weights.final_norm(), "", self.width)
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
        until = (pause.word, pause.below) if pause else (None, 0)
        return self.kernels.run(hidden, *sequences, output_rows, layers.start, layers.stop, *until)

    def _load_embedding(self, tensors: Tensors, *, is_tied: bool) -> None:
        table = tensors.pop("tokens.weight")
        self._tokens: PackedMatrix | NDArray[Any]
        if is_tied or isinstance(table, Quantised):
            self._tokens = self._packer.matrix(self.width, table)
        else:  # rows are quickest to look up as they are stored
            self._tokens = padded(table, len(table), self.width)
        self._embedding = {name: floats(tensor) for name, tensor in tensors.items()}

    def _pack_layer(self, layer: LayerSpec, tensors: Tensors, cache: NDArray[np.uint16]) -> Packed:
        match layer.mixer:
            case Attention():
                mixer = self._pack_attention(layer.mixer, tensors) | {"cache": cache}
            case _:
                assert_never(layer.mixer)
        match layer.ffn:
            case Dense():
                ffn = self._pack_dense(layer.ffn, tensors)
            case _:
                assert_never(layer.ffn)
        branches = {"mixer": mixer, "ffn": ffn}
        norms = {"before": layer.before, "after": layer.after, "after_sum": layer.after_sum}
        for name, fields in branches.items():
            fields["residual_scale"] = layer.residual_scale
            for place, norm in norms.items():
                fields[place] = _pack_norm(norm, tensors, f"{name}.{place}.", self.width)
        return branches

    def _pack_attention(self, attention: Attention, tensors: Tensors) -> Packed:
        qkv = stack([tensors[f"mixer.{name}.weight"] for name in "qkv"])
        biases: list[Any] = [tensors.get(f"mixer.{name}.bias") for name in "qkv"]
        if attention.qkv_bias and len(qkv) == 1:
            biases = [np.concatenate(biases)]
        if rope := attention.rope:  # one array for each RoPE lets layers share sines and cosines
            self._frequencies.setdefault(rope, np.array(rope.frequencies, np.float32))
        return {
            "kind": "attention",
            "heads": attention.heads,
            "kv_heads": attention.kv_heads,
            "head_dim": attention.head_dim,
            "scale": _score_scale(attention),
            "causal": attention.causal,
            "window": attention.window if isinstance(attention, SlidingAttention) else 0,
            "frequencies": rope and self._frequencies[rope],
            "qkv": tuple(self._linear(self.width, each) for each in zip(qkv, biases, strict=False)),
            "q_norm": _pack_norm(attention.qk_norm, tensors, "mixer.q_norm.", attention.head_dim),
            "k_norm": _pack_norm(attention.qk_norm, tensors, "mixer.k_norm.", attention.head_dim),
            "o": self._linear(attention.heads * attention.head_dim, _pair(tensors, "mixer.o")),
        }

    def _pack_dense(self, dense: Dense, tensors: Tensors) -> Packed:
        ups = ["ffn.gate", "ffn.up"] if dense.gated else ["ffn.up"]
        size = round_up(dense.intermediate_size, STRIP)
        return {
            "kind": "dense",
            "intermediate_size": dense.intermediate_size,
            "activation": dense.activation,
            "gated": dense.gated,
            "up": self._linear(self.width, *(_pair(tensors, name) for name in ups)),
            "down": self._linear(size, _pair(tensors, "ffn.down")),
        }

    def _linear(self, inputs: int, *parts: tuple[Stored, Any]) -> Packed:
        """Each part is a matrix, and its bias or None. Two parts are interleaved."""
        matrices, biases = zip(*parts, strict=True)
        weight = self._packer.matrix(inputs, *matrices, dtype=self._dtype)
        return {"weight": weight, "bias": None if biases[0] is None else pack_by_output(*biases)}


def _score_scale(attention: Attention) -> float:
    """BERT's 1 / sqrt(head_dim) takes its root in float32. A float64 root changes the last bit at
    head sizes 96 and 112, and new vectors would no longer equal those that users have stored."""
    if attention.causal or not math.isclose(attention.scale, attention.head_dim**-0.5):
        return attention.scale
    return 1 / float(np.sqrt(np.float32(attention.head_dim)))


def _pair(tensors: Tensors, name: str) -> tuple[Stored, Any]:
    return tensors[f"{name}.weight"], tensors.get(f"{name}.bias")


def _pack_norm(norm: Norm | None, tensors: Tensors, prefix: str, width: int) -> Packed | None:
    if norm is None:
        return None
    vectors = {name: tensors[prefix + name] for name in norm.tensors(width)}
    fields = {name: np.pad(vector, (0, width - len(vector))) for name, vector in vectors.items()}
    return {"kind": "layer" if isinstance(norm, LayerNorm) else "rms", "eps": norm.eps, **fields}
