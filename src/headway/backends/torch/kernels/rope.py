"""Makes the projected heads ready for attention, and writes keys and values to their pages."""

import triton
import triton.language as tl
from torch import Tensor

from headway.backends.torch.device import Device
from headway.backends.torch.kernels.linear import sum_parts
from headway.backends.torch.kernels.pdl import overlap_options, wait_for_inputs
from headway.backends.torch.kernels.step import PAGE_SIZE, Step


def rotate_and_store(
    queries: Tensor,
    cache: Tensor,
    qkv: Tensor,
    bias: Tensor | None,
    gains: Tensor | None,
    frequencies: Tensor,
    eps: float,
    step: Step,
    device: Device,
) -> None:
    """Adds the bias, then normalises and rotates each query and key head."""
    _, heads, head_dim = queries.shape
    kv_heads = cache.shape[2]
    half = triton.next_power_of_2(head_dim // 2)
    block_heads = min(512 // half, triton.next_power_of_2(heads + 2 * kv_heads))
    _rotate_and_store[step.max_rows, triton.cdiv(heads + 2 * kv_heads, block_heads)](
        queries,
        cache[0],
        cache[1],
        qkv,
        bias,
        gains,
        frequencies,
        step.num_rows,
        step.positions,
        step.tables,
        step.pages,
        qkv.stride(0),
        eps,
        PARTS=len(qkv),
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=head_dim,
        PAGE=PAGE_SIZE,
        BLOCK_HEADS=block_heads,
        BLOCK_HALF=half,
        **overlap_options(device),
    )


@triton.jit
def _rotate_and_store(
    queries: tl.tensor,  # (rows, HEADS, DIM)
    keys: tl.tensor,  # (pages, KV_HEADS, PAGE, DIM)
    values: tl.tensor,  # likewise
    qkv: tl.tensor,  # (PARTS, rows, HEADS + 2 * KV_HEADS, DIM)
    bias: tl.tensor,  # (HEADS + 2 * KV_HEADS, DIM)
    gains: tl.tensor,  # (2, DIM) for queries and for keys
    frequencies: tl.tensor,  # (DIM / 2,)
    num_rows: tl.tensor,
    positions: tl.tensor,
    tables: tl.tensor,
    pages: tl.tensor,
    part_stride: tl.tensor,
    eps: tl.tensor,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(num_rows):
        return
    HALF: tl.constexpr = DIM // 2
    ALL_HEADS: tl.constexpr = HEADS + 2 * KV_HEADS
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_HALF)[None, :]
    inside = (heads < ALL_HEADS) & (dims < HALF)
    is_query = heads < HEADS
    is_value = heads >= HEADS + KV_HEADS

    position = tl.load(positions + row)
    page = tl.load(pages + tl.load(tables + row) + position // PAGE).to(tl.int64)
    angles = position * tl.load(frequencies + dims, dims < HALF, 0.0)
    cos, sin = tl.cos(angles), tl.sin(angles)
    wait_for_inputs(OVERLAP)

    columns = heads * DIM + dims
    qkv += row * ALL_HEADS * DIM + columns
    low = sum_parts(qkv, inside, part_stride, PARTS)
    high = sum_parts(qkv + HALF, inside, part_stride, PARTS)
    if bias is not None:
        low += tl.load(bias + columns, inside, 0.0)
        high += tl.load(bias + columns + HALF, inside, 0.0)
    a, b = low, high
    if gains is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / DIM + eps)
        gains += tl.where(is_query, 0, DIM) + dims
        a = a * scale * tl.load(gains, inside, 0.0)
        b = b * scale * tl.load(gains + HALF, inside, 0.0)
    low = tl.where(is_value, low, a * cos - b * sin)
    high = tl.where(is_value, high, b * cos + a * sin)

    slots = ((page * KV_HEADS + (heads - HEADS) % KV_HEADS) * PAGE + position % PAGE) * DIM + dims
    _store_halves(queries + row * HEADS * DIM + columns, low, high, inside & is_query, HALF)
    _store_halves(keys + slots, low, high, inside & ~is_query & ~is_value, HALF)
    _store_halves(values + slots, low, high, inside & is_value, HALF)


@triton.jit
def _store_halves(
    cells: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> None:
    tl.store(cells, low, mask)
    tl.store(cells + HALF, high, mask)
