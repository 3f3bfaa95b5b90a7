"""Carries out the throttle's decisions: holds requests back, and interrupts withdrawn ones."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from headway.hosting.upstream.deployment import FlightMeter
from headway.hosting.upstream.retries import retrying
from headway.scheduling.upstream.limits import UpstreamRequest
from headway.scheduling.upstream.throttle import Throttle

T = TypeVar("T")

TICK_SECONDS = 0.1


class ThrottleGate:
    def __init__(self, throttle: Throttle) -> None:
        self._throttle = throttle
        self._waiting: dict[UpstreamRequest, asyncio.Event] = {}
        self._attempts: dict[UpstreamRequest, asyncio.Timeout] = {}
        self._tick: asyncio.TimerHandle | None = None

    @contextmanager
    def holding(self, flight: UpstreamRequest) -> Iterator[None]:
        """The request has its place, waiting or in flight, for the length of the block."""
        self._throttle.add(flight, time.monotonic())
        try:
            self._decide()
            yield
        finally:
            self._throttle.remove(flight, time.monotonic())
            self._decide()

    async def first_answer(
        self, flight: UpstreamRequest, send: Callable[[], Awaitable[T]], meter: FlightMeter
    ) -> T:
        """Calls `send` in the request's turn, and anew each time that it fails or is withdrawn."""
        while True:
            await self._turn(flight)
            meter.sent()
            attempt = self._attempts[flight] = asyncio.timeout(None)
            try:
                async with attempt:
                    answer = await retrying(send, partial(self._refused, flight))
            except TimeoutError:
                if not attempt.expired():
                    raise
                meter.withdrawn()
            else:
                self._throttle.answered(flight, time.monotonic())
                return answer
            finally:
                self._attempts.pop(flight, None)

    def finished(self, flight: UpstreamRequest, output_tokens: int) -> None:
        self._throttle.finished(flight, output_tokens, time.monotonic())

    async def _turn(self, flight: UpstreamRequest) -> None:
        while flight.sent_at is None:  # it may be withdrawn before this task has woken
            sent = self._waiting[flight] = asyncio.Event()
            try:
                await sent.wait()
            finally:
                del self._waiting[flight]

    def _refused(self, flight: UpstreamRequest) -> None:
        self._throttle.refused(flight, time.monotonic())
        self._decide()

    def _decide(self) -> None:
        withdraw, send = self._throttle.decide(time.monotonic())
        for flight in withdraw:
            if attempt := self._attempts.pop(flight, None):
                attempt.reschedule(0)
        for flight in send:
            if sent := self._waiting.get(flight):
                sent.set()
        if self._tick:
            self._tick.cancel()
        if self._throttle.has_bulk_work:
            self._tick = asyncio.get_running_loop().call_later(TICK_SECONDS, self._decide)
