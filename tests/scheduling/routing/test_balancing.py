"""Which replica gets a call, and which call is shed."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from headway.scheduling.routing.balancing import Balancer, PendingCall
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
