"""The kernels that write the residual stream: the embedding, and each branch's add and norm."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from headway.backends.torch.device import TorchDevice
from headway.backends.torch.kernels.linear import sum_k_splits
from headway.backends.torch.kernels.pdl import pdl_options, wait_for_inputs
from headway.backends.torch.kernels.step import StepTensors


class NormWeights(NamedTuple):
    gain: Tensor
    eps: float


def add_and_norm(
    normed: Tensor,
    residual: Tensor,
    update: Tensor | None,
    update_norm: NormWeights | None,
    scale: float,
    norm: NormWeights,
    step: StepTensors,
    device: TorchDevice,
) -> None:
    """`residual += scale * update_norm(sum of the splits of update)`; `normed = norm(residual)`"""
    update_gain, update_eps = update_norm or (None, None)
    block = triton.next_power_of_2(len(norm.gain))
    _add_and_norm[(step.max_rows,)](
        normed,
        residual,
        update,
        update_gain,
        norm.gain,
        step.num_rows,
        0 if update is None else update.stride(0),
        norm.eps,
        update_eps,
        UPDATE_SCALE=scale,
        K_SPLITS=0 if update is None else len(update),
        WIDTH=len(norm.gain),
        BLOCK=block,
        num_warps=min(max(block // 256, 1), 16),
        **pdl_options(device),
    )


@triton.jit
def _add_and_norm(
    normed: tl.tensor,  # (rows, WIDTH)
    residual: tl.tensor,  # (rows, WIDTH)
    update: tl.tensor,  # (K_SPLITS, rows, WIDTH)
    update_gain: tl.tensor,
    gain: tl.tensor,
    num_rows: tl.tensor,
    split_stride: tl.tensor,
    eps: tl.tensor,
    update_eps: tl.tensor,
    UPDATE_SCALE: tl.constexpr,
    K_SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(num_rows):
        return
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    offsets = row * WIDTH + columns
    gains = tl.load(gain + columns, mask)
    wait_for_inputs(PDL)

    x = tl.load(residual + offsets, mask, 0.0)
    if K_SPLITS > 0:
        change = sum_k_splits(update + offsets, mask, split_stride, K_SPLITS)
        if update_gain is not None:
            change *= tl.rsqrt(tl.sum(change * change) / WIDTH + update_eps)
            change *= tl.load(update_gain + columns, mask, 0.0)
        if UPDATE_SCALE != 1:
            change *= UPDATE_SCALE
        x += change
        tl.store(residual + offsets, x, mask)
    tl.store(normed + offsets, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gains, mask)


def embed(residual: Tensor, table: Tensor, scale: float, step: StepTensors) -> None:
    # This launch never overlaps the upload, which is why later kernels may read the step early.
    width = table.shape[1]
    _embed[(step.max_rows,)](
        residual,
        table,
        step.tokens,
        step.num_rows,
        scale,
        WIDTH=width,
        BLOCK=triton.next_power_of_2(width),
    )


@triton.jit
def _embed(
    residual: tl.tensor,  # (rows, WIDTH)
    table: tl.tensor,  # (vocabulary, WIDTH)
    tokens: tl.tensor,
    num_rows: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    if row >= tl.load(num_rows):
        return
    columns = tl.arange(0, BLOCK)
    x = tl.load(table + tl.load(tokens + row).to(tl.int64) * WIDTH + columns, columns < WIDTH)
    tl.store(residual + row * WIDTH + columns, x.to(tl.float32) * scale, columns < WIDTH)
