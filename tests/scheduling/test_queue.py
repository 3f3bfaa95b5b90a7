from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from headway.scheduling.queue import FEW_TENANTS, FairQueue


def serve(queue, cost=1):
    item = queue.peek()
    queue.charge(item, cost)
    queue.remove(item)
    return item


def flood(queue, tenant, count, priority=0):
    for number in range(count):
        queue.push((tenant, priority, number), priority, tenant)


def test_the_lowest_priority_goes_first_and_then_the_earliest():
    queue = FairQueue()
    for item, priority in enumerate([1, 1, 2, 10, 0, -0.5, 1]):
        queue.push(item, priority)
    assert [serve(queue) for _ in range(7)] == [5, 4, 0, 1, 6, 2, 3]
    assert queue.peek() is None


def test_tenants_are_served_equally_in_cost_not_in_items():
    queue = FairQueue()
    flood(queue, "large", 100)
    flood(queue, "small", 100)
    served = Counter(serve(queue, 4 if queue.peek()[0] == "large" else 1)[0] for _ in range(50))
    assert served == {"large": 10, "small": 40}


def test_a_newcomer_does_not_shut_out_a_tenant_that_was_served_for_long():
    queue = FairQueue()
    flood(queue, "old", 1100)
    flood(queue, "starved", 1, priority=10)
    for _ in range(1000):
        serve(queue)
    flood(queue, "new", 100)
    assert Counter(serve(queue)[0] for _ in range(20)) == {"old": 10, "new": 10}


def test_an_item_that_is_put_back_keeps_its_place():
    queue = FairQueue()
    for item in "abc":
        queue.push(item, 0)
    queue.take("a")
    assert (queue.peek(), len(queue)) == ("b", 2)
    queue.put_back("a")
    assert queue.peek() == "a"


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["push", "push", "toggle", "remove", "charge"]),
            st.integers(0, 1000),
            st.sampled_from("abc"),
        ),
        max_size=200,
    ),
    st.sampled_from([0, 2 * FEW_TENANTS]),
)
def test_the_head_is_always_the_best_ranked_waiting_item(script, other_tenants):
    queue, waiting = FairQueue(), {}
    for number in range(-other_tenants, 0):
        queue.push(number, 0, str(number))
        waiting[number] = True
    for number, (action, choice, tenant) in enumerate(script):
        if action == "push" or not waiting:
            queue.push(number, choice % 3, tenant)
            waiting[number] = True
        else:
            item = list(waiting)[choice % len(waiting)]
            if action == "toggle":
                (queue.take if waiting[item] else queue.put_back)(item)
                waiting[item] = not waiting[item]
            elif action == "remove":
                queue.remove(item)
                del waiting[item]
            else:
                queue.charge(item, choice - 100)
        expected = [item for item in waiting if waiting[item]]
        assert sorted(queue) == expected
        assert queue.peek() == min(expected, key=queue.rank, default=None)
