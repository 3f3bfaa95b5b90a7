"""The cores, memory and GPUs that this process may use, inside a container or not."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
"""Past `memory.high` a group is not killed, but throttled almost to a stop."""
_RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")
"""In memory.stat. `file` and `cache` would include shared memory, which cannot be dropped."""


def usable_cores(root: Path = Path("/")) -> int:
    """The CPU affinity, cut to the cgroup's quota.

    A fractional quota rounds down: threads that spin past it would all be throttled.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [float(cores or 1)]
    for group in _cgroups(root, "cpu"):
        version_2 = _numbers(group, "cpu.max")
        match version_2 or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota > 0:
                limits.append(quota / period)
    return max(1, math.floor(min(limits)))


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that can be allocated without swapping or passing any cgroup's limit."""
    limits = [psutil.virtual_memory().available]
    for group in _cgroups(root, "memory"):
        stat = _memory_stat(group)
        found = [limit for name in _MEMORY_LIMITS for limit in _numbers(group, name)]
        # Version 1 also tells of the limits above the groups that a container can see.
        found += [size for name, size in stat.items() if name == "hierarchical_memory_limit"]
        if found:
            limits.append(min(found) - _held(group, stat))
    return max(0, min(limits))


def visible_gpus() -> list[str]:
    """The GPUs' ids, as CUDA_VISIBLE_DEVICES spells them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return [str(n) for n, _ in enumerate(Path("/dev").glob("nvidia[0-9]*"))]
    return [name for name in visible.split(",") if name and name != "-1"]


def gibibytes(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"


def _held(group: Path, stat: dict[str, int]) -> int:
    """The bytes that all of a group's processes use, less the cache that it drops on demand."""
    usage = _numbers(group, "memory.current") or _numbers(group, "memory.usage_in_bytes")
    if not usage:  # some sandboxes show only a limit
        return int(psutil.Process().memory_info().rss)
    # In version 1, only the counts named total_* include the groups below.
    cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in _RECLAIMABLE)
    return max(0, usage[0] - cache)


def _memory_stat(group: Path) -> dict[str, int]:
    try:
        lines = (group / "memory.stat").read_text().splitlines()
        return {name: int(size) for name, size in map(str.split, lines)}
    except (OSError, ValueError):
        return {}


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it, in either version of cgroups."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                for level in (group, *group.parents):
                    yield root / "sys/fs/cgroup" / controllers / level


def _numbers(group: Path, *files: str) -> list[int]:
    """The numbers in these files, or none if a file is missing or says "max"."""
    try:
        return [int(word) for name in files for word in (group / name).read_text().split()]
    except (OSError, ValueError):
        return []
