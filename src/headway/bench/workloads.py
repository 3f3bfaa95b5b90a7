"""The four workloads. Each function makes one run, and `complete` sends one request."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from headway.bench.client import Request
from headway.bench.replies import Timing
from headway.bench.results import ContentionRun, Latency
from headway.exceptions import HeadwayError

Complete = Callable[[Request], Awaitable[Timing]]

CHAT = Request(prompt_tokens=128, output_tokens=128)
LONG_PROMPT = Request(prompt_tokens=1024, output_tokens=1)
URGENT = Request(prompt_tokens=64, output_tokens=32, priority=0)
BULK = Request(prompt_tokens=256, output_tokens=64, priority=10)
JOB_REQUESTS = 48
IDLE_REQUESTS = 5
GAP = 2
"""The pause between urgent requests, as a multiple of the time that one takes when idle."""


async def warm_up(complete: Complete) -> None:
    """Touches the weights and the paths for a lone stream and a batch, for the first time."""
    await complete(Request(prompt_tokens=128, output_tokens=16))
    await _send(complete, Request(prompt_tokens=16, output_tokens=8), count=16, at_a_time=16)


async def one_stream(complete: Complete) -> float:
    """Output tokens a second, after the first."""
    timing = await complete(CHAT)
    if timing.last_token == timing.first_token:
        raise HeadwayError("the whole reply came at once; is a proxy buffering the stream?")
    return (CHAT.output_tokens - 1) / (timing.last_token - timing.first_token)


async def sixteen_streams(complete: Complete) -> float:
    """Output tokens a second over the whole run, prefills included."""
    count = 32
    return count * CHAT.output_tokens / await _send(complete, CHAT, count=count, at_a_time=16)


async def prefill(complete: Complete) -> float:
    """Prompt tokens a second."""
    timing = await complete(LONG_PROMPT)
    return LONG_PROMPT.prompt_tokens / (timing.last_token - timing.sent)


async def urgent_beside_bulk(complete: Complete) -> ContentionRun:
    """Times urgent requests alone, then a bulk job alone, then the two together."""
    idle = await _urgent_alone(complete)
    idle_seconds = Latency.median_of(idle).total_seconds
    job_alone_seconds = await _job(complete)
    with _first_failure():
        async with asyncio.TaskGroup() as group:
            job = group.create_task(_job(complete))
            beside_job = await _urgent_until(job, complete, idle_seconds)
    return ContentionRun(
        idle=idle,
        beside_job=beside_job,
        job_alone_seconds=job_alone_seconds,
        job_beside_urgent_seconds=job.result(),
    )


async def _urgent_alone(complete: Complete) -> list[Latency]:
    latencies = []
    for _ in range(IDLE_REQUESTS):
        latencies.append(_latency(await complete(URGENT)))
        # Spaced as they will be beside the job, so that the job is the only difference.
        await asyncio.sleep(GAP * latencies[-1].total_seconds)
    return latencies


async def _urgent_until(
    job: asyncio.Task[float], complete: Complete, idle_seconds: float
) -> list[Latency]:
    # The job needs time to arrive. Its replies are twice as long as an urgent one, so it outlasts
    # this wait even on a server that runs all of it in one batch.
    await asyncio.sleep(idle_seconds)
    latencies = []
    while True:
        latencies.append(_latency(await complete(URGENT)))
        await asyncio.wait([job], timeout=GAP * idle_seconds)
        if job.done():
            return latencies


async def _job(complete: Complete) -> float:
    return await _send(complete, BULK, count=JOB_REQUESTS, at_a_time=JOB_REQUESTS)


async def _send(complete: Complete, request: Request, *, count: int, at_a_time: int) -> float:
    """Returns the seconds from the first request to the last token."""
    slots = asyncio.Semaphore(at_a_time)

    async def send_one() -> Timing:
        async with slots:
            return await complete(request)

    with _first_failure():
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(send_one()) for _ in range(count)]
    timings = [task.result() for task in tasks]
    return max(each.last_token for each in timings) - min(each.sent for each in timings)


@contextmanager
def _first_failure() -> Iterator[None]:
    """A server that dies fails every request in flight, and one line says it all."""
    try:
        yield
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


def _latency(timing: Timing) -> Latency:
    return Latency(
        first_token_seconds=timing.first_token - timing.sent,
        total_seconds=timing.last_token - timing.sent,
    )
