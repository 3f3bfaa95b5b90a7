"""Drafts take only the rows, time and memory that nothing else needs."""

from headway.scheduling.tokens.cost import ONE_TOKEN
from headway.scheduling.tokens.sequence import Status
from tests.scheduling.tokens.simulation import PAGE, Simulation, true_seconds

DRAFTS = (7, 8, 9, 10, 11, 12)


def decoding(sim, *priorities):
    sequences = [sim.add(PAGE, 99, priority) for priority in priorities]
    sim.run(until=lambda: all(sequence.is_decoding for sequence in sequences))
    for sequence in sequences:
        sequence.drafts, sequence.draft_chances = DRAFTS, (1.0,) * len(DRAFTS)
    return sequences


def planned_drafts(sim):
    (step,) = sim.scheduler.plan(sim.now)
    return [chunk.drafts for chunk in step.chunks]


def test_piggybacked_work_has_no_drafts():
    sim = Simulation(capacity={"max_step_samples": 64}, max_slowdown=3)
    decoding(sim, 0, 10)
    assert planned_drafts(sim) == [DRAFTS, ()]


def test_drafts_give_way_to_a_prompt():
    sim = Simulation(capacity={"max_step_samples": 64})
    decoding(sim, 0)
    sim.add(20)
    assert planned_drafts(sim) == [(), ()]


def test_drafts_take_the_samples_that_decodes_leave():
    sim = Simulation(capacity={"max_step_samples": 10})
    decoding(sim, 0, 0, 0)
    assert planned_drafts(sim) == [DRAFTS[:3], DRAFTS[:2], DRAFTS[:2]]


def test_drafts_preempt_nobody_for_pages():
    sim = Simulation(pages=4, capacity={"max_step_samples": 64})
    sequences = decoding(sim, 0, 0)
    assert planned_drafts(sim) == [DRAFTS[:3], DRAFTS[:3]]
    assert {sequence.status for sequence in sequences} == {Status.RUNNING}


def test_drafts_keep_a_step_short():
    sim = Simulation(capacity={"max_step_samples": 512, "can_pause": False})
    decoding(sim, 10)[0].drafts = DRAFTS * 50
    (step,) = sim.scheduler.plan(sim.now)
    assert step.chunks[0].drafts
    assert true_seconds(step.shape) < 4.5 * true_seconds(ONE_TOKEN)
