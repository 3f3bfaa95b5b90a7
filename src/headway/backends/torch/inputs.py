"""The sizes that steps are launched at. A batch runs in the smallest bucket that holds it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from headway.backends.interface import BackendOptions, ForwardBatch, Indices
from headway.backends.torch.device import TorchDevice
from headway.backends.torch.kernels.attention import AttentionPlan, plan_attention
from headway.backends.torch.kernels.sampling import SampleSettings
from headway.backends.torch.kernels.step import PAGE_SIZE, StepTensors, upload
from headway.checkpoints.architecture import ModelConfig

# Unused rows cost next to nothing, so there is a size only where the best launch changes.
_SIZES = (4, 16, 32, 64, 128, 256, 512, 1024, 2048)


@dataclass(frozen=True)
class Bucket:
    rows: int
    sequences: int
    attention: AttentionPlan

    @property
    def tiles(self) -> int:
        """A sequence's first row starts a tile. After that, it takes `tile_rows` to start one."""
        return self.sequences + (self.rows - self.sequences) // self.attention.tile_rows


def plan_buckets(config: ModelConfig, options: BackendOptions, device: TorchDevice) -> list[Bucket]:
    """In ascending order."""
    sizes = [*_SIZES, options.max_num_seqs] if options.max_num_seqs > _SIZES[-1] else _SIZES
    buckets = []
    for rows in sizes:
        sequences = min(rows, options.max_num_seqs)
        buckets.append(Bucket(rows, sequences, plan_attention(rows, config, device)))
        if rows >= options.max_num_seqs * options.max_model_len:
            break
    return buckets


_SETTINGS = len(SampleSettings._fields)
_ALIGNMENT = 4  # In words. Triton compiles afresh for a pointer that is not a multiple of 16 bytes.


class InputBuffers:
    """The buffer and its copy on the device. Word 0 says how many words are in use.

    Each bucket lays out the same memory in its own way, so that a small step is a small copy.
    """

    def __init__(
        self, buckets: Sequence[Bucket], options: BackendOptions, device: TorchDevice
    ) -> None:
        layouts = [_layout(bucket) for bucket in buckets]
        self._max_width = cdiv(options.max_model_len, PAGE_SIZE)
        size = max(layout["pages"].start for layout in layouts)
        size += options.max_num_seqs * self._max_width
        self._host = torch.zeros(size, dtype=torch.int32, pin_memory=device.is_gpu)
        self._device = torch.zeros(size, dtype=torch.int32, device=device.torch_device)
        self._words: Indices = self._host.numpy()
        self._views = {
            bucket.rows: _Views(
                {name: self._words[part] for name, part in layout.items()},
                _step(self._device, layout),
            )
            for bucket, layout in zip(buckets, layouts, strict=True)
        }

    def step(self, bucket: Bucket) -> StepTensors:
        return self._views[bucket.rows].step

    def upload(self) -> None:
        upload(self._device, self._host)

    def write(self, batch: ForwardBatch, bucket: Bucket) -> None:
        """The device idles while this runs, so it makes a fixed number of NumPy calls."""
        host = self._views[bucket.rows].host
        rows = len(batch.tokens)
        ends = batch.counts.cumsum()
        owners = np.arange(len(ends)).repeat(batch.counts)
        offsets = np.arange(rows) - (ends - batch.counts)[owners]
        pages = batch.pages[:, : self._max_width]

        host["num_rows"][0] = rows
        host["tokens"][:rows] = batch.tokens
        host["positions"][:rows] = batch.starts[owners] + offsets
        host["tables"][:rows] = owners * pages.shape[1]
        host["pages"][: pages.size] = pages.ravel()
        self._words[0] = len(self._words) - len(host["pages"]) + pages.size

        (tiles,) = (offsets % bucket.attention.tile_rows == 0).nonzero()
        host["tiles"][: len(tiles)] = tiles
        host["tiles"][len(tiles) :] = rows

        draws = [(end, draw) for end, draw in zip(ends.tolist(), batch.draws, strict=True) if draw]
        settings = [value for _, draw in draws for value in SampleSettings.of(draw)]
        host["num_samples"][0] = len(draws)
        host["sample_rows"][: len(draws)] = [end - 1 for end, _ in draws]
        host["sample_settings"].view(np.float32)[: len(settings)] = settings


@dataclass(frozen=True)
class _Views:
    host: dict[str, Indices]
    step: StepTensors


def _layout(bucket: Bucket) -> dict[str, slice]:
    """Where each field of `StepTensors` lies. The page tables come last, since their length varies."""
    sizes = {
        "num_rows": 1,
        "tokens": bucket.rows,
        "positions": bucket.rows,
        "tables": bucket.rows,
        "tiles": bucket.tiles + 1,
        "num_samples": 1,
        "sample_rows": bucket.sequences,
        "sample_settings": bucket.sequences * _SETTINGS,
    }
    layout = {}
    start = _ALIGNMENT
    for name, size in sizes.items():
        layout[name] = slice(start, start + size)
        start += cdiv(size, _ALIGNMENT) * _ALIGNMENT
    return layout | {"pages": slice(start, None)}


def _step(words: Tensor, layout: dict[str, slice]) -> StepTensors:
    fields = {name: words[part] for name, part in layout.items()}
    fields["sample_settings"] = fields["sample_settings"].view(torch.float32).view(-1, _SETTINGS)
    return StepTensors(**fields)
