"""Which of this process's CPUs are slow or share a core, and which memory is near them."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from headway.device.machine import usable_cores

_ALIKE = 0.8
"""Cores are of one kind down to this part of its best capacity. A few often just clock higher."""


class Placement(NamedTuple):
    threads: int
    cpus: tuple[int, ...] = ()
    """Where the threads stay. If it is empty, the system places them."""


def candidate_placements(root: Path = Path("/")) -> list[Placement]:
    """The placements that may be the fastest, from the fewest threads to every usable CPU.

    They leave out the slowest kinds of core, the SMT siblings, or both.
    """
    usable = usable_cores(root)
    found = _apple_placements() if sys.platform == "darwin" else _linux_placements(root)
    if usable < len(_allowed_cpus()):
        # A quota means that the host is shared, and every container would choose the same CPUs.
        found = (Placement(each.threads) for each in found)
    return [*sorted({each for each in found if 0 < each.threads < usable}), Placement(usable)]


def nodes_to_interleave(root: Path = Path("/")) -> list[int]:
    """The NUMA nodes of the CPUs that this process may use, or none if one node has enough of them.

    The system can then keep the threads and their memory together, which a policy would prevent.
    """
    cpus = {
        int(node.name.removeprefix("node")): len(_cpu_list(node / "cpulist") & _allowed_cpus())
        for node in root.glob("sys/devices/system/node/node[0-9]*")
    }
    if usable_cores(root) <= max(cpus.values(), default=0):
        return []
    return sorted(node for node, count in cpus.items() if count)


def _allowed_cpus() -> set[int]:
    """Empty on macOS, which has no affinity."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


def _linux_placements(root: Path) -> Iterator[Placement]:
    allowed = _allowed_cpus()
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in allowed}
    siblings = {  # every allowed CPU of a core but its first
        cpu
        for cpu, folder in folders.items()
        if min(_cpu_list(folder / "topology/thread_siblings_list") & allowed, default=cpu) < cpu
    }
    cpus: set[int] = set()
    for kind in _intel_kinds(root, folders) or _kinds_by_capacity(folders):
        cpus |= kind
        for chosen in (cpus - siblings, cpus):
            yield Placement(len(chosen), tuple(sorted(chosen)))


def _intel_kinds(root: Path, folders: dict[int, Path]) -> list[set[int]]:
    """A hybrid's P-cores, E-cores and low-power E-cores, which are those with no L3 cache."""
    performance = _cpu_list(root / "sys/devices/cpu_core/cpus")
    if not performance:
        return []
    others = folders.keys() - performance
    low_power = {cpu for cpu in others if not (folders[cpu] / "cache/index3").exists()}
    return [folders.keys() & performance, others - low_power, low_power]


def _kinds_by_capacity(folders: dict[int, Path]) -> Iterator[set[int]]:
    """The fastest kind first. Without `cpu_capacity`, which Arm has, there is one kind."""
    left = {cpu: int(_read(folder / "cpu_capacity") or 0) for cpu, folder in folders.items()}
    while left:
        least = _ALIKE * max(left.values())
        yield {cpu for cpu, capacity in left.items() if capacity >= least}
        left = {cpu: capacity for cpu, capacity in left.items() if capacity < least}


def _apple_placements() -> Iterator[Placement]:
    """macOS has no affinity, but gives busy threads its fastest cores first."""
    lines = []
    with suppress(OSError):
        found = subprocess.run(["/usr/sbin/sysctl", "hw"], capture_output=True, check=False)
        lines = found.stdout.decode().splitlines()
    values = {name: value for name, _, value in (line.partition(": ") for line in lines)}
    cores = 0
    for level in range(int(values.get("hw.nperflevels", 0))):
        cores += int(values.get(f"hw.perflevel{level}.physicalcpu", 0))
        yield Placement(cores)
    yield Placement(int(values.get("hw.physicalcpu", 0)))


def _cpu_list(file: Path) -> set[int]:
    """Reads a list such as 0-3,8."""
    spans = [span.split("-") for span in _read(file).split(",") if span]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""
