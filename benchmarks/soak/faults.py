"""Overloads, updates, kills and freezes the server while its clients go on."""

import asyncio
import pickle
import random
import signal
import sys
from contextlib import suppress
from typing import Literal

import psutil

from benchmarks.soak.exhaustion import SHARED_MEMORY
from benchmarks.soak.outcomes import OutcomeLog, expect
from benchmarks.soak.traffic import Traffic
from benchmarks.soak.usage import server_processes

OVERLOAD = 10
OVERLOAD_CHATS = 1400
"""More than a deployment queues, so that some are shed and some expire."""
DRAINED_STREAMS = 4

Kind = Literal["replica", "controller", "launcher", "child"]


class FaultInjector:
    def __init__(
        self, traffic: Traffic, log: OutcomeLog, server: psutil.Process, rng: random.Random
    ) -> None:
        self._traffic, self._log, self._server, self._rng = traffic, log, server, rng
        self._version = 0

    async def overload(self, capacity: float) -> None:
        """`capacity` is in chats a second."""
        rate, loop = OVERLOAD * capacity, asyncio.get_running_loop()
        started = loop.time()
        async with asyncio.TaskGroup() as group:
            for index in range(OVERLOAD_CHATS):
                await asyncio.sleep(started + index / rate - loop.time())
                chat = self._traffic.chat(timeout=OVERLOAD_CHATS / rate)
                fair = "overloaded", "deadline_exceeded"
                group.create_task(self._log.watch("chat in overload", chat, fair))

    async def update(self) -> None:
        self._version += 1
        address = (await self._traffic.request("GET", "/about"))["address"]
        command = "-m", "benchmarks.soak.app", address, str(self._version)
        updater = await asyncio.create_subprocess_exec(sys.executable, *command)
        expect(await updater.wait(), 0)
        expect((await self._traffic.request("GET", "/about"))["version"], self._version)

    async def send(self, number: signal.Signals, kind: Kind, *, spare_models: bool) -> None:
        """The server must end a process that is frozen, as well as replace it."""
        with suppress(psutil.NoSuchProcess):  # an update has just ended it
            victim = psutil.Process(self._rng.choice(await self._pids(kind, spare_models)))
            victim.send_signal(number)
            while victim.status() != psutil.STATUS_ZOMBIE:
                await asyncio.sleep(0.1)

    async def drain(self) -> None:
        """Sends SIGTERM to every process at once, as systemd does, once streams have begun."""
        processes, begun = server_processes(), asyncio.Semaphore(0)
        async with asyncio.TaskGroup() as group:
            for _ in range(DRAINED_STREAMS):
                stream = self._traffic.stream(begun.release)
                group.create_task(self._log.watch("stream in a drain", stream))
            for _ in range(DRAINED_STREAMS):
                await begun.acquire()
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.terminate()
        expect(await asyncio.to_thread(self._server.wait), 0)
        while server_processes():  # none may outlast it
            await asyncio.sleep(0.1)

    async def _pids(self, kind: Kind, spare_models: bool) -> list[int]:
        if kind == "launcher":
            return [child.pid for child in self._server.children()]
        if kind == "controller":
            (saved,) = SHARED_MEMORY.glob("*/controller-" + "?" * 16)
            return [pickle.loads(saved.read_bytes()).pid]
        while True:
            deployments = (await self._traffic.request("GET", "/status"))["deployments"]
            is_model = {r["pid"]: "/" in d["name"] for d in deployments for r in d["replicas"]}
            if None not in is_model:  # else a child that is starting could not be told for a model
                break
            await asyncio.sleep(0.5)
        children = [each.pid for each in server_processes() if each != self._server]
        pids = is_model if kind == "replica" else children
        return [pid for pid in pids if not (spare_models and is_model.get(pid))]
