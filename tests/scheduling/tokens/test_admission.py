"""Slots, pages and the prefix cache: who gets them, and who gives them up."""

import pytest

from headway.exceptions import InvalidRequest
from headway.scheduling.tokens.sequence import Status
from tests.scheduling.tokens.simulation import PAGE, Simulation


def pools(sim):
    return len(sim.scheduler.running), len(sim.scheduler.waiting), len(sim.scheduler.finished)


def test_five_requests_pass_through_four_slots():
    sim = Simulation(slots=4)
    sequences = [sim.add(3, max_tokens) for max_tokens in (2, 2, 9, 9, 9)]
    assert pools(sim) == (4, 1, 0)
    sim.run(until=lambda: sim.scheduler.finished)
    assert pools(sim) == (3, 0, 2)
    sim.run()
    assert pools(sim) == (0, 0, 5)
    assert {sequence.status for sequence in sequences} == {Status.COMPLETED}


def test_an_urgent_request_takes_the_slot_of_the_least_urgent_and_newest():
    sim = Simulation(slots=3)
    bulk = [sim.add(8, 20, priority) for priority in (10, 10, 5)]
    sim.step()
    urgent = sim.add(8, priority=0)
    assert urgent.status is Status.RUNNING
    assert [s.status for s in bulk] == [Status.RUNNING, Status.PREEMPTED, Status.RUNNING]
    assert bulk[1].computed == 8, "nobody needed its pages"


def test_an_equal_priority_waits_for_a_slot():
    sim = Simulation(slots=1)
    sim.add(8)
    assert sim.add(8).status is Status.WAITING


def test_bulk_work_gives_up_only_the_pages_needed_and_from_its_end():
    sim = Simulation(pages=20)
    bulk = sim.add(18 * PAGE - 1, max_tokens=5, priority=10)
    sim.step()
    kept = bulk.pages[:15]
    urgent = sim.add(5 * PAGE, max_tokens=1)
    assert (urgent.status, bulk.status) == (Status.RUNNING, Status.PREEMPTED)
    assert (bulk.pages, bulk.computed) == (kept, 15 * PAGE)
    sim.run()
    assert sim.tokens_of(bulk) == 5


def test_a_long_bulk_prompt_ends_although_urgent_requests_keep_taking_its_pages():
    sim = Simulation(pages=100, capacity={"max_step_rows": 64})
    bulk = sim.add(98 * PAGE, max_tokens=1, priority=10)
    for _ in range(8):
        urgent = sim.add(4 * PAGE, max_tokens=2)
        sim.run(until=lambda urgent=urgent: urgent.status is Status.COMPLETED)
        sim.step()
    assert bulk.status is Status.COMPLETED


def test_when_pages_run_out_the_newest_yields():
    sim = Simulation(pages=10)
    older, newer = sim.add(PAGE, 8 * PAGE), sim.add(PAGE, 8 * PAGE)
    sim.run(until=lambda: sim.scheduler.waiting)
    assert (older.status, newer.status) == (Status.RUNNING, Status.PREEMPTED)
    sim.run()
    assert sim.tokens_of(older) == sim.tokens_of(newer) == 8 * PAGE


def test_a_prompt_larger_than_the_cache_is_refused_not_queued():
    sim = Simulation(pages=2)
    with pytest.raises(InvalidRequest, match="1 to 8 tokens"):
        sim.add(9)
    assert pools(sim) == (0, 0, 0)


def test_a_tenant_gives_up_slots_beyond_its_share():
    sim = Simulation(slots=8)
    for _ in range(32):
        sim.add(4, 100, tenant="many")
    sim.step()
    few = [sim.add(4, 100, tenant="few") for _ in range(6)]
    sim.step()
    sim.step()
    assert 1 <= sum(sequence.status is Status.RUNNING for sequence in few) <= 4
    sim.run(until=lambda: sim.tokens_of(few[0]) == 50)
    assert sum(sequence.status is Status.RUNNING for sequence in few) == 4


def test_a_tenant_gives_up_pages_beyond_its_share():
    sim = Simulation(slots=8, pages=44)
    for _ in range(4):
        sim.add(10 * PAGE - 2, 100, tenant="greedy")
    sim.step()
    newcomer = sim.add(10 * PAGE - 2, 1, tenant="other")
    assert newcomer.status is Status.RUNNING


def test_a_repeated_prefix_is_not_computed_again():
    sim = Simulation()
    sim.add(range(10))
    sim.run()
    again, same = sim.add([*range(9), 77, 78]), sim.add(range(8))
    assert (again.cached_tokens, same.cached_tokens) == (8, 4)


def test_prompts_that_arrive_together_compute_their_common_prefix_once():
    sim = Simulation()
    for number in range(4):
        sim.add([*range(40), 100 + number], max_tokens=1)
    sim.run()
    assert sum(step.shape.rows for step in sim.steps) == 40 + 4


def test_the_prefix_cache_is_private_to_a_tenant():
    sim = Simulation()
    sim.add(range(40), tenant="a")
    sim.run()
    assert sim.add(range(40), tenant="b").cached_tokens == 0


def test_a_bulk_sweep_leaves_a_chat_in_the_prefix_cache():
    sim = Simulation(slots=16, pages=60)
    sim.add(range(41))
    sim.run()
    for _ in range(50):
        sim.add(30, 20, priority=10)
    sim.run()
    assert sim.add(range(50)).cached_tokens == 40


def test_a_deadline_ends_waiting_and_running_requests_and_reorders_nothing():
    sim = Simulation(slots=1)
    running, patient, hasty = sim.add(4, 999, timeout=0.2), sim.add(4), sim.add(4, timeout=0.1)
    sim.run()
    assert running.status is hasty.status is Status.FAILED
    assert sim.records[running.id].token_times[-2] < 0.2
    assert (sim.tokens_of(hasty), patient.status) == (0, Status.COMPLETED)
