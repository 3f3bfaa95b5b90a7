import asyncio

import pytest

from headway.bench.load import ClosedLoop, Distribution, measure
from headway.exceptions import InvalidRequest


class Service:
    """Its clock moves a second with each answer."""

    def __init__(self):
        self.now, self.numbers, self.ongoing, self.peak = 0, [], 0, 0

    async def call(self, number):
        self.numbers.append(number)
        self.ongoing += 1
        self.peak = max(self.peak, self.ongoing)
        await asyncio.sleep(0)
        self.ongoing -= 1
        self.now += 1

    def measure(self, load):
        return asyncio.run(measure(self.call, load, lambda: self.now))


def test_clients_share_the_requests_after_a_warm_up_that_is_not_counted():
    service = Service()
    summary = service.measure(ClosedLoop(clients=3, requests=10))
    assert service.numbers == [*range(3), *range(10)]
    assert service.peak == 3
    assert (summary.requests, summary.seconds, summary.requests_per_second) == (10, 10, 1)
    assert summary.latency_ms.p50 == 3000


def test_calls_in_flight_when_the_time_is_up_finish_and_count():
    summary = Service().measure(ClosedLoop(clients=3, duration=7))
    assert (summary.requests, summary.seconds) == (9, 9)


def test_a_failure_is_raised_and_cancels_the_other_clients():
    async def scenario():
        never = asyncio.Future()

        async def call(number):
            if number == 1:
                raise KeyError(number)
            await never

        with pytest.raises(KeyError):
            await measure(call, ClosedLoop(clients=2))
        return never.cancelled()

    assert asyncio.run(scenario())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"requests": 9, "duration": 1}, "not both"),
        ({"requests": 3}, "at least --clients"),
        *(({"duration": n}, "above 0") for n in (0, float("nan"), float("inf"))),
    ],
)
def test_a_load_that_cannot_be_run_is_refused(settings, message):
    with pytest.raises(InvalidRequest, match=message):
        ClosedLoop(clients=4, **settings)


def test_percentiles_are_values_that_were_seen():
    assert dict(Distribution.of(list(range(100, 0, -1)))) == {
        **{"mean": 50.5, "std": pytest.approx(28.866, abs=1e-3), "min": 1, "max": 100},
        **{"p50": 50, "p90": 90, "p95": 95, "p99": 99},
    }
    assert dict(Distribution.of([7])) == dict.fromkeys(Distribution.model_fields, 7) | {"std": 0}
