"""The figures of one run under load."""

import math
from statistics import fmean, pstdev
from typing import Self

from pydantic import BaseModel


class Distribution(BaseModel):
    """A percentile is the least value that so many percent of all are at or below."""

    mean: float
    std: float
    min: float
    p50: float
    p90: float
    p95: float
    p99: float
    max: float

    @classmethod
    def of(cls, values: list[float]) -> Self:
        ordered = sorted(values)
        percentiles = {
            f"p{percent}": ordered[math.ceil(len(ordered) * percent / 100) - 1]
            for percent in (50, 90, 95, 99)
        }
        return cls(
            mean=fmean(values), std=pstdev(values), min=ordered[0], max=ordered[-1], **percentiles
        )


class Summary(BaseModel):
    clients: int
    requests: int
    seconds: float
    """From the first request to the last answer."""
    requests_per_second: float
    latency_ms: Distribution

    @classmethod
    def of(cls, latencies: list[float], clients: int, seconds: float) -> Self:
        """The latencies are in seconds."""
        return cls(
            clients=clients,
            requests=len(latencies),
            seconds=seconds,
            requests_per_second=len(latencies) / seconds,
            latency_ms=Distribution.of([each * 1e3 for each in latencies]),
        )
