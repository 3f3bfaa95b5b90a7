"""What is done to the server while its clients go on."""

import asyncio
import os
import random
import signal
import sys
from contextlib import suppress

from benchmarks.soak.ledger import Ledger, expect
from benchmarks.soak.traffic import Traffic

OVERLOAD = 10
OVERLOAD_CHATS = 1400
"""More than a deployment queues, so that some are shed and some expire."""


class Upheavals:
    def __init__(self, traffic: Traffic, ledger: Ledger, chance: random.Random) -> None:
        self._traffic, self._ledger, self._chance = traffic, ledger, chance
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
                group.create_task(self._ledger.watch("chat in overload", chat, fair))

    async def update(self) -> None:
        self._version += 1
        address = (await self._traffic.request("GET", "/about"))["address"]
        command = "-m", "benchmarks.soak.app", address, str(self._version)
        updater = await asyncio.create_subprocess_exec(sys.executable, *command)
        expect(await updater.wait(), 0)
        expect((await self._traffic.request("GET", "/about"))["version"], self._version)

    async def kill(self, *, spare_models: bool) -> None:
        deployments = (await self._traffic.request("GET", "/status"))["deployments"]
        pids = [
            replica["pid"]
            for each in deployments
            if not (spare_models and "/" in each["name"])
            for replica in each["replicas"]
            if replica["state"] == "ready"
        ]
        with suppress(ProcessLookupError):  # an update has just ended it
            os.kill(self._chance.choice(pids), signal.SIGKILL)
