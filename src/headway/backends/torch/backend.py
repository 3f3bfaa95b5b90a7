"""The `ModelBackend` for GPUs.

A step is one CUDA graph, from the copy of its batch to the sampled tokens. So the engine's thread
makes a single call before the device is busy, and other threads have the GIL from then on.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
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
    SequenceOutput,
    asked_pages,
    useful_pages,
)
from headway.backends.sampling import Sampling
from headway.backends.torch.blocks import attention_of, require_kernels
from headway.backends.torch.checking import DecoderCheck, as_kernel_error
from headway.backends.torch.decoder import TritonDecoder
from headway.backends.torch.device import TorchDevice, capture_graph, open_device
from headway.backends.torch.inputs import Bucket, InputBuffers, plan_buckets, pools_of
from headway.backends.torch.kernels.step import PAGE_SIZE, cache_shape, pool_of
from headway.backends.torch.sampler import TorchSampler
from headway.backends.torch.weights import load_model
from headway.checkpoints import Checkpoint
from headway.exceptions import OutOfMemoryError
from headway.scheduling.tokens.state import CacheLayout

_CACHE_SHARE = 0.85
"""Of the memory that is free once the model is loaded."""


class TorchBackend:
    """Loads a checkpoint onto `device`, "cuda" or "cuda:N", and compiles all that it will run.

    "cpu" is for tests, and needs Triton's interpreter. Raises `EngineError` if the device cannot be
    used, `KernelError` if the kernels cannot, and `OutOfMemoryError` if the device is too small.
    """

    def __init__(self, checkpoint: Checkpoint, options: BackendOptions, device: str) -> None:
        self._max_model_len = options.max_model_len
        self._device = open_device(device)
        require_kernels(checkpoint.spec)
        self._buckets = plan_buckets(checkpoint.spec, options)
        size = f"{checkpoint.weights.nbytes / 2**30:.1f} GiB"
        if checkpoint.weights.is_quantised:
            size += ", which a GPU expands to 16 bits a weight,"
        advice = (
            "lower max_num_seqs, stop other programs that use the device, or use a smaller model "
            "or the CPU"
        )
        with self._device.loading(device, f"the model's {size}", advice):
            self._load(checkpoint, options)
        self.description = f"{self._device.name}, {self._model.dtype_name}"

    def begin(self, batch: ForwardBatch) -> ForwardPass:
        return _GraphPass(self._run, batch)

    def check(self) -> None:
        """Raises `KernelError` unless every bucket agrees with plain torch. Call it before use."""
        with as_kernel_error(), self._device.current():
            check = DecoderCheck(self._model, min(self._max_model_len, self.capacity.num_tokens))
            for index, bucket in enumerate(self._buckets):
                check.clear(self.caches)
                for rows, batch in check.steps(bucket.rows):
                    output = self._run(batch, index)
                    states = self._decoder.residual[: len(batch.tokens)]
                    check.states.compare(states, "hidden states", rows)
                    if self._sampler:
                        check.compare_sample(self._sampler.logits[:1], output[0], rows)

    def _load(self, checkpoint: Checkpoint, options: BackendOptions) -> None:
        spec, device, buckets = checkpoint.spec, self._device, self._buckets
        self._model = load_model(spec, checkpoint.weights, device)
        self._inputs = InputBuffers(buckets, pools_of(spec), options, device)
        self._decoder = decoder = TritonDecoder(self._model, buckets, device)
        is_whole = spec.embedding and spec.head
        self._activations = None if is_whole else _ActivationBuffer(decoder.residual, device)
        self._sampler = None
        if spec.head:
            self._sampler = TorchSampler(decoder, spec.vocab_size, options, device)
        self._allocate_caches(options)
        # The input buffer is still all zeros, which is a step of no rows in any bucket.
        with as_kernel_error():
            self._graphs = [capture_graph(partial(self._launch, each), device) for each in buckets]
            if device.is_gpu:
                width = None if spec.embedding else spec.hidden_size
                for batch in warmup_batches(buckets, options.max_model_len, width):
                    self._run(batch)

    def _allocate_caches(self, options: BackendOptions) -> None:
        dtype, mixers = self._model.dtype, [*map(attention_of, self._model.spec.layers)]
        layout = CacheLayout.of([mixer.state for mixer in mixers], PAGE_SIZE, dtype.itemsize)
        free = self._device.free_memory() - (self._sampler.scratch_bytes if self._sampler else 0)
        capacity = layout.divide(
            count_pages(layout.bytes_for(1), free, options) * layout.bytes_for(1),
            max_model_len=options.max_model_len,
            max_num_seqs=options.max_num_seqs,
            max_step_rows=self._buckets[-1].rows,
            max_step_samples=self._buckets[-1].samples,
            can_pause=False,
        )
        self.capacity = replace(capacity, is_batch_invariant=False)
        pages = {"full": self.capacity.num_pages, "window": self.capacity.num_window_pages}
        empty = partial(torch.empty, dtype=dtype, device=self._device.torch_device)
        self.caches = [empty(cache_shape(mixer, pages[pool_of(mixer)])) for mixer in mixers]
        """Each layer's KV pages."""

    def _launch(self, bucket: Bucket) -> None:
        step = self._inputs.step(bucket)
        self._inputs.upload()
        self._decoder.run_layers(step, bucket, self.caches)
        if self._sampler:
            self._sampler.launch(step)

    def _run(self, batch: ForwardBatch, min_bucket: int = 0) -> list[SequenceOutput] | Activations:
        index = bisect_left(self._buckets, len(batch.tokens), min_bucket, key=lambda b: b.rows)
        bucket = self._buckets[index]
        if batch.hidden is not None:
            assert self._activations
            self._activations.write(batch.hidden)
        self._inputs.write(batch, bucket)
        self._graphs[index]()
        if self._sampler:
            return self._sampler.collect(batch, self._inputs.step(bucket))
        assert self._activations
        return self._activations.read(len(batch.tokens))


