"""Matrix products, `x @ weight.T`, from one row to thousands.

A product with few results would leave most of the device idle, so its sums are cut into parts. The
kernel that reads the result adds the parts, in a fixed order: that needs no launch of its own, and
unlike atomic additions it gives the same bits every time.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from headway.backends.torch.device import Device
from headway.backends.torch.kernels.pdl import overlap_options, prefetch, wait_for_inputs

_MAX_PARTS = 8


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


def choose_tiling(rows: int, weight: Tensor, device: Device) -> Tiling:
    size = weight.element_size()
    if rows <= 64:
        # Reading the weights is all the cost. Small programs leave room for the next kernel's.
        return Tiling(max(16, next_power_of_2(rows)), 64, 256 // size, 4, 3, prefetch=512)
    wide = cdiv(rows, 128) * cdiv(len(weight), 256) >= 0.9 * device.multiprocessors
    if wide and size == 2 and device.shared_memory >= 200_000:
        return Tiling(128, 256, 64, 8, 3)
    return Tiling(128, 128, 128 // size, 8, 3)


def count_parts(rows: int, weight: Tensor, device: Device) -> int:
    """How many programs share each sum, so that a small product still fills the device."""
    tiling = choose_tiling(rows, weight, device)
    outputs, inputs = weight.shape
    programs = cdiv(rows, tiling.rows) * cdiv(outputs, tiling.outputs)
    wanted = device.multiprocessors * (2 if rows <= 64 else 1)
    parts = 1
    while parts < _MAX_PARTS and 2 * parts * programs <= wanted:
        if inputs % (2 * parts * tiling.inputs):
            break
        parts *= 2
    return parts


def linear(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    num_rows: Tensor,
    device: Device,
    *,
    picks: Tensor | None = None,
    activation: str | None = None,
) -> None:
    """Fills `out`, which is (parts, rows, outputs). Its row i is made from `x[picks[i]]`.

    With an activation there is one part, the weight's rows are gate, up, gate, up and so on, and
    each pair makes one output: `activation(gate) * up`.
    """
    parts, rows, width = out.shape
    outputs, inputs = weight.shape
    tiling = choose_tiling(rows, weight, device)
    can_prefetch = device.overlaps_kernels and inputs % 16 == 0
    # Rows vary fastest, so that the programs that share weights run together.
    _linear[triton.cdiv(rows, tiling.rows), triton.cdiv(outputs, tiling.outputs), parts](
        out,
        x,
        weight,
        picks,
        num_rows,
        out.stride(0),
        width,
        outputs,
        inputs,
        inputs // parts,
        ACTIVATION=activation,
        ROWS=tiling.rows,
        OUTPUTS=tiling.outputs,
        INPUTS=tiling.inputs,
        PREFETCH=tiling.prefetch if can_prefetch else 0,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **overlap_options(device),
    )


@triton.jit
def sum_parts(
    cells: tl.tensor, inside: tl.tensor, part_stride: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    """Reads results of `linear`, given where they lie in its first part."""
    total = tl.load(cells, inside, 0.0)
    for part in tl.static_range(1, PARTS):
        total += tl.load(cells + part * part_stride, inside, 0.0)
    return total


@triton.jit
def _linear(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    picks: tl.tensor,
    num_rows: tl.tensor,
    part_stride: tl.tensor,
    out_width: tl.tensor,
    num_outputs: tl.tensor,
    num_inputs: tl.tensor,
    part_inputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PREFETCH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    count = tl.load(num_rows)
    if tl.program_id(0) * ROWS >= count:
        return
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    part = tl.program_id(2)
    live = (rows < count)[:, None]
    sources = rows if picks is None else tl.load(picks + rows, rows < count, 0)
    x += sources[:, None] * num_inputs + part * part_inputs
    # Outputs past the end repeat the last one, which spares the loop a mask.
    weight += tl.minimum(outputs, num_outputs - 1).to(tl.int64) * num_inputs + part * part_inputs
    if PREFETCH > 0:
        prefetch(weight, tl.minimum(part_inputs, PREFETCH))
    wait_for_inputs(OVERLAP)

    # Hopper's matrix instruction wants 64 or more on its left, so few rows go on its right.
    FLIP: tl.constexpr = ROWS < 64
    y = tl.zeros((OUTPUTS, ROWS) if FLIP else (ROWS, OUTPUTS), tl.float32)
    for start in range(0, part_inputs, INPUTS):
        inputs = start + tl.arange(0, INPUTS)[None, :]
        a = tl.load(x + inputs, live & (inputs < part_inputs), 0.0)
        b = tl.load(weight[:, None] + inputs, inputs < part_inputs, 0.0)
        if FLIP:
            y = tl.dot(b, tl.trans(a), y, input_precision="ieee")
        else:
            y = tl.dot(a, tl.trans(b), y, input_precision="ieee")
    if FLIP:
        y = tl.trans(y)

    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(y, (ROWS, OUTPUTS // 2, 2)))
        y = _activate(gate, ACTIVATION) * up
        outputs = tl.program_id(1) * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
    cells = part * part_stride + rows[:, None].to(tl.int64) * out_width + outputs[None, :]
    tl.store(out + cells, y, live & (outputs < out_width)[None, :])


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    # GELU's (1 + tanh(z)) / 2 is sigmoid(2z), and the first constant is 2 * sqrt(2 / pi).
    z = x if ACTIVATION == "silu" else 1.5957691216057308 * (x + 0.044715 * x * x * x)
    return x * tl.sigmoid(z)
