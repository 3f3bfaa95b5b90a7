"""A batch as the kernels see it, and the kernel that copies it to the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import triton
import triton.language as tl
from torch import Tensor

from headway.models.blocks.attention import Attention, SlidingAttention

PAGE_SIZE = 16
Pool = Literal["full", "window"]
"""Sliding layers have a pool of KV pages of their own, and so their own page tables."""

_BLOCK = 1024
_MAX_PROGRAMS = 16


def pool_of(block: Attention) -> Pool:
    return "window" if isinstance(block, SlidingAttention) else "full"


def cache_shape(block: Attention, pages: int) -> tuple[int, ...]:
    """The shape of one layer's KV cache: its keys, and then its values."""
    return 2, pages, block.kv_heads, PAGE_SIZE, block.head_dim


@dataclass(frozen=True)
class StepTensors:
    """Views of one int32 buffer on the device. Their lengths are a bucket's limits."""

    num_rows: Tensor  # (1,)
    tokens: Tensor  # (rows,)
    positions: Tensor  # (rows,)
    table_offsets: Mapping[Pool, Tensor]  # (rows,) where in `pages` the row's page table begins
    tiles: Tensor  # (tiles + 1,) tile i is rows tiles[i] to tiles[i + 1], all of one sequence
    num_samples: Tensor  # (1,)
    sample_rows: Tensor  # (samples,) the rows whose next token is sampled
    sample_settings: Tensor  # (samples, len(SampleSettings)) viewed as float32
    pages: Tensor  # every sequence's page table for each pool, end to end

    @property
    def max_rows(self) -> int:
        return len(self.tokens)


def upload(target: Tensor, source: Tensor) -> None:
    """Copies at least the first `source[0]` words from pinned host memory.

    This is a kernel because a plain copy in a CUDA graph always has the same length.
    """
    programs = min(_MAX_PROGRAMS, triton.cdiv(len(source), _BLOCK))
    _upload[(programs,)](target, source, len(source), BLOCK=_BLOCK)


@triton.jit
def _upload(target: tl.tensor, source: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    for start in range(tl.program_id(0) * BLOCK, tl.load(source), tl.num_programs(0) * BLOCK):
        words = start + tl.arange(0, BLOCK)
        tl.store(target + words, tl.load(source + words, words < size), words < size)
