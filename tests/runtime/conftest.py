"""The contract suite: every test that takes `runtime` must pass on every backend."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

import headway

MACHINE = {"num_cpus": 2, "num_gpus": 2, "resources": {"disk": 1}}

embedded_only = pytest.mark.parametrize("runtime", ["embedded"], indirect=True)
"""For the mechanics of that backend, and the differences that docs/guide/clusters.md lists."""


@pytest.fixture(params=["embedded", "ray"])
def runtime(request):
    if request.param == "ray":
        with request.getfixturevalue("shared_ray").program() as context:
            yield context
    else:
        with headway.init(**MACHINE) as context:
            yield context


def free_resources():
    """Without those that Ray adds to every node."""
    available = headway.available_resources()
    return {name: available[name] for name in ("CPU", "GPU", "disk") if name in available}


def eventually(condition):
    """Waits for what another process will do. pytest's timeout ends a wait that is in vain."""
    while not (result := condition()):
        time.sleep(0.005)
    return result


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def output(process):
    text = process.communicate()[0]
    assert process.returncode == 0, text
    return text.splitlines()


class Gate:
    """Holds work in other processes until the test opens it, so that no test depends on timing."""

    def __init__(self, path):
        self.path = Path(path)

    def wait(self):
        self.path.with_suffix(f".{os.getpid()}").touch()
        eventually(self.path.exists)

    def waiters(self, count=1):
        """Blocks until `count` processes have reached the gate, and returns their pids."""

        def pids():
            found = [int(p.suffix[1:]) for p in self.path.parent.glob(f"{self.path.name}.*")]
            return len(found) >= count and found

        return eventually(pids)

    def open(self):
        self.path.touch()


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


@pytest.fixture
def small_shm():
    """A prefix for a command, which gives it a /dev/shm of its own with 8 MB."""
    mount = 'mount -t tmpfs -o size=8m tmpfs /dev/shm && exec "$@"'
    container = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*container, "true"], check=False).returncode:
        pytest.skip("this system allows no mount namespace")
    return container


@pytest.fixture
def script(tmp_path):
    """Starts a program of its own, with no `__main__` guard."""
    started = []

    def start(source, *arguments, prefix=(), folder=tmp_path):
        path = folder / f"script{len(started)}.py"
        path.write_text("import headway, os, sys, time\n" + textwrap.dedent(source))
        command = [*prefix, sys.executable, "-u", path, *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        started.append(subprocess.Popen(command, text=True, process_group=0, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
