"""What each class gets beside the others, on the simulated machine's clock."""

from itertools import pairwise
from statistics import median

import pytest

from headway.scheduling.tokens.cost import ONE_TOKEN
from headway.scheduling.tokens.sequence import Status
from headway.urgency import PriorityClass
from tests.scheduling.tokens.simulation import Simulation, true_seconds


def classes(step):
    return {chunk.sequence.urgency.priority_class for chunk in step.chunks}


def time_urgent(sim):
    record = sim.records[sim.add(64, 32).id]
    sim.run(until=lambda: record.sequence.status is Status.COMPLETED)
    return record.token_times[0] - record.arrived, record.token_times[-1] - record.arrived


def bulk_job(**settings):
    sim = Simulation(slots=64, pages=10_000, checked=False, **settings)
    for _ in range(48):
        sim.add(256, 64, priority=10)
    return sim


def test_an_urgent_request_is_as_quick_beside_a_bulk_job_and_the_job_keeps_its_throughput():
    idle_first, idle_total = time_urgent(Simulation())
    alone = bulk_job()
    alone.run()

    sim, timings = bulk_job(), []
    while sim.scheduler.running:
        timings.append(time_urgent(sim))
        resume = sim.now + 2 * idle_total
        while sim.now < resume and sim.step(layers=1):
            pass
    assert median(first for first, _ in timings) == pytest.approx(idle_first, rel=0.01)
    assert median(total for _, total in timings) < 1.05 * idle_total
    assert (alone.now + len(timings) * idle_total) / sim.now > 0.99


def test_worse_work_piggybacks_on_decode_steps_and_never_on_a_better_prefill():
    sim = bulk_job()
    time_urgent(sim)
    prefill, *decodes = sim.steps
    assert classes(prefill) == {PriorityClass.NORMAL}
    assert all(classes(step) == {PriorityClass.NORMAL, PriorityClass.BULK} for step in decodes)


def test_with_no_slowdown_allowed_nothing_piggybacks():
    sim = bulk_job(max_slowdown=1)
    time_urgent(sim)
    assert all(classes(step) == {PriorityClass.NORMAL} for step in sim.steps)


def test_the_guard_counts_context_as_well_as_rows():
    sim = Simulation(pages=10_000, checked=False)
    bulk = [sim.add(8000, 500, priority=10) for _ in range(3)]
    sim.run(until=lambda: all(sim.tokens_of(sequence) > 9 for sequence in bulk))
    assert time_urgent(sim)[1] < 1.07 * time_urgent(Simulation())[1]


def test_different_numbers_of_one_class_share_a_step():
    sim = Simulation()
    for priority in (1, 2.5, 99):
        sim.add(4, priority=priority)
    assert len(sim.step().chunks) == 3


def test_a_paused_step_resumes_without_the_rows_of_a_preempted_sequence():
    sim = Simulation(slots=2)
    stays, leaves = sim.add(8, priority=10), sim.add(8, priority=10)
    paused = sim.step(layers=3)
    urgent = sim.add(8, max_tokens=1)
    assert [chunk.sequence for chunk in sim.step().chunks] == [urgent]
    assert sim.step() is paused
    assert [chunk.sequence for chunk in paused.chunks] == [stays]
    assert (stays.computed, leaves.computed) == (8, 0)


def test_bulk_steps_are_short_where_they_cannot_be_paused():
    sim = Simulation(capacity={"can_pause": False})
    sim.add(1000, priority=10)
    sim.run()
    assert max(true_seconds(step.shape) for step in sim.steps) < 4.5 * true_seconds(ONE_TOKEN)


def test_a_long_prompt_does_not_freeze_the_streams_of_its_own_class():
    sim = Simulation(pages=10_000, checked=False)
    stream = sim.add(8, 2000)
    sim.step()
    long = sim.add(8000, 1)
    sim.run(until=lambda: long.status is Status.COMPLETED)
    gaps = [b - a for a, b in pairwise(sim.records[stream.id].token_times)]
    assert max(gaps) < 6 * true_seconds(ONE_TOKEN)


def test_a_short_prompt_overtakes_a_long_one():
    sim = Simulation(pages=10_000, checked=False)
    sim.add(4000)
    sim.step()
    short = sim.add(20)
    sim.step()
    assert sim.tokens_of(short) == 1


def test_short_prompts_do_not_starve_a_long_one():
    sim = Simulation(slots=16, checked=False)
    long = sim.add(1000, 1)
    saturate(sim, 0, seconds=10)
    assert long.status is Status.COMPLETED


def test_decodes_leave_a_paused_step_to_piggyback():
    sim = Simulation(slots=17)
    bulk = [sim.add(8, 999, priority=10) for _ in range(16)]
    sim.run(until=lambda: all(map(sim.tokens_of, bulk)))
    sim.step(layers=3)
    before = sum(map(sim.tokens_of, bulk))
    time_urgent(sim)
    assert sum(map(sim.tokens_of, bulk)) >= before + 31


def test_starvation_steps_never_cost_better_work_its_pages():
    sim = Simulation(pages=512, checked=False, max_slowdown=1)
    bulk, chat = sim.add(700, 1200, priority=10), sim.add(300, 1600, priority=-10)
    sim.run()
    assert any(step.is_starvation_step for step in sim.steps)
    assert max(b - a for a, b in pairwise(sim.records[chat.id].token_times)) < 0.1
    assert bulk.status is Status.COMPLETED


def saturate(sim, priority, seconds):
    """Keeps twice as many requests of `priority` in the scheduler as it has slots."""
    live, until = [], sim.now + seconds
    while sim.now < until:
        live = [sequence for sequence in live if sequence.status is not Status.COMPLETED]
        live += [sim.add(40, 20, priority) for _ in range(2 * sim.slots - len(live))]
        sim.step()


@pytest.mark.parametrize("slots", [1, 16])
def test_starved_priorities_share_a_twentieth_of_the_time(slots):
    sim = Simulation(slots, checked=False, max_slowdown=1)
    middle = [sim.add(20, 50, priority=0) for _ in range(99)]
    worst = [sim.add(20, 50, priority=10) for _ in range(99)]
    saturate(sim, -10, seconds=9.9)
    assert not any(step.is_starvation_step for step in sim.steps)

    saturate(sim, -10, seconds=100)
    seconds = sum(true_seconds(step.shape) for step in sim.steps if step.is_starvation_step)
    assert seconds == pytest.approx(5, rel=0.1)
    for starved in (middle, worst):
        assert sum(sequence.status is Status.COMPLETED for sequence in starved) >= 3


def test_a_priority_starved_by_its_own_class_is_served_too():
    sim = Simulation(slots=8, checked=False)
    worse = sim.add(20, 200, priority=10)
    saturate(sim, 1, seconds=30)
    assert worse.status is Status.COMPLETED


def test_starvation_steps_end_when_the_load_eases():
    sim = Simulation(slots=2, checked=False)
    bulk = sim.add(20, 2000, priority=10)
    saturate(sim, 0, seconds=12)
    sim.run(until=lambda: list(sim.scheduler.running) == [bulk.id])
    sim.step()
    sim.step()
    sim.steps.clear()
    saturate(sim, 0, seconds=5)
    assert bulk.status is Status.PREEMPTED
    assert not any(step.is_starvation_step for step in sim.steps)
