"""Which requests are inside an engine that has no priorities, and which wait outside it."""

from math import inf
from typing import NamedTuple

from headway.scheduling.queue import FairQueue
from headway.scheduling.starvation import Starvation
from headway.scheduling.upstream.limits import BulkConcurrencyLimit, Saturation, UpstreamRequest

QUIET_SECONDS = 30
"""For this long after an urgent request, another is expected."""


class Decision(NamedTuple):
    withdraw: list[UpstreamRequest]
    """They wait again, each in the place that it had."""
    send: list[UpstreamRequest]


class Throttle:
    """Urgent requests, which are all that are better than bulk, are sent as they arrive.

    Bulk ones fill the engine, or with urgent work about, only their allowance. Call `decide` after
    every event, and several times a second while it `has_bulk_work`.
    """

    def __init__(self, starvation: Starvation) -> None:
        self._queue = FairQueue[
            UpstreamRequest
        ]()  # of bulk requests; those in flight are its taken items
        self._arrivals: dict[
            float, dict[UpstreamRequest, None]
        ] = {}  # the same by priority, oldest first
        self._bulk: dict[UpstreamRequest, None] = {}  # in flight
        self._urgent: dict[UpstreamRequest, None] = {}
        self._saturation = Saturation()
        self._allowance = BulkConcurrencyLimit()
        self._starvation = starvation
        self._ward: UpstreamRequest | None = None  # runs as relief, and is never withdrawn
        self._urgent_at = self._decided_at = -inf

    @property
    def has_bulk_work(self) -> bool:
        return bool(self._arrivals)

    def add(self, flight: UpstreamRequest, now: float) -> None:
        priority = flight.urgency.priority
        if flight.is_bulk:
            self._queue.push(flight, priority, flight.urgency.tenant)
            self._arrivals.setdefault(priority, {})[flight] = None
            self._starvation.arrived(priority, now)
        else:
            flight.sent_at = now
            self._urgent[flight] = None

    def answered(self, flight: UpstreamRequest, now: float) -> None:
        """Its reply has begun, and so cannot begin again. This may overtake a withdrawal."""
        flight.answered_at = now
        if flight.sent_at is None:
            self._send(flight, now)

    def refused(self, flight: UpstreamRequest, now: float) -> None:
        """The engine had no room for it. It keeps its place while it backs off."""
        if flight.sent_at is not None and self._bulk:
            self._saturation.refused(flight.sent_at, len(self._bulk), now)
            if not flight.is_bulk:
                self._allowance.cut(len(self._bulk), now)

    def finished(self, flight: UpstreamRequest, output_tokens: int, now: float) -> None:
        """Its whole reply has come. It must still be removed."""
        if not flight.is_bulk:
            self._allowance.finished(flight, output_tokens, now)
            return
        self._queue.charge(flight, output_tokens)
        if flight.sent_at is not None and len(self._bulk) >= self._saturation.size:
            self._saturation.finished(flight.sent_at, flight.work(output_tokens), now)

    def remove(self, flight: UpstreamRequest, now: float) -> None:
        """It has finished, failed or been cancelled, whether waiting or in flight."""
        if not flight.is_bulk:
            del self._urgent[flight]
            self._urgent_at = now
            return
        priority = flight.urgency.priority
        if flight is self._ward and flight.sent_at is not None:
            self._starvation.served_starved([priority], now - flight.sent_at)
            self._ward = None
        self._queue.remove(flight)
        self._bulk.pop(flight, None)
        del self._arrivals[priority][flight]
        if not self._arrivals[priority]:
            del self._arrivals[priority]
            self._starvation.left(priority)

    def decide(self, now: float) -> Decision:
        self._note_service(now)
        if self._bulk and any(self._allowance.is_stalled(each, now) for each in self._urgent):
            self._allowance.cut(len(self._bulk), now)
        decision = Decision(self._withdraw(), self._relieve(now) + self._fill(now))
        for flight in self._urgent:
            flight.beside = max(flight.beside, len(self._bulk))
        return decision

    def _withdraw(self) -> list[UpstreamRequest]:
        """The least urgent and newest go first. Those have the least to lose."""
        excess = len(self._bulk) - self._allowance.size
        if not self._urgent or excess <= 0:
            return []
        able = [each for each in self._bulk if each.answered_at is None and each is not self._ward]
        withdrawn = sorted(able, key=self._queue.seniority)[-excess:]
        for flight in withdrawn:
            flight.sent_at, flight.was_withdrawn = None, True
            del self._bulk[flight]
            self._queue.put_back(flight)
        return withdrawn

    def _fill(self, now: float) -> list[UpstreamRequest]:
        limit = self._saturation.size
        if self._urgent:
            limit = min(limit, self._allowance.size)
        elif now - self._urgent_at < QUIET_SECONDS:
            limit = min(limit, max(1, self._allowance.size))
        sent = []
        while len(self._bulk) < limit and (flight := self._queue.peek()):
            sent.append(self._send(flight, now))
        return sent

    def _note_service(self, now: float) -> None:
        """A priority is served while its oldest request is on its first flight. Later flights do
        not count, since one that is withdrawn again and again gets nowhere."""
        oldest = {priority: next(iter(flights)) for priority, flights in self._arrivals.items()}
        served = [
            priority
            for priority, flight in oldest.items()
            if flight in self._bulk and not flight.was_withdrawn and flight is not self._ward
        ]
        self._starvation.served(served, 0 if self._ward else now - self._decided_at, now)
        self._decided_at = now

    def _relieve(self, now: float) -> list[UpstreamRequest]:
        if self._ward or (priority := self._starvation.due(now)) is None:
            return []
        oldest = next(iter(self._arrivals[priority]))
        if oldest in self._bulk:
            self._starvation.served_starved([priority], 0)  # it may get through by itself
            return []
        self._ward = oldest
        return [self._send(oldest, now)]

    def _send(self, flight: UpstreamRequest, now: float) -> UpstreamRequest:
        flight.sent_at = now
        self._bulk[flight] = None
        self._queue.take(flight)
        self._queue.charge(flight, flight.work(0))
        return flight
