from hypothesis import given
from hypothesis import strategies as st

from headway.scheduling.starvation import Starvation
from headway.scheduling.tokens.batcher import Batcher, BatcherRequest
from headway.urgency import Urgency


def batcher_of(*requests):
    batcher = Batcher(100, Starvation(seconds=10, share=0.05))
    for each in requests:
        batcher.add(each, now=0)
    return batcher


def request(lengths, priority=0, tenant="default"):
    return BatcherRequest(Urgency(priority, tenant=tenant), lengths)


def run(batcher, now=0):
    batch = batcher.plan(now)
    batcher.commit(batch, 1, now)
    return batch.spans


def test_batches_fill_by_tokens_across_requests_and_a_long_sequence_goes_alone():
    a, b = request([60, 30, 30]), request([70, 150, 1])
    batcher = batcher_of(a, b)
    assert [run(batcher) for _ in range(4)] == [
        {a: range(2)},
        {a: range(2, 3), b: range(1)},
        {b: range(1, 2)},
        {b: range(2, 3)},
    ]
    assert batcher.plan(0) is None


def test_a_batch_holds_one_class_in_order_of_priority():
    bulk, urgent, most_urgent = request([10], 10), request([10], -1), request([10], -5)
    batcher = batcher_of(bulk, urgent, most_urgent)
    assert [list(run(batcher)) for _ in range(2)] == [[most_urgent, urgent], [bulk]]


def test_tenants_share_a_batch_by_tokens():
    long, short = request([25] * 9, tenant="a"), request([5] * 99, tenant="b")
    assert run(batcher_of(long, short)) == {long: range(2), short: range(10)}


def test_a_paused_batch_returns_after_more_urgent_classes_unless_its_requests_are_gone():
    first, second, urgent = request([10], 10), request([10], 10), request([10], -10)
    batcher = batcher_of(first, second)
    paused = batcher.plan(0)
    batcher.add(urgent, 0)
    assert list(run(batcher)) == [urgent]
    batcher.remove(first)
    assert batcher.plan(0) is paused
    batcher.remove(second)
    assert batcher.plan(0) is None


def test_starved_priorities_share_a_twentieth_of_the_time():
    urgent, normal, bulk = (request([100] * 1000, priority) for priority in (-10, 0, 10))
    batcher = batcher_of(urgent, normal, bulk)
    served = [next(iter(run(batcher, now))) for now in range(410)]
    assert set(served[:10]) == {urgent}
    assert (served.count(normal), served.count(bulk)) == (10, 10)


REQUESTS = st.tuples(
    st.lists(st.integers(1, 120), min_size=1, max_size=6),
    st.sampled_from([-10, -1, 0, 5, 10]),
    st.sampled_from("ab"),
)


@given(st.lists(REQUESTS | st.sampled_from(["run", "pause", "cancel"]), max_size=60))
def test_every_sequence_of_a_request_that_stays_runs_once_and_in_order(events):
    batcher, ran, ended = batcher_of(), {}, []
    for now, event in enumerate([*events, *["run"] * 360]):
        if isinstance(event, tuple):
            ran[new := request(*event)] = []
            batcher.add(new, now)
        elif event == "cancel":
            if victim := next((each for each in ran if each not in ended), None):
                batcher.remove(victim)
                del ran[victim]
        elif (batch := batcher.plan(now)) and event == "run":
            lengths = [each.lengths[i] for each, span in batch.spans.items() for i in span]
            assert sum(lengths) <= 100 or len(lengths) == 1
            assert {each.urgency.priority_class for each in batch.spans} == {batch.priority_class}
            for each, span in batch.spans.items():
                ran.get(each, []).extend(span)
            ended += batcher.commit(batch, 1, now)
    assert len(ended) == len(ran)
    assert all(ran[each] == list(range(len(each.lengths))) for each in ended)
