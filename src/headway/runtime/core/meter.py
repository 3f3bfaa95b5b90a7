"""Counts and times a served actor's calls."""

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from headway.exceptions import DeadlineExceeded, InvalidRequest
from headway.runtime.scope import Waited
from headway.scheduling.slots import CONTROL
from headway.telemetry.stats import RequestOutcome, StatsSnapshot, StatsTable
from headway.urgency import Urgency

if TYPE_CHECKING:
    from headway.runtime.core.actor_server import IncomingCall


_NOTES = 64


class Meter:
    """Hold the loop's lock.

    An actor that has just been woken finds little in the CPU's caches. So a call only leaves a
    note, and the notes go into the buckets many at a time.
    """

    def __init__(self) -> None:
        self._sheet = StatsTable()
        self._notes: list[tuple[Urgency, RequestOutcome, float, float, float]] = []

    def ended(self, call: "IncomingCall", outcome: RequestOutcome) -> None:
        scope, now = call.scope, time.monotonic()
        later, device = scope.delays.own(now) if scope.delays else (0, 0)
        queue = (call.started_at or now) - scope.asked_at + later
        self._notes.append((call.urgency, outcome, now - scope.asked_at, queue, device))
        if len(self._notes) == _NOTES:
            self._enter_notes()

    def read(self, unanswered: Iterable["IncomingCall"]) -> StatsSnapshot:
        self._enter_notes()
        reading = StatsSnapshot(self._sheet.increments())
        for call in unanswered:
            urgency, delays = call.urgency, call.scope.delays
            if urgency.priority != CONTROL:
                is_queued = not call.started_at or (delays and delays.is_queued)
                counts = reading.queued if is_queued else reading.running
                counts[self._sheet.labels(urgency.tenant, urgency.priority)] += 1
        return reading

    def _enter_notes(self) -> None:
        for urgency, outcome, seconds, queue, device in self._notes:
            if urgency.priority != CONTROL:
                row = self._sheet.row(urgency.tenant, urgency.priority)
                row.outcomes[outcome] += 1
                row.queue_wait.observe(queue)
                row.device_wait_seconds += device
                if outcome == "completed":
                    row.duration.observe(seconds)
        self._notes.clear()


def waited(call: "IncomingCall") -> Waited | None:
    """So far, if the caller wants to know."""
    scope = call.scope
    if not (scope.delays and scope.delays.is_wanted):
        return None
    queue, device = scope.delays.whole(now := time.monotonic())
    return queue + (call.started_at or now) - scope.asked_at, device


def outcome_of(error: BaseException) -> RequestOutcome:
    if isinstance(error, DeadlineExceeded):
        return "expired"
    return "invalid" if isinstance(error, InvalidRequest) else "failed"
