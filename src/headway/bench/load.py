"""A closed loop: each client makes its next call as soon as its last is answered."""

import asyncio
import itertools
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from headway.bench.summary import Summary
from headway.exceptions import InvalidRequest

Call = Callable[[int], Awaitable[object]]
"""Makes one request, given its number."""

DEFAULT_SECONDS = 5.0


@dataclass(frozen=True)
class Load:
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


async def measure(
    call: Call, load: Load, clock: Callable[[], float] = time.perf_counter
) -> Summary:
    """Warms up with one call a client. The first failure cancels the other calls, and is raised."""
    await _run(call, Load(load.clients, requests=load.clients), clock)
    return await _run(call, load, clock)


async def _run(call: Call, load: Load, clock: Callable[[], float]) -> Summary:
    numbers = iter(range(load.requests)) if load.requests else itertools.count()
    latencies: list[float] = []
    started = clock()
    deadline = math.inf if load.requests else started + (load.duration or DEFAULT_SECONDS)

    async def client() -> None:
        for number in numbers:
            sent = clock()
            await call(number)
            answered = clock()
            latencies.append(answered - sent)
            if answered >= deadline:
                return

    clients = [asyncio.create_task(client()) for _ in range(load.clients)]
    try:
        await asyncio.gather(*clients)
    finally:
        for each in clients:
            each.cancel()
    return Summary.of(latencies, load.clients, clock() - started)
