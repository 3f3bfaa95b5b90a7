"""Attention. `attend` is causal and reads KV pages, for prefill, decode and any mix of the two.

A program takes a *tile*, which is a few consecutive rows of one sequence, with all the query heads
that share one KV head. When a step has few tiles, each one's context is also cut into *splits*,
which a second kernel merges.

A page may hold anything past its sequence's end, NaN included, and zero times NaN is NaN. So such
slots are left out when loading, and not only given no weight. Nothing before the window of a tile's
first row is loaded either, since those pages may have been freed.
"""

import math

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from headway.backends.interface import Indices
from headway.backends.torch.device import TorchDevice
from headway.backends.torch.kernels.pdl import pdl_options, wait_for_inputs
from headway.backends.torch.kernels.step import PAGE_SIZE, StepTensors, pool_of
from headway.models.blocks.attention import Attention, SlidingAttention

_MAX_SPLITS = 32
_NO_WINDOW = 2**30
_PACKED_TILE_ROWS = 64


def count_tile_rows(rows: int, block: Attention) -> int:
    """A step of few rows is mostly decodes, whose tiles hold one row whatever their size."""
    queries = 16 if rows <= 32 else 64
    return max(1, queries // (block.heads // block.kv_heads))


def scratch_size(rows: int, block: Attention, device: TorchDevice) -> int:
    """In float32 values."""
    splits = _count_splits(rows, block, device)
    return 0 if splits == 1 else rows * block.heads * splits * (block.head_dim + 1)


def _count_splits(rows: int, block: Attention, device: TorchDevice) -> int:
    room = 8 * device.num_sms // (rows * block.kv_heads)
    return min(_MAX_SPLITS, 1 << max(0, room.bit_length() - 1))


def attend(
    out: Tensor,
    scratch: Tensor,
    queries: Tensor,
    cache: Tensor,
    block: Attention,
    tile_rows: int,
    step: StepTensors,
    device: TorchDevice,
) -> None:
    """`out` has the shape of `queries`. `scratch` has at least `scratch_size` values."""
    heads, kv_heads, head_dim = block.heads, block.kv_heads, block.head_dim
    splits = _count_splits(step.max_rows, block, device)
    window = block.window if isinstance(block, SlidingAttention) else _NO_WINDOW
    dim = triton.next_power_of_2(head_dim)
    head_bytes = dim * cache.element_size()
    logsums = scratch[step.max_rows * heads * splits * head_dim :]
    _attend[len(step.tiles) - 1, kv_heads, splits](
        out if splits == 1 else scratch,
        None if splits == 1 else logsums,
        queries,
        cache[0],
        cache[1],
        step.tiles,
        step.positions,
        step.table_offsets[pool_of(block)],
        step.pages,
        block.scale * math.log2(math.e),
        min(window, _NO_WINDOW),
        GROUP=heads // kv_heads,
        KV_HEADS=kv_heads,
        DIM=head_dim,
        PAGE=PAGE_SIZE,
        BLOCK_QUERIES=max(16, triton.next_power_of_2(tile_rows * heads // kv_heads)),
        BLOCK_KEYS=min(64, 2**14 // head_bytes),
        BLOCK_DIM=dim,
        # The widest heads must still fit the 99 KiB of shared memory that a consumer card has.
        num_stages=3 if head_bytes <= 128 else 2 if head_bytes <= 512 else 1,
        **pdl_options(device),
    )
    if splits > 1:
        _merge[step.max_rows, heads](
            out,
            scratch,
            logsums,
            step.num_rows,
            SPLITS=splits,
            DIM=head_dim,
            BLOCK_DIM=dim,
            num_warps=1 if splits * dim <= 1024 else 4,
            **pdl_options(device),
        )


@triton.jit(do_not_specialize=["window"])
def _attend(
    out: tl.tensor,  # (rows, heads, splits, DIM)
    logsums: tl.tensor,  # (rows, heads, splits) log2 of each split's total weight
    queries: tl.tensor,  # (rows, heads, DIM)
    keys: tl.tensor,  # (pages, KV_HEADS, PAGE, DIM)
    values: tl.tensor,  # likewise
    tiles: tl.tensor,
    positions: tl.tensor,
    table_offsets: tl.tensor,
    pages: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    first_row = tl.load(tiles + tl.program_id(0))
    num_rows = tl.load(tiles + tl.program_id(0) + 1) - first_row
    if num_rows == 0:
        return
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first_position = tl.load(positions + first_row)
    pages += tl.load(table_offsets + first_row)

    window_start = tl.maximum(first_position + 1 - window, 0)
    span = tl.cdiv(first_position + num_rows - window_start, splits * BLOCK_KEYS) * BLOCK_KEYS
    begin = window_start + split * span
    end = tl.minimum(begin + span, first_position + num_rows)

    query_ids = tl.arange(0, BLOCK_QUERIES)
    query_mask = query_ids // GROUP < num_rows
    heads = ((first_row + query_ids // GROUP) * KV_HEADS + kv_head) * GROUP + query_ids % GROUP
    query_positions = (first_position + query_ids // GROUP)[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    wait_for_inputs(PDL)

    q = tl.load(queries + heads[:, None] * DIM + dims, query_mask[:, None] & (dims < DIM), 0.0)
    # Not minus infinity: a row may see nothing in a block, and inf - inf is NaN.
    row_max = tl.full((BLOCK_QUERIES,), -1e30, tl.float32)
    row_sum = tl.zeros((BLOCK_QUERIES,), tl.float32)
    acc = tl.zeros((BLOCK_QUERIES, BLOCK_DIM), tl.float32)
    for start in range(begin, end, BLOCK_KEYS):
        key_ids = start + tl.arange(0, BLOCK_KEYS)
        page = tl.load(pages + key_ids // PAGE, key_ids < end, 0).to(tl.int64)
        slots = (((page * KV_HEADS + kv_head) * PAGE + key_ids % PAGE) * DIM)[:, None] + dims
        key_mask = (key_ids < end)[:, None] & (dims < DIM)
        k = tl.load(keys + slots, key_mask, 0.0)
        v = tl.load(values + slots, key_mask, 0.0)

        distance = query_positions - key_ids[None, :]
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
        row_max, row_sum, acc = _accumulate(scores, v, row_max, row_sum, acc)

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    offsets = heads * splits + split
    tl.store(
        out + offsets[:, None] * DIM + dims,
        acc / row_sum[:, None],
        query_mask[:, None] & (dims < DIM),
    )
    if logsums is not None:
        tl.store(logsums + offsets, row_max + tl.log2(row_sum), query_mask)


@triton.jit
def _accumulate(
    scores: tl.tensor, v: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a block of keys to an online softmax, whose scores are in base 2."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    weights = tl.exp2(scores - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    row_sum = row_sum * rescale + tl.sum(weights, 1)
    acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
    return new_max, row_sum, acc


@triton.jit
def _merge(
    out: tl.tensor,  # (rows, heads, DIM)
    partials: tl.tensor,  # (rows, heads, SPLITS, DIM)
    logsums: tl.tensor,  # (rows, heads, SPLITS)
    num_rows: tl.tensor,
    SPLITS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if tl.program_id(0) >= tl.load(num_rows):
        return
    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    offsets = head * SPLITS + tl.arange(0, SPLITS)
    dims = tl.arange(0, BLOCK_DIM)
    wait_for_inputs(PDL)

    logsum = tl.load(logsums + offsets)
    partial = tl.load(partials + offsets[:, None] * DIM + dims[None, :], dims[None, :] < DIM, 0.0)
    weights = tl.exp2(logsum - tl.max(logsum))
    merged = tl.sum(partial * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * DIM + dims, merged, dims < DIM)


def plan_tiles(lengths: Indices) -> Indices:
    """(tiles, 3) each tile's first row, and the rows at which its sequence begins and ends."""
    counts, ends = -(-lengths // _PACKED_TILE_ROWS), lengths.cumsum()
    begins = (ends - lengths).repeat(counts)
    indices = np.arange(len(begins)) - (counts.cumsum() - counts).repeat(counts)
    first_rows = begins + indices * _PACKED_TILE_ROWS
    return np.stack([first_rows, begins, ends.repeat(counts)], 1).astype(np.int32)


def attend_packed(out: Tensor, qkv: Tensor, tiles: Tensor, block: Attention) -> None:
    """An encoder's attention: each row sees all of its own sequence, in a batch with no padding.

    A program takes one head of a tile. It reads keys and values from `qkv`, which is three times as
    wide as `out`, so there are no pages.
    """
    heads, head_dim = block.heads, block.head_dim
    dim = triton.next_power_of_2(head_dim)
    _attend_packed[len(tiles), heads](
        out,
        qkv,
        tiles,
        block.scale * math.log2(math.e),
        HEADS=heads,
        DIM=head_dim,
        BLOCK_ROWS=_PACKED_TILE_ROWS,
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
        row_max, row_sum, acc = _accumulate(scores, v, row_max, row_sum, acc)
    tl.store(out + rows * WIDTH + columns, acc / row_sum[:, None], query_mask)
