import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway.runtime.scope import Delays
from headway.telemetry.stats import Stopwatch

shares = st.floats(0, 1)


def test_calls_in_a_row_add_up_and_calls_side_by_side_do_not():
    in_a_row, side_by_side = Delays(), Delays()
    for n in range(4):
        in_a_row.add(10 + n, 11 + n, queue=0.5, device=0.25)
        side_by_side.add(10, 11, queue=0.5, device=0.25)
    assert (in_a_row.whole(20), side_by_side.whole(20)) == ((2, 1), (0.5, 0.25))
    assert in_a_row.own(20) == (0, 0)


@given(st.lists(st.tuples(shares, shares, shares, shares)))
def test_waits_never_add_up_to_more_than_has_passed(calls):
    delays = Delays()
    for end, start, waiting, queueing in sorted(calls):
        waited = waiting * end * (1 - start)
        delays.add(start * end, end, queueing * waited, (1 - queueing) * waited)
    assert 0 <= sum(delays.whole(1)) <= 1 + 1e-6


def test_a_call_is_queued_only_while_none_of_its_work_runs():
    delays, first, second = Delays(), Stopwatch(), Stopwatch()
    now = second.began
    delays.follow(first)
    delays.follow(second)
    first.admit(now + 1)
    assert not delays.is_queued
    first.stop(now + 2)
    assert delays.is_queued
    second.admit(now + 5, for_device=2)
    second.requeue(now + 6)
    assert (second.queue(now + 7), second.device) == pytest.approx((4, 2))
