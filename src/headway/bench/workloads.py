"""The four workloads, and running them on one server."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import uvloop

from headway.bench import Workload
from headway.bench.client import BenchClient, RequestShape, Timing
from headway.bench.results import Contention, ContentionRun, Latency, ServerResults, Throughput
from headway.exceptions import HeadwayError

Complete = Callable[[RequestShape], Awaitable[Timing]]
"""Sends one request. Each workload takes one of these, and makes one run."""

CHAT = RequestShape(prompt_tokens=128, output_tokens=128)
LONG_PROMPT = RequestShape(prompt_tokens=1024, output_tokens=1)
URGENT = RequestShape(prompt_tokens=64, output_tokens=32, priority=0)
BULK = RequestShape(prompt_tokens=256, output_tokens=64, priority=10)
JOB_REQUESTS = 48
IDLE_REQUESTS = 5
GAP = 2
"""The pause between urgent requests, as a multiple of the time that one takes when idle."""


def start(client: BenchClient) -> ServerResults:
    """Warms the server up, and returns empty results for `run_once` to fill."""
    results = ServerResults(model=uvloop.run(client.model()))
    uvloop.run(warm_up(client.complete))
    return results


def run_once(client: BenchClient, workload: Workload, results: ServerResults) -> None:
    """Adds one repeat of `workload` to `results`. Raises `HeadwayError` if any request fails."""
    if workload is Workload.URGENT_BESIDE_BULK:
        run = uvloop.run(urgent_beside_bulk(client.complete))
        results.urgent_beside_bulk = results.urgent_beside_bulk or Contention(runs=[])
        results.urgent_beside_bulk.runs.append(run)
    else:
        measure = {
            Workload.ONE_STREAM: one_stream,
            Workload.SIXTEEN_STREAMS: sixteen_streams,
            Workload.PREFILL: prefill,
        }[workload]
        rate = uvloop.run(measure(client.complete))
        results.throughput.setdefault(workload, Throughput(runs=[])).runs.append(rate)


async def warm_up(complete: Complete) -> None:
    """Runs a lone stream and a batch, so that no measured request is the first of its kind."""
    await complete(RequestShape(prompt_tokens=128, output_tokens=16))
    await _send(complete, RequestShape(prompt_tokens=16, output_tokens=8), count=16, at_a_time=16)


async def one_stream(complete: Complete) -> float:
    """Output tokens a second, after the first."""
    timing = await complete(CHAT)
    if timing.last_token == timing.first_token:
        raise HeadwayError("the whole reply came at once; is a proxy buffering the stream?")
    return (CHAT.output_tokens - 1) / (timing.last_token - timing.first_token)


async def sixteen_streams(
    complete: Complete, request: RequestShape = CHAT, count: int = 32
) -> float:
    """Output tokens a second over the whole run, prefills included."""
    return count * request.output_tokens / await _send(complete, request, count=count, at_a_time=16)


async def prefill(complete: Complete) -> float:
    """Prompt tokens a second."""
    timing = await complete(LONG_PROMPT)
    return LONG_PROMPT.prompt_tokens / (timing.last_token - timing.sent)


async def urgent_beside_bulk(complete: Complete) -> ContentionRun:
    """Times a bulk job alone, and then beside urgent requests.

    Those are timed alone just before and just after, so that drift in the machine cancels.
    """
    job_alone_seconds = await _job(complete)
    idle = await _urgent_alone(complete)
    idle_seconds = Latency.median_of(idle).total_seconds
    async with _task_group() as group:
        job = group.create_task(_job(complete))
        beside_job = await _urgent_until(job, complete, idle_seconds)
    return ContentionRun(
        idle=idle + await _urgent_alone(complete),
        beside_job=beside_job,
        job_alone_seconds=job_alone_seconds,
        job_beside_urgent_seconds=job.result(),
    )


async def _urgent_alone(complete: Complete) -> list[Latency]:
    latencies = []
    for _ in range(IDLE_REQUESTS):
        latencies.append(await _time_urgent(complete))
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
        latencies.append(await _time_urgent(complete))
        await asyncio.wait([job], timeout=GAP * idle_seconds)
        if job.done():
            return latencies


async def _job(complete: Complete) -> float:
    return await _send(complete, BULK, count=JOB_REQUESTS, at_a_time=JOB_REQUESTS)


async def _send(complete: Complete, request: RequestShape, *, count: int, at_a_time: int) -> float:
    """Returns the seconds from the first request to the last token."""
    slots = asyncio.Semaphore(at_a_time)

    async def send_one() -> Timing:
        async with slots:
            return await complete(request)

    async with _task_group() as group:
        tasks = [group.create_task(send_one()) for _ in range(count)]
    timings = [task.result() for task in tasks]
    return max(each.last_token for each in timings) - min(each.sent for each in timings)


@asynccontextmanager
async def _task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Raises only the first failure: a server that dies fails all requests in the same way."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def _time_urgent(complete: Complete) -> Latency:
    timing = await complete(URGENT)
    return Latency(
        first_token_seconds=timing.first_token - timing.sent,
        total_seconds=timing.last_token - timing.sent,
    )
