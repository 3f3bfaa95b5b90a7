"""Starts a server, watches what its processes use, and stops them all."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from benchmarks.launches import Launch
from headway.exceptions import HeadwayError

START_SECONDS = 600
STOP_SECONDS = 15


@dataclass(frozen=True)
class RunningServer:
    url: str
    ready_seconds: float
    resident_bytes: int
    """When it was ready, over the server's process and all of its descendants."""
    root: psutil.Process


def others_cpu_seconds() -> float:
    """A running total for the rest of the machine: all but this process and its descendants."""
    machine, this = psutil.cpu_times(), psutil.Process()
    ours = [process.cpu_times() for process in _tree(this)]
    busy = machine.user + machine.nice + machine.system + machine.steal
    return float(busy - sum(sum(times[:4]) for times in ours))  # with ended children


def _tree(root: psutil.Process) -> list[psutil.Process]:
    return [root, *root.children(recursive=True)]


@contextmanager
def serving(launch: Launch, port: int, log: Path) -> Iterator[RunningServer]:
    """Enters once `/health` answers. Raises `HeadwayError` if the server ends or stalls first."""
    url = f"http://127.0.0.1:{port}"
    with httpx.Client(base_url=url, trust_env=False) as http, log.open("wb") as output:
        started = time.perf_counter()
        process = subprocess.Popen(
            [*launch.command, "--port", str(port)],
            env={**os.environ, "HF_HUB_OFFLINE": "1", **launch.environment},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        try:
            _wait_until_healthy(process, http, started)
            seconds, root = time.perf_counter() - started, psutil.Process(process.pid)
            resident = sum(each.memory_info().rss for each in _tree(root))
            yield RunningServer(url, seconds, resident, root)
        finally:
            _stop(process)


def _wait_until_healthy(
    process: subprocess.Popen[bytes], http: httpx.Client, started: float
) -> None:
    while (waited := time.perf_counter() - started) < START_SECONDS:
        if process.poll() is not None:
            raise HeadwayError(f"the server exited with status {process.returncode}")
        with suppress(httpx.TransportError):
            if http.get("/health").is_success:
                return
        # Exact to 2% of the start time, without taking a slow starter's cores to ask.
        time.sleep(max(0.02, waited / 50))
    raise HeadwayError(f"the server was not ready after {START_SECONDS} s")


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(STOP_SECONDS)
    # A worker left behind would take cores from the next server.
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
