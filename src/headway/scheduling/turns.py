"""Whose turn it is on a device that several models share."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from headway.scheduling.slots import class_index

HOLD_OFF_SECONDS = 0.005
"""After a turn, worse classes wait this long for that request's next hop."""


class TurnRequest(NamedTuple):
    slot: int
    """Identifies the waiter."""
    priority: float
    since: float
    starved_at: float
    """From this time on, the waiter is starved and goes ahead of better priorities."""


class TurnGrant(NamedTuple):
    slot: int
    at: float
    """When the turn may begin."""
    is_starvation_turn: bool


def next_turn(
    requests: Sequence[TurnRequest], last_priority: float, ended: float, now: float
) -> TurnGrant:
    """`last_priority` is that of the turn that `ended` last."""
    best = min(requests, key=lambda each: (each.priority, each.since))
    held_off = class_index(best.priority) > class_index(last_priority)
    at = ended + HOLD_OFF_SECONDS if held_off else -inf
    starved = min(requests, key=lambda each: each.starved_at)
    if starved.starved_at <= now and (starved is not best or at > now):
        return TurnGrant(starved.slot, -inf, is_starvation_turn=True)
    return TurnGrant(best.slot, at, is_starvation_turn=False)


class StarvationTimer:
    """Tracks when one waiter starves. It stays starved until it wins a turn on its priority."""

    def __init__(self, seconds: float, share: float) -> None:
        self._seconds = seconds
        self._share = share
        self._starved_at: float | None = None
        self._asked = -inf

    def starved_at(self, now: float) -> float:
        """Call it whenever the waiter asks for the device."""
        if self._starved_at is None or now - self._asked > 1:  # it had nothing to do meanwhile
            self._starved_at = now + self._seconds if self._share else inf
        self._asked = now
        return self._starved_at

    def served(self, seconds: float, now: float, *, was_starved: bool) -> None:
        """After a starvation turn, the next is due when that keeps the waiter at its share."""
        self._asked = now
        self._starved_at = now + seconds * (1 / self._share - 1) if was_starved else None
