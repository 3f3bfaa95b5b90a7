"""Whose turn it is on a device that several models share."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from headway.scheduling.slots import class_index

HOLD_OFF_SECONDS = 0.005
"""After a turn, worse classes wait this long for that request's next hop."""


class TurnRequest(NamedTuple):
    seat: int
    priority: float
    since: float
    starved_at: float
    """From then on it is owed a turn of relief."""


class Grant(NamedTuple):
    seat: int
    at: float
    """When the turn may begin."""
    is_starvation_step: bool


def next_turn(
    claims: Sequence[TurnRequest], last_priority: float, ended: float, now: float
) -> Grant:
    """`last_priority` is that of the turn that `ended` last."""
    best = min(claims, key=lambda claim: (claim.priority, claim.since))
    held_off = class_index(best.priority) > class_index(last_priority)
    at = ended + HOLD_OFF_SECONDS if held_off else -inf
    starved = min(claims, key=lambda claim: claim.starved_at)
    if starved.starved_at <= now and (starved is not best or at > now):
        return Grant(starved.seat, -inf, is_starvation_step=True)
    return Grant(best.seat, at, is_starvation_step=False)


class StarvationTimer:
    """One seat's record of going unserved. It stays starved until it is served in its own right."""

    def __init__(self, seconds: float, share: float) -> None:
        self._seconds = seconds
        self._share = share
        self._starved_at: float | None = None
        self._asked = -inf

    def starved_at(self, now: float) -> float:
        """Call it whenever the seat asks for the device."""
        if self._starved_at is None or now - self._asked > 1:  # it had nothing to do meanwhile
            self._starved_at = now + self._seconds if self._share else inf
        self._asked = now
        return self._starved_at

    def served(self, seconds: float, now: float, *, as_relief: bool) -> None:
        self._asked = now
        self._starved_at = now + seconds * (1 / self._share - 1) if as_relief else None
