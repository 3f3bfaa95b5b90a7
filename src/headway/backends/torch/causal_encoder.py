"""An embedder on the decoder's Triton kernels. Each layer is a CUDA graph of its own."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from headway.backends.encoding import ChunkedPass, Chunker, EncoderChunk, Vectors
from headway.backends.interface import BackendOptions, Indices, Pause, is_due
from headway.backends.torch.checking import DecoderCheck, as_kernel_error
from headway.backends.torch.decoder import TritonDecoder
from headway.backends.torch.device import TorchDevice, capture_graph
from headway.backends.torch.encoder import (
    MULTIPLICATIONS_PER_SM,
    LayerPass,
    Pooler,
    loading_onto,
)
from headway.backends.torch.inputs import Bucket, InputBuffers, plan_buckets
from headway.backends.torch.kernels.step import PAGE_SIZE
from headway.backends.torch.plain import PlainDecoder
from headway.backends.torch.weights import load_weights
from headway.checkpoints.encoder.architecture import Head
from headway.checkpoints.encoder.causal import Causal
from headway.urgency import PriorityClass

BATCH_TOKENS = 2048


class TorchCausalEncoder:
    """Raises `OutOfMemoryError` if the device is too small."""

    def __init__(self, body: Causal, head: Head, max_model_len: int, device: TorchDevice) -> None:
        self._config = config = body.config
        self._device, self._max_model_len = device, max_model_len
        self.batch_tokens = BATCH_TOKENS
        self._chunker = Chunker(config, self.batch_tokens, max_model_len, PAGE_SIZE)
        options = BackendOptions(max_model_len, self.batch_tokens, None, config.vocab_size)
        self._buckets = plan_buckets(config, options, device)
        with loading_onto(device):
            self._pooler = Pooler(head, device.torch_device)
            self._load(body, options)
            if device.is_gpu:
                with as_kernel_error():
                    self._warm_up(max_model_len)
        self.description = f"{device.name}, {str(self.cache.dtype).removeprefix('torch.')}"

    def begin(
        self, tokens: Indices, segments: Indices, lengths: Indices, lane: PriorityClass
    ) -> ChunkedPass:
        hidden = self._embedding[torch.tensor(tokens, device=self._device.torch_device)].float()
        hidden *= self._config.embedding_scale
        return ChunkedPass(
            self._chunker.cut(tokens, lengths, lane),
            len(self._config.layers),
            partial(self._run, hidden),
            partial(self._read_out, hidden, lengths),
        )

    def check(self) -> None:
        """Raises `KernelError` unless every bucket agrees with plain torch."""
        residual = self._decoder.residual
        with as_kernel_error(), self._device.current():
            check = DecoderCheck(self._config, self._layers, self._max_model_len)
            for bucket in self._buckets:
                # One layer's pages serve them all, so a sequence cannot be continued.
                rows, batch = next(check.steps(bucket.rows))
                self.cache[:, :, : check.num_pages] = 0  # or the last bucket's values could pass
                self._inputs.write(batch, bucket)
                residual[rows] = torch.tensor(batch.hidden, device=residual.device)
                for layer in range(len(self._config.layers)):
                    self._replays[bucket, layer]()
                check.states.require(residual[rows], "hidden states", rows)

    def _load(self, body: Causal, options: BackendOptions) -> None:
        config, device = self._config, self._device
        weights = load_weights(config, body.weights, device)
        assert weights.embedding is not None
        self._embedding, self._final_norm = weights.embedding, weights.final_norm
        self._layers = replace(weights, embedding=None, final_norm=None, head=None)
        self._decoder = TritonDecoder(config, self._layers, self._buckets, device)
        self._inputs = InputBuffers(self._buckets, options, device)
        shape = 1, 2, self._chunker.num_pages, config.num_kv_heads, PAGE_SIZE, config.head_dim
        self.cache = torch.empty(shape, dtype=weights.dtype, device=device.torch_device)
        # The staging buffer is still all zeros, which is a step of no rows in any bucket.
        with as_kernel_error():
            self._replays = {
                (bucket, layer): capture_graph(partial(self._launch, bucket, layer), device)
                for bucket in self._buckets
                for layer in range(len(config.layers))
            }

    def _warm_up(self, max_model_len: int) -> None:
        """Uploads every graph, and leaves torch holding the memory for the longest text."""
        for replay in self._replays.values():
            replay()
        tokens, lengths = np.zeros(max_model_len, np.int32), np.array([max_model_len], np.int32)
        self.begin(tokens, tokens, lengths, PriorityClass.BULK).results()

    def _launch(self, bucket: Bucket, layer: int) -> None:
        self._inputs.upload()
        step = self._inputs.step(bucket)
        self._decoder.run_layers(step, bucket, self.cache, slice(layer, layer + 1))

    def _run(self, hidden: Tensor, chunk: EncoderChunk, layers: range, pause: Pause | None) -> int:
        rows, device = hidden[chunk.rows], self._device
        bucket = next(bucket for bucket in self._buckets if bucket.rows >= len(rows))
        # The device idles at each look at the pause word, so short layers go several at a time.
        products = MULTIPLICATIONS_PER_SM * device.num_sms
        stride = max(1, products // (len(rows) * self._config.values_per_layer))
        residual = self._decoder.residual[: len(rows)]
        self._inputs.write(chunk.batch, bucket)
        with device.current():
            residual.copy_(rows)
            reached = layers.start
            while reached < layers.stop and not is_due(pause):
                for layer in range(reached, min(reached + stride, layers.stop)):
                    self._replays[bucket, layer]()
                reached = layer + 1
                device.synchronize()
            rows.copy_(residual)
        return reached

    def _read_out(self, hidden: Tensor, lengths: Indices) -> Vectors:
        eps = self._config.norm_eps
        rows = functional.rms_norm(hidden, [self._config.hidden_size], self._final_norm, eps)
        return self._pooler.read_out(rows, lengths)


class PlainCausalEncoder:
    """The same on plain torch, for a device on which the kernels cannot be used."""

    def __init__(self, body: Causal, head: Head, device: TorchDevice) -> None:
        self._device = device
        self.batch_tokens = BATCH_TOKENS
        with loading_onto(device):
            self._pooler = Pooler(head, device.torch_device)
            self._weights = load_weights(body.config, body.weights, device)
        self._plain = PlainDecoder(body.config, dtype := self._weights.dtype)
        self.description = f"{device.name}, plain torch, {str(dtype).removeprefix('torch.')}"

    def begin(
        self, tokens: Indices, segments: Indices, lengths: Indices, lane: PriorityClass
    ) -> LayerPass:
        plain, weights = self._plain, self._weights
        assert weights.embedding is not None
        rows = weights.embedding[torch.tensor(tokens, device=self._device.torch_device)]
        return LayerPass(
            self._device,
            rows.float() * plain.config.embedding_scale,
            [partial(plain.run_layer, layer, lengths=lengths.tolist()) for layer in weights.layers],
            lambda hidden: self._pooler.read_out(plain.norm(hidden, weights.final_norm), lengths),
        )
