"""Reads the bytes of a tensor as a matrix of its type."""

from headway.checkpoints.quantised import DTYPES, ENCODINGS, Quantised, Stored
from headway.checkpoints.quantised import Bytes as Bytes

SUPPORTED = (*DTYPES, *ENCODINGS)


def unpack(rows: Bytes, type_name: str) -> Stored:
    """`rows` is (outputs, the bytes of a row). Nothing is copied."""
    return rows.view(DTYPES[type_name]) if type_name in DTYPES else Quantised(type_name, rows)
