"""CUDA's programmatic dependent launch (PDL): a kernel starts while those ahead of it still run.

A decode step is a chain of kernels that take microseconds each, and the memory bus would idle
between them. A kernel that starts early fetches its weights meanwhile. One rule keeps this safe:
until it calls `wait_for_inputs`, a kernel writes nothing, and reads only weights and `StepTensors`.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from headway.backends.torch.device import TorchDevice


def pdl_options(device: TorchDevice) -> dict[str, bool]:
    return {"PDL": device.has_pdl, "launch_pdl": device.has_pdl}


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    """Lets the next kernel start, then waits until every earlier one has ended."""
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(starts: tl.tensor, count: tl.tensor) -> None:
    """Starts to read `count` values at each pointer into the L2 cache, in units of 16 bytes."""
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2;",
        "=r,l,r",
        [starts, count * (starts.dtype.element_ty.primitive_bitwidth // 8)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
