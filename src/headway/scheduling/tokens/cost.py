"""Predicts how long a step takes, from this machine's own timings."""

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class StepShape(NamedTuple):
    """What a step's time depends on."""

    rows: int = 0
    samples: int = 0
    """Rows that go through the output head."""
    context: int = 0
    """Cached positions that are read, summed over sequences."""
    pairs: int = 0
    """Query-key pairs, summed over rows."""

    def plus(self, start: int, rows: int, samples: int) -> "StepShape":
        """With one more sequence, which computes `rows` from position `start`."""
        return StepShape(
            self.rows + rows,
            self.samples + samples,
            self.context + start + rows,
            self.pairs + rows * start + rows * (rows + 1) // 2,
        )

    def plus_drafts(self, start: int, drafts: int) -> "StepShape":
        """With more sampled rows, from position `start`, of a sequence that is counted already."""
        return self.plus(start, drafts, drafts)._replace(context=self.context + drafts)


ONE_TOKEN = StepShape().plus(0, 1, 1)

KNOTS = (1, 2, 4, 8, 16, 64, 256)
"""The cost of a row changes at these counts: the first few hide behind the weights' memory time."""

STALL = 1.5
"""A timing counts as at most this many times the prediction. More is a stall, not a cost."""

NOISE = 0.05  # of one timing, as a share of it
COMMON_DRIFT = 0.02  # from step to step, in the whole machine's speed
OWN_DRIFT = 0.0005  # from step to step, in one coefficient, as a share of its scale


class CostModel:
    """A linear fit with a Kalman filter, so that it follows a machine whose speed wanders.

    Its terms are a constant, the rows between each pair of knots, the samples, the context and the
    pairs. No coefficient is negative, so more work never predicts less time. Most drift is put
    down to the whole machine, which keeps the ratios that the guard reads steady.
    """

    def __init__(self, timings: Iterable[tuple[StepShape, float]]) -> None:
        """`timings` are shapes with their seconds, free of stalls, the lightest first."""
        timings = list(timings)
        base = timings[0][1]
        # What each coefficient might be, within a few times, on any device.
        scales = base * np.array([0.1, *[0.1] * len(KNOTS), 0.03, 2e-4, 1e-4])
        self._weights = np.array([base, *scales[1:] / 4])
        self._covariance = np.diag(scales**2)
        # Rows of neighbouring ranges cost about the same until a timing says otherwise.
        self._covariance[1 : len(KNOTS) + 1, 1 : len(KNOTS) + 1] += scales[1] ** 2
        self._own_drift = np.diag((OWN_DRIFT * scales) ** 2)
        for shape, seconds in timings:
            self._update(_terms(shape), seconds, NOISE * seconds)

    def predict(self, shape: StepShape) -> float:
        """In seconds."""
        knot = max(0, bisect_right(KNOTS, shape.rows) - 1)
        return (
            self._at_knot[knot]
            + self._per_row[knot] * (shape.rows - KNOTS[knot])
            + self._per_sample * shape.samples
            + self._per_context * shape.context
            + self._per_pair * shape.pairs
        )

    def observe(self, shape: StepShape, seconds: float) -> None:
        predicted = self.predict(shape)
        self._covariance += self._weights[:, None] * (self._weights * COMMON_DRIFT**2)
        self._covariance += self._own_drift
        self._update(_terms(shape), min(seconds, STALL * predicted), NOISE * predicted)

    def _update(self, terms: NDArray[np.float64], seconds: float, noise: float) -> None:
        spread = self._covariance @ terms
        gain = spread / (terms @ spread + noise**2)
        floor = self._weights[0] / 2  # keeps every prediction above zero
        self._weights = np.maximum(self._weights + gain * (seconds - terms @ self._weights), 0)
        self._weights[0] = max(self._weights[0], floor)
        self._covariance -= gain[:, None] * spread

        # As plain floats, because a step is planned with many predictions.
        weights: list[float] = self._weights.tolist()
        base, *self._per_row, self._per_sample, self._per_context, self._per_pair = weights
        spans = (cost * width for cost, width in zip(self._per_row, _WIDTHS[:-1], strict=False))
        self._at_knot = list(accumulate(spans, initial=base))


_WIDTHS = [*np.diff(KNOTS).tolist(), float("inf")]


def _terms(shape: StepShape) -> NDArray[np.float64]:
    rows = [
        min(max(shape.rows - knot, 0), width) for knot, width in zip(KNOTS, _WIDTHS, strict=True)
    ]
    return np.array([1.0, *rows, shape.samples, shape.context, shape.pairs])
