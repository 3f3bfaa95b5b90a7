import os
import signal

import psutil
import pytest

import headway
from headway.exceptions import InvalidRequest, RaySystemError
from headway.runtime.ray.cluster import history
from headway.runtime.ray.internals import NodeInfo
from headway.runtime.ray.local_node import is_running
from headway.testing import Cluster
from tests.runtime.conftest import eventually


def health_checks(threshold):
    return {
        "health_check_initial_delay_ms": 0,
        "health_check_period_ms": 200,
        "health_check_failure_threshold": threshold,
    }


def cpus():
    return headway.cluster_resources()["CPU"]


def test_a_killed_node_counts_until_the_threshold_and_one_that_leaves_does_not():
    before = set(psutil.Process().children(recursive=True))
    with Cluster() as cluster:
        head = cluster.add_node(_system_config=health_checks(10**6))
        killed, leaving = cluster.add_node(wait=False), cluster.add_node(wait=False)
        cluster.wait_for_nodes()
        headway.init(cluster.address)
        family = set(psutil.Process().children(recursive=True)) - before
        assert cpus() == 3

        cluster.remove_node(killed, allow_graceful=False)
        cluster.remove_node(leaving)
        eventually(lambda: cpus() == 2)
        assert {node["NodeID"] for node in headway.nodes() if not node["Alive"]} == {
            leaving.node_id
        }
        with pytest.raises(TimeoutError, match="counts 1 others"):
            cluster.wait_for_nodes(timeout=0)
        assert (killed.any_processes_alive(), killed.remaining_processes_alive()) == (False, True)
        assert (cluster.any_processes_alive(), cluster.remaining_processes_alive()) == (True, True)

        for node, says in ((killed, "not in this cluster"), (head, "attached to the head")):
            with pytest.raises(InvalidRequest, match=says):
                cluster.remove_node(node)
        os.kill(head._local.started.pids["log_monitor"], signal.SIGKILL)
        eventually(lambda: not cluster.remaining_processes_alive())
    assert not headway.is_initialized()
    assert not cluster.any_processes_alive()
    assert [process for process in family if is_running(process.pid)] == []


def test_a_killed_node_does_not_count_after_the_threshold():
    with Cluster(True, {"_system_config": health_checks(5)}) as cluster:
        node = cluster.add_node(num_cpus=2)
        headway.init(cluster.address)
        assert cpus() == 3
        cluster.remove_node(node, allow_graceful=False)
        cluster.wait_for_nodes()
        eventually(lambda: cpus() == 1)
        status = headway.cluster_status()
        assert (len(status["nodes"]), status["usage"]["CPU"]) == (1, (0, 1))
        sizes = [event for event in status["events"] if event.startswith("Resized")]
        assert sizes == [f"Resized to {count} CPUs" for count in (1, 3, 1)]


def test_a_node_that_cannot_start_says_why():
    cluster = Cluster()
    with pytest.raises(RaySystemError, match=r"did not start.*num_cpu"):
        cluster.add_node(num_cpu=1)
    assert cluster.list_all_nodes() == []


def test_history_tells_of_nodes_and_of_changes_in_size():
    head = NodeInfo("a", "10.0.0.1", "one", True, {"CPU": 2, "GPU": 1}, joined=1, left=None)
    store = NodeInfo("b", "10.0.0.2", "two", False, {"disk": 1}, joined=2, left=3)
    assert history([store, head]) == [
        "Node a at 10.0.0.1 joined",
        "Resized to 2 CPUs, 1 GPUs",
        "Node b at 10.0.0.2 joined",
        "Node b at 10.0.0.2 left",
    ]
