"""Which requests are inside an engine that has no priorities, and which wait outside it."""

from math import inf
from typing import NamedTuple

from headway.scheduling.queue import FairQueue
from headway.scheduling.starvation import Starvation
from headway.scheduling.upstream.limits import (
    BulkConcurrencyLimit,
    SaturationLimit,
    UpstreamRequest,
)

QUIET_SECONDS = 30
"""For this long after an urgent request, another is expected."""


class ThrottleDecision(NamedTuple):
    withdraw: list[UpstreamRequest]
    """Requests to abort. Each returns to its old place in the queue."""
    send: list[UpstreamRequest]


class Throttle:
    """Gives priorities to an engine that has none, by holding bulk requests outside it.

    Urgent requests, meaning all above bulk, are sent as they arrive. Bulk requests fill the engine,
    but keep to `BulkConcurrencyLimit` while urgent ones are about. Call `decide` after every event,
    and several times a second while it `has_bulk_work`.
    """

    def __init__(self, starvation: Starvation) -> None:
        # Bulk requests. Those in flight are the queue's taken items.
        self._queue = FairQueue[UpstreamRequest]()
        # The same requests by priority, oldest first.
        self._arrivals: dict[float, dict[UpstreamRequest, None]] = {}
        self._bulk: dict[UpstreamRequest, None] = {}  # in flight
        self._urgent: dict[UpstreamRequest, None] = {}
        self._saturation = SaturationLimit()
        self._bulk_limit = BulkConcurrencyLimit()
        self._starvation = starvation
        self._protected: UpstreamRequest | None = None  # starved, and never withdrawn
        self._urgent_at = self._decided_at = -inf

    @property
    def has_bulk_work(self) -> bool:
        return bool(self._arrivals)

    def add(self, request: UpstreamRequest, now: float) -> None:
        priority = request.urgency.priority
        if request.is_bulk:
            self._queue.push(request, priority, request.urgency.tenant)
            self._arrivals.setdefault(priority, {})[request] = None
            self._starvation.arrived(priority, now)
        else:
            request.sent_at = now
            self._urgent[request] = None

    def answered(self, request: UpstreamRequest, now: float) -> None:
        """The reply has begun, so the request cannot be restarted. This overrides a withdrawal."""
        request.answered_at = now
        if request.sent_at is None:
            self._send(request, now)

    def refused(self, request: UpstreamRequest, now: float) -> None:
        """The engine had no room for the request, which stays in flight while it backs off."""
        if request.sent_at is not None and self._bulk:
            self._saturation.refused(request.sent_at, len(self._bulk), now)
            if not request.is_bulk:
                self._bulk_limit.cut(len(self._bulk), now)

    def finished(self, request: UpstreamRequest, output_tokens: int, now: float) -> None:
        """The whole reply has come. The request must still be removed."""
        if not request.is_bulk:
            self._bulk_limit.finished(request, output_tokens, now)
            return
        self._queue.charge(request, output_tokens)
        if request.sent_at is not None and len(self._bulk) >= self._saturation.size:
            self._saturation.finished(request.sent_at, request.work(output_tokens), now)

    def remove(self, request: UpstreamRequest, now: float) -> None:
        """The request has finished, failed or been cancelled, whether waiting or in flight."""
        if not request.is_bulk:
            del self._urgent[request]
            self._urgent_at = now
            return
        priority = request.urgency.priority
        if request is self._protected and request.sent_at is not None:
            self._starvation.served_starved([priority], now - request.sent_at)
            self._protected = None
        self._queue.remove(request)
        self._bulk.pop(request, None)
        del self._arrivals[priority][request]
        if not self._arrivals[priority]:
            del self._arrivals[priority]
            self._starvation.left(priority)

    def decide(self, now: float) -> ThrottleDecision:
        self._record_service(now)
        if self._bulk and any(self._bulk_limit.is_stalled(each, now) for each in self._urgent):
            self._bulk_limit.cut(len(self._bulk), now)
        decision = ThrottleDecision(self._withdraw(), self._send_starved(now) + self._fill(now))
        for request in self._urgent:
            request.concurrent_bulk = max(request.concurrent_bulk, len(self._bulk))
        return decision

    def _withdraw(self) -> list[UpstreamRequest]:
        """Withdraws the least urgent and newest requests, which have the least work to lose."""
        excess = len(self._bulk) - self._bulk_limit.size
        if not self._urgent or excess <= 0:
            return []
        unanswered = (each for each in self._bulk if each.answered_at is None)
        candidates = [each for each in unanswered if each is not self._protected]
        withdrawn = sorted(candidates, key=self._queue.seniority)[-excess:]
        for request in withdrawn:
            request.sent_at, request.was_withdrawn = None, True
            del self._bulk[request]
            self._queue.put_back(request)
        return withdrawn

    def _fill(self, now: float) -> list[UpstreamRequest]:
        limit = self._saturation.size
        if self._urgent:
            limit = min(limit, self._bulk_limit.size)
        elif now - self._urgent_at < QUIET_SECONDS:
            limit = min(limit, max(1, self._bulk_limit.size))
        sent = []
        while len(self._bulk) < limit and (request := self._queue.peek()):
            sent.append(self._send(request, now))
        return sent

    def _record_service(self, now: float) -> None:
        """A priority is served while its oldest request is on its first attempt. Later attempts do
        not count, since one that is withdrawn again and again gets nowhere."""
        served = []
        for priority, requests in self._arrivals.items():
            oldest = next(iter(requests))
            if oldest in self._bulk and not oldest.was_withdrawn and oldest is not self._protected:
                served.append(priority)
        self._starvation.served(served, 0 if self._protected else now - self._decided_at, now)
        self._decided_at = now

    def _send_starved(self, now: float) -> list[UpstreamRequest]:
        if self._protected or (priority := self._starvation.due(now)) is None:
            return []
        oldest = next(iter(self._arrivals[priority]))
        if oldest in self._bulk:
            self._starvation.served_starved([priority], 0)  # it may get through by itself
            return []
        self._protected = oldest
        return [self._send(oldest, now)]

    def _send(self, request: UpstreamRequest, now: float) -> UpstreamRequest:
        request.sent_at = now
        self._bulk[request] = None
        self._queue.take(request)
        self._queue.charge(request, request.work(0))
        return request
