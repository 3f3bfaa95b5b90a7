import asyncio
from types import SimpleNamespace

import pytest

import headway
from benchmarks import fan_out
from benchmarks.fan_out_loads import FanOutResult, FanOutTrial, System, drive
from headway import serve
from headway.bench.load import ClosedLoop


def trial(system, address=None):
    return FanOutTrial(
        system=system,
        degree=3,
        startup_delay=0.01,
        compute_delay=0.01,
        payload_size=200_000,
        load=ClosedLoop(clients=2, requests=4),
        address=address,
    )


@pytest.mark.parametrize("system", [System.DRIVER, System.GRAPH])
def test_headway_answers_rightly_with_delays_and_a_payload(system):
    assert fan_out.measure(trial(system)).latency_ms >= 5


def test_a_runtime_that_was_joined_is_left_without_the_app():
    with headway.init(num_cpus=1) as runtime:
        serve.run(serve.deployment(lambda: "mine", name="Other").bind())
        assert fan_out.measure(trial(System.GRAPH, runtime.address)).requests_per_second > 0
        assert [each["name"] for each in serve.status()["deployments"]] == ["Other"]


def test_a_wrong_answer_is_an_error():
    handle = SimpleNamespace(remote=lambda request: asyncio.sleep(0, result=7))
    with pytest.raises(AssertionError, match="should give 600003; got 7"):
        asyncio.run(drive(handle, trial(System.DRIVER), started=0))


def test_the_table_has_medians_and_leads_over_ray_serve():
    def rounds(*latencies):
        return [
            FanOutResult(latency_ms=n, requests_per_second=1e3 / n, start_seconds=n)
            for n in latencies
        ]

    figures = {
        (4, System.GRAPH): rounds(1, 2, 9),
        (4, System.RAY): rounds(20),
        (10, System.GRAPH): rounds(4),
    }
    assert fan_out.table(figures, clients=32).splitlines()[2:] == [
        "| 4 | Headway, graph | 2.00 (**10.0x**) | 500 (**10.0x**) | 2.00 (**10.0x**) |",
        "| 4 | Ray Serve | 20.00 | 50 | 20.00 |",
        "| 10 | Headway, graph | 4.00 | 250 | 4.00 |",
    ]
