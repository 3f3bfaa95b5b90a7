"""Sliding windows and recurrent state: what is freed, what is reused, and who gives way."""

import pytest

from headway.scheduling.tokens.pages import MAX_EXPENDABLE_SNAPSHOTS
from headway.scheduling.tokens.sequence import ReuseHints, Status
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


@pytest.mark.parametrize(("keeps_reply", "left", "touched"), [(True, 2, 4), (False, 1, 3)])
def test_a_reply_leaves_a_snapshot_only_at_its_end_and_only_if_wanted(keeps_reply, left, touched):
    sim = Simulation(capacity=SLOTS)
    finish(sim, 6, max_tokens=600, hints=ReuseHints(keeps_reply=keeps_reply))
    pool = sim.scheduler.cache.slots.pool
    assert (pool.idle, pool._untouched) == (left, touched)


def test_long_prompts_that_arrive_together_leave_no_snapshots_along_the_way():
    sim = Simulation(pages=2000, capacity={"num_state_slots": 200}, checked=False)
    for number in range(3):
        sim.add([*range(5000), *[9000 + number] * 9], max_tokens=1)
    sim.run()
    assert sim.scheduler.cache.slots.pool.idle <= 4 + MAX_EXPENDABLE_SNAPSHOTS


@pytest.mark.parametrize("changed", [10, 100, 1000])
def test_a_prompt_with_a_new_ending_computes_at_most_four_times_that_ending(changed):
    sim = Simulation(pages=4000, capacity=SLOTS, checked=False)
    finish(sim, range(6000))
    again = sim.add([*range(6000 - changed), *[7] * changed])
    assert 6000 - again.cached_tokens <= max(64, 4 * changed) + PAGE


def test_hints_keep_the_state_for_a_new_chat_an_edit_and_a_next_turn(capacity):
    sim = Simulation(pages=2000, capacity=capacity, checked=False)
    finish(sim, range(900), hints=ReuseHints(new_chat=42, edit=501, next_turn=890))
    flood(sim)
    assert [sim.add([*range(n), 999]).cached_tokens for n in (42, 501, 890)] == [40, 500, 888]


def test_a_chat_keeps_its_snapshots_while_bulk_work_fills_the_batch():
    sim = Simulation(slots=64, pages=4000, capacity=SLOTS, checked=False)
    for _ in range(60):
        sim.add(20, 40, priority=10)
    sim.step(layers=1)  # it pauses, and holds slots for its own snapshots
    finish(sim, range(60), hints=ReuseHints(new_chat=14, edit=30, next_turn=58))
    finish(sim, [*range(58), *[7] * 50], priority=10)  # as one that gives the chat a title
    sim.run()
    assert [sim.add([*range(n), 999]).cached_tokens for n in (14, 30, 58)] == [12, 28, 56]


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


@pytest.mark.parametrize(("window_pages", "cached"), [(40, 232), (12, 0)])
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


def test_a_bulk_job_shares_its_prefix_although_chats_hold_half_of_the_slots():
    sim = Simulation(slots=64, pages=9000, capacity=SLOTS, checked=False)
    for _ in range(10):
        finish(sim, 9)
    job = [sim.add([*range(200), *[900 + line] * 9], 3, priority=10) for line in range(40)]
    sim.run()
    assert sum(line.cached_tokens == 200 for line in job) >= 37


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("slots", [4, 8, 9, 20])
def test_a_long_bulk_prompt_ends_although_urgent_requests_want_every_slot(slots, stages):
    capacity = {"num_state_slots": slots}
    sim = Simulation(64, 9000, capacity=capacity, checked=False, stages=stages, depth=stages)
    bulk = [sim.add(1000, max_tokens=1, priority=10) for _ in range(3)]
    while bulk[0].status is not Status.COMPLETED:
        assert sim.now < 45
        while len(sim.scheduler.waiting) < 5:
            sim.add(100, 9, priority=-10, hints=ReuseHints(20, 50, 90))
        sim.step()
