"""Starts the residual stream from each row's token."""

import triton
import triton.language as tl
from torch import Tensor

from headway.backends.torch.kernels.step import Step


def embed(residual: Tensor, table: Tensor, scale: float, step: Step) -> None:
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
