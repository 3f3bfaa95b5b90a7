"""Memory, open files and threads of the server's processes, and whether they stay flat."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Usage(NamedTuple):
    megabytes: float
    files: int
    threads: int

    def __str__(self) -> str:
        return f"{self.megabytes:,.0f} MB, {self.files} files, {self.threads} threads"


Sample = dict[int, Usage]
"""By pid."""

SLACK, SLACK_SHARE = Usage(megabytes=8, files=4, threads=4), 0.1
"""Allocators keep what a burst needed, and pools start their workers when first used."""


def server_processes() -> list[psutil.Process]:
    """The others in the soak's mount namespace. A dead launcher's workers leave the tree."""
    own, found = Path("/proc/self/ns/mnt").readlink(), []
    for process in psutil.process_iter():
        with suppress(OSError):  # it has ended, or is another user's
            if Path(f"/proc/{process.pid}/ns/mnt").readlink() == own and process.pid != os.getpid():
                found.append(process)
    return found


def sample() -> Sample:
    usages = {}
    for process in server_processes():
        with suppress(psutil.NoSuchProcess):
            megabytes = process.memory_full_info().uss / 1e6
            usages[process.pid] = Usage(megabytes, process.num_fds(), process.num_threads())
    return usages


def total(usages: Sample) -> Usage:
    return Usage(*map(sum, zip(*usages.values(), strict=True)))


def growths(samples: Sequence[Sample]) -> Iterator[str]:
    """Of the whole, and of each process alive at the end, since a new replica hides a leak."""
    yield from _growth("the server", list(map(total, samples)))
    for pid in samples[-1]:
        yield from _growth(f"process {pid}", [each[pid] for each in samples if pid in each])


def _growth(name: str, history: Sequence[Usage]) -> Iterator[str]:
    """The last against the most of the first half. The very first is too early to stand alone."""
    if len(history) < 3:
        return
    early = Usage(*map(max, zip(*history[: max(2, len(history) // 2)], strict=True)))
    for before, after, slack in zip(early, history[-1], SLACK, strict=True):
        if after > before * (1 + SLACK_SHARE) + slack:
            yield f"{name} grew from {early} to {history[-1]}"
            return
