"""Counts and times a served actor's calls."""

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

from headway.exceptions import DeadlineExceeded, InvalidRequest
from headway.figures import Outcome, Reading, Sheet
from headway.runtime.delays import Waited
from headway.scheduling.slots import CONTROL

if TYPE_CHECKING:
    from headway.runtime.core.reception import IncomingCall


class Meter:
    """Hold the loop's lock."""

    def __init__(self) -> None:
        self._sheet = Sheet()

    def ended(self, call: "IncomingCall", outcome: Outcome) -> None:
        urgency, scope, now = call.urgency, call.scope, time.monotonic()
        if urgency.priority == CONTROL:
            return
        row = self._sheet.row(urgency.tenant, urgency.priority)
        queue = (call.started_at or now) - scope.asked_at
        if scope.delays:
            later, device = scope.delays.own(now)
            queue += later
            row.device_wait_seconds += device
        row.outcomes[outcome] += 1
        row.queue_wait.observe(queue)
        if outcome == "completed":
            row.duration.observe(now - scope.asked_at)

    def read(self, unanswered: Iterable["IncomingCall"]) -> Reading:
        reading = Reading(self._sheet.news())
        for call in unanswered:
            urgency, delays = call.urgency, call.scope.delays
            if urgency.priority != CONTROL:
                is_queued = not call.started_at or (delays and delays.is_queued)
                counts = reading.queued if is_queued else reading.running
                counts[self._sheet.lane(urgency.tenant, urgency.priority)] += 1
        return reading


def waited(call: "IncomingCall") -> Waited | None:
    """So far, if the caller wants to know."""
    scope = call.scope
    if not (scope.delays and scope.delays.is_wanted):
        return None
    queue, device = scope.delays.whole(now := time.monotonic())
    return queue + (call.started_at or now) - scope.asked_at, device


def outcome_of(error: BaseException) -> Outcome:
    if isinstance(error, DeadlineExceeded):
        return "expired"
    return "invalid" if isinstance(error, InvalidRequest) else "failed"
