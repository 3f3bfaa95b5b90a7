"""Unpacks the bytes of each GGUF tensor type into a matrix with exactly the same values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headway.checkpoints.quantised import BLOCK, DTYPES, Quantised, Stored

Bytes = NDArray[np.uint8]
Blocks = NDArray[np.void]

_SUPERBLOCK = 256
_VALUES_AT_ONCE = 1 << 18
"""Few enough that the temporary arrays stay in the CPU's cache."""


def _split(packed: NDArray[Any], run: int, bits: int) -> Bytes:
    """Each `run` bytes hold 8 / `bits` runs of values, the first in their lowest bits."""
    data = np.ascontiguousarray(packed).view(np.uint64)
    mask = (2**bits - 1) * 0x0101010101010101
    # Whole runs are moved as single items, because NumPy is slow along a short axis.
    runs = [(data >> shift & mask).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.stack(runs, axis=1).view(np.uint8).reshape(-1)


def _joined(low: Bytes, high: Bytes) -> Bytes:
    return (low.view(np.uint64) | high.view(np.uint64) << 4).view(np.uint8)


def _bytes(field: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(field).view(np.uint8)


def _q4(blocks: Blocks) -> Bytes:
    return _split(blocks["low"], 16, 4)


def _q5(blocks: Blocks) -> Bytes:
    return _joined(_q4(blocks), np.unpackbits(_bytes(blocks["high"]), bitorder="little"))


def _q8(blocks: Blocks) -> Bytes:
    return _bytes(blocks["low"]) ^ np.uint8(0x80)


def _q4_k(blocks: Blocks) -> Bytes:
    return _split(blocks["low"], 32, 4)


def _q5_k(blocks: Blocks) -> Bytes:
    return _joined(_q4_k(blocks), _split(blocks["high"], 32, 1))


def _q6_k(blocks: Blocks) -> Bytes:
    return _joined(_split(blocks["low"], 64, 4), _split(blocks["high"], 32, 2))


def _six_bit_subscales(packed: NDArray[Any]) -> Bytes:
    """Two words hold the first four subscales of the scale and of the offset. Their spare bits,
    above the nibbles of the third word, make the last four."""
    *firsts, nibbles = np.ascontiguousarray(packed).view(np.uint32).reshape(-1, 3).T
    subscales = np.empty((len(packed), 8, 2), np.uint8)
    for which, first in enumerate(firsts):
        last = nibbles >> 4 * which & 0x0F0F0F0F | first >> 2 & 0x30303030
        subscales[..., which] = np.stack([first & 0x3F3F3F3F, last], axis=1).view(np.uint8)
    return subscales


class _Type(NamedTuple):
    bits: int
    values: Callable[[Blocks], Bytes]
    sizes: dict[str, int]
    """The bytes of each field of a block, in order."""


_TYPES = {
    "Q4_0": _Type(4, _q4, {"scales": 2, "low": 16}),
    "Q4_1": _Type(4, _q4, {"scales": 4, "low": 16}),
    "Q5_0": _Type(5, _q5, {"scales": 2, "high": 4, "low": 16}),
    "Q5_1": _Type(5, _q5, {"scales": 4, "high": 4, "low": 16}),
    "Q8_0": _Type(8, _q8, {"scales": 2, "low": 32}),
    "Q4_K": _Type(4, _q4_k, {"scales": 4, "subscales": 12, "low": 128}),
    "Q5_K": _Type(5, _q5_k, {"scales": 4, "subscales": 12, "high": 32, "low": 128}),
    "Q6_K": _Type(6, _q6_k, {"low": 128, "high": 64, "subscales": 16, "scales": 2}),
}
SUPPORTED = (*DTYPES, *_TYPES)


def unpack(rows: Bytes, type_name: str) -> Stored:
    """`rows` is (outputs, the bytes of a row)."""
    if type_name in DTYPES:
        return rows.view(DTYPES[type_name])
    bits, read_values, sizes = _TYPES[type_name]
    blocks = rows.reshape(-1).view([(name, f"V{size}") for name, size in sizes.items()])
    values = np.empty((len(blocks), _SUPERBLOCK if "subscales" in sizes else BLOCK), np.uint8)
    for start in range(0, len(blocks), count := _VALUES_AT_ONCE // values.shape[1]):
        values[start : start + count].reshape(-1)[:] = read_values(blocks[start : start + count])

    scales = blocks["scales"].copy().view(np.float16).reshape(len(rows), -1, sizes["scales"] // 2)
    subscales = None
    if sizes.get("subscales") == 12:
        subscales = _six_bit_subscales(blocks["subscales"])
        scales[..., 1] = -scales[..., 1]  # the file's offsets are to be subtracted
    elif "subscales" in sizes:
        subscales = _bytes(blocks["subscales"])
    signed = None if subscales is None else subscales.view(np.int8).reshape(len(rows), -1, 2)
    return Quantised(bits, values.reshape(len(rows), -1), scales, signed)
