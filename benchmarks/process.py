"""Starts a server, watches what its processes use, and stops them all."""

import os
import re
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
    """Every figure covers the server's process and all of its descendants."""

    url: str
    ready_seconds: float
    root: psutil.Process

    def resident_bytes(self) -> int:
        return self._memory("VmRSS")

    def peak_resident_bytes(self) -> int:
        """The kernel's own high-water marks, so that nothing has to poll during a workload."""
        return self._memory("VmHWM")

    def idle_cores(self) -> float:
        """CPU seconds used for each second of doing nothing."""
        time.sleep(1)  # thread pools may spin for a moment after their last work
        window = 2.0
        before = self._cpu_seconds()
        time.sleep(window)
        return (self._cpu_seconds() - before) / window

    def others_cpu_seconds(self) -> float:
        """A running total for the rest of the machine: all but the server and this client."""
        machine = psutil.cpu_times()
        busy = machine.user + machine.nice + machine.system + machine.steal
        return busy - self._cpu_seconds() - time.process_time()

    def _cpu_seconds(self) -> float:
        times = [process.cpu_times() for process in self._tree()]
        return sum(each.user + each.system for each in times)

    def _memory(self, field: str) -> int:
        statuses = "".join(Path(f"/proc/{each.pid}/status").read_text() for each in self._tree())
        return 1024 * sum(map(int, re.findall(rf"^{field}:\s+(\d+) kB", statuses, re.MULTILINE)))

    def _tree(self) -> list[psutil.Process]:
        return [self.root, *self.root.children(recursive=True)]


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
            yield RunningServer(url, time.perf_counter() - started, psutil.Process(process.pid))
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
