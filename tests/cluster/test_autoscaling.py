"""Ray's real autoscaler, whose fake provider starts nodes on this machine."""

import json

import pytest
import ray
from ray.autoscaler._private.fake_multi_node import node_provider as fake

import headway
from headway import serve
from headway.runtime.ray.demand import publish_held
from headway.testing import Cluster
from tests.cluster.conftest import free_port
from tests.runtime.conftest import eventually

MOST_WORKERS = 2


@pytest.fixture(scope="module")
def elastic(tmp_path_factory):
    """A head with one CPU, and workers with one each."""
    port, config = free_port(), tmp_path_factory.mktemp("autoscaler") / "config.json"
    worker = {"CPU": 1, "object_store_memory": 100 * 2**20}
    settings = {
        "cluster_name": "elastic",
        "head_node_type": fake.FAKE_HEAD_NODE_TYPE,
        **{f"{kind}setup_commands": [] for kind in ("", "head_", "worker_")},
        **{f"{kind}_start_ray_commands": [] for kind in ("head", "worker")},
        "file_mounts": {},
        "cluster_synced_files": [],
        "max_workers": MOST_WORKERS,
        "idle_timeout_minutes": 0.05,
        "provider": {
            "type": "external",
            "module": f"{fake.__name__}.FakeMultiNodeProvider",
            "gcs_address": f"127.0.0.1:{port}",
            "launch_multiple": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "available_node_types": {
            fake.FAKE_HEAD_NODE_TYPE: {
                "resources": {"CPU": 1},
                "node_config": {},
                "max_workers": 0,
            },
            "worker": {"resources": worker, "node_config": {}, "max_workers": MOST_WORKERS},
        },
    }
    config.write_text(json.dumps(settings))
    with Cluster() as cluster:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RAY_FAKE_CLUSTER", "1")
            patch.setenv("RAY_enable_autoscaler_v2", "1")
            patch.setenv("AUTOSCALER_UPDATE_INTERVAL_S", "1")
            patch.setenv("RAY_CLOUD_INSTANCE_ID", fake.FAKE_HEAD_NODE_ID)
            patch.setenv("RAY_OVERRIDE_NODE_ID_FOR_TESTING", fake.FAKE_HEAD_NODE_ID)
            cluster.add_node(gcs_server_port=port, autoscaling_config=str(config))
        yield cluster


def size():
    return len(headway.cluster_status()["nodes"])


def test_nodes_come_for_held_tasks_and_go_when_their_program_dies(elastic, script):
    program = """
        headway.init(sys.argv[1])
        refs = [headway.remote(time.sleep).remote(1000) for _ in range(300)]
        input()
    """
    headway.init(elastic.address)
    holder = script(program, elastic.address)
    eventually(lambda: headway.cluster_status()["usage"]["CPU"] == (1 + MOST_WORKERS,) * 2)
    holder.kill()
    eventually(lambda: size() == 1)


def test_a_node_comes_for_a_replica_without_room_and_goes_with_it(elastic):
    headway.init(elastic.address)
    options = {"num_replicas": 2, "ray_actor_options": {"num_cpus": 1}}
    serve.run(serve.deployment(lambda: 1, name="one", **options).bind())
    eventually(lambda: headway.cluster_status()["usage"]["CPU"] == (2, 2))
    serve.shutdown()
    eventually(lambda: size() == 1)


def test_nodes_come_on_request(elastic):
    headway.init(elastic.address)
    headway.request_resources(num_cpus=2)
    eventually(lambda: size() == 2)


def test_without_an_autoscaler_held_tasks_start_no_actor(cluster):
    headway.init(cluster.address)
    publish_held("holder", [({"CPU": 1}, 300)])
    assert {"name": "demand", "namespace": "headway"} not in ray.util.list_named_actors(True)
