"""Real CPUs' layouts, as sysfs and sysctl show them."""

import os
import subprocess

import pytest

from headway.device import topology
from headway.device.topology import Placement

CPU = "sys/devices/system/cpu"


def siblings(cpus, names):
    return {f"{CPU}/cpu{cpu}/topology/thread_siblings_list": names(cpu) for cpu in cpus}


def intel(performance, with_l3, cpus):
    """P-cores come first, each with two threads."""
    pairs = siblings(range(performance), lambda cpu: f"{cpu & ~1}-{cpu | 1}")
    caches = {f"{CPU}/cpu{cpu}/cache/index3/level": 3 for cpu in range(with_l3)}
    kinds = {"sys/devices/cpu_core/cpus": f"0-{performance - 1}"}
    return pairs | siblings(range(performance, cpus), str) | caches | kinds


def arm(*capacities):
    files = {f"{CPU}/cpu{cpu}/cpu_capacity": each for cpu, each in enumerate(capacities)}
    return files | siblings(range(len(capacities)), str)


def quota(cores):
    return {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": f"{cores}00000 100000"}


EPYC = siblings(range(128), lambda cpu: f"{cpu % 64},{cpu % 64 + 64}") | {
    "sys/devices/system/node/node0/cpulist": "0-31,64-95",
    "sys/devices/system/node/node1/cpulist": "32-63,96-127",
    "sys/devices/system/node/node2/cpulist": "",  # memory alone, as on CXL
}
P_CORES = range(0, 12, 2)
MACHINES = {
    "no sysfs": ({}, range(4), [], 4),
    "Graviton": (arm(*[1024] * 64), range(64), [], 64),
    "EPYC": (EPYC, range(128), [range(64)], 128),
    "EPYC, second threads alone": (EPYC, range(64, 72), [], 8),
    "EPYC, some siblings": (EPYC, [0, 1, 65, 66], [[0, 1, 66]], 4),
    "i7-12700H": (
        intel(12, 20, 20),
        range(20),
        [P_CORES, range(12), [*P_CORES, *range(12, 20)]],
        20,
    ),
    "i7-12700H, E-cores alone": (intel(12, 20, 20), range(12, 20), [], 8),
    "Ultra 7 155H": (
        intel(12, 20, 22),
        range(22),
        [P_CORES, range(12), [*P_CORES, *range(12, 20)], [*P_CORES, *range(12, 22)], range(20)],
        22,
    ),
    "RK3588": (arm(*[414] * 4, 1024, 1024, 1002, 1002), range(8), [range(4, 8)], 8),
    "three kinds": (arm(280, 280, 720, 720, 1024), range(5), [[4], [2, 3, 4]], 5),
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def write(files, allowed):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed))
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return write


@pytest.mark.parametrize(("files", "allowed", "sets", "usable"), MACHINES.values(), ids=MACHINES)
def test_candidates_leave_out_slow_cores_and_siblings(machine, files, allowed, sets, usable):
    expected = [Placement(len(cpus), tuple(cpus)) for cpus in sets] + [Placement(usable)]
    assert topology.candidate_placements(machine(files, allowed)) == expected


@pytest.mark.parametrize(("cores", "threads"), [(8, [8]), (96, [64, 96])])
def test_under_a_quota_the_system_places_the_threads(machine, cores, threads):
    candidates = topology.candidate_placements(machine(EPYC | quota(cores), range(128)))
    assert candidates == [Placement(each) for each in threads]


M2_PRO = """hw.ncpu: 12
hw.perflevel0.physicalcpu: 8
hw.perflevel0.name: Performance
hw.perflevel1.physicalcpu: 4
hw.nperflevels: 2
hw.physicalcpu: 12"""


@pytest.mark.parametrize(("sysctl", "threads"), [(M2_PRO, 8), ("hw.physicalcpu: 6", 6)])
def test_a_mac_has_only_numbers_of_threads(machine, monkeypatch, sysctl, threads):
    done = subprocess.CompletedProcess([], 0, sysctl.encode())
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: done)
    monkeypatch.setattr(topology.sys, "platform", "darwin")
    candidates = topology.candidate_placements(machine({}, range(12)))
    assert candidates == [Placement(threads), Placement(12)]


@pytest.mark.parametrize(
    ("files", "allowed", "nodes"),
    [
        (EPYC, range(128), [0, 1]),
        (EPYC, [0, 40], [0, 1]),
        (EPYC, [40, 100], []),
        (EPYC | quota(8), range(128), []),
        ({}, range(4), []),
    ],
)
def test_memory_is_interleaved_if_the_threads_need_several_nodes(machine, files, allowed, nodes):
    assert topology.nodes_to_interleave(machine(files, allowed)) == nodes
