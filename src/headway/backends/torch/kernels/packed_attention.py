"""An encoder's attention: each row sees all of its own sequence, in a batch with no padding.

A program takes one head of a *tile*, which is a few consecutive rows of one sequence. It reads keys
and values where their product left them, so there are no pages.
"""

import math

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from headway.backends.interface import Indices
from headway.models.spec import Attention

_TILE_ROWS = 64


def plan_tiles(lengths: Indices) -> Indices:
    """(tiles, 3) each tile's first row, and the rows at which its sequence begins and ends."""
    counts, ends = -(-lengths // _TILE_ROWS), lengths.cumsum()
    begins = (ends - lengths).repeat(counts)
    indices = np.arange(len(begins)) - (counts.cumsum() - counts).repeat(counts)
    return np.stack([begins + indices * _TILE_ROWS, begins, ends.repeat(counts)], 1).astype(
        np.int32
    )


def attend_packed(out: Tensor, qkv: Tensor, tiles: Tensor, block: Attention) -> None:
    """`out` is (rows, width), and `qkv` is three times as wide."""
    heads, head_dim = block.heads, block.head_dim
    dim = triton.next_power_of_2(head_dim)
    _attend_packed[len(tiles), heads](
        out,
        qkv,
        tiles,
        block.scale * math.log2(math.e),
        HEADS=heads,
        DIM=head_dim,
        BLOCK_ROWS=_TILE_ROWS,
        # The widest heads must still fit the 99 KiB of shared memory that a consumer card has.
        BLOCK_KEYS=64 if dim <= 128 else 32,
        BLOCK_DIM=dim,
        num_stages=3 if dim <= 64 else 2,
    )


@triton.jit
def _attend_packed(
    out: tl.tensor,  # (rows, HEADS, DIM)
    qkv: tl.tensor,  # (rows, 3, HEADS, DIM)
    tiles: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * DIM
    tile = tiles + 3 * tl.program_id(0)
    rows = (tl.load(tile) + tl.arange(0, BLOCK_ROWS))[:, None]
    begin, end = tl.load(tile + 1), tl.load(tile + 2)
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    columns = tl.program_id(1) * DIM + dims
    query_mask = (rows < end) & (dims < DIM)

    q = tl.load(qkv + rows * 3 * WIDTH + columns, query_mask, 0.0)
    row_max = tl.full((BLOCK_ROWS,), -float("inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_ROWS,), tl.float32)
    acc = tl.zeros((BLOCK_ROWS, BLOCK_DIM), tl.float32)
    for start in range(begin, end, BLOCK_KEYS):
        key_ids = start + tl.arange(0, BLOCK_KEYS)
        # The next sequence's rows are not even loaded, because zero times their NaN is NaN.
        key_mask = (key_ids < end)[:, None] & (dims < DIM)
        keys = qkv + (key_ids[:, None] * 3 + 1) * WIDTH + columns
        k, v = tl.load(keys, key_mask, 0.0), tl.load(keys + WIDTH, key_mask, 0.0)

        scores = tl.where((key_ids < end)[None, :], tl.dot(q, tl.trans(k)) * scale, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None])
        row_max = new_max
    tl.store(out + rows * WIDTH + columns, acc / row_sum[:, None], query_mask)
