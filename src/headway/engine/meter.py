"""Counts an engine's tokens, and times its requests."""

import time
from dataclasses import dataclass

from headway.engine.messages import Delta, Request
from headway.engine.stage import StepOutput
from headway.scheduling.tokens.kv_cache import KVCacheManager
from headway.scheduling.tokens.sequence import Sequence, Status
from headway.telemetry.stats import KVCacheUsage, RequestStats, StatsSnapshot, StatsTable, Stopwatch


@dataclass(slots=True)
class _Entry:
    row: RequestStats
    watch: Stopwatch
    is_resumed: bool
    """If so, its prompt and its first token have been counted."""
    last_token_at: float | None = None
    device_clock: float | None = None
    """The meter's, when this was last brought up to date. None while it has no slot."""


class EngineMeter:
    """A request without a slot is in the queue. With one, it waits for the device whenever the
    engine does, or runs a step that it is not in. Any thread may `read`."""

    def __init__(self, cache: KVCacheManager) -> None:
        self.device_clock = 0.0
        """The seconds that the engine has spent waiting for steps to run."""
        self._cache = cache
        self._sheet = StatsTable()
        self._entries: dict[Sequence, _Entry] = {}

    def added(self, sequence: Sequence, request: Request, now: float) -> None:
        row = self._sheet.row(request.urgency.tenant, request.urgency.priority)
        watch = request.stopwatch or Stopwatch()
        watch.requeue(now)
        self._entries[sequence] = _Entry(row, watch, is_resumed=bool(request.output))

    def moved(self, sequence: Sequence) -> None:
        """Its status has changed."""
        entry, now = self._entries[sequence], time.monotonic()
        if entry.device_clock is not None:
            entry.watch.device += self.device_clock - entry.device_clock
            entry.device_clock = None
        if sequence.status is Status.RUNNING:
            entry.watch.admit(now)
            entry.device_clock = self.device_clock
        elif sequence.status is Status.PREEMPTED:
            entry.watch.requeue(now)
            entry.row.preemptions += 1
        else:
            entry.watch.stop(now)
            del self._entries[sequence]

    def stepped(
        self, sequence: Sequence, delta: Delta | None, step: StepOutput, now: float
    ) -> None:
        """A step that it was in has ended."""
        entry = self._entries[sequence]
        if (waited := self.device_clock - (entry.device_clock or 0) - step.seconds) > 0:
            entry.watch.device += waited
        entry.device_clock = self.device_clock
        row = entry.row
        row.pauses += step.was_paused
        if delta is None or delta.error:
            return
        row.output_tokens += delta.token is not None
        if entry.last_token_at:
            row.between_tokens.observe(now - entry.last_token_at)
        elif not entry.is_resumed:
            row.first_token.observe(now - entry.watch.asked_at)
            row.prompt_tokens += sequence.prompt_len
            row.cached_tokens += sequence.cached_tokens
        entry.last_token_at = now

    def read(self) -> StatsSnapshot:
        pool, size = self._cache.pool, self._cache.page_size
        kv = KVCacheUsage((pool.size - pool.unheld) * size, pool.idle * size, pool.size * size)
        return StatsSnapshot(self._sheet.increments(), kv=kv)
