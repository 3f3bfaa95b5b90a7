"""Drafts borrow little memory, give it back, and leave a better class's cache alone."""

import pytest

from headway.urgency import PriorityClass
from tests.scheduling.tokens.simulation import PAGE, Simulation
from tests.scheduling.tokens.test_bounded_state import finish

POOLS = {
    "pages": {"pages": 40},
    "windows": {"capacity": {"window": 3 * PAGE, "num_window_pages": 40}},
    "slots": {"capacity": {"num_state_slots": 24}},
}


def decoding(sim, priority=0):
    sequence = sim.add(PAGE + 1, 99, priority)
    sim.run(until=lambda: sequence.is_decoding)
    return sequence


@pytest.mark.parametrize("priority", [0, 10])
@pytest.mark.parametrize("pools", POOLS.values(), ids=POOLS)
def test_drafts_evict_nothing_that_a_better_class_has_cached(pools, priority):
    sim = Simulation(**pools)
    for _ in range(40):
        finish(sim, 5 * PAGE + 1, max_tokens=1, priority=-10)
    finish(sim, 5 * PAGE + 1, max_tokens=1, priority=priority)
    sequence, cache = decoding(sim, priority), sim.scheduler.cache
    pool = cache.pools[-1]
    cached = pool._idle_by_class[PriorityClass.INTERACTIVE]
    assert cached > pool.size / 2, "a sequence's own tokens may evict some of these"
    cache.reserve_drafts(sequence, 99)
    assert pool._idle_by_class[PriorityClass.INTERACTIVE] == cached


@pytest.mark.parametrize("pools", POOLS.values(), ids=POOLS)
def test_rejected_drafts_give_their_memory_back(pools):
    sim = Simulation(**pools)
    sequence, cache = decoding(sim), sim.scheduler.cache
    unheld = [pool.unheld for pool in cache.pools]
    assert cache.reserve_drafts(sequence, 8) == 8
    assert cache.pools[-1].unheld < unheld[-1]
    sequence.tokens.append(0)
    cache.commit(sequence, rows=9, rejected=8)
    assert [pool.unheld for pool in cache.pools] == unheld


def test_a_classs_drafts_share_a_few_state_slots_however_many_there_are():
    sim = Simulation(capacity={"num_state_slots": 260})
    sequences, cache = [decoding(sim) for _ in range(3)], sim.scheduler.cache
    assert [cache.reserve_drafts(sequence, 5) for sequence in sequences] == [5, 3, 0]
    assert cache.reserve_drafts(sequences[0], 48) == 5, "as when it has left a paused step"
    assert cache.slots.pool._untouched <= 3 * 3 + 8


def test_the_drafts_of_a_paused_bulk_step_leave_slots_for_a_chat():
    sim = Simulation(slots=64, capacity={"num_state_slots": 24})
    bulk, cache = [decoding(sim, 10) for _ in range(7)], sim.scheduler.cache
    assert 0 < cache.reserve_drafts(bulk[0], 48) < 8
    assert cache.slots.pool.unheld == 6
