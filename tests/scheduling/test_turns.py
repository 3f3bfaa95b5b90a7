"""Turns on a device, on a fake clock."""

from collections import Counter
from math import inf

import pytest

from headway.scheduling.turns import HOLD_OFF_SECONDS, StarvationTimer, TurnRequest, next_turn


def test_worse_work_holds_off_after_an_urgent_turn_and_equals_do_not():
    assert next_turn([TurnRequest(0, 10, 0, inf)], -10, 5, 5).at == 5 + HOLD_OFF_SECONDS
    equals = [TurnRequest(0, -1, 1, inf), TurnRequest(1, -1, 0, inf)]
    assert next_turn(equals, -10, 5, 5) == (1, -inf, False)


def test_a_starved_waiter_gets_a_twentieth_of_the_device():
    timer, turns = StarvationTimer(10, 0.05), Counter()
    for tick in range(1100):
        now = tick / 10
        requests = [TurnRequest(0, -10, now, inf), TurnRequest(1, 10, 0, timer.starved_at(now))]
        grant = next_turn(requests, -10, now, now)
        turns[grant.slot] += 1
        if grant.slot:
            timer.served(0.1, now + 0.1, was_starved=grant.is_starvation_turn)
    assert turns[1] == pytest.approx(50, abs=3)
