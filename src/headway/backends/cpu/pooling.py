"""From an encoder's last rows to one vector for each sequence.

Pooling takes one sequence at a time and avoids BLAS, whose sums vary with the batch.
"""

from collections.abc import Callable, Sequence

import numpy as np

from headway.backends.cpu.sampler import Floats
from headway.checkpoints.encoder.head import Normalize, Pooling, PoolingHead, Projection


def _weighted_mean(rows: Floats) -> Floats:
    weights = np.arange(1, len(rows) + 1, dtype=np.float32)
    mean: Floats = np.einsum("r,rc->c", weights / weights.sum(), rows)
    return mean


_POOLINGS: dict[Pooling, Callable[[Floats], Floats]] = {
    "cls": lambda rows: rows[0],
    "max": lambda rows: rows.max(axis=0),
    "mean": lambda rows: rows.sum(axis=0) / len(rows),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(axis=0) / len(rows) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda rows: rows[-1],
}


def read_out(head: PoolingHead, hidden: Floats, counts: Sequence[int]) -> Floats:
    """`counts` says how many rows of `hidden` each sequence has."""
    vectors = np.empty((len(counts), head.dimensions), np.float32)
    start = 0
    for index, count in enumerate(counts):
        rows = hidden[start : start + count]
        vector = np.concatenate([_POOLINGS[pooling](rows) for pooling in head.poolings])
        for step in head.steps:
            vector = _apply(step, vector)
        vectors[index] = vector
        start += count
    return vectors


def _apply(step: Projection | Normalize, vector: Floats) -> Floats:
    if isinstance(step, Normalize):
        return vector / max(float(np.square(vector).sum()) ** 0.5, 1e-12)
    out: Floats = np.einsum("oi,i->o", step.weight, vector) + step.bias
    return np.tanh(out) if step.tanh else out
