"""The workloads against scripted timings, so that every figure has one right answer."""

import asyncio
from collections import Counter

import pytest

from headway.bench import workloads
from headway.bench.client import RequestShape, Timing
from headway.bench.results import Contention, ContentionRun, Latency, Throughput
from headway.exceptions import HeadwayError

# Scripted times are this small because the pauses between urgent requests are really slept.
TICK = 1e-6


def answering(expected, timing):
    async def complete(request):
        assert request == expected
        return timing

    return complete


def test_one_stream_counts_the_tokens_after_the_first():
    complete = answering(RequestShape(128, 128), Timing(sent=0, first_token=5, last_token=7))
    assert asyncio.run(workloads.one_stream(complete)) == 127 / 2


def test_one_stream_refuses_a_reply_that_was_not_streamed():
    complete = answering(RequestShape(128, 128), Timing(sent=0, first_token=7, last_token=7))
    with pytest.raises(HeadwayError, match="came at once"):
        asyncio.run(workloads.one_stream(complete))


def test_prefill_counts_the_prompt():
    complete = answering(RequestShape(1024, 1), Timing(sent=1, first_token=5, last_token=5))
    assert asyncio.run(workloads.prefill(complete)) == 1024 / 4


def test_sixteen_streams_sends_32_requests_16_at_a_time():
    started = ended = most_in_flight = 0

    async def complete(request):
        nonlocal started, ended, most_in_flight
        assert request == RequestShape(128, 128)
        sent = started
        started += 1
        most_in_flight = max(most_in_flight, started - ended)
        await asyncio.sleep(0)
        ended += 1
        return Timing(sent, sent + 1, sent + 9)

    assert asyncio.run(workloads.sixteen_streams(complete)) == 32 * 128 / (31 + 9)
    assert (started, most_in_flight) == (32, 16)


class ScriptedServer:
    """Its second job goes on until three urgent requests have been served beside it."""

    def __init__(self):
        self.requests = Counter()
        self.beside_job = 0
        self.job_may_end = asyncio.Event()

    async def complete(self, request):
        self.requests[request] += 1
        in_second_job = self.requests[RequestShape(256, 64, priority=10)] > 48
        if request.priority == 10:
            if not in_second_job:
                return Timing(0, TICK, 100 * TICK)
            await self.job_may_end.wait()
            return Timing(0, TICK, 140 * TICK)
        if not in_second_job or self.job_may_end.is_set():
            return Timing(0, TICK, 4 * TICK)
        self.beside_job += 1
        if self.beside_job == 3:
            self.job_may_end.set()
            for _ in range(10):  # turns of the loop, for the job's end to be seen
                await asyncio.sleep(0)
        return Timing(0, 3 * TICK, 6 * TICK)


def test_urgent_requests_come_for_as_long_as_the_job_runs():
    server = ScriptedServer()
    run = asyncio.run(workloads.urgent_beside_bulk(server.complete))
    assert server.requests == {
        RequestShape(64, 32, priority=0): 5 + 3 + 5,
        RequestShape(256, 64, priority=10): 96,
    }
    assert (len(run.idle), len(run.beside_job)) == (10, 3)
    assert run.slowdown == pytest.approx(6 / 4)
    assert run.first_token_slowdown == pytest.approx(3)
    assert run.bulk_kept == pytest.approx((100 + 3 * 4) / 140)


@pytest.mark.parametrize("failing_priority", [0, 10])
def test_a_failure_beside_the_job_ends_the_workload_with_that_error(failing_priority):
    server = ScriptedServer()

    async def complete(request):
        if server.requests.total() >= 5 + 48 and request.priority == failing_priority:
            raise HeadwayError("gone")
        return await server.complete(request)

    with pytest.raises(HeadwayError, match="gone"):
        asyncio.run(workloads.urgent_beside_bulk(complete))


def contention_run(idle, beside_job):
    def latencies(totals):
        return [Latency(first_token_seconds=0.5, total_seconds=total) for total in totals]

    return ContentionRun(
        idle=latencies(idle),
        beside_job=latencies(beside_job),
        job_alone_seconds=10,
        job_beside_urgent_seconds=20,
    )


def test_figures_are_medians_so_that_one_stall_changes_nothing():
    assert Throughput(runs=[100, 1, 102]).tokens_per_second == 100
    runs = [
        contention_run(idle=[1, 1, 50], beside_job=[2, 90, 2]),
        contention_run(idle=[2], beside_job=[3]),
        contention_run(idle=[1], beside_job=[70]),
    ]
    assert Contention(runs=runs).slowdown == 2


def test_a_percentile_pools_the_runs_each_against_its_own_idle_time():
    runs = [
        contention_run(idle=[1] * 19 + [1.5] * 2, beside_job=[1] * 18),
        contention_run(idle=[2], beside_job=[2, 6, 8]),
    ]
    assert Contention(runs=runs).tail_slowdown == pytest.approx(3)
    assert Contention(runs=runs).idle_tail == pytest.approx(1.475)
