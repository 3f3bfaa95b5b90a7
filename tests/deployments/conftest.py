import socket

import httpx
import pytest

from headway import serve
from tests.runtime.conftest import gate, runtime, script

__all__ = ["gate", "runtime", "script"]


def replicas(name, state="ready"):
    """The pids of a deployment's replicas."""
    found = [
        r
        for each in serve.status()["deployments"]
        if each["name"] == name
        for r in each["replicas"]
    ]
    return [replica["pid"] for replica in found if state in (None, replica["state"])]


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def http(port):
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300) as client:
        yield client
