"""The cores and memory that this process may use, inside a container or not."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def usable_cores(root: Path = Path("/")) -> int:
    """The CPU affinity, cut to the cgroup's quota.

    A fractional quota rounds down: threads that spin past it would all be throttled.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [float(cores or 1)]
    for group in _cgroups(root, "cpu"):
        match _numbers(group, "cpu.max") or _numbers(
            group, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        ):
            case [quota, period] if quota > 0:
                limits.append(quota / period)
    return max(1, math.floor(min(limits)))


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that can be allocated without swapping or passing the cgroup's limit."""
    limits = [psutil.virtual_memory().available]
    # A group's own count of its usage includes file pages, which it would give up on demand.
    held = psutil.Process().memory_info().rss
    for group in _cgroups(root, "memory"):
        found = _numbers(group, "memory.max") or _numbers(group, "memory.limit_in_bytes")
        limits += [limit - held for limit in found]
    return max(0, min(limits))


def gibibytes(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB"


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