@dataclass
class _GraphPass:
    """A pass that cannot pause. It touches the backend's buffers only inside `advance`."""

    run: Callable[[ForwardBatch], list[SequenceOutput] | Activations]
    batch: ForwardBatch

    def advance(self, pause: Pause | None) -> bool:
        self._output = self.run(self.batch)
        return True

    def keep(self, sequences: Sequence[int]) -> None:
        self.batch = self.batch.only(sequences)

    def results(self) -> list[SequenceOutput]:
        assert isinstance(self._output, list)
        return self._output

    def activations(self) -> Activations:
        assert not isinstance(self._output, list)
        return self._output


class _ActivationBuffer:
    """Carries the residual stream from the previous pipeline stage, and to the next.

    The copies are outside the step's graph, because there each could have only one length.
    """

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
        """Waits for the step, and returns a new array."""
        self._host[:rows].copy_(self._residual[:rows], non_blocking=True)
        self._device.synchronize()
        return self._values[:rows].copy()


def count_pages(page_bytes: int, free_bytes: int, options: BackendOptions) -> int:
    """The KV cache's budget, in pages that span all layers."""
    if options.kv_cache_memory is not None:
        return asked_pages(options.kv_cache_memory, page_bytes, free_bytes)
    pages = int(free_bytes * _CACHE_SHARE) // page_bytes
    if pages < 1:
        raise OutOfMemoryError(
            "the model leaves no device memory for the KV cache; lower max_num_seqs, stop "
            "other programs that use the device, or use a smaller model"
        )
    return min(pages, useful_pages(options, PAGE_SIZE))


def warmup_batches(
    buckets: Sequence[Bucket], max_model_len: int, width: int | None
) -> Iterator[ForwardBatch]:
    """Batches that take every path once, writing only to page 0, which no sequence holds yet.

    CUDA uploads a graph, and loads each of torch's kernels, on first use, and no request should
    wait for that. `width` is that of the activations, for a stage that takes them.
    """
    request = SampleRequest(Sampling(seed=0, logit_bias={0: 1.0}), [0], prompt_len=1, logprobs=5)
    for bucket in buckets:
        count = min(bucket.rows // bucket.sequences, max_model_len)
        rows = bucket.sequences * count
        yield ForwardBatch(
            tokens=np.zeros(rows, np.int32),
            starts=np.zeros(bucket.sequences, np.int32),
            counts=np.full(bucket.sequences, count, np.int32),
            pages=np.zeros((bucket.sequences, cdiv(count, PAGE_SIZE)), np.int32),
            samples=[[request]] * bucket.sequences,
            scorings=[Scoring([0], logprobs=5), *[None] * (bucket.sequences - 1)],
            hidden=None if width is None else np.zeros((rows, width), np.float32),
        )
