"""Matrix products, `x @ weight.T`, from one row to thousands.

A product with few results would leave most of the device idle, so several programs share each sum
(split-K). The kernel that reads the result adds the splits in a fixed order. That needs no launch
of its own, and unlike atomic additions it gives the same bits every time.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from headway.backends.torch.device import TorchDevice
from headway.backends.torch.kernels.pdl import pdl_options, prefetch, wait_for_inputs
from headway.models.blocks.basic import Activation

_MAX_K_SPLITS = 8


@dataclass(frozen=True)
class Tiling:
    """A program makes `rows` x `outputs` results, taking `inputs` columns at a time."""

    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    """How many blocks of columns are on their way from memory at once."""
    prefetch: int = 0
    """How many columns of its weights a program fetches while it waits for its inputs."""


def choose_tiling(rows: int, weight: Tensor, device: TorchDevice) -> Tiling:
    size = weight.element_size()
    if rows <= 64:
        # Memory-bound. Small programs leave room for those of the next kernel to start early.
        return Tiling(max(16, next_power_of_2(rows)), 64, 256 // size, 4, 3, prefetch=512)
    wide = cdiv(rows, 128) * cdiv(len(weight), 256) >= 0.9 * device.num_sms
    if wide and size == 2 and device.shared_memory >= 200_000:
        return Tiling(128, 256, 64, 8, 3)
    return Tiling(128, 128, 128 // size, 8, 3)


def count_k_splits(rows: int, weight: Tensor, device: TorchDevice) -> int:
    """How many programs share each sum, so that a small product still fills the device."""
    tiling = choose_tiling(rows, weight, device)
    outputs, inputs = weight.shape
    programs = cdiv(rows, tiling.rows) * cdiv(outputs, tiling.outputs)
    wanted = device.num_sms * (2 if rows <= 64 else 1)
    k_splits = 1
    while k_splits < _MAX_K_SPLITS and 2 * k_splits * programs <= wanted:
        if inputs % (2 * k_splits * tiling.inputs):
            break
        k_splits *= 2
    return k_splits


def linear(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    num_rows: Tensor,
    device: TorchDevice,
    *,
    row_indices: Tensor | None = None,
    activation: Activation | None = None,
    scale: float = 1.0,
) -> None:
    """Fills `out`, which is (k_splits, rows, outputs). Row i is made from `x[row_indices[i]]`.

    With an activation there is one split, the weight's rows are gate, up, gate, up and so on, and
    each pair makes one output: `activation(gate) * up`. Outputs are multiplied by `scale`.
    """
    k_splits, rows, width = out.shape
    outputs, inputs = weight.shape
    tiling = choose_tiling(rows, weight, device)
    can_prefetch = device.has_pdl and inputs % 16 == 0
    # Rows vary fastest, so that the programs that share weights run together.
    _linear[triton.cdiv(rows, tiling.rows), triton.cdiv(outputs, tiling.outputs), k_splits](
        out,
        x,
        weight,
        row_indices,
        num_rows,
        out.stride(0),
        width,
        outputs,
        inputs,
        inputs // k_splits,
        ACTIVATION=activation,
        SCALE=scale,
        ROWS=tiling.rows,
        OUTPUTS=tiling.outputs,
        INPUTS=tiling.inputs,
        PREFETCH=tiling.prefetch if can_prefetch else 0,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **pdl_options(device),
    )


@triton.jit
def _linear(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    row_indices: tl.tensor,
    num_rows: tl.tensor,
    split_stride: tl.tensor,
    out_width: tl.tensor,
    num_outputs: tl.tensor,
    num_inputs: tl.tensor,
    split_inputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    SCALE: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    count = tl.load(num_rows)
    if tl.program_id(0) * ROWS >= count:
        return
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    split = tl.program_id(2)
    row_mask = (rows < count)[:, None]
    sources = rows if row_indices is None else tl.load(row_indices + rows, rows < count, 0)
    x += sources[:, None] * num_inputs + split * split_inputs
    # Outputs past the end repeat the last one, which spares the loop a mask.
    weight += tl.minimum(outputs, num_outputs - 1).to(tl.int64) * num_inputs + split * split_inputs
    if PREFETCH > 0:
        prefetch(weight, tl.minimum(split_inputs, PREFETCH))
    wait_for_inputs(PDL)

    # Hopper's matrix instruction wants 64 or more on its left, so few rows go on its right.
    TRANSPOSE: tl.constexpr = ROWS < 64
    acc = tl.zeros((OUTPUTS, ROWS) if TRANSPOSE else (ROWS, OUTPUTS), tl.float32)
    for start in range(0, split_inputs, INPUTS):
        inputs = start + tl.arange(0, INPUTS)[None, :]
        a = tl.load(x + inputs, row_mask & (inputs < split_inputs), 0.0)
        b = tl.load(weight[:, None] + inputs, inputs < split_inputs, 0.0)
        if TRANSPOSE:
            acc = tl.dot(b, tl.trans(a), acc, input_precision="ieee")
        else:
            acc = tl.dot(a, tl.trans(b), acc, input_precision="ieee")
    if TRANSPOSE:
        acc = tl.trans(acc)

    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(acc, (ROWS, OUTPUTS // 2, 2)))
        acc = _activate(gate, ACTIVATION) * up
        outputs = tl.program_id(1) * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
    if SCALE != 1:
        acc *= SCALE
    offsets = split * split_stride + rows[:, None].to(tl.int64) * out_width + outputs[None, :]
    tl.store(out + offsets, acc, row_mask & (outputs < out_width)[None, :])


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    # GELU's (1 + tanh(z)) / 2 is sigmoid(2z), and the first constant is 2 * sqrt(2 / pi).
    z = x if ACTIVATION == "silu" else 1.5957691216057308 * (x + 0.044715 * x * x * x)
    return x * tl.sigmoid(z)


@triton.jit
def sum_k_splits(
    pointers: tl.tensor, mask: tl.tensor, split_stride: tl.tensor, K_SPLITS: tl.constexpr
) -> tl.tensor:
    """Reads results of `linear`, given where they lie in its first split."""
    total = tl.load(pointers, mask, 0.0)
    for split in tl.static_range(1, K_SPLITS):
        total += tl.load(pointers + split * split_stride, mask, 0.0)
    return total
