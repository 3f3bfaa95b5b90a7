"""BERT and its kin on a GPU: torch's products and norms, around one Triton kernel for attention.

Matrices and their inputs are float16. The residual stream and the norms are float32.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from headway.backends.encoding import Vectors, positions
from headway.backends.interface import Indices, Pause, is_due
from headway.backends.torch.checking import Reference, as_kernel_error
from headway.backends.torch.device import TorchDevice
from headway.backends.torch.kernels.packed_attention import attend_packed, plan_tiles
from headway.backends.torch.plain import ACTIVATIONS, attend_each
from headway.checkpoints.encoder.architecture import Affine, Dense, Head, Normalize, Pooling
from headway.checkpoints.encoder.checkpoint import Bert
from headway.exceptions import OutOfMemoryError
from headway.urgency import PriorityClass


def _sum(rows: Tensor, lengths: Tensor) -> Tensor:
    return torch.segment_reduce(rows, "sum", lengths=lengths)


def _weighted_mean(rows: Tensor, lengths: Tensor) -> Tensor:
    before = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
    weights = (torch.arange(1, len(rows) + 1, device=rows.device) - before)[:, None].float()
    return _sum(rows * weights, lengths) / _sum(weights, lengths)


_POOLINGS: dict[Pooling, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda rows, lengths: rows[lengths.cumsum(0) - lengths],
    "max": lambda rows, lengths: torch.segment_reduce(rows, "max", lengths=lengths),
    "mean": lambda rows, lengths: _sum(rows, lengths) / lengths[:, None],
    "mean_sqrt_len_tokens": lambda rows, lengths: _sum(rows, lengths) / lengths[:, None].sqrt(),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda rows, lengths: rows[lengths.cumsum(0) - 1],
}


class Pooler:
    def __init__(self, head: Head, torch_device: torch.device) -> None:
        self._poolings = [_POOLINGS[pooling] for pooling in head.poolings]
        self._steps = [_load(step, torch_device) for step in head.steps]

    def read_out(self, rows: Tensor, lengths: Indices) -> Vectors:
        """Waits for the device."""
        counts = torch.tensor(lengths, dtype=torch.int64, device=rows.device)
        vectors = torch.cat([pool(rows, counts) for pool in self._poolings], dim=1)
        for step in self._steps:
            vectors = step(vectors)
        return vectors.cpu().numpy()


def _load(step: Dense | Normalize, torch_device: torch.device) -> Callable[[Tensor], Tensor]:
    if isinstance(step, Normalize):
        return functional.normalize
    weight, bias = (torch.tensor(array, device=torch_device) for array in step.linear)
    linear = partial(functional.linear, weight=weight, bias=bias)
    return (lambda vectors: linear(vectors).tanh()) if step.tanh else linear


MULTIPLICATIONS_PER_SM = 1_000_000_000
"""The multiplications between two looks at the pause word: a millisecond or two, by estimate."""
MAX_BATCH_TOKENS = 16_384
_CHECK_LENGTHS = [3, 70, 1]
"""The second is longer than a tile."""

_Map = Callable[[Tensor], Tensor]


class _Layer(NamedTuple):
    """The parts of an `EncoderLayer`."""

    attention_norm: _Map
    qkv: _Map
    o: _Map
    mlp_norm: _Map
    up: _Map
    down: _Map


@contextmanager
def loading_onto(device: TorchDevice) -> Iterator[None]:
    free = device.free_memory()
    try:
        with device.current():
            yield
    except torch.OutOfMemoryError:
        raise OutOfMemoryError(
            f"{device.place} has {free / 2**30:.1f} GiB free, too little for the model and its "
            "work space; lower max_model_len, lower kv_cache_memory for a language model on the "
            "same device, or use a smaller model"
        ) from None


class TorchEncoder:
    """Raises `OutOfMemoryError` if the device is too small. With `plain` it uses no kernel."""

    def __init__(
        self,
        body: Bert,
        head: Head,
        max_model_len: int,
        device: TorchDevice,
        *,
        plain: bool = False,
    ) -> None:
        self.config, weights = body.config, body.weights
        self.device = device
        self._is_plain = plain
        products = MULTIPLICATIONS_PER_SM * device.num_sms
        self.batch_tokens = min(products // self.config.values_per_layer, MAX_BATCH_TOKENS)
        self.description = f"{device.name}, {'plain torch, ' * plain}float16"
        with loading_onto(device):
            self._tables = [
                torch.tensor(table.astype(np.float16), device=device.torch_device)
                for table in weights.embeddings()
            ]
            self._layers = [
                _Layer(*map(self._load, weights.layer(index)))
                for index in range(self.config.num_layers)
            ]
            self._final_norm = self._load(weights.final_norm())
            self._pooler = Pooler(head, device.torch_device)
            if device.is_gpu:
                with as_kernel_error():
                    self._warm_up(max_model_len)

    def check(self) -> None:
        """Raises `KernelError` unless the attention kernel agrees with plain torch."""
        config, lengths = self.config, np.array(_CHECK_LENGTHS, np.int32)
        values = np.random.default_rng(0).standard_normal((lengths.sum(), 3 * config.hidden_size))
        with as_kernel_error(), self.device.current():
            qkv = torch.tensor(values.astype(np.float16), device=self.device.torch_device)
            plain = (attend_each(x, _CHECK_LENGTHS, config.num_heads) for x in (qkv.float(), qkv))
            Reference(*plain).require(self._attention(lengths)(qkv), "attention outputs")

    def begin(
        self, tokens: Indices, segments: Indices, lengths: Indices, lane: PriorityClass
    ) -> "LayerPass":
        torch_device = self.device.torch_device
        places = positions(tokens, lengths, self.config.padding_token)
        ids = torch.tensor(np.stack([tokens, places, segments]), device=torch_device)
        words, *others = (table[rows] for table, rows in zip(self._tables, ids, strict=True))
        attend = self._attention(lengths)
        return LayerPass(
            self.device,
            sum(others, words.float()),
            [partial(self._run_layer, layer, attend) for layer in self._layers],
            lambda hidden: self._pooler.read_out(self._final_norm(hidden), lengths),
        )

    def _warm_up(self, max_model_len: int) -> None:
        """Compiles the kernel, and leaves torch holding the memory for a full batch."""
        lengths = np.full(-(-self.batch_tokens // max_model_len), max_model_len, np.int32)
        zeros = np.zeros(lengths.sum(), np.int32)
        work = self.begin(zeros, zeros, lengths, PriorityClass.BULK)
        work.advance(None)
        work.results()

    def _attention(self, lengths: Indices) -> _Map:
        if self._is_plain:
            return partial(attend_each, lengths=lengths.tolist(), heads=self.config.num_heads)
        tiles = torch.tensor(plan_tiles(lengths), device=self.device.torch_device)

        def attend(qkv: Tensor) -> Tensor:
            attended = qkv.new_empty(len(qkv), self.config.hidden_size)
            attend_packed(attended, qkv, tiles, self.config.num_heads)
            return attended

        return attend

    def _run_layer(self, layer: _Layer, attend: _Map, x: Tensor) -> Tensor:
        x = layer.attention_norm(x)
        x = layer.mlp_norm(x.add_(layer.o(attend(layer.qkv(x.half())))))
        return x.add_(layer.down(ACTIVATIONS[self.config.activation](layer.up(x.half()))))

    def _load(self, part: Affine) -> _Map:
        weight, bias = (torch.tensor(array, device=self.device.torch_device) for array in part)
        if weight.ndim == 2:
            return partial(functional.linear, weight=weight.half(), bias=bias.half())
        return lambda x: functional.layer_norm(x, weight.shape, weight, bias, self.config.norm_eps)


@dataclass
class LayerPass:
    device: TorchDevice
    hidden: Tensor  # (rows, width) the residual stream
    layers: list[_Map]  # those still to run
    read_out: Callable[[Tensor], Vectors]

    def advance(self, pause: Pause | None) -> bool:
        with self.device.current():
            while self.layers and not is_due(pause):
                self.hidden = self.layers.pop(0)(self.hidden)
                self.device.synchronize()  # or every layer would be queued before the first had run
        return not self.layers

    def results(self) -> Vectors:
        return self.read_out(self.hidden)
