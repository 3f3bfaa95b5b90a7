"""Runs rounds of load and faults, and samples the server at rest after each."""

import asyncio
import random
import resource
import sys
from collections.abc import Awaitable, Callable
from dataclasses import replace
from signal import SIGKILL, SIGSTOP
from typing import Annotated

import typer
import uvloop

from benchmarks.isolation import exec_with_own_mounts
from benchmarks.launches import headway
from benchmarks.locations import SCRATCH
from benchmarks.process import RunningServer, serving
from benchmarks.soak import usage
from benchmarks.soak.exhaustion import SHARED_MEMORY, Exhaustion, mount_small
from benchmarks.soak.faults import FaultInjector, Kind
from benchmarks.soak.outcomes import OutcomeLog
from benchmarks.soak.traffic import Traffic

PORT, LOG, DATA = 8500, SCRATCH / "soak.log", SCRATCH / "soak-data"
REST_SECONDS = 3
KILLED: list[Kind] = ["replica", "replica", "controller", "launcher", "child"]
FROZEN: list[Kind] = ["replica", "controller"]
SIGNALS = [(SIGKILL, kind) for kind in KILLED] + [(SIGSTOP, kind) for kind in FROZEN]
"""Each round sends all of these, in an order of its own."""
REFUSALS = "invalid_request_error", "overloaded"
MODELS_SPARED = 0.4
"""For this last share of the run, so that a model's replica lives long enough to show a leak."""


def main(
    minutes: Annotated[float, typer.Option(min=1)] = 20,
    seed: Annotated[int, typer.Option(help="Of what is sent and killed, but not of when.")] = 0,
    own_mounts: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    if not own_mounts:  # so that the disk and the shared memory that it fills are its own
        exec_with_own_mounts("benchmarks.soak", *sys.argv[1:], "--own-mounts")
    SCRATCH.mkdir(parents=True, exist_ok=True)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    DATA.mkdir(exist_ok=True)
    mount_small(DATA, megabytes=32)
    mount_small(SHARED_MEMORY, megabytes=128)
    launch = headway("benchmarks.soak.app:app", f"--data-dir={DATA}")
    with serving(replace(launch, environment={"HF_HUB_OFFLINE": "0"}), PORT, LOG) as server:
        log = uvloop.run(Soak(server, random.Random(seed)).run(60 * minutes))
    if "Traceback" in LOG.read_text():
        log.fault(f"the server logged a traceback in {LOG}")
    print(log.table())
    sys.exit(f"{len(log.faults)} faults" if log.faults else None)


class Soak:
    def __init__(self, server: RunningServer, rng: random.Random) -> None:
        self._rng, self._log = rng, OutcomeLog()
        self._traffic = Traffic(server.url, rng)
        self._injector = FaultInjector(self._traffic, self._log, server.root, rng)
        self._exhaustion = Exhaustion(self._traffic, self._log, server.root)

    async def run(self, seconds: float) -> OutcomeLog:
        capacity, clock = await self._traffic.calibrate(), asyncio.get_running_loop().time
        print(f"capacity: {capacity:.1f} chats a second")
        started, samples = clock(), []
        while (elapsed := clock() - started) < seconds:
            await self._round(capacity, spare_models=elapsed > seconds * (1 - MODELS_SPARED))
            await asyncio.sleep(REST_SECONDS)
            samples.append(usage.sample())
            print(f"{(clock() - started) / 60:4.1f} min: {usage.total(samples[-1])}", flush=True)
        for growth in usage.growths(samples):
            self._log.fault(growth)
        await self._log.watch("SIGTERM to every process", self._injector.drain())
        return self._log

    async def _round(self, capacity: float, *, spare_models: bool) -> None:
        traffic, watch, over = self._traffic, self._log.watch, asyncio.Event()

        async def client(kind: str, send: Callable[[], Awaitable[None]], *may_get: str) -> None:
            while not over.is_set():
                await watch(kind, send(), may_get)
                await asyncio.sleep(self._rng.expovariate(1))

        async with asyncio.TaskGroup() as group:
            for each in (
                client("chat", traffic.chat, "overloaded"),
                client("urgent stream", traffic.stream),
                client("novel prompt", traffic.novel_prompt, "overloaded"),
                client("client that leaves", traffic.leave, "overloaded"),
                client("bad request", traffic.bad_request, *REFUSALS),
                client("chat with a grammar", traffic.shaped, "overloaded"),
                client("costly request", traffic.costly_request, *REFUSALS),
                client("search", traffic.search, "replica_died"),
                client("tasks", traffic.tasks, "replica_died"),
                client("job", traffic.job),
            ):
                group.create_task(each)
            await watch("rolling update", self._injector.update())
            await watch("silent connections", self._exhaustion.silent_connections(PORT))
            await watch("full disk", self._exhaustion.full_disk(DATA))
            await watch("full shared memory", self._exhaustion.full_shared_memory())
            overload = group.create_task(self._injector.overload(capacity))
            for number, kind in self._rng.sample(SIGNALS, len(SIGNALS)):
                await asyncio.sleep(self._rng.uniform(1, 10))
                sending = self._injector.send(number, kind, spare_models=spare_models)
                await watch(f"{number.name} to a {kind}", sending)
            await overload
            await asyncio.sleep(10)
            over.set()


if __name__ == "__main__":
    typer.run(main)
