"""From an encoder's last rows to one vector for each sequence, so that only those are copied."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from headway.backends.encoding import Vectors
from headway.backends.interface import Indices
from headway.checkpoints.encoder.architecture import Dense, Head, Normalize, Pooling


def _sum(rows: Tensor, lengths: Tensor) -> Tensor:
    return torch.segment_reduce(rows, "sum", lengths=lengths)


def _weighted_mean(rows: Tensor, lengths: Tensor) -> Tensor:
    before = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
    weights = (torch.arange(1, len(rows) + 1, device=rows.device) - before)[:, None].float()
    return _sum(rows * weights, lengths) / _sum(weights, lengths)


_POOLINGS: dict[Pooling, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda rows, lengths: rows[lengths.cumsum(0) - lengths],
    "max": lambda rows, lengths: torch.segment_reduce(rows, "max", lengths=lengths),
    "mean": lambda rows, lengths: _sum(rows, lengths) / lengths[:, None],
    "mean_sqrt_len_tokens": lambda rows, lengths: _sum(rows, lengths) / lengths[:, None].sqrt(),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda rows, lengths: rows[lengths.cumsum(0) - 1],
}


class Pooler:
    def __init__(self, head: Head, place: torch.device) -> None:
        self._poolings = [_POOLINGS[pooling] for pooling in head.poolings]
        self._steps = [_load(step, place) for step in head.steps]

    def read_out(self, rows: Tensor, lengths: Indices) -> Vectors:
        """Waits for the device."""
        counts = torch.tensor(lengths, dtype=torch.int64, device=rows.device)
        vectors = torch.cat([pool(rows, counts) for pool in self._poolings], dim=1)
        for step in self._steps:
            vectors = step(vectors)
        return vectors.cpu().numpy()


def _load(step: Dense | Normalize, place: torch.device) -> Callable[[Tensor], Tensor]:
    if isinstance(step, Normalize):
        return functional.normalize
    weight, bias = (torch.tensor(array, device=place) for array in step.linear)
    linear = partial(functional.linear, weight=weight, bias=bias)
    return (lambda vectors: linear(vectors).tanh()) if step.tanh else linear
