"""Copies a step from pinned host memory. A copy in a CUDA graph has one length; this has any."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024
_MAX_PROGRAMS = 16


def upload(target: Tensor, source: Tensor) -> None:
    """Copies at least the first `source[0]` words."""
    programs = min(_MAX_PROGRAMS, triton.cdiv(len(source), _BLOCK))
    _upload[(programs,)](target, source, len(source), BLOCK=_BLOCK)


@triton.jit
def _upload(target: tl.tensor, source: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    for start in range(tl.program_id(0) * BLOCK, tl.load(source), tl.num_programs(0) * BLOCK):
        words = start + tl.arange(0, BLOCK)
        tl.store(target + words, tl.load(source + words, words < size), words < size)
