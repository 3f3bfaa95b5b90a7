"""The thread pool, with many more threads than cores."""

import subprocess
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[3] / "src/headway/backends/cpu/csrc"


@pytest.fixture(scope="module")
def stress(tmp_path_factory):
    program = tmp_path_factory.mktemp("pool") / "stress"
    sources = [Path(__file__).with_name("pool_stress.c"), SOURCES / "pool.c"]
    subprocess.run(["cc", "-O1", "-pthread", "-I", SOURCES, *sources, "-o", program], check=True)
    return program


@pytest.mark.parametrize(("threads", "phases"), [(1, 50), (2, 2000), (19, 300), (515, 40)])
def test_every_item_runs_once_whichever_threads_are_awake(stress, threads, phases):
    subprocess.run([stress, str(threads), str(phases)], check=True, timeout=120)
