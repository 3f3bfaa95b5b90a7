"""Programs written for Ray. Each test uses only Ray's public API, through `ray` and `serve`.

`make test` runs them on both of Headway's backends, and `make test-plain-ray` on Ray itself.
"""

import gc
import socket
import subprocess
import sys
import tempfile
import textwrap
from importlib import import_module

import httpx
import pytest

import headway
from tests.runtime.conftest import MACHINE, gate

__all__ = ["gate"]


def pytest_generate_tests(metafunc):
    runtimes = ["plain"] if metafunc.config.getoption("--plain-ray") else ["embedded", "ray"]
    metafunc.parametrize("runtime", runtimes, indirect=True)


@pytest.fixture(scope="session")
def plain_ray():
    import ray

    with (
        tempfile.TemporaryDirectory(prefix="ray-") as folder,
        ray.init(**MACHINE, object_store_memory=500 * 2**20, _temp_dir=folder) as context,
    ):
        yield context.address_info["address"]


@pytest.fixture
def runtime(request):
    """The address that another program joins."""
    if request.param == "plain":
        yield request.getfixturevalue("plain_ray")
        gc.collect()  # which ends the test's actors
    elif request.param == "ray":
        with request.getfixturevalue("shared_ray").program() as context:
            yield context.address
    else:
        with headway.init(**MACHINE) as context:
            yield context.address


@pytest.fixture
def package(runtime, request):
    """The name that a program imports."""
    return "ray" if request.config.getoption("--plain-ray") else "headway"


@pytest.fixture
def ray(package):
    return import_module(package)


@pytest.fixture
def load(package):
    """`load("util.queue")` is `import ray.util.queue`."""
    return lambda name: import_module(f"{package}.{name}")


@pytest.fixture
def serve(load, package):
    serve = load("serve")
    yield serve
    if package == "ray":  # its controller and proxy are slow to start, so tests share them
        for name in serve.status().applications:
            serve.delete(name)
    else:
        serve.shutdown()


@pytest.fixture
def http(serve, package):
    """A client of the port that `serve.start` has opened."""
    port = 8000  # plain Ray has a network of its own
    if package == "headway":
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
    serve.start(http_options={"port": port})
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300) as client:
        yield client


@pytest.fixture
def program(package, runtime, tmp_path):
    """Runs a script, which has `ray` and the runtime's `ADDRESS`. Returns its printed lines."""

    def run(source):
        path = tmp_path / "program.py"
        path.write_text(
            f"import {package} as ray\nADDRESS = {runtime!r}\n{textwrap.dedent(source)}"
        )
        return subprocess.check_output([sys.executable, path], text=True).splitlines()

    return run
