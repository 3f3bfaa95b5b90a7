import os

import psutil
import pytest

from headway.device import machine

GIB = 1 << 30


def system(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


V1 = "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc"
V1_PERIOD = {"cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        (V1, V1_PERIOD | {"cpu,cpuacct/cpu.cfs_quota_us": "400000"}, 4),
        (V1, V1_PERIOD | {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 8),
    ],
)
def test_cores_follow_the_affinity_and_the_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert machine.usable_cores(system(tmp_path, membership, files)) == cores


def test_a_system_without_cgroups_has_its_affinity(tmp_path):
    assert machine.usable_cores(tmp_path) == len(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("membership", "name"), [("0::/", "memory.max"), (V1, "memory/memory.limit_in_bytes")]
)
def test_a_limit_without_a_usage_is_charged_for_this_process(tmp_path, membership, name):
    limit = psutil.Process().memory_info().rss + GIB // 4
    root = system(tmp_path, membership, {name: str(limit)})
    assert 0 < machine.available_memory(root) < GIB // 2


def v2(group, limit, usage, high="max", **stat):
    files = {"max": limit, "high": high, "current": usage, "stat": stat_text(stat)}
    return {f"{group}memory.{name}": str(value) for name, value in files.items()}


def v1(group, limit, usage, **stat):
    files = {"limit_in_bytes": limit, "usage_in_bytes": usage, "stat": stat_text(stat)}
    return {f"memory/{group}memory.{name}": str(value) for name, value in files.items()}


def stat_text(stat):
    return "\n".join(f"{name} {size}" for name, size in stat.items())


NO_LIMIT = 2**63 - 4096


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/", v2("", 1000, 900, anon=900), 100),
        ("0::/", v2("", 1000, 1100), 0),
        ("0::/", v2("", 1000, 600, high=800), 200),
        ("0::/", v2("", 1000, 900, file=700, shmem=400, active_file=200, inactive_file=100), 400),
        ("0::/pod/app", v2("pod/", 1000, 950) | v2("pod/app/", 500, 100), 50),
        ("0::/pod/app", v2("pod/", 1000, 450) | v2("pod/app/", 500, 400), 100),
        ("0::/pod/app", v2("pod/", 1000, 700) | v2("pod/app/", "max", 100), 300),
        (V1, v1("", 1000, 900, inactive_file=5, total_inactive_file=50, total_active_file=20), 170),
        (V1, v1("docker/", 1000, 800) | v1("docker/abc/", NO_LIMIT, 100), 200),
        (V1, v1("", NO_LIMIT, 300, hierarchical_memory_limit=1000), 700),
    ],
)
def test_free_memory_is_what_the_fullest_group_leaves(tmp_path, membership, files, free):
    assert machine.available_memory(system(tmp_path, membership, files)) == free
