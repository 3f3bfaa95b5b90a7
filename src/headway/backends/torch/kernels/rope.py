"""Makes the projected heads ready for attention, and writes keys and values to their pages."""

import triton
import triton.language as tl
from torch import Tensor

from headway.backends.torch.device import TorchDevice
from headway.backends.torch.kernels.linear import sum_k_splits
from headway.backends.torch.kernels.pdl import pdl_options, wait_for_inputs
from headway.backends.torch.kernels.step import PAGE_SIZE, StepTensors, pool_of
from headway.models.blocks.attention import Attention


def rotate_and_store(
    queries: Tensor,
    cache: Tensor,
    qkv: Tensor,
    bias: Tensor | None,
    gains: Tensor | None,
    frequencies: Tensor,
    block: Attention,
    step: StepTensors,
    device: TorchDevice,
) -> None:
    """Adds the bias, then normalises and rotates each query and key head."""
    heads, kv_heads, head_dim = block.heads, block.kv_heads, block.head_dim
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
        step.table_offsets[pool_of(block)],
        step.pages,
        qkv.stride(0),
        block.qk_norm.eps if block.qk_norm else None,
        K_SPLITS=len(qkv),
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=head_dim,
        PAGE=PAGE_SIZE,
        BLOCK_HEADS=block_heads,
        BLOCK_HALF=half,
        **pdl_options(device),
    )


@triton.jit
def _rotate_and_store(
    queries: tl.tensor,  # (rows, HEADS, DIM)
    keys: tl.tensor,  # (pages, KV_HEADS, PAGE, DIM)
    values: tl.tensor,  # likewise
    qkv: tl.tensor,  # (K_SPLITS, rows, HEADS + 2 * KV_HEADS, DIM)
    bias: tl.tensor,  # (HEADS + 2 * KV_HEADS, DIM)
    gains: tl.tensor,  # (2, DIM) for queries and for keys
    frequencies: tl.tensor,  # (DIM / 2,)
    num_rows: tl.tensor,
    positions: tl.tensor,
    table_offsets: tl.tensor,
    pages: tl.tensor,
    split_stride: tl.tensor,
    eps: tl.tensor,
    K_SPLITS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(num_rows):
        return
    HALF: tl.constexpr = DIM // 2
    ALL_HEADS: tl.constexpr = HEADS + 2 * KV_HEADS
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_HALF)[None, :]
    mask = (heads < ALL_HEADS) & (dims < HALF)
    is_query = heads < HEADS
    is_value = heads >= HEADS + KV_HEADS

    position = tl.load(positions + row)
    page = tl.load(pages + tl.load(table_offsets + row) + position // PAGE).to(tl.int64)
    angles = position * tl.load(frequencies + dims, dims < HALF, 0.0)
    cos, sin = tl.cos(angles), tl.sin(angles)
    wait_for_inputs(PDL)

    columns = heads * DIM + dims
    qkv += row * ALL_HEADS * DIM + columns
    low = sum_k_splits(qkv, mask, split_stride, K_SPLITS)
    high = sum_k_splits(qkv + HALF, mask, split_stride, K_SPLITS)
    if bias is not None:
        low += tl.load(bias + columns, mask, 0.0)
        high += tl.load(bias + columns + HALF, mask, 0.0)
    a, b = low, high
    if gains is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / DIM + eps)
        gains += tl.where(is_query, 0, DIM) + dims
        a = a * scale * tl.load(gains, mask, 0.0)
        b = b * scale * tl.load(gains + HALF, mask, 0.0)
    low = tl.where(is_value, low, a * cos - b * sin)
    high = tl.where(is_value, high, b * cos + a * sin)

    slots = ((page * KV_HEADS + (heads - HEADS) % KV_HEADS) * PAGE + position % PAGE) * DIM + dims
    _store_halves(queries + row * HEADS * DIM + columns, low, high, mask & is_query, HALF)
    _store_halves(keys + slots, low, high, mask & ~is_query & ~is_value, HALF)
    _store_halves(values + slots, low, high, mask & is_value, HALF)


@triton.jit
def _store_halves(
    pointers: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> None:
    tl.store(pointers, low, mask)
    tl.store(pointers + HALF, high, mask)
