"""A step verifies the drafts that pay, in the rows, time and memory that nothing else needs."""

from itertools import product
from math import log

import numpy as np
import pytest

from headway.scheduling.tokens.cost import ONE_TOKEN, StepShape
from headway.scheduling.tokens.draft_lengths import LEAST_SPEEDUP
from headway.scheduling.tokens.sequence import Status
from tests.scheduling.tokens.simulation import PAGE, Simulation, true_seconds

DRAFTS = (7, 8, 9, 10, 11, 12)


class TrueCost:
    def __init__(self, seconds):
        self.predict = seconds

    def observe(self, shape, seconds):
        pass

    def efficient_seconds(self, at_least):
        return at_least


def expert_seconds(shape):
    """The second row costs half as much as the first, and later ones less and less."""
    return np.interp(shape.rows, [1, 2, 4, 8, 16, 512], [0.012, 0.018, 0.026, 0.033, 0.04, 0.5])


def simulation(seconds=true_seconds, slots=64, capacity=(), **options):
    capacity = {"max_step_samples": 512, **dict(capacity)}
    return Simulation(slots, capacity=capacity, seconds=seconds, cost=TrueCost(seconds), **options)


def decoding(sim, *priorities):
    sequences = [sim.add(PAGE, 99, priority) for priority in priorities]
    sim.run(until=lambda: all(sequence.is_decoding for sequence in sequences))
    for sequence in sequences:
        draft(sequence, 1.0, len(DRAFTS))
    return sequences


def draft(sequence, rate, length):
    sequence.drafts = (DRAFTS * length)[:length]
    sequence.draft_chances = tuple(rate ** (n + 1) for n in range(length))


def planned(sim):
    (step,) = sim.scheduler.plan(sim.now)
    return step


def planned_drafts(sim):
    return [chunk.drafts for chunk in planned(sim).chunks]


@pytest.mark.parametrize("seconds", [true_seconds, expert_seconds])
@pytest.mark.parametrize("rates", [[0.2], [0.6], [0.85], [0.97], [0.3, 0.9], [0.9, 0.9, 0.5]])
def test_no_other_lengths_give_the_streams_a_higher_mean_speed(seconds, rates):
    sim, length = simulation(seconds), 14 // len(rates)
    sequences = decoding(sim, *[0] * len(rates))
    for sequence, rate in zip(sequences, rates, strict=True):
        draft(sequence, rate, length)

    def mean_log_speed(counts):
        shape, tokens = StepShape(), []
        for sequence, count in zip(sequences, counts, strict=True):
            shape = shape.plus(sequence.computed, 1 + count, 1 + count)
            tokens.append(1 + sum(sequence.draft_chances[:count]))
        return np.log(tokens).mean() - log(seconds(shape))

    best = max(map(mean_log_speed, product(range(length + 1), repeat=len(rates))))
    plain = mean_log_speed([0] * len(rates))
    expected = best if best > plain + log(LEAST_SPEEDUP) else plain
    assert mean_log_speed(map(len, planned_drafts(sim))) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("streams", [2, 4, 12])
def test_one_streams_drafts_take_no_more_than_its_share_of_the_time(streams):
    sim = simulation()
    first, *others = decoding(sim, *[0] * streams)
    draft(first, 1.0, 60)
    for sequence in others:
        draft(sequence, 0, 0)
    step = planned(sim)
    plain = true_seconds(StepShape.of_decodes(streams, streams * len(first.tokens)))
    assert true_seconds(step.shape) <= plain * streams / (streams - 1)
    assert step.chunks[0].drafts or streams == 12


def test_a_tenant_is_charged_for_its_rejected_drafts():
    sim = simulation(checked=False)
    (sequence,) = decoding(sim, 0)
    served = sim.scheduler._queue.rank(sequence)[1]
    step = planned(sim)
    sequence.tokens.append(0)
    sim.scheduler.commit(step, 0.01, sim.now, was_paused=False)
    assert sim.scheduler._queue.rank(sequence)[1] == served + 1 + len(DRAFTS)


def test_piggybacked_work_has_no_drafts():
    sim = simulation(max_slowdown=3)
    decoding(sim, 0, 10)
    assert planned_drafts(sim) == [DRAFTS, ()]


def test_drafts_do_not_widen_the_guard():
    sim = simulation(max_slowdown=1.3)
    (sequence,) = decoding(sim, 0)
    draft(sequence, 1.0, 20)
    sim.add(100, priority=10)
    urgent, bulk = planned(sim).chunks
    assert (len(urgent.drafts), bulk.rows) == (20, 2)  # 1 ms each, in 30% of a step of 8 ms


@pytest.mark.parametrize(("rate", "has_drafts"), [(0.04, False), (0.3, True)])
def test_a_nearly_worthless_draft_does_not_displace_rows_that_ride_for_free(rate, has_drafts):
    def seconds(shape):
        return 0.008 + 0.001 * max(0, shape.rows - 4)

    sim = simulation(seconds)
    draft(*decoding(sim, 0), rate, 1)
    sim.add(100, priority=10)
    urgent, bulk = planned(sim).chunks
    assert (bool(urgent.drafts), urgent.rows + bulk.rows) == (has_drafts, 4)


def test_drafts_give_way_to_a_prompt():
    sim = simulation()
    decoding(sim, 0)
    sim.add(20)
    assert planned_drafts(sim) == [(), ()]


def test_drafts_share_the_samples_that_decodes_leave():
    sim = simulation(capacity={"max_step_samples": 10})
    decoding(sim, 0, 0, 0)
    assert planned_drafts(sim) == [DRAFTS[:3], DRAFTS[:2], DRAFTS[:2]]


def test_drafts_preempt_nobody_for_pages():
    sim = simulation(pages=4)
    sequences = decoding(sim, 0, 0)
    assert planned_drafts(sim) == [DRAFTS[:3], DRAFTS[:3]]
    assert {sequence.status for sequence in sequences} == {Status.RUNNING}


@pytest.mark.parametrize(("priority", "samples"), [(-10, 101), (0, 64), (10, 24)])
def test_a_better_class_never_waits_for_a_long_output_head(priority, samples):
    sim = simulation(lambda shape: 0.01)
    draft(*decoding(sim, priority), 1.0, 100)
    assert planned(sim).shape.samples == samples


@pytest.mark.parametrize("priority", [0, 10])
def test_drafts_keep_a_step_short_if_it_cannot_pause(priority):
    def seconds(shape):
        return 0.008 + 0.001 * shape.rows + 1e-4 * shape.pairs

    sim = simulation(seconds, capacity={"can_pause": False})
    for sequence in decoding(sim, *[priority] * 3):
        draft(sequence, 1.0, 100)
    step = planned(sim)
    assert all(chunk.drafts for chunk in step.chunks)
    assert seconds(step.shape) <= 4 * seconds(ONE_TOKEN)
