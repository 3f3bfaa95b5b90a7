"""Tells the controller of the calls that a router holds or has dropped, which no replica knows."""

import time
from collections.abc import Callable, Mapping

from headway.runtime.loop import Loop
from headway.runtime.routing import RoutedCall
from headway.telemetry.stats import RequestOutcome, StatsSnapshot, StatsTable

TELL_SECONDS = 0.5


class Backlog:
    """The controller cannot call a router, so this speaks up, but only while calls are held.

    Hold the loop's lock.
    """

    def __init__(
        self,
        loop: Loop,
        depths: Callable[[], Mapping[tuple[str, float], int]],
        tell: Callable[[StatsSnapshot], None],
    ) -> None:
        """`depths` gives the held calls, by tenant and priority."""
        self._loop = loop
        self._depths = depths
        self._tell = tell
        self._sheet = StatsTable()
        self._is_ticking = False
        self._told_of_calls = False

    def held(self, call: RoutedCall) -> None:
        call.held_since = call.held_since or time.monotonic()
        self._tick_soon()

    def dropped(self, call: RoutedCall, outcome: RequestOutcome) -> None:
        row = self._sheet.row(call.urgency.tenant, call.urgency.priority)
        row.outcomes[outcome] += 1
        if call.held_since:
            row.queue_wait.observe(time.monotonic() - call.held_since)
        self._tick_soon()

    def tell(self) -> None:
        """If there is anything to tell."""
        reading = StatsSnapshot(self._sheet.increments())
        for (tenant, priority), depth in self._depths().items():
            reading.queued[self._sheet.labels(tenant, priority)] += depth
        if reading.increments or reading.queued or self._told_of_calls:
            self._tell(reading)
        self._told_of_calls = bool(reading.queued)
        if reading.queued:
            self._tick_soon()

    def _tick_soon(self) -> None:
        if not self._is_ticking:
            self._is_ticking = True
            self._loop.at(time.monotonic() + TELL_SECONDS, self._tick)

    def _tick(self) -> None:
        self._is_ticking = False
        self.tell()
