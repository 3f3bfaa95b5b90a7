"""Embedders and rerankers on a GPU."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from headway.backends.encoding import ChunkedPass, Chunker, EncoderBackend, EncoderChunk, Vectors
from headway.backends.interface import BackendOptions, Indices, Pause, is_due
from headway.backends.torch.blocks import attention_of, require_kernels, require_plain
from headway.backends.torch.checking import DecoderCheck, Reference, as_kernel_error
from headway.backends.torch.decoder import TritonDecoder
from headway.backends.torch.device import TorchDevice, capture_graph
from headway.backends.torch.inputs import Bucket, InputBuffers, plan_buckets, pools_of
from headway.backends.torch.kernels.attention import attend_packed, plan_tiles
from headway.backends.torch.kernels.step import PAGE_SIZE, cache_shape
from headway.backends.torch.plain import Attend, HalfPrecisionModel, PlainModel
from headway.backends.torch.weights import Tensors, load_model
from headway.checkpoints import EncoderCheckpoint
from headway.checkpoints.encoder.head import Normalize, Pooling, PoolingHead, Projection
from headway.models.blocks.attention import Attention
from headway.urgency import PriorityClass

MULTIPLICATIONS_PER_SM = 1_000_000_000
"""The work between two checks of the pause word: a millisecond or two, by estimate."""
MAX_BATCH_TOKENS = 16_384
CAUSAL_BATCH_TOKENS = 2048
_CHECK_LENGTHS = [3, 70, 1]
"""The second is longer than a tile."""


def create_encoder(
    checkpoint: EncoderCheckpoint, max_model_len: int, device: TorchDevice, *, plain: bool
) -> EncoderBackend:
    """With `plain` it uses no Triton kernel. Otherwise it checks them, and may raise `KernelError`.

    Raises `OutOfMemoryError` if the device is too small.
    """
    advice = (
        "lower max_model_len, lower kv_cache_memory for a language model on the same device, or "
        "use a smaller model"
    )
    with device.loading(device.torch_device, "the model", advice):
        encoder = (
            TorchCausalEncoder(checkpoint, max_model_len, device)
            if checkpoint.spec.is_causal and not plain
            else TorchEncoder(checkpoint, max_model_len, device, plain)
        )
        if not plain:
            with as_kernel_error():
                encoder.check()
        return encoder


class TorchEncoder:
    """Runs a batch layer by layer in torch's own operations, with a Triton kernel for attention.

    That kernel is not causal, so a causal model runs here only with `plain`, which uses no kernel.
    """

    def __init__(
        self, checkpoint: EncoderCheckpoint, max_model_len: int, device: TorchDevice, plain: bool
    ) -> None:
        spec, weights = checkpoint.spec, checkpoint.weights
        require_plain(spec)
        self._device, self._is_plain = device, plain
        self._pooler = Pooler(checkpoint.head, device.torch_device)
        if spec.is_causal:
            model = load_model(spec, weights, device)
            self._plain = PlainModel(model, model.dtype)
            self.batch_tokens = CAUSAL_BATCH_TOKENS
        else:
            model = load_model(spec, weights, device, torch.float16)
            self._plain = HalfPrecisionModel(model)
            budget = MULTIPLICATIONS_PER_SM * device.num_sms
            self.batch_tokens = min(budget // spec.max_layer_values, MAX_BATCH_TOKENS)
        self.description = f"{device.name}, {'plain torch, ' * plain}{model.dtype_name}"
        if device.is_gpu and not spec.is_causal:
            with as_kernel_error():
                self._warm_up(max_model_len)

    def begin(
        self, tokens: Indices, segments: Indices, lengths: Indices, priority_class: PriorityClass
    ) -> "_LayerPass":
        plain, attend = self._plain, self._attention(lengths)
        return _LayerPass(
            self._device,
            plain.embed(tokens, segments, lengths),
            [partial(plain.run_layer, layer, attend) for layer in plain.model.layers],
            lambda hidden: self._pooler.pool(plain.final_norm(hidden), lengths),
        )

    def check(self) -> None:
        """Raises `KernelError` unless the attention kernel agrees with plain torch."""
        lengths, model = np.array(_CHECK_LENGTHS, np.int32), self._plain.model
        mixers = {attention_of(layer.spec): layer.mixer for layer in model.layers}
        for block, tensors in mixers.items():
            shape = lengths.sum(), len(tensors["qkv.weight"])
            values = np.random.default_rng(0).standard_normal(shape).astype(np.float16)
            qkv = torch.tensor(values, device=self._device.torch_device)
            exact, rounded = (
                PlainModel(model, dtype).attend(_CHECK_LENGTHS, block, tensors, qkv)
                for dtype in (torch.float32, torch.float16)
            )
            found = self._attention(lengths)(block, tensors, qkv)
            Reference(exact, rounded).compare(found, "attention outputs")

    def _warm_up(self, max_model_len: int) -> None:
        """Compiles the kernel, and leaves torch holding the memory for a full batch."""
        lengths = np.full(-(-self.batch_tokens // max_model_len), max_model_len, np.int32)
        zeros = np.zeros(lengths.sum(), np.int32)
        work = self.begin(zeros, zeros, lengths, PriorityClass.BULK)
        work.advance(None)
        work.results()

    def _attention(self, lengths: Indices) -> Attend:
        if self._is_plain:
            return partial(self._plain.attend, lengths.tolist())
        tiles = torch.tensor(plan_tiles(lengths), device=self._device.torch_device)

        def attend(block: Attention, tensors: Tensors, qkv: Tensor) -> Tensor:
            attended = qkv.new_empty(len(qkv), block.heads * block.head_dim)
            attend_packed(attended, qkv, tiles, block)
            return attended

        return attend


@dataclass
class _LayerPass:
    device: TorchDevice
    hidden: Tensor  # (rows, width) the residual stream
    layers: list[Callable[[Tensor], Tensor]]  # those still to run
    pool: Callable[[Tensor], Vectors]

    def advance(self, pause: Pause | None) -> bool:
        with self.device.current():
            while self.layers and not is_due(pause):
                self.hidden = self.layers.pop(0)(self.hidden)
                self.device.synchronize()  # or every layer would be queued before the first had run
        return not self.layers

    def results(self) -> Vectors:
        return self.pool(self.hidden)


class TorchCausalEncoder:
    """An embedder on the decoder's kernels. Each layer is its own CUDA graph, so it can pause."""

    def __init__(
        self, checkpoint: EncoderCheckpoint, max_model_len: int, device: TorchDevice
    ) -> None:
        spec = checkpoint.spec
        require_kernels(spec)
        self._device, self._max_model_len = device, max_model_len
        self._layer_values = spec.max_layer_values
        self.batch_tokens = CAUSAL_BATCH_TOKENS
        self._chunker = Chunker(spec, self.batch_tokens, max_model_len, PAGE_SIZE)
        self._pooler = Pooler(checkpoint.head, device.torch_device)
        model = load_model(spec, checkpoint.weights, device)
        self.description = f"{device.name}, {model.dtype_name}"

        # The kernels run only the layers. Plain torch does the embedding and the final norm.
        self._plain = PlainModel(model, model.dtype)
        self._layers_only = replace(model, spec=replace(spec, embedding=None), embedding={})
        options = BackendOptions(max_model_len, self.batch_tokens, None, spec.vocab_size)
        self._buckets = plan_buckets(spec, options)
        self._decoder = TritonDecoder(self._layers_only, self._buckets, device)
        self._inputs = InputBuffers(self._buckets, pools_of(spec), options, device)
        # No layer's keys and values are read once the next layer starts, so all share one buffer.
        shapes = [cache_shape(attention_of(each), self._chunker.num_pages) for each in spec.layers]
        size = max(map(math.prod, shapes))
        shared = torch.empty(size, dtype=model.dtype, device=device.torch_device)
        self.caches = [shared[: math.prod(shape)].view(shape) for shape in shapes]
        # The input buffer is still all zeros, which is a step of no rows in any bucket.
        with as_kernel_error():
            self._graphs = {
                (bucket, layer): capture_graph(partial(self._launch, bucket, layer), device)
                for bucket in self._buckets
                for layer in range(len(spec.layers))
            }
            if device.is_gpu:
                self._warm_up()

    def begin(
        self, tokens: Indices, segments: Indices, lengths: Indices, priority_class: PriorityClass
    ) -> ChunkedPass:
        hidden = self._plain.embed(tokens, segments, lengths)
        return ChunkedPass(
            self._chunker.cut(tokens, lengths, priority_class),
            len(self.caches),
            partial(self._run, hidden),
            lambda: self._pooler.pool(self._plain.final_norm(hidden), lengths),
        )

    def check(self) -> None:
        """Raises `KernelError` unless every bucket agrees with plain torch."""
        residual = self._decoder.residual
        check = DecoderCheck(self._layers_only, self._max_model_len)
        for bucket in self._buckets:
            # The layers share their pages, so a sequence cannot continue in a second step.
            rows, batch = next(check.steps(bucket.rows))
            check.clear(self.caches)
            self._inputs.write(batch, bucket)
            residual[rows] = torch.tensor(batch.hidden, device=residual.device)
            for layer in range(len(self.caches)):
                self._graphs[bucket, layer]()
            check.states.compare(residual[rows], "hidden states", rows)

    def _warm_up(self) -> None:
        """Uploads every graph, and leaves torch holding the memory for the longest text."""
        for replay in self._graphs.values():
            replay()
        tokens = np.zeros(self._max_model_len, np.int32)
        self.begin(tokens, tokens, np.array([len(tokens)], np.int32), PriorityClass.BULK).results()

    def _launch(self, bucket: Bucket, layer: int) -> None:
        self._inputs.upload()
        step = self._inputs.step(bucket)
        self._decoder.run_layers(step, bucket, self.caches, slice(layer, layer + 1))

    def _run(self, hidden: Tensor, chunk: EncoderChunk, layers: range, pause: Pause | None) -> int:
        rows, device = hidden[chunk.rows], self._device
        bucket = next(bucket for bucket in self._buckets if bucket.rows >= len(rows))
        # The device idles at each check of the pause word, so short layers go several at a time.
        budget = MULTIPLICATIONS_PER_SM * device.num_sms
        stride = max(1, budget // (len(rows) * self._layer_values))
        residual = self._decoder.residual[: len(rows)]
        self._inputs.write(chunk.batch, bucket)
        with device.current():
            residual.copy_(rows)
            reached = layers.start
            while reached < layers.stop and not is_due(pause):
                for layer in range(reached, min(reached + stride, layers.stop)):
                    self._graphs[bucket, layer]()
                reached = layer + 1
                device.synchronize()
            rows.copy_(residual)
        return reached


class Pooler:
    """Reduces each sequence's rows to one vector on the device, so that only those are copied."""

    def __init__(self, head: PoolingHead, device: torch.device) -> None:
        self._poolings = [_POOLINGS[pooling] for pooling in head.poolings]
        self._steps = [_load_step(step, device) for step in head.steps]

    def pool(self, rows: Tensor, lengths: Indices) -> Vectors:
        """Waits for the device."""
        counts = torch.tensor(lengths, dtype=torch.int64, device=rows.device)
        vectors = torch.cat([pooling(rows, counts) for pooling in self._poolings], dim=1)
        for step in self._steps:
            vectors = step(vectors)
        return vectors.cpu().numpy()


def _load_step(step: Projection | Normalize, device: torch.device) -> Callable[[Tensor], Tensor]:
    if isinstance(step, Normalize):
        return functional.normalize
    weight, bias = (torch.tensor(array, device=device) for array in (step.weight, step.bias))
    linear = partial(functional.linear, weight=weight, bias=bias)
    return (lambda vectors: linear(vectors).tanh()) if step.tanh else linear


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
