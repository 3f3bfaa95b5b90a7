"""The sizes at which steps are launched, and the buffers that carry a batch to the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from headway.backends.interface import BackendOptions, ForwardBatch, Indices
from headway.backends.torch.blocks import attention_of
from headway.backends.torch.device import TorchDevice
from headway.backends.torch.kernels.attention import count_tile_rows
from headway.backends.torch.kernels.sampling import SampleSettings
from headway.backends.torch.kernels.step import PAGE_SIZE, Pool, StepTensors, pool_of, upload
from headway.models.spec import ModelSpec

# Unused rows cost next to nothing, so there is a size only where the best launch changes.
_BUCKET_SIZES = (4, 16, 32, 64, 128, 256, 512, 1024, 2048)
_MIN_SAMPLES = 16
_SETTINGS = len(SampleSettings._fields)
_ALIGNMENT = 4  # In words. Triton compiles afresh for a pointer that is not a multiple of 16 bytes.


@dataclass(frozen=True)
class Bucket:
    """The limits of one CUDA graph. A batch runs in the smallest bucket that holds its rows."""

    rows: int
    sequences: int
    tile_rows: int
    """The most rows in a tile of attention."""

    @property
    def samples(self) -> int:
        """The most rows that a step may sample. However few sequences run, drafts have room."""
        return min(self.rows, max(self.sequences, _MIN_SAMPLES))

    @property
    def tiles(self) -> int:
        """A sequence's first row starts a tile. After that, it takes `tile_rows` to start one."""
        return self.sequences + (self.rows - self.sequences) // self.tile_rows


def plan_buckets(spec: ModelSpec, options: BackendOptions) -> list[Bucket]:
    """In ascending order."""
    sequences, buckets = options.max_num_seqs, []
    for rows in [*_BUCKET_SIZES, sequences] if sequences > _BUCKET_SIZES[-1] else _BUCKET_SIZES:
        # All layers read one list of tiles.
        tile_rows = min(count_tile_rows(rows, attention_of(layer)) for layer in spec.layers)
        buckets.append(Bucket(rows, min(rows, sequences), tile_rows))
        if rows >= sequences * options.max_model_len:
            break
    return buckets


def pools_of(spec: ModelSpec) -> list[Pool]:
    return sorted({pool_of(attention_of(layer)) for layer in spec.layers})


class InputBuffers:
    """A batch packed into pinned host memory, and the copy that a step's first kernel makes of it.

    Word 0 says how many words are in use. Each bucket lays out the same memory in its own way, so
    that a small step is a small copy. Only the page tables of `pools` are packed.
    """

    def __init__(
        self,
        buckets: Sequence[Bucket],
        pools: Sequence[Pool],
        options: BackendOptions,
        device: TorchDevice,
    ) -> None:
        layouts = {bucket.rows: _layout(bucket, pools) for bucket in buckets}
        self._pools = pools
        self._max_width = cdiv(options.max_model_len, PAGE_SIZE)
        size = max(layout["pages"].start for layout in layouts.values())
        size += len(pools) * options.max_num_seqs * self._max_width
        self._host = torch.zeros(size, dtype=torch.int32, pin_memory=device.is_gpu)
        self._device = torch.zeros(size, dtype=torch.int32, device=device.torch_device)
        self._words: Indices = self._host.numpy()
        self._host_fields = {
            rows: {name: self._words[part] for name, part in layout.items()}
            for rows, layout in layouts.items()
        }
        self._steps = {rows: _step(self._device, x, pools) for rows, x in layouts.items()}

    def step(self, bucket: Bucket) -> StepTensors:
        return self._steps[bucket.rows]

    def upload(self) -> None:
        upload(self._device, self._host)

    def write(self, batch: ForwardBatch, bucket: Bucket) -> None:
        """The device idles while this runs, so it makes a fixed number of NumPy calls."""
        host = self._host_fields[bucket.rows]
        rows = len(batch.tokens)
        ends = batch.counts.cumsum()
        owners = np.arange(len(ends)).repeat(batch.counts)
        offsets = np.arange(rows) - (ends - batch.counts)[owners]

        host["num_rows"][0] = rows
        host["tokens"][:rows] = batch.tokens
        host["positions"][:rows] = batch.starts[owners] + offsets

        used = 0
        for pool in self._pools:
            table = batch.window_pages if pool == "window" else None
            table = (batch.pages if table is None else table)[:, : self._max_width]
            host[pool][:rows] = used + owners * table.shape[1]
            host["pages"][used : used + table.size] = table.ravel()
            used += table.size
        self._words[0] = len(self._words) - len(host["pages"]) + used

        (tiles,) = (offsets % bucket.tile_rows == 0).nonzero()
        host["tiles"][: len(tiles)] = tiles
        host["tiles"][len(tiles) :] = rows

        sampled = [
            (row, request)
            for end, requests in zip(ends.tolist(), batch.samples, strict=True)
            for row, request in enumerate(requests, end - len(requests))
        ]
        settings = [value for _, request in sampled for value in SampleSettings.of(request)]
        host["num_samples"][0] = len(sampled)
        host["sample_rows"][: len(sampled)] = [row for row, _ in sampled]
        host["sample_settings"].view(np.float32)[: len(settings)] = settings


def _layout(bucket: Bucket, pools: Sequence[str]) -> dict[str, slice]:
    """Where each field of `StepTensors` lies. The page tables vary in length, so they come last."""
    sizes = {
        "num_rows": 1,
        "tokens": bucket.rows,
        "positions": bucket.rows,
        **dict.fromkeys(pools, bucket.rows),
        "tiles": bucket.tiles + 1,
        "num_samples": 1,
        "sample_rows": bucket.samples,
        "sample_settings": bucket.samples * _SETTINGS,
    }
    layout = {}
    start = _ALIGNMENT
    for name, size in sizes.items():
        layout[name] = slice(start, start + size)
        start += cdiv(size, _ALIGNMENT) * _ALIGNMENT
    return layout | {"pages": slice(start, None)}


def _step(words: Tensor, layout: dict[str, slice], pools: Sequence[Pool]) -> StepTensors:
    fields = {name: words[part] for name, part in layout.items()}
    table_offsets = {pool: fields.pop(pool) for pool in pools}
    fields["sample_settings"] = fields["sample_settings"].view(torch.float32).view(-1, _SETTINGS)
    return StepTensors(table_offsets=table_offsets, **fields)
