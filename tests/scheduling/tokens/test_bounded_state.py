"""Sliding windows and recurrent state: what is freed, what is reused, and who gives way."""

import pytest

from headway.scheduling.tokens.sequence import Status
from tests.scheduling.tokens.simulation import PAGE, Simulation
from tests.scheduling.tokens.test_latency import saturate

WINDOWS = {"window": 3 * PAGE, "num_window_pages": 40}
SLOTS = {"num_state_slots": 20}


@pytest.fixture(params=[WINDOWS, SLOTS, WINDOWS | SLOTS], ids=["window", "slots", "both"])
def capacity(request):
    return request.param | {"max_step_rows": 4 * PAGE}


def finish(sim, *arguments, **settings):
    sequence = sim.add(*arguments, **settings)
    sim.run(until=lambda: sequence.status is Status.COMPLETED)
    return sequence


def flood(sim, **settings):
    """One long prompt, which passes more windows and snapshots than the pools hold."""
    finish(sim, 6000, max_tokens=1, **settings)


def test_a_long_sequence_holds_only_its_window():
    sim = Simulation(capacity=WINDOWS)
    sequence = sim.add(2, max_tokens=400)
    sim.run(until=lambda: sim.tokens_of(sequence) == 399)
    assert len(sequence.pages) == 101
    assert sim.scheduler.cache.windows.pool.unheld == 40 - 4


def test_a_decode_leaves_few_snapshots():
    sim = Simulation(capacity=SLOTS)
    finish(sim, 2, max_tokens=600)
    assert sim.scheduler.cache.slots.pool.idle == 3


def test_a_chats_next_turn_resumes_after_the_reply_or_before_it(capacity):
    sim = Simulation(pages=2000, capacity=capacity, checked=False)
    chat = sim.add(range(50), max_tokens=33)
    tokens = chat.tokens
    sim.run()
    flood(sim)
    assert sim.add([*tokens, 7, 7]).cached_tokens == 80
    assert sim.add([*range(50), 7, 7]).cached_tokens == 48, "the reply is rendered differently"


def test_a_shared_system_prompt_is_computed_at_most_twice(capacity):
    sim = Simulation(pages=2000, capacity=capacity, checked=False)
    cached = []
    for user in range(3):
        cached.append(finish(sim, [*range(42), *[100 + user] * 30]).cached_tokens)
        finish(sim, 300, max_tokens=1)
    assert cached[2] == 40


def test_a_window_that_has_slid_serves_a_prefix_until_its_pages_are_needed():
    sim = Simulation(capacity=WINDOWS)
    finish(sim, range(100))
    assert sim.add([*range(42), 999]).cached_tokens == 40


def test_a_window_that_has_just_slid_outlasts_those_of_chats_long_over():
    sim = Simulation(pages=2000, capacity={"window": 3 * PAGE, "num_window_pages": 200})
    for _ in range(100):
        finish(sim, 9, max_tokens=1)
    finish(sim, [*range(42), *[100] * 30])
    for _ in range(20):
        finish(sim, 9, max_tokens=1)
    assert sim.add([*range(42), *[101] * 30]).cached_tokens == 40


@pytest.mark.parametrize(("window_pages", "cached"), [(40, 240), (12, 0)])
def test_a_mixture_resumes_only_where_both_a_snapshot_and_a_window_survive(window_pages, cached):
    sizes = {"num_window_pages": window_pages, "max_step_rows": 4 * PAGE}
    sim = Simulation(capacity=WINDOWS | SLOTS | sizes, checked=False)
    finish(sim, range(300), max_tokens=1)
    assert sim.add([*range(288), 999]).cached_tokens == cached


def test_prompts_that_arrive_together_compute_their_prefix_at_most_twice(capacity):
    sim = Simulation(capacity=capacity)
    for number in range(4):
        sim.add([*range(40), *[100 + number] * 9], max_tokens=1)
    sim.run()
    assert sum(step.shape.rows for step in sim.steps) <= 2 * 40 + 4 * 9


def test_the_state_is_private_to_a_tenant(capacity):
    sim = Simulation(capacity=capacity)
    finish(sim, range(42), tenant="a")
    assert [sim.add(range(42), tenant=tenant).cached_tokens for tenant in "ba"] == [0, 40]


def test_a_bulk_sweep_leaves_a_chat_in_the_prefix_cache(capacity):
    sim = Simulation(slots=16, capacity=capacity, checked=False)
    finish(sim, range(41))
    for _ in range(50):
        sim.add(30, 20, priority=10)
    sim.run()
    assert sim.add(range(50)).cached_tokens == 40


def test_a_preempted_sequence_keeps_its_state_until_it_is_needed(capacity):
    sim = Simulation(slots=1, capacity=capacity)
    bulk = sim.add(50, max_tokens=20, priority=10)
    sim.run(until=lambda: sim.tokens_of(bulk) == 6)
    finish(sim, 30)
    assert bulk.computed == 55


def test_a_sequence_that_restarts_as_for_a_donation_loses_less_than_a_page(capacity):
    sim = Simulation(capacity=capacity)
    bulk = sim.add(50, max_tokens=99, priority=10)
    sim.run(until=lambda: sim.tokens_of(bulk) == 30)
    tokens = bulk.tokens
    sim.abort(bulk)
    assert sim.add(tokens).computed == 76


def test_urgent_work_starts_at_once_when_bulk_work_holds_a_whole_pool(capacity):
    sim = Simulation(slots=64, capacity=capacity | {"max_step_rows": 64}, checked=False)
    for _ in range(20):
        sim.add(30, 99, priority=10)
    sim.step()
    assert sim.scheduler.waiting
    assert sim.add(60).status is Status.RUNNING


def test_a_tenant_gives_up_state_beyond_its_share(capacity):
    sim = Simulation(slots=64, capacity=capacity | {"max_step_rows": 64}, checked=False)
    for _ in range(20):
        sim.add(30, 99, tenant="greedy")
    sim.step()
    newcomer = sim.add(30, 99, tenant="other")
    sim.step()
    assert newcomer.status is Status.RUNNING


def test_a_starved_priority_is_served_when_state_slots_limit_the_batch():
    sim = Simulation(slots=16, capacity={"num_state_slots": 10}, checked=False, max_slowdown=1)
    bulk = sim.add(20, 20, priority=10)
    saturate(sim, -10, seconds=20)
    assert bulk.status is Status.COMPLETED


@pytest.mark.parametrize("urgent_pages", [[8], [8, 8, 8, 20]], ids=["steady", "varying"])
def test_a_long_bulk_prompt_ends_although_urgent_requests_keep_taking_its_pages(
    capacity, urgent_pages
):
    """They also evict whatever it has left in the cache, and its last pages take it two steps."""
    capacity = capacity | {"can_piggyback": False}
    sim = Simulation(pages=100, capacity=capacity, checked=False, starvation_share=0)
    bulk = sim.add(99 * PAGE, max_tokens=1, priority=10)
    for turn in range(30):
        for _ in range(20):
            finish(sim, urgent_pages[turn % len(urgent_pages)] * PAGE - 1, max_tokens=1)
        for _ in range(1 + turn % 2):
            sim.step()
    assert bulk.status is Status.COMPLETED
