"""Quantised values to and from the planes of bits that `csrc/kernels.h` describes."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint32]
QUADS = 8


class _Field(NamedTuple):
    """Some bits of each of a quad's four bytes, and where they go."""

    quad: int
    lowest: int
    mask: int
    plane: int
    place: int


def to_planes(planes: Words, quads: Words) -> None:
    """The first axis of each is the plane or the quad. `planes` starts as zeros."""
    if len(planes) == QUADS:
        planes[:] = quads
        return
    quads = np.ascontiguousarray(quads)
    for quad, lowest, mask, plane, place in _fields(len(planes)):
        planes[plane] |= (quads[quad] >> lowest & mask) << place


def to_quads(planes: Words) -> Words:
    if len(planes) == QUADS:
        return planes
    quads = np.zeros((QUADS, *planes.shape[1:]), np.uint32)
    for quad, lowest, mask, plane, place in _fields(len(planes)):
        quads[quad] |= (planes[plane] >> place & mask) << lowest
    return quads


@cache
def _fields(bits: int) -> list[_Field]:
    low = [_Field(q, 0, 0x0F0F0F0F, q % 4, q // 4 * 4) for q in range(QUADS)]
    high = bits - 4
    mask = (2**high - 1) * 0x01010101
    return low + [_Field(q, 4, mask, 4 + q * high // 8, q * high % 8) for q in range(QUADS) if high]
