"""The `Backend` for GPUs.

A step is one CUDA graph, from the copy of its batch to the drawn tokens. So the engine's thread
makes a single call before the device is busy, and other threads have the GIL from then on.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from headway.backends.interface import (
    Activations,
    BackendOptions,
    ForwardBatch,
    ForwardPass,
    Pause,
    SampleRequest,
    Scoring,
    SequenceResult,
)
from headway.backends.memory import asked_pages, useful_pages
from headway.backends.sampling import Sampling
from headway.backends.torch.checking import DecoderCheck, as_kernel_error
from headway.backends.torch.decoder import TritonDecoder
from headway.backends.torch.device import TorchDevice, capture_graph, open_device
from headway.backends.torch.inputs import Bucket, InputBuffers, plan_buckets
from headway.backends.torch.kernels.step import PAGE_SIZE
from headway.backends.torch.sampler import TorchSampler
from headway.backends.torch.weights import load_weights
from headway.checkpoints import Checkpoint
from headway.checkpoints.architecture import ModelConfig
from headway.exceptions import OutOfMemoryError
from headway.scheduling.tokens.limits import BackendCapacity


def warmup_batches(
    buckets: Sequence[Bucket], max_model_len: int, width: int | None
) -> Iterator[ForwardBatch]:
    """They write only to page 0, which no sequence holds yet.

    `width` is that of the activations, for a backend that takes them in place of tokens.
    """
    draw = SampleRequest(Sampling(seed=0, logit_bias={0: 1.0}), [0], prompt_len=1, logprobs=5)
    for bucket in buckets:
        count = min(bucket.rows // bucket.sequences, max_model_len)
        rows = bucket.sequences * count
        yield ForwardBatch(
            tokens=np.zeros(rows, np.int32),
            starts=np.zeros(bucket.sequences, np.int32),
            counts=np.full(bucket.sequences, count, np.int32),
            pages=np.zeros((bucket.sequences, cdiv(count, PAGE_SIZE)), np.int32),
            draws=[draw] * bucket.sequences,
            scorings=[Scoring([0], logprobs=5), *[None] * (bucket.sequences - 1)],
            hidden=None if width is None else np.zeros((rows, width), np.float32),
        )


_SHARE_OF_FREE_MEMORY = 0.85


def count_pages(page_bytes: int, free_bytes: int, options: BackendOptions) -> int:
    if options.kv_cache_memory is not None:
        return asked_pages(options.kv_cache_memory, page_bytes, free_bytes)
    pages = int(free_bytes * _SHARE_OF_FREE_MEMORY) // page_bytes
    if pages < 1:
        raise OutOfMemoryError(
            "the model leaves no device memory for the KV cache; lower max_num_seqs, stop "
            "other programs that use the device, or use a smaller model"
        )
    return min(pages, useful_pages(options, PAGE_SIZE))


def allocate_cache(
    config: ModelConfig,
    dtype: torch.dtype,
    options: BackendOptions,
    reserve: int,
    device: TorchDevice,
) -> Tensor:
    """(layers, 2, pages, KV heads, PAGE_SIZE, head_dim), leaving at least `reserve` bytes free."""
    page_bytes = config.kv_values_per_token * PAGE_SIZE * dtype.itemsize
    pages = count_pages(page_bytes, device.free_memory() - reserve, options)
    shape = (len(config.layers), 2, pages, config.num_kv_heads, PAGE_SIZE, config.head_dim)
    return torch.empty(shape, dtype=dtype, device=device.torch_device)


class ActivationBuffer:
    """The copies are outside the step's graph, where each could have only one length."""

    def __init__(self, residual: Tensor, device: TorchDevice) -> None:
        self._residual = residual
        self._device = device
        self._host = torch.empty(residual.shape, dtype=residual.dtype, pin_memory=device.is_gpu)
        self._values: Activations = self._host.numpy()

    def write(self, hidden: Activations) -> None:
        rows = len(hidden)
        self._values[:rows] = hidden[:, : self._values.shape[1]]
        self._residual[:rows].copy_(self._host[:rows], non_blocking=True)

    def read(self, rows: int) -> Activations:
        """Waits for the step. The array is the caller's to keep."""
        self._host[:rows].copy_(self._residual[:rows], non_blocking=True)
        self._device.synchronize()
        return self._values[:rows].copy()


