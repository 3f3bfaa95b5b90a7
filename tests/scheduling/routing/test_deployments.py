"""Balancing, scaling and device turns, on a fake clock."""

from collections import Counter
from math import inf

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway.scheduling.routing.balancing import Balancer, PendingCall
from headway.scheduling.routing.scaling import Autoscaler, AutoscalingConfig
from headway.scheduling.slots import Slots, class_index
from headway.scheduling.turns import HOLD_OFF_SECONDS, StarvationTimer, TurnRequest, next_turn
from headway.urgency import Urgency


def balancer(replicas, window):
    made = Balancer(lambda id: (0, 0, 0))
    made.window = window
    made.set_replicas(replicas)
    return made


def add(to, priority=0, tenant="", now=0):
    call = PendingCall(None, Urgency(priority, None, tenant), None)
    to.add(call, now)
    list(to.release(now, call))
    return call


EVENTS = st.tuples(st.sampled_from([-2, -1, 0, 1, 2]), st.sampled_from("ab")) | st.integers(0, 99)


@given(st.lists(EVENTS, max_size=80))
def test_a_call_is_held_only_while_every_replica_has_a_full_window_for_its_group(events):
    routes, live = balancer("xy", 2), []
    for event in events:
        if isinstance(event, tuple):
            live.append(add(routes, *event))
        elif live:
            routes.remove(ended := live.pop(event % len(live)), 0)
            list(routes.release(0, ended))
        for held in routes.held_calls():
            ahead = [
                t
                for t in live
                if t.group is held.group and t.urgency.priority <= held.urgency.priority
            ]
            sent = Counter(call.replica.id for call in ahead if call.replica)
            assert min(sent["x"], sent["y"]) >= 2
    assert (routes.unfinished, routes.held) == (len(live), sum(not t.replica for t in live))


def test_the_least_urgent_and_newest_of_the_tenant_with_most_held_is_shed():
    routes = balancer([], 1)
    flood = [add(routes, priority, "flood") for priority in (5, 5, 0)]
    for _ in range(2):
        add(routes, 10, "quiet")
    assert routes.to_shed() is flood[1]


def follow(config, loads, replicas=1):
    scaler = Autoscaler()
    return [
        replicas := scaler.decide(config, replicas, load, now) for now, load in enumerate(loads)
    ]


def test_scaling_waits_out_its_delays_but_leaves_zero_at_once():
    config = AutoscalingConfig(
        min_replicas=0, max_replicas=4, upscale_delay_s=2, downscale_delay_s=3, look_back_period_s=1
    )
    assert follow(config, [6, 6, 2, 6, 6, 6, 99, 99, 99]) == [1, 1, 1, 1, 1, 3, 4, 4, 4]
    assert follow(config, [0, 0, 0.01, 0, 0, 0, 0, 0, 0.01]) == [1, 1, 1, 1, 1, 1, 0, 0, 1]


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


def test_a_slot_that_is_kept_for_a_class_is_closed_to_worse_work_unless_that_starves():
    slots = Slots(1, reserved_for=class_index(0))
    assert [slots.has_room(priority) for priority in (-1, 0, 1)] == [True, True, False]
    assert slots.has_room(1, starved=True)
