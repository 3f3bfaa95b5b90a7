"""Measures an app under a closed loop: each client calls again as soon as it is answered."""

import asyncio
import itertools
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any, Self

import uvloop
from pydantic import BaseModel
from rich.table import Column, Table
from rich.text import Text

from headway.exceptions import HeadwayError, InvalidRequest

Call = Callable[[int], Awaitable[object]]
"""Makes one request, given its number."""

DEFAULT_SECONDS = 5.0


@dataclass(frozen=True)
class ClosedLoop:
    """Ends after `requests` in all or after `duration` seconds, or else after `DEFAULT_SECONDS`."""

    clients: int
    requests: int | None = None
    duration: float | None = None

    def __post_init__(self) -> None:
        if self.requests is not None and self.duration is not None:
            raise InvalidRequest("give --duration or --requests, not both")
        if self.duration is not None and not 0 < self.duration < math.inf:
            raise InvalidRequest(f"--duration must be seconds above 0; got {self.duration:g}")
        if self.requests is not None and self.requests < self.clients:
            raise InvalidRequest(
                f"--requests must be at least --clients, {self.clients}; got {self.requests}"
            )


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


class LoadSummary(BaseModel):
    clients: int
    requests: int
    seconds: float
    """From the first request to the last answer."""
    requests_per_second: float
    latency_ms: Distribution


async def measure(
    call: Call, load: ClosedLoop, clock: Callable[[], float] = time.perf_counter
) -> LoadSummary:
    """Warms up with one call a client. The first failure cancels the other calls, and is raised."""
    await _run(call, ClosedLoop(load.clients, requests=load.clients), clock)
    return await _run(call, load, clock)


async def _run(call: Call, load: ClosedLoop, clock: Callable[[], float]) -> LoadSummary:
    numbers = iter(range(load.requests)) if load.requests else itertools.count()
    latencies_ms: list[float] = []
    started = clock()
    deadline = math.inf if load.requests else started + (load.duration or DEFAULT_SECONDS)

    async def client() -> None:
        for number in numbers:
            sent = clock()
            await call(number)
            answered = clock()
            latencies_ms.append((answered - sent) * 1e3)
            if answered >= deadline:
                return

    clients = [asyncio.create_task(client()) for _ in range(load.clients)]
    try:
        await asyncio.gather(*clients)
    finally:
        for each in clients:
            each.cancel()
    seconds = clock() - started
    return LoadSummary(
        clients=load.clients,
        requests=len(latencies_ms),
        seconds=seconds,
        requests_per_second=len(latencies_ms) / seconds,
        latency_ms=Distribution.of(latencies_ms),
    )


def measure_app(handle: Any, argument: object, load: ClosedLoop) -> LoadSummary:
    """Raises `HeadwayError`, with the cause, if any call fails."""
    try:
        return uvloop.run(measure(lambda _: handle.remote(argument), load))
    except HeadwayError as error:
        raise HeadwayError(f"a call failed, so there are no figures: {error}") from error


def summary_table(target: str, summary: LoadSummary) -> Table:
    table = Table("measure", Column("value", justify="right"), title=Text(target))
    table.add_row("clients", f"{summary.clients:,}")
    table.add_row("requests", f"{summary.requests:,}")
    table.add_row("seconds", f"{summary.seconds:,.2f}")
    table.add_row("requests/s", f"{summary.requests_per_second:,.1f}", end_section=True)
    for name, milliseconds in summary.latency_ms:
        table.add_row(f"latency, {name}", f"{milliseconds:,.3f} ms")
    return table