class TorchBackend:
    """Loads a checkpoint onto `device`, "cuda" or "cuda:N", and compiles all that it will run.

    "cpu" is for tests, and needs Triton's interpreter. Raises `EngineError` if the device cannot be
    used, `KernelError` if the kernels cannot, and `OutOfMemoryError` if it is too small.
    """

    def __init__(self, checkpoint: Checkpoint, options: BackendOptions, device: str) -> None:
        self._config, self._max_model_len = checkpoint.config, options.max_model_len
        self._device = open_device(device)
        self._buckets = plan_buckets(checkpoint.config, options, self._device)
        free = self._device.free_memory()
        try:
            with self._device.current():
                self._load(checkpoint, options)
        except torch.OutOfMemoryError:
            size = f"{checkpoint.weights.nbytes / 2**30:.1f} GiB"
            if checkpoint.weights.is_quantised:
                size += ", which a GPU expands to 16 bits a weight,"
            raise OutOfMemoryError(
                f"{device} has {free / 2**30:.1f} GiB free, too little for the model's {size} and "
                "its work space; lower max_num_seqs, stop other programs that use the device, or "
                "use a smaller model or the CPU"
            ) from None

    @property
    def capacity(self) -> BackendCapacity:
        return BackendCapacity(
            num_pages=self.cache.shape[2],
            page_size=PAGE_SIZE,
            max_step_rows=self._buckets[-1].rows,
            can_pause=False,
        )

    @property
    def description(self) -> str:
        return f"{self._device.name}, {str(self.cache.dtype).removeprefix('torch.')}"

    def begin(self, batch: ForwardBatch) -> ForwardPass:
        return _WholePass(self._run, batch)

    def check(self) -> None:
        """Raises `KernelError` unless every bucket agrees with plain torch. Call it before use."""
        longest = min(self._max_model_len, self.capacity.num_tokens)
        with as_kernel_error(), self._device.current():
            check = DecoderCheck(self._config, self._weights, longest)
            for index, bucket in enumerate(self._buckets):
                self.cache[:, :, : check.num_pages] = 0  # or the last bucket's values could pass
                for rows, batch in check.steps(bucket.rows):
                    output = self._run(batch, index)
                    states = self._decoder.residual[: len(batch.tokens)]
                    check.states.require(states, "hidden states", rows)
                    if self._sampler:
                        check.require_draw(self._sampler.logits[:1], output[0], rows)

    def _load(self, checkpoint: Checkpoint, options: BackendOptions) -> None:
        config, device = checkpoint.config, self._device
        self._weights = weights = load_weights(config, checkpoint.weights, device)
        self._inputs = InputBuffers(self._buckets, options, device)
        self._decoder = TritonDecoder(config, weights, self._buckets, device)
        is_first, is_last = checkpoint.weights.has_embedding, checkpoint.weights.has_head
        self._activations = (
            None if is_first and is_last else ActivationBuffer(self._decoder.residual, device)
        )
        self._sampler = (
            TorchSampler(self._decoder, config.vocab_size, options, device) if is_last else None
        )
        reserve = self._sampler.scratch_bytes if self._sampler else 0
        self.cache = allocate_cache(config, weights.dtype, options, reserve, device)
        # The staging buffer is still all zeros, which is a step of no rows in any bucket.
        with as_kernel_error():
            self._replays = [
                capture_graph(partial(self._launch, each), device) for each in self._buckets
            ]
            if device.is_gpu:
                width = None if is_first else config.hidden_size
                for batch in warmup_batches(self._buckets, options.max_model_len, width):
                    self._run(batch)

    def _launch(self, bucket: Bucket) -> None:
        step = self._inputs.step(bucket)
        self._inputs.upload()
        self._decoder.run_layers(step, bucket, self.cache)
        if self._sampler:
            self._sampler.draw(step)

    def _run(self, batch: ForwardBatch, min_bucket: int = 0) -> list[SequenceResult] | Activations:
        index = bisect_left(
            self._buckets, len(batch.tokens), min_bucket, key=lambda bucket: bucket.rows
        )
        bucket = self._buckets[index]
        if batch.hidden is not None:
            assert self._activations
            self._activations.write(batch.hidden)
        self._inputs.write(batch, bucket)
        self._replays[index]()
        if self._sampler:
            return self._sampler.collect(batch, self._inputs.step(bucket))
        assert self._activations
        return self._activations.read(len(batch.tokens))


class _WholePass:
    """A pass that cannot pause. It touches the backend's buffers only inside `advance`."""

    def __init__(
        self, run: Callable[[ForwardBatch], list[SequenceResult] | Activations], batch: ForwardBatch
    ) -> None:
        self._run = run
        self._batch = batch
        self._output: list[SequenceResult] | Activations = []

    def advance(self, pause: Pause | None) -> bool:
        self._output = self._run(self._batch)
        return True

    def keep(self, sequences: Sequence[int]) -> None:
        self._batch = self._batch.only(sequences)

    def results(self) -> list[SequenceResult]:
        assert isinstance(self._output, list)
        return self._output

    def activations(self) -> Activations:
        assert not isinstance(self._output, list)
        return self._output
