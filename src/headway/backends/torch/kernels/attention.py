"""Causal attention over KV pages: one kernel for prefill, decode and any mix of the two.

A program takes a *tile*, which is a few consecutive rows of one sequence, with all the query heads
that share one KV head. When a step has few tiles, each one's context is also cut into *splits*,
which a second kernel merges.

A page may hold anything past its sequence's end, NaN included, and zero times NaN is NaN. So such
slots are left out when loading, and not only given no weight.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from headway.backends.torch.device import Device
from headway.backends.torch.kernels.pdl import overlap_options, wait_for_inputs
from headway.backends.torch.kernels.step import PAGE_SIZE, Step
from headway.checkpoints.architecture import ModelConfig

_MAX_SPLITS = 32
_NO_WINDOW = 2**30


@dataclass(frozen=True)
class AttentionPlan:
    tile_rows: int
    splits: int


def plan_attention(rows: int, config: ModelConfig, device: Device) -> AttentionPlan:
    """A step of few rows is mostly decodes, whose tiles hold one row whatever their size."""
    group = config.num_heads // config.num_kv_heads
    queries = 16 if rows <= 32 else 64
    room = 8 * device.multiprocessors // (rows * config.num_kv_heads)
    return AttentionPlan(
        tile_rows=max(1, queries // group),
        splits=min(_MAX_SPLITS, 1 << max(0, room.bit_length() - 1)),
    )


def attend(
    out: Tensor,
    scratch: Tensor,
    queries: Tensor,
    cache: Tensor,
    scale: float,
    window: int | None,
    plan: AttentionPlan,
    step: Step,
    device: Device,
) -> None:
    """`out` has the shape of `queries`. `scratch` has `scratch_size` float32 values."""
    _, heads, head_dim = queries.shape
    kv_heads = cache.shape[2]
    dim = triton.next_power_of_2(head_dim)
    head_bytes = dim * cache.element_size()
    logsums = scratch[step.max_rows * heads * plan.splits * head_dim :]
    _attend[len(step.tiles) - 1, kv_heads, plan.splits](
        out if plan.splits == 1 else scratch,
        None if plan.splits == 1 else logsums,
        queries,
        cache[0],
        cache[1],
        step.tiles,
        step.positions,
        step.tables,
        step.pages,
        scale * math.log2(math.e),
        min(window or _NO_WINDOW, _NO_WINDOW),
        GROUP=heads // kv_heads,
        KV_HEADS=kv_heads,
        DIM=head_dim,
        PAGE=PAGE_SIZE,
        BLOCK_QUERIES=max(16, triton.next_power_of_2(plan.tile_rows * heads // kv_heads)),
        BLOCK_KEYS=min(64, 2**14 // head_bytes),
        BLOCK_DIM=dim,
        # The widest heads must still fit the 99 KiB of shared memory that a consumer card has.
        num_stages=3 if head_bytes <= 128 else 2 if head_bytes <= 512 else 1,
        **overlap_options(device),
    )
    if plan.splits > 1:
        _merge[step.max_rows, heads](
            out,
            scratch,
            logsums,
            step.num_rows,
            SPLITS=plan.splits,
            DIM=head_dim,
            BLOCK_DIM=dim,
            num_warps=1 if plan.splits * dim <= 1024 else 4,
            **overlap_options(device),
        )


def scratch_size(rows: int, plan: AttentionPlan, config: ModelConfig) -> int:
    return 0 if plan.splits == 1 else rows * config.num_heads * plan.splits * (config.head_dim + 1)


@triton.jit(do_not_specialize=["window"])
def _attend(
    out: tl.tensor,  # (rows, heads, splits, DIM)
    logsums: tl.tensor,  # (rows, heads, splits) log2 of each split's total weight
    queries: tl.tensor,  # (rows, heads, DIM)
    keys: tl.tensor,  # (pages, KV_HEADS, PAGE, DIM)
    values: tl.tensor,  # likewise
    tiles: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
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
    OVERLAP: tl.constexpr,
) -> None:
    first_row = tl.load(tiles + tl.program_id(0))
    num_rows = tl.load(tiles + tl.program_id(0) + 1) - first_row
    if num_rows == 0:
        return
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first_position = tl.load(positions + first_row)
    pages += tl.load(tables + first_row)

    oldest = tl.maximum(first_position + 1 - window, 0)
    span = tl.cdiv(first_position + num_rows - oldest, splits * BLOCK_KEYS) * BLOCK_KEYS
    begin = oldest + split * span
    end = tl.minimum(begin + span, first_position + num_rows)

    lanes = tl.arange(0, BLOCK_QUERIES)
    live = lanes // GROUP < num_rows
    heads = ((first_row + lanes // GROUP) * KV_HEADS + kv_head) * GROUP + lanes % GROUP
    own_positions = (first_position + lanes // GROUP)[:, None]
    dims = tl.arange(0, BLOCK_DIM)[None, :]
    wait_for_inputs(OVERLAP)

    q = tl.load(queries + heads[:, None] * DIM + dims, live[:, None] & (dims < DIM), 0.0)
    # Not minus infinity: a row may see nothing in a block, and inf - inf is NaN.
    peak = tl.full((BLOCK_QUERIES,), -1e30, tl.float32)
    total = tl.zeros((BLOCK_QUERIES,), tl.float32)
    mixed = tl.zeros((BLOCK_QUERIES, BLOCK_DIM), tl.float32)
    for start in range(begin, end, BLOCK_KEYS):
        seen = start + tl.arange(0, BLOCK_KEYS)
        page = tl.load(pages + seen // PAGE, seen < end, 0).to(tl.int64)
        slots = (((page * KV_HEADS + kv_head) * PAGE + seen % PAGE) * DIM)[:, None] + dims
        written = (seen < end)[:, None] & (dims < DIM)
        k = tl.load(keys + slots, written, 0.0)
        v = tl.load(values + slots, written, 0.0)

        age = own_positions - seen[None, :]
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where((age >= 0) & (age < window), scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)
    cells = heads * splits + split
    tl.store(
        out + cells[:, None] * DIM + dims, mixed / total[:, None], live[:, None] & (dims < DIM)
    )
    if logsums is not None:
        tl.store(logsums + cells, peak + tl.log2(total), live)


@triton.jit
def _merge(
    out: tl.tensor,  # (rows, heads, DIM)
    partials: tl.tensor,  # (rows, heads, SPLITS, DIM)
    logsums: tl.tensor,  # (rows, heads, SPLITS)
    num_rows: tl.tensor,
    SPLITS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if tl.program_id(0) >= tl.load(num_rows):
        return
    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    cells = head * SPLITS + tl.arange(0, SPLITS)
    dims = tl.arange(0, BLOCK_DIM)
    wait_for_inputs(OVERLAP)

    logsum = tl.load(logsums + cells)
    partial = tl.load(partials + cells[:, None] * DIM + dims[None, :], dims[None, :] < DIM, 0.0)
    weights = tl.exp2(logsum - tl.max(logsum))
    merged = tl.sum(partial * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * DIM + dims, merged, dims < DIM)
