"""Why a job is paused, and retries of storage operations that pause it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import TypeVar

from headway.exceptions import StorageError
from headway.jobs.records import Problem

T = TypeVar("T")
logger = logging.getLogger("headway.serve")

LOG_SECONDS = 60
"""The least time between warnings of one kind: a pause can begin many times a second."""


def back_off() -> Iterator[float]:
    seconds = 0.25
    while True:
        yield seconds
        seconds = min(2 * seconds, 8)


class PauseState:
    """The causes for which one job is paused, by error code."""

    def __init__(self, batch_id: str) -> None:
        self.halted = asyncio.Event()
        """Set once the batch has been cancelled, or its window has ended."""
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

    async def retry_storage(
        self, attempt: Callable[[], Awaitable[T]], *, can_halt: bool = False
    ) -> T:
        """Retries `attempt` until it raises no `StorageError`. The job is paused meanwhile.

        `can_halt` is for work that a batch can end without: once halted, the error is raised.
        """
        delays, has_failed = back_off(), False
        try:
            while True:
                try:
                    return await attempt()
                except StorageError as error:
                    if can_halt and self.halted.is_set():
                        raise
                    has_failed = True
                    self.begin("storage_error", str(error))
                with suppress(TimeoutError):
                    async with asyncio.timeout(next(delays)):
                        await (self.halted.wait() if can_halt else asyncio.Future())
        finally:
            if has_failed:
                self.end("storage_error")
