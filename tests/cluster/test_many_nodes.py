"""Work on four real nodes, one of which is killed at the end."""

import asyncio
import os
import random
import signal
import time

import numpy as np
import pytest

import headway
from headway import serve
from headway.deployments.control.system_actors import CONTROLLER, find_actor
from headway.deployments.routing.table_cache import current_table_cache
from headway.device.timeline import tag_of
from headway.runtime.session import current_backend
from headway.server.dashboard.routes import gather_timelines
from headway.testing import Cluster
from tests.runtime.conftest import eventually

QUICK_DETECTION = {
    "health_check_initial_delay_ms": 15_000,
    "health_check_period_ms": 1000,
    "health_check_timeout_ms": 10_000,
    "health_check_failure_threshold": 3,
}


@pytest.fixture(scope="module")
def four_nodes():
    with Cluster(True, {"_system_config": QUICK_DETECTION}) as cluster:
        for _ in range(3):
            cluster.add_node(wait=False, resources={"worker": 1})
        cluster.wait_for_nodes(300)
        yield cluster


@pytest.fixture
def cluster(four_nodes):
    headway.init(address=four_nodes.address)
    return four_nodes


@headway.remote
def total(*values, extra=0):
    return sum(values) + extra


def test_the_task_loads(cluster):
    for burst in (1000, 100, 10, 1):
        for start in range(0, 1000, burst):
            numbers = list(range(start, start + burst))
            assert headway.get([total.remote(n) for n in numbers]) == numbers

    chain, all_earlier = [headway.put(0)], []
    for _ in range(1000):
        chain.append(total.remote(chain[-1], extra=1))
    for _ in range(100):
        all_earlier.append(total.remote(*all_earlier, extra=1))
    for start in range(100):
        assert headway.wait(all_earlier[start:], num_returns=100 - start)[1] == []
    assert headway.get(chain + all_earlier) == [*range(1001), *(2**n for n in range(100))]

    nap, rng = headway.remote(lambda n, seconds: time.sleep(seconds) or n), random.Random(0)
    naps = [nap.remote(n, rng.uniform(0, 0.01)) for n in range(60)]
    assert headway.get(headway.wait(naps, num_returns=60)[0]) == list(range(60))
    assert cluster.remaining_processes_alive()


def test_another_programs_backlog_does_not_shut_this_one_out(cluster, script):
    rival = script(
        """
        headway.init(address=sys.argv[1])
        nap = headway.remote(time.sleep)
        refs = [nap.remote(0.05) for _ in range(50_000)]
        headway.get(refs[:20])
        print("busy")
        headway.get(refs)
        """,
        cluster.address,
    )
    eventually(lambda: rival.stdout.readline() == "busy\n")
    assert headway.get([total.remote(n) for n in range(20)]) == list(range(20))
    assert rival.poll() is None


def test_the_dashboard_gets_the_turns_of_replicas_on_other_nodes(cluster):
    away = {"ray_actor_options": {"resources": {"worker": 0.1}}, "max_replicas_per_node": 1}
    far = serve.deployment(lambda: 1, name="far", device="cpu", num_replicas=2, **away)
    assert serve.run(far.bind()).options(priority="bulk").remote().result() == 1
    # The two nodes share this machine's cores, which are one device.
    (timeline,) = eventually(lambda: asyncio.run(gather_timelines(current_table_cache(), 600)))
    assert timeline.turns[-1][:2] == (tag_of("default", "far"), 1)
    serve.shutdown()


def test_a_restarted_controller_keeps_to_max_replicas_per_node(cluster):
    def replicas():
        return serve.status()["deployments"][0]["replicas"]

    away = {"ray_actor_options": {"resources": {"worker": 0.1}}, "max_replicas_per_node": 1}
    serve.run(serve.deployment(lambda: 1, name="far", num_replicas=2, **away).bind())
    controller = find_actor(CONTROLLER)
    current_backend().kill(controller, no_restart=False)
    eventually(lambda: serve.status()["deaths"])
    for lost in replicas():
        os.kill(lost["pid"], signal.SIGKILL)
        eventually(lambda pid=lost["pid"]: {pid, None}.isdisjoint(r["pid"] for r in replicas()))
        assert len({each["node"] for each in replicas()}) == 2
    serve.shutdown()


def test_a_node_killed_under_load_loses_no_task_and_fails_no_request(cluster, tiny_model):
    options = {"replicas": 2, "max_replicas_per_node": 1}
    model = serve.model(tiny_model, ray_actor_options={"resources": {"worker": 0.1}}, **options)
    llm = serve.run(model).completions
    (deployment,) = serve.status()["deployments"]
    hosts = {replica["node"] for replica in deployment["replicas"]}
    assert len(hosts) == 2

    ask = {"prompt": "Hello", "max_tokens": 300, "ignore_eos": True, "seed": 0}
    array = headway.remote(lambda n: time.sleep(0.02) or np.full(10**5, n))
    first = headway.remote(lambda values: int(values[0]))
    arrays = [array.remote(n) for n in range(200)]
    headway.wait(arrays, num_returns=40)
    replies = [llm.remote(**ask) for _ in range(12)]
    streams = [llm.options(stream=True).remote(**ask) for _ in range(4)]
    texts = [next(stream)["choices"][0]["text"] for stream in streams]
    victim = next(node for node in cluster.worker_nodes if node.node_id in hosts)
    cluster.remove_node(victim, allow_graceful=False)

    assert headway.get([first.remote(each) for each in arrays]) == list(range(200))
    for index, stream in enumerate(streams):
        texts[index] += "".join(chunk["choices"][0]["text"] for chunk in stream)
    assert len({*texts, *(reply.result()["choices"][0]["text"] for reply in replies)}) == 1
