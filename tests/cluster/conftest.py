import socket

import pytest

import headway
from headway.testing import Cluster
from tests.runtime.conftest import gate, script

__all__ = ["gate", "script"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="package")
def cluster():
    """A head with two CPUs. A test leaves it as it was."""
    head = {
        "num_cpus": 2,
        "ray_client_server_port": free_port(),
        "_system_config": {"health_check_failure_threshold": 7},
    }
    with Cluster(initialize_head=True, head_node_args=head) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _leave():
    yield
    headway.shutdown()
