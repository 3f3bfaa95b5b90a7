"""Counts and times one request to an upstream engine, as far as that can be seen from outside."""

import time

from headway.hosting.upstream.replies import output_tokens, prompt_tokens
from headway.protocols.parsing import Json
from headway.runtime.scope import new_stopwatch
from headway.telemetry.stats import RequestStats


class FlightMeter:
    """Its queue is the throttle's. A wait inside the engine looks like work."""

    def __init__(self, row: RequestStats) -> None:
        self._row = row
        self._watch = new_stopwatch()
        self._last_chunk_at: float | None = None
        self._usage = 0, 0

    def sent(self) -> None:
        self._watch.admit(time.monotonic())

    def withdrawn(self) -> None:
        self._watch.requeue(time.monotonic())
        self._row.preemptions += 1

    def replied(self, reply: object) -> None:
        self._row.output_tokens += output_tokens(reply)
        self._count_prompt(reply)

    def streamed(self, chunks: list[Json]) -> None:
        """A chunk counts as a token."""
        row, now = self._row, time.monotonic()
        for chunk in chunks:
            if self._last_chunk_at is None:
                row.first_token.observe(now - self._watch.asked_at)
            else:
                row.between_tokens.observe(now - self._last_chunk_at)
            self._last_chunk_at = now
            self._count_prompt(chunk)
        row.output_tokens += len(chunks)

    def _count_prompt(self, reply: object) -> None:
        """Some engines repeat the usage in every chunk."""
        if (usage := prompt_tokens(reply)) > self._usage:
            self._row.prompt_tokens += usage[0] - self._usage[0]
            self._row.cached_tokens += max(0, usage[1] - self._usage[1])
            self._usage = usage
