"""Why a job is waiting, for as long as it is."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from headway.exceptions import StorageError
from headway.jobs.records import Problem

T = TypeVar("T")
logger = logging.getLogger("headway.serve")

LOG_SECONDS = 60
"""While some lines get through and others do not, a pause may begin many times a second."""


def back_off() -> Iterator[float]:
    seconds = 0.25
    while True:
        yield seconds
        seconds = min(2 * seconds, 8)


class Pauses:
    def __init__(self, batch_id: str) -> None:
        self._batch_id = batch_id
        self._causes: dict[str, str] = {}
        self._quiet_until: dict[str, float] = {}

    @property
    def problems(self) -> tuple[Problem, ...]:
        return tuple(Problem(code, message) for code, message in self._causes.items())

    def begin(self, code: str, cause: str) -> None:
        message = f"paused: {cause}. It goes on by itself once that is mended."
        now = time.monotonic()
        if code not in self._causes and now >= self._quiet_until.get(code, now):
            self._quiet_until[code] = now + LOG_SECONDS
            logger.warning("The batch %s is %s", self._batch_id, message)
        self._causes[code] = message

    def end(self, code: str) -> None:
        self._causes.pop(code, None)

    async def until_stored(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Tries until the disk allows it."""
        delays, has_failed = back_off(), False
        while True:
            try:
                result = await attempt()
            except StorageError as error:
                has_failed = True
                self.begin("storage_error", str(error))
                await asyncio.sleep(next(delays))
            else:
                if has_failed:
                    self.end("storage_error")
                return result

    async def on_disk(self, work: Callable[..., T], *arguments: object) -> T:
        """The same for work that blocks."""
        return await self.until_stored(lambda: asyncio.to_thread(work, *arguments))
