import json

import numpy as np
import pytest
import ray

import headway
from headway import serve
from headway.exceptions import InvalidRequest
from headway.runtime.ray.cluster import publish_held
from headway.scheduling.tasks.autoscaler_demand import Bundles
from headway.scheduling.tasks.resources import ResourceDemand
from tests.runtime.conftest import eventually
from tests.server.process import run_headway, serving_all


@pytest.fixture(params=["embedded", "ray"])
def joined(request):
    if request.param == "ray":
        headway.init(request.getfixturevalue("cluster").address)
    else:
        headway.init(num_cpus=2, _system_config={"health_check_failure_threshold": 7})
    eventually(lambda: usage("CPU") == (0, 2))


def usage(resource):
    return headway.cluster_status()["usage"][resource]


def test_an_idle_node_is_described(joined):
    status, (node,) = headway.cluster_status(), headway.nodes()
    assert (node["Alive"], node["Resources"]["CPU"]) == (True, 2)
    assert [(each["id"], each["is_head"]) for each in status["nodes"]] == [(node["NodeID"], True)]
    assert status["usage"]["node:127.0.0.1"] == (0, 1)
    assert status["usage"]["memory"] == (0, node["Resources"]["memory"])
    assert status["events"][-1] == "Resized to 2 CPUs"


def test_work_shows_as_used_or_pending(joined, gate):
    @headway.remote(num_cpus=1)
    class Resident:
        pass

    resident = Resident.remote()
    eventually(lambda: usage("CPU") == (1, 2))
    refs = [headway.remote(gate.wait).remote() for _ in range(6)]
    eventually(lambda: usage("CPU") == (2, 2))
    waiting = [{"resources": {"CPU": 1}, "count": 5}]
    eventually(lambda: headway.cluster_status()["pending_demand"] == waiting)
    gate.open()
    headway.get(refs)
    headway.kill(resident)
    eventually(lambda: usage("CPU") == (0, 2) and not headway.cluster_status()["pending_demand"])


def test_a_stored_value_counts_in_the_object_store(joined):
    ref = headway.put(np.ones(10**7, np.uint8))
    eventually(lambda: usage("object_store_memory")[0] >= headway.get(ref).nbytes)


def test_a_request_reads_back_until_the_next_replaces_it(joined):
    headway.request_resources(num_cpus=42)
    assert headway.cluster_status()["resource_requests"] == [{"CPU": 1}] * 42
    headway.request_resources(1, [{"GPU": 2, "disk": 0.5}])
    assert headway.cluster_status()["resource_requests"] == [{"CPU": 1}, {"GPU": 2, "disk": 0.5}]
    headway.request_resources()
    assert headway.cluster_status()["resource_requests"] == []


def test_a_task_reads_the_system_config(joined):
    config = headway.get(headway.remote(headway.system_config).remote())
    assert config["health_check_failure_threshold"] == 7


@pytest.mark.parametrize(
    "wrong",
    [{"num_cpus": -1}, {"num_cpus": 1.5}, {"bundles": {"CPU": 1}}, {"bundles": [{"CPU": 0}]}],
    ids=str,
)
def test_a_wrong_request_is_refused(wrong):
    with pytest.raises(InvalidRequest, match=f"{next(iter(wrong))} must be"):
        headway.request_resources(**wrong)


def test_a_server_on_a_cluster_shows_it_and_takes_only_its_own_apps_away(cluster, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from headway import serve\napp = serve.deployment(lambda n: 2 * n, name='double').bind()"
    )
    headway.init(cluster.address)
    headway.request_resources(num_cpus=42)
    serve.run(serve.deployment(lambda: 1, name="one").bind(), name="other", route_prefix=None)
    with serving_all("mine:app", "--address", cluster.address, cwd=tmp_path) as server:
        assert server.http.post("/", json=4).json() == 8
        report = json.loads(run_headway("status", "--url", server.url, "--json").stdout)
        assert [node["id"] for node in report["cluster"]["nodes"]] == [cluster.head_node.node_id]
        printed = run_headway("status", "--url", server.url).stdout
        for line in ("In all: 0/2 CPU", "Requested: 42 x {CPU: 1}", "Resized to 2 CPUs"):
            assert line in printed
        server.process.terminate()
        assert server.process.wait() == 0
    assert [app["name"] for app in serve.status()["apps"]] == ["other"]
    serve.shutdown()
    headway.request_resources()


def test_without_an_autoscaler_held_tasks_start_no_actor(cluster):
    headway.init(cluster.address)
    publish_held("submitter", Bundles({ResourceDemand.named({"CPU": 1}): 300}))
    assert {"name": "demand", "namespace": "headway"} not in ray.util.list_named_actors(True)
