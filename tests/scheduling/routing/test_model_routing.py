import random

from headway.scheduling.routing.balancing import (
    HOLDER_SECONDS,
    MAX_WAITING_FOR_HOLDERS,
    Balancer,
    PendingCall,
)
from headway.urgency import Urgency


def balancer_of(window, **models):
    balancer = Balancer(lambda id: (0, 0, 0))
    balancer.window = window
    balancer.set_replicas(models)
    for id, held in models.items():
        if held is not None:
            balancer.models.report(id, frozenset(held))
    return balancer


def send(balancer, model, priority=0):
    call = PendingCall(None, Urgency(priority), None, model=model)
    if not balancer.add(call, 0):
        list(balancer.release(0, call))
    return call


def test_a_new_model_goes_where_fewest_are_and_later_calls_follow_it():
    balancer = balancer_of(5, a=[1, 2], b=[3])
    assert [send(balancer, model).replica.id for model in (4, 4, 4, 1, 3)] == list("bbbab")


def test_a_call_waits_to_hear_which_replica_has_its_model():
    balancer = balancer_of(5, a=[], b=None)
    call = send(balancer, 1)
    assert call.replica is None
    balancer.models.report("b", frozenset([1]))
    assert [each.replica.id for each in balancer.release(0)] == ["b"]


def test_a_call_waits_a_while_for_a_busy_holder_and_blocks_no_other():
    balancer = balancer_of(1, a=[1], b=[2])
    _, waiting, cancelled = (send(balancer, 1) for _ in range(3))
    assert send(balancer, 1, priority=-10).replica.id == "a"
    other = send(balancer, None)
    assert other.replica.id == "b"
    for call in other, cancelled:
        balancer.remove(call, 0)
    assert list(balancer.release(HOLDER_SECONDS / 2)) == []
    assert list(balancer.release(HOLDER_SECONDS)) == [waiting]
    assert (waiting.replica.id, balancer.held) == ("b", 0)


def test_a_model_with_a_long_queue_gets_a_copy_at_once():
    balancer = balancer_of(1, a=[1], b=[])
    calls = [send(balancer, 1) for _ in range(MAX_WAITING_FOR_HOLDERS + 2)]
    assert [call.replica.id for call in calls if call.replica] == ["a", "b"]


def test_saturated_replicas_keep_their_own_models():
    balancer, draw = balancer_of(2, a=[0, 1], b=[2, 3]), random.Random(0)
    calls = [send(balancer, draw.randrange(4)) for _ in range(60)]
    running = [call for call in calls if call.replica]
    while running:
        balancer.remove(ended := running.pop(draw.randrange(len(running))), 0)
        running += balancer.release(0, ended)
    assert all(call.replica.id == "aabb"[call.model] for call in calls)
