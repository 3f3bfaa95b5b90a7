"""Predicts how long a step takes, from this machine's own timings."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import accumulate, pairwise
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
    sequences: int = 0
    """Each reads and writes its recurrent state once, however many rows it has."""

    @staticmethod
    def of_decodes(count: int, context: int) -> "StepShape":
        """One row each for `count` sequences, which have `context` tokens in all."""
        return StepShape(count, count, context, context, count)

    def plus(self, start: int, rows: int, samples: int) -> "StepShape":
        """With one more sequence, which computes `rows` from position `start`."""
        return StepShape(
            self.rows + rows,
            self.samples + samples,
            self.context + start + rows,
            self.pairs + rows * start + rows * (rows + 1) // 2,
            self.sequences + 1,
        )

    def plus_drafts(self, start: int, drafts: int) -> "StepShape":
        """With more sampled rows, from position `start`, of a sequence that is counted already."""
        rows, samples, _, pairs, _ = self.plus(start, drafts, drafts)
        return StepShape(rows, samples, self.context + drafts, pairs, self.sequences)


ONE_TOKEN = StepShape().plus(0, 1, 1)

KNOTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
"""The cost of a row changes at these counts. In a dense model it rises, since the first few hide
behind the weights' memory time. With experts it falls, as more rows share each one that is read."""

WORTH_DOUBLING = 1.8
"""A step is too short to be efficient if twice its rows take less than this many times as long."""

STALL = 1.5
"""A timing counts as at most this many times the prediction. More is a stall, not a cost."""

NOISE = 0.05  # of one timing, as a share of it
COMMON_DRIFT = 0.02  # from step to step, in the whole machine's speed
OWN_DRIFT = 0.0005  # from step to step, in one coefficient, as a share of its scale


class CostModel:
    """A linear fit with a Kalman filter, so that it follows a machine whose speed wanders.

    Its terms are a constant, the rows between each pair of knots, and the other fields of the
    shape. No coefficient is negative, so more work never predicts less time. Most drift is put
    down to the whole machine, which keeps the ratios that the guard reads steady.
    """

    def __init__(self, timings: Iterable[tuple[StepShape, float]]) -> None:
        """`timings` are shapes with their seconds, free of stalls, the lightest first."""
        timings = list(timings)
        base = timings[0][1]
        # With experts, a second row may cost nearly as much as the first.
        row = max([0.1 * base, *((seconds - base) / shape.rows for shape, seconds in timings)])
        # What each coefficient might be, within a few times, on any device.
        rows = [max(0.1 * base, 2 * row / knot**0.5) for knot in KNOTS]
        scales = np.array([0.1 * base, *rows, 0.03 * base, 2e-4 * base, 1e-4 * base, row / 2])
        self._weights = np.array([base, *scales[1:] / 4])
        # Rows of neighbouring ranges cost about the same until a timing says otherwise.
        ranges, correlation = np.arange(len(KNOTS)), np.eye(len(scales))
        correlation[1 : len(KNOTS) + 1, 1 : len(KNOTS) + 1] = 0.8 ** abs(ranges[:, None] - ranges)
        self._covariance = correlation * np.outer(scales, scales)
        self._own_drift = np.diag((OWN_DRIFT * scales) ** 2)
        for shape, seconds in timings:
            self._update(_terms(shape), seconds, NOISE * seconds)
        # Past the longest timing, rows cost what its last did.
        last = max(1, bisect_left(KNOTS, max(shape.rows for shape, _ in timings)))
        self._weights[last : len(KNOTS) + 1] = self._weights[last]
        self._tabulate()

    def predict(self, shape: StepShape) -> float:
        """In seconds."""
        knot = max(0, bisect_right(KNOTS, shape.rows) - 1)
        return (
            self._at_knot[knot]
            + self._per_row[knot] * (shape.rows - KNOTS[knot])
            + self._per_sample * shape.samples
            + self._per_context * shape.context
            + self._per_pair * shape.pairs
            + self._per_sequence * (shape.sequences - 1)
        )

    def efficient_seconds(self, at_least: float) -> float:
        """A time for a step of prompts that would gain little from more rows.

        That is several times what it takes to read every weight, which with many experts is far
        more than a one-token step reads.
        """
        seconds = at_least
        for short, long in pairwise(map(self.predict, _DOUBLING_PROMPTS)):
            if long > seconds and long >= WORTH_DOUBLING * short:
                break
            seconds = max(seconds, long)
        return seconds

    def observe(self, shape: StepShape, seconds: float) -> None:
        predicted = self.predict(shape)
        self._covariance += self._weights[:, None] * (self._weights * COMMON_DRIFT**2)
        self._covariance += self._own_drift
        self._update(_terms(shape), min(seconds, STALL * predicted), NOISE * predicted)
        self._tabulate()

    def _update(self, terms: NDArray[np.float64], seconds: float, noise: float) -> None:
        spread = self._covariance @ terms
        gain = spread / (terms @ spread + noise**2)
        floor = self._weights[0] / 2  # keeps every prediction above zero
        weights = self._weights + gain * (seconds - terms @ self._weights)
        self._covariance -= gain[:, None] * spread
        # What a negative coefficient gains is taken from those that timings confuse it with.
        # Otherwise noise would push up every prediction of which a part costs nothing.
        for index in np.flatnonzero(weights < 0):
            confused = self._covariance[index]
            weights -= confused * (min(weights[index], 0) / confused[index])
        self._weights = np.maximum(weights, 0)
        self._weights[0] = max(self._weights[0], floor)

    def _tabulate(self) -> None:
        """As plain floats, because a step is planned with many predictions."""
        weights: list[float] = self._weights.tolist()
        base, *self._per_row = weights[: 1 + len(KNOTS)]
        self._per_sample, self._per_context, self._per_pair, self._per_sequence = weights[-4:]
        spans = (cost * width for cost, width in zip(self._per_row, _WIDTHS[:-1], strict=False))
        self._at_knot = list(accumulate(spans, initial=base))


_DOUBLING_PROMPTS = [StepShape().plus(0, rows, 1) for rows in (*KNOTS, 2 * KNOTS[-1])]
_WIDTHS = [*np.diff(KNOTS).tolist(), float("inf")]


def _terms(shape: StepShape) -> NDArray[np.float64]:
    rows = [
        min(max(shape.rows - knot, 0), width) for knot, width in zip(KNOTS, _WIDTHS, strict=True)
    ]
    return np.array([1.0, *rows, shape.samples, shape.context, shape.pairs, shape.sequences - 1])
