"""BERT and its kin loaded for the C kernels, and one batch's pass through it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headway.backends.cpu import _kernels
from headway.backends.cpu.backend import describe
from headway.backends.cpu.memory import explained_refusals, require_room_for_encoder
from headway.backends.cpu.packing import Packed, Packer
from headway.backends.cpu.pooling import read_out
from headway.backends.cpu.sampler import Floats
from headway.backends.encoding import positions
from headway.backends.interface import Indices, Pause
from headway.checkpoints.encoder.architecture import Affine, Head
from headway.checkpoints.encoder.checkpoint import Bert
from headway.checkpoints.quantised import INT8_BYTES, floats, to_int8
from headway.device.machine import usable_cores
from headway.urgency import PriorityClass

PRODUCTS_PER_CORE = 500_000_000
"""The multiplications in one layer of a full batch: about 10 ms of a core with AVX2. Better work
waits for at most one layer."""
MIN_BATCH_TOKENS = 64
"""With fewer, a batch would spend its time fetching the weights."""
MAX_BATCH_TOKENS = 2048


def count_batch_tokens(values_per_layer: int, threads: int) -> int:
    tokens = PRODUCTS_PER_CORE * threads // values_per_layer
    return min(max(tokens, MIN_BATCH_TOKENS), MAX_BATCH_TOKENS)


class CpuEncoder:
    """`variant` and `threads` default to the best instruction set and every usable core."""

    def __init__(
        self,
        body: Bert,
        head: Head,
        max_model_len: int,
        *,
        int8: bool = False,
        variant: str | None = None,
        threads: int | None = None,
    ) -> None:
        variant = variant or _kernels.variants()[0]
        threads = threads or usable_cores()
        self._config = config = body.config
        self._head = head
        self.batch_tokens = count_batch_tokens(config.values_per_layer, threads)
        self.description = describe(variant, threads, int8=int8)
        matrices = config.num_layers * config.values_per_layer * (INT8_BYTES if int8 else 2)
        require_room_for_encoder(int(matrices) + body.weights.table_nbytes)
        with explained_refusals():
            self._embeddings = body.weights.embeddings()
            # Whatever type the checkpoint has: 16 bits barely move a vector.
            dtype = "int8" if int8 else _kernels.quickest_dtype(variant)
            rows = max(self.batch_tokens, max_model_len)
            self._encoder = _load(body, dtype, variant, threads, rows)

    def begin(
        self, tokens: Indices, segments: Indices, lengths: Indices, lane: PriorityClass
    ) -> "BertPass":
        tables = self._embeddings
        hidden = tables.tokens[tokens].astype(np.float32, copy=False)
        hidden += tables.segments[segments]
        hidden += tables.positions[positions(tokens, lengths, self._config.padding_token)]
        layers = range(self._config.num_layers)
        return BertPass(self._encoder, self._head, hidden, lengths, layers)


@dataclass
class BertPass:
    encoder: _kernels.Encoder
    head: Head
    hidden: Floats  # (rows, width) the residual stream
    lengths: Indices  # (sequences,)
    layers: range  # those still to run

    def advance(self, pause: Pause | None) -> bool:
        reached = self.encoder.run(
            self.hidden,
            self.lengths,
            self._first_only,
            self.layers.start,
            self.layers.stop,
            pause.word if pause else None,
            pause.below if pause else 0,
        )
        self.layers = range(reached, self.layers.stop)
        return not self.layers

    def results(self) -> Floats:
        counts = [1] * len(self.lengths) if self._first_only else self.lengths.tolist()
        return read_out(self.head, self.hidden, counts)

    @property
    def _first_only(self) -> bool:
        return self.head.poolings == ("cls",)


def _load(body: Bert, dtype: str, variant: str, threads: int, rows: int) -> _kernels.Encoder:
    config, weights = body.config, body.weights
    packer = Packer()
    layers = tuple(
        tuple(array for part in weights.layer(index) for array in _pack(packer, part, dtype))
        for index in range(config.num_layers)
    )
    final_norm = weights.final_norm()
    return _kernels.Encoder(
        variant=variant,
        activation=config.activation,
        threads=threads,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=config.num_heads,
        max_rows=rows,
        norm_eps=config.norm_eps,
        layers=layers,
        final_gain=final_norm.weight,
        final_bias=final_norm.bias,
    )


def _pack(packer: Packer, part: Affine, dtype: str) -> tuple[Packed | NDArray[Any], ...]:
    weight, bias = part
    if weight.ndim == 1:
        return part
    if dtype == "int16":
        return packer.int16(floats(weight)), bias
    matrix = to_int8(weight) if dtype == "int8" else weight.astype(dtype, copy=False)
    return packer.matrix(weight.shape[1], matrix), bias
