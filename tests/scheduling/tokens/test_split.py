"""How layers are divided among stages, and how steps share a pipeline."""

from collections import Counter
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from headway.scheduling.tokens.split import OVERHEAD, TOLERANCE, ModelFootprint, split
from tests.scheduling.tokens.simulation import Simulation

MB = 10**6
GB = 10**9


def footprint(weights, cache, table, **changes):
    """A dense model, whose work goes with its weights."""
    model = ModelFootprint(weights, cache, table, table, weights, table, range(1, len(weights)))
    return replace(model, **changes)


SMALL = footprint(weights=[7 * MB] * 30, cache=[MB] * 30, table=56 * MB)
LAYER, CACHE = 134 * MB, 4 * MB
LARGE = footprint(weights=[LAYER] * 24, cache=[CACHE] * 24, table=201 * MB)


def counts(shares):
    return [len(share.layers) for share in shares]


def test_the_last_stage_has_fewer_layers_because_it_runs_the_head():
    assert counts(split(SMALL, 2, 1, {"a": 8 * GB})) == [19, 11]


def test_balancing_the_time_adds_little_to_an_even_share_of_memory():
    assert max(counts(split(LARGE, 2, 1, {"a": 8 * GB}))) * LAYER <= 12 * LAYER + TOLERANCE


def test_stages_are_balanced_by_the_weights_of_their_layers_not_by_their_number():
    uneven = footprint(weights=[40 * MB] * 2 + [10 * MB] * 8, cache=[0] * 10, table=0)
    assert counts(split(uneven, 2, 1, {"a": 8 * GB})) == [2, 8]


def test_experts_count_for_their_time_not_their_size():
    model = footprint([4 * MB] * 2 + [20 * MB] * 6, [0] * 8, table=0, work=[4] * 2 + [1] * 6)
    assert counts(split(model, 2, 1, {"a": 8 * GB})) == [2, 6]


def test_a_stage_starts_only_at_a_cut():
    assert counts(split(replace(SMALL, cuts=[3, 7, 12]), 3, 1, {"a": 8 * GB})) == [7, 5, 18]


def test_layers_with_a_large_cache_are_spread_so_that_they_fit():
    uneven = footprint(weights=[10 * MB] * 8, cache=[GB] * 2 + [0] * 6, table=0)
    assert counts(split(uneven, 2, 1, {"a": 2 * GB, "b": 2 * GB})) == [1, 7]


def test_a_small_node_gets_what_it_can_hold():
    shares = split(LARGE, 3, 1, {"small": GB, "large": 3 * GB, "medium": 2 * GB})
    assert {share.nodes: len(share.layers) for share in shares} == {
        ("large",): 10,
        ("small",): 5,
        ("medium",): 9,
    }


def test_a_node_too_small_for_a_layer_is_left_out():
    assert {s.nodes for s in split(LARGE, 2, 1, {"a": 8 * GB, "b": 300 * MB})} == {("a",)}


def test_the_replicas_of_a_stage_are_on_different_nodes():
    shares = split(SMALL, 2, 2, {"a": 8 * GB, "b": 8 * GB})
    assert [set(share.nodes) for share in shares] == [{"a", "b"}] * 2


@given(st.integers(2, 6), st.integers(1, 3), st.lists(st.integers(0, 9000), max_size=6))
def test_a_split_has_every_layer_once_and_overfills_no_node(stages, pipelines, sizes):
    free = {str(index): size * MB for index, size in enumerate(sizes)}
    shares, used = split(LARGE, stages, pipelines, free), Counter()
    for index, share in enumerate(shares):
        size = len(share.layers) * (LAYER + CACHE) + OVERHEAD
        assert share.layers
        assert size + LARGE.head * (index in (0, stages - 1)) <= share.budget
        assert len(share.nodes) == pipelines
        for node in share.nodes:
            used[node] += share.budget
    assert [layer for share in shares for layer in share.layers] == list(range(24 * bool(shares)))
    assert all(used[node] <= free[node] for node in used)
    assert shares or max(free.values(), default=0) < pipelines * (4 * GB + stages * GB // 2)


def decoding(sim, count, **urgency):
    sequences = [sim.add(2, max_tokens=99, **urgency) for _ in range(count)]
    sim.run(until=lambda: all(sim.tokens_of(sequence) > 2 for sequence in sequences))
    return sequences


def test_each_device_has_a_step_with_its_share_of_the_streams():
    sim = Simulation(slots=12, stages=3, depth=3)
    decoding(sim, 12)
    sim.step()
    assert [len(step.chunks) for step in sim.scheduler.unfinished_steps.values()] == [4, 4, 4]


def test_a_bulk_step_stays_paused_while_the_urgent_one_is_at_another_stage():
    sim = Simulation(stages=2, depth=2)
    sim.add(100, priority=10)
    bulk = sim.step(layers=3)
    urgent = sim.add(2, max_tokens=3)
    while sim.tokens_of(urgent) < 3:
        assert sim.step() is not bulk
    assert sim.step() is bulk


def test_a_prefix_is_computed_once_though_a_second_device_is_idle():
    sim = Simulation(stages=2, depth=2)
    _, second = (sim.add([7] * 41) for _ in range(2))
    sim.run()
    assert second.cached_tokens == 40


def test_lost_state_is_rebuilt_for_the_most_urgent_first():
    sim = Simulation(stages=2, depth=2, max_slowdown=1)
    sequences = [decoding(sim, 1, priority=priority)[0] for priority in (10, 0, -10)]
    sim.lose_state()
    assert [sequence.computed for sequence in sequences] == [0, 0, 0]
    sim.run(until=lambda: any(sequence.computed for sequence in sequences))
    assert [bool(sequence.computed) for sequence in sequences] == [False, False, True]
