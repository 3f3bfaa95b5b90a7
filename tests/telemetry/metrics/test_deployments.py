"""The metrics and `Server-Timing` of users' deployments."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi import FastAPI

from headway import exceptions, serve
from headway.deployments.control.system_actors import CONTROLLER, find_actor
from headway.runtime.session import current_backend
from headway.telemetry.stats import MAX_TENANTS
from tests.deployments.conftest import replicas
from tests.runtime.conftest import embedded_only, eventually
from tests.telemetry.metrics.scraping import Scrape, timing

pytestmark = pytest.mark.usefixtures("runtime")

HELD = 0.05
"""Seconds for which a test keeps work waiting. Only lower bounds are checked."""


@serve.deployment(max_ongoing_requests=1, max_queued_requests=2)
def worker(job=None):
    if job == "fail":
        raise KeyError(job)
    if job == "modules":
        return list(sys.modules)
    return job and job.wait()


def front(back):
    api = FastAPI()

    @serve.deployment
    @serve.ingress(api)
    class Front:
        def __init__(self, back):
            self.back = back

        @api.get("/{path:path}")
        async def anything(self):
            return await self.back.remote()

    return Front.bind(back)


def test_calls_are_counted_and_timed_wherever_they_wait(port, http, gate):
    serve.run(front(worker.bind()), port=port)
    handle = serve.get_deployment_handle("worker", "default").options(tenant="acme")
    series = {"deployment": "worker", "tenant": "acme", "priority": "normal"}
    running = handle.remote(gate)
    gate.waiters()
    failing, leaving, shed = handle.remote("fail"), handle.remote(), handle.remote()
    with pytest.raises(exceptions.Overloaded):
        shed.result()
    eventually(lambda: Scrape(http)("requests_queued", **series) == 2)  # in this process's router
    leaving.cancel()
    with pytest.raises(exceptions.DeadlineExceeded):
        handle.options(timeout=0.01).remote().result()

    with ThreadPoolExecutor() as threads:
        nested = threads.submit(http.get, "/anything")
        eventually(lambda: Scrape(http)("requests_queued", tenant="default"))  # in the replica
        assert Scrape(http)("requests_running") == 2
        time.sleep(HELD)
        gate.open()
    assert timing(nested.result())["queue"] >= HELD
    running.result()
    with pytest.raises(KeyError):
        failing.result()

    eventually(lambda: Scrape(http)("requests_total") == 7 and not Scrape(http)("requests_queued"))
    scrape = Scrape(http)
    outcomes = {s.labels["outcome"]: s.value for s in scrape.series("requests_total", **series)}
    assert outcomes == {"invalid": 0} | dict.fromkeys(
        ["completed", "failed", "cancelled", "expired", "shed"], 1
    )
    assert scrape("queue_wait_seconds_sum", **series) >= HELD
    assert scrape("queue_wait_seconds_bucket", le="+Inf", **series) == 5
    assert scrape("request_duration_seconds_sum", deployment="Front") >= HELD
    assert (scrape("replicas", state="ready"), scrape("controller_up")) == (2, 1)
    assert scrape.series("replicas", state="unresponsive")
    assert "prometheus_client" not in handle.remote("modules").result()


def test_totals_outlast_deaths_and_updates_but_not_deletion(port, http):
    def completed():
        return Scrape(http)("requests_total", outcome="completed", priority="bulk")

    handle = serve.run(worker.bind(), port=port).options(priority=3)
    handle.remote().result()
    assert completed() == 1
    os.kill(pid := replicas("worker")[0], signal.SIGKILL)
    eventually(lambda: replicas("worker") not in ([], [pid]))
    handle.remote().result()
    assert (completed(), Scrape(http)("replica_deaths_total")) == (2, 1)

    handle.remote().result()  # no scrape sees this before its replica is retired
    pid = replicas("worker")
    serve.run(worker.options(ray_actor_options={"num_cpus": 0.1}).bind())
    assert replicas("worker") != pid
    assert completed() == 3
    serve.delete("default")
    eventually(lambda: not Scrape(http).series("requests_total"))


@embedded_only
def test_a_stuck_replica_or_a_dead_controller_leaves_the_last_figures(port, http):
    handle = serve.run(worker.bind(), port=port)
    handle.remote().result()
    assert Scrape(http)("requests_total") == 1
    handle.remote().result()
    os.kill(pid := replicas("worker")[0], signal.SIGSTOP)
    for scrape in Scrape(http), Scrape(http):
        assert (scrape("replicas_unresponsive"), scrape("requests_total")) == (1, 1)
    os.kill(pid, signal.SIGCONT)
    eventually(lambda: not Scrape(http)("replicas_unresponsive"))
    assert Scrape(http)("requests_total") == 2
    current_backend().kill(find_actor(CONTROLLER), no_restart=True)
    eventually(lambda: not Scrape(http)("controller_up"))
    assert Scrape(http)("requests_total") == 2


@embedded_only
def test_tenants_of_any_number_and_spelling_make_few_labels(port, http):
    handle = serve.run(worker.options(num_replicas=2).bind(), port=port)
    odd = ['a "b"\n\\c}', "x" * 1000, "x" * 2000, "\ud800", "潮"]
    for tenants in odd, map(str, range(3 * MAX_TENANTS)):
        for tenant in tenants:
            handle.options(tenant=tenant).remote().result()
        scrape = Scrape(http)
    series = scrape.series("requests_total", outcome="completed")
    counts = {sample.labels["tenant"]: sample.value for sample in series}
    assert len(series) == len(counts) <= MAX_TENANTS + 1
    assert [counts[name] for name in (odd[0], "x" * 64, "?", "潮")] == [1, 2, 1, 1]
    assert sum(counts.values()) == len(odd) + 3 * MAX_TENANTS


@embedded_only
def test_the_header_tells_a_device_wait_from_a_batchs_queue(port, http, gate):
    @serve.deployment(device="cpu")
    def hog():
        gate.wait()

    @serve.deployment(device="cpu")
    def node(body):
        return body

    @serve.deployment
    class Pooled:
        @serve.batch(max_batch_size=2, batch_wait_timeout_s=HELD)
        async def __call__(self, items):
            return items

    serve.run(Pooled.bind(), name="pooled", route_prefix="/pooled", port=port)
    pooled = timing(http.post("/pooled", json=1))
    assert pooled["queue"] >= 0.9 * HELD
    assert pooled["device"] == 0

    serve.run(node.bind(serve.InputNode()), name="graph", route_prefix="/graph")
    device = timing(http.post("/graph", json=1))["device"]
    hogging = serve.run(hog.bind(), name="hog").remote()
    gate.waiters()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(http.post, "/graph", json=1)
        eventually(lambda: Scrape(http)("requests_running", deployment="node"))
        time.sleep(4 * HELD)
        gate.open()
    hogging.result()
    assert timing(waiting.result())["device"] > 0
    device += timing(waiting.result())["device"]
    assert Scrape(http)("device_wait_seconds_total", app="graph") == pytest.approx(device, abs=1e-4)
