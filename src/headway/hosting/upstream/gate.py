"""Carries out the throttle's decisions, and measures each request as it passes."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from headway.hosting.upstream.replies import output_tokens, prompt_tokens
from headway.hosting.upstream.retries import retrying
from headway.runtime.scope import new_stopwatch
from headway.scheduling.upstream.limits import UpstreamRequest
from headway.scheduling.upstream.throttle import Throttle
from headway.telemetry.stats import RequestStats, StatsTable
from headway.validation.values import Json

T = TypeVar("T")

TICK_SECONDS = 0.1


class UpstreamMeter:
    """Records one request's metrics. Only its wait in the throttle counts as queueing, since a
    wait inside the engine cannot be seen."""

    def __init__(self, row: RequestStats) -> None:
        self.output_tokens = 0
        self._row = row
        self._stopwatch = new_stopwatch()
        self._last_chunk_at: float | None = None
        self._usage = 0, 0

    def sent(self) -> None:
        self._stopwatch.admit(time.monotonic())

    def withdrawn(self) -> None:
        self._stopwatch.requeue(time.monotonic())
        self._row.preemptions += 1

    def replied(self, reply: object) -> None:
        self.output_tokens = output_tokens(reply)
        self._row.output_tokens += self.output_tokens
        self._count_prompt(reply)

    def streamed(self, chunks: list[Json]) -> None:
        """A chunk counts as a token, since few streams report their usage."""
        row, now = self._row, time.monotonic()
        for chunk in chunks:
            if self._last_chunk_at is None:
                row.first_token.observe(now - self._stopwatch.asked_at)
            else:
                row.between_tokens.observe(now - self._last_chunk_at)
            self._last_chunk_at = now
            self._count_prompt(chunk)
        row.output_tokens += len(chunks)
        self.output_tokens += len(chunks)

    def _count_prompt(self, reply: object) -> None:
        """Some engines repeat the usage in every chunk."""
        if (usage := prompt_tokens(reply)) > self._usage:
            self._row.prompt_tokens += usage[0] - self._usage[0]
            self._row.cached_tokens += max(0, usage[1] - self._usage[1])
            self._usage = usage


class ThrottleGate:
    """The asyncio side of `Throttle`: it holds requests back, and aborts withdrawn ones."""

    def __init__(self, throttle: Throttle) -> None:
        self.stats = StatsTable()
        self._throttle = throttle
        self._waiting: dict[UpstreamRequest, asyncio.Event] = {}
        self._attempts: dict[UpstreamRequest, asyncio.Timeout] = {}
        self._tick: asyncio.TimerHandle | None = None

    @contextmanager
    def admit(self, request: UpstreamRequest) -> Iterator[UpstreamMeter]:
        """The throttle has the request for the length of the block, which must read its reply."""
        meter = UpstreamMeter(self.stats.row(request.urgency.tenant, request.urgency.priority))
        self._throttle.add(request, time.monotonic())
        try:
            self._decide()
            yield meter
            self._throttle.finished(request, meter.output_tokens, time.monotonic())
        finally:
            self._throttle.remove(request, time.monotonic())
            self._decide()

    async def send(
        self, request: UpstreamRequest, attempt: Callable[[], Awaitable[T]], meter: UpstreamMeter
    ) -> T:
        """Runs `attempt` once the throttle allows, and again after a failure or a withdrawal."""
        while True:
            await self._wait_until_sent(request)
            meter.sent()
            abort = self._attempts[request] = asyncio.timeout(None)
            try:
                async with abort:
                    answer = await retrying(attempt, partial(self._refused, request))
            except TimeoutError:
                if not abort.expired():
                    raise
                meter.withdrawn()
            else:
                self._throttle.answered(request, time.monotonic())
                return answer
            finally:
                self._attempts.pop(request, None)

    async def _wait_until_sent(self, request: UpstreamRequest) -> None:
        while request.sent_at is None:  # it may be withdrawn before this task has woken
            sent = self._waiting[request] = asyncio.Event()
            try:
                await sent.wait()
            finally:
                del self._waiting[request]

    def _refused(self, request: UpstreamRequest) -> None:
        self._throttle.refused(request, time.monotonic())
        self._decide()

    def _decide(self) -> None:
        withdraw, send = self._throttle.decide(time.monotonic())
        for request in withdraw:
            if abort := self._attempts.pop(request, None):
                abort.reschedule(0)
        for request in send:
            if sent := self._waiting.get(request):
                sent.set()
        if self._tick:
            self._tick.cancel()
        if self._throttle.has_bulk_work:
            self._tick = asyncio.get_running_loop().call_later(TICK_SECONDS, self._decide)
