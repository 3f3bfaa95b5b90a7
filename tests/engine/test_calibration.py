"""Calibration on simulated machines, and the scheduler that starts from it."""

import random
from itertools import count, pairwise
from statistics import median

import numpy as np
import pytest

from headway.engine.calibration import calibrate
from headway.engine.pipeline import StepOutput
from headway.scheduling.tokens.cost import ONE_TOKEN, StepShape
from headway.scheduling.tokens.limits import BackendCapacity
from headway.scheduling.tokens.sequence import Status
from tests.scheduling.tokens.simulation import Simulation, true_seconds
from tests.scheduling.tokens.test_cost import decodes
from tests.scheduling.tokens.test_latency import bulk_job, time_urgent


def with_experts(total, top_k, others, experts, per_row):
    """`others` and `experts` are the seconds that it takes to read all of those weights."""

    def seconds(shape):
        read = 1 - (1 - top_k / total) ** shape.rows
        return others + experts * read + per_row * (shape.rows + shape.samples / 10)

    return seconds


MACHINES = {
    "dense": true_seconds,
    "dense, 20 GB": lambda shape: 60 * true_seconds(shape),
    "32 experts": with_experts(32, 8, 0.003, 0.018, 0.0007),
    "256 experts, 20 GB": with_experts(256, 8, 0.03, 0.5, 0.004),
    "recurrent": lambda shape: true_seconds(shape) + 0.001 * shape.sequences,
}
machines = pytest.mark.parametrize("seconds", MACHINES.values(), ids=MACHINES)


class TimedPipeline:
    """Checks each step's tables, and gives it a machine's time, with noise and page faults."""

    def __init__(self, seconds, seed=0, **capacity):
        settings = {"num_pages": 99, "page_size": 16, "max_step_rows": 512, "can_pause": True}
        self.capacity = BackendCapacity(**settings | {"num_state_slots": 20} | capacity)
        self.pause_word = np.zeros(1, np.int32)
        self.seconds, self.rng, self.spent = seconds, random.Random(seed), 0.0
        self.tokens, self.slots = [], {}  # each slot has its sequence's first page and length

    def start(self, new_steps, active_steps):
        (self.step,) = new_steps

    def poll_state_loss(self):
        return False

    def run(self):
        batch, shape, known = self.step.batch, StepShape(), len(self.slots)
        if batch.trimmed_slots:
            assert set(self.slots) <= set(batch.trimmed_slots)
            return [StepOutput(self.step.step_id, {}, 0, False)]
        used = []
        for index, (start, rows) in enumerate(zip(batch.starts, batch.counts, strict=True)):
            shape = shape.plus(int(start), int(rows), len(batch.samples[index]))
            pages = batch.pages[index, : -(-(start + rows) // self.capacity.page_size)].tolist()
            used += pages
            assert not start or self.slots[batch.read_slots[index]] == (pages[0], start)
            self.slots[batch.write_slots[shape.rows - 1]] = pages[0], start + rows
        assert len(set(used)) == len(used)
        assert max(used) < (self.capacity.num_window_pages or self.capacity.num_pages)
        assert not set(batch.read_slots) & set(batch.write_slots)
        assert set(self.slots) <= set(range(self.capacity.num_state_slots))
        self.tokens += batch.tokens.tolist()
        seconds = self.seconds(shape) * self.rng.uniform(1, 1.03) + 0.01 * (len(self.slots) - known)
        self.spent += seconds
        return [StepOutput(self.step.step_id, {}, seconds, False)]


def calibrate_on(pipeline, max_num_seqs=64):
    longest = pipeline.capacity.num_tokens
    return calibrate(pipeline, max_model_len=longest, max_num_seqs=max_num_seqs, vocab_size=50_000)


@machines
@pytest.mark.parametrize("seed", range(3))
def test_the_costs_that_the_guard_compares_are_known_before_any_request(seconds, seed):
    cost, one = calibrate_on(TimedPipeline(seconds, seed)), decodes(1, 9)
    assert cost.predict(one) == pytest.approx(seconds(one), rel=0.05)
    for shape in (decodes(2, 9), decodes(4, 9), one.plus(9, 1, 0), one.plus(9, 3, 0)):
        slowdown = seconds(shape) / seconds(one)
        assert cost.predict(shape) / cost.predict(one) == pytest.approx(slowdown, rel=0.07)
    for rows in (16, 64):
        prompt = StepShape().plus(0, rows, 1)
        assert cost.predict(prompt) == pytest.approx(seconds(prompt), rel=0.35)


@machines
def test_it_takes_a_few_seconds_at_most_and_repeats_no_token(seconds):
    calibrate_on(pipeline := TimedPipeline(seconds))
    assert pipeline.spent < min(6, 100 * seconds(ONE_TOKEN))
    assert len(set(pipeline.tokens)) == len(pipeline.tokens)


@pytest.mark.parametrize(
    "capacity",
    [
        {"num_pages": 1},
        {"num_pages": 5},
        {"num_pages": 3, "page_size": 1},
        {"num_state_slots": 2},
        {"num_state_slots": 7},
        {"window": 8, "num_window_pages": 3},
    ],
    ids=str,
)
def test_it_keeps_within_a_small_cache(capacity):
    cost = calibrate_on(TimedPipeline(true_seconds, **capacity))
    assert cost.predict(ONE_TOKEN) == pytest.approx(true_seconds(ONE_TOKEN), rel=0.05)


@machines
def test_the_guard_holds_from_the_first_urgent_request(seconds):
    def machine():
        cost = calibrate_on(TimedPipeline(seconds))
        return {"seconds": seconds, "cost": cost, "starvation_seconds": 1e6}

    _, idle = time_urgent(Simulation(**machine()))
    alone = bulk_job(**machine())
    alone.run()
    sim, totals = bulk_job(**machine()), []
    while sim.scheduler.running:
        totals.append(time_urgent(sim)[1])
        resume = sim.now + 2 * idle
        while sim.now < resume and sim.step(layers=1):
            pass
    assert max(totals) < 1.1 * idle
    assert median(totals) < 1.06 * idle
    assert (alone.now + len(totals) * idle) / sim.now > 0.97


@machines
def test_a_long_prompt_runs_nearly_as_fast_as_in_the_largest_steps(seconds):
    sim = Simulation(checked=False, seconds=seconds, cost=calibrate_on(TimedPipeline(seconds)))
    prompt = sim.add(3584, 1)
    sim.run(until=lambda: prompt.status is Status.COMPLETED)
    least = sum(seconds(StepShape().plus(start, 512, 0)) for start in range(0, 3584, 512))
    assert sim.now < 1.2 * least


@pytest.mark.parametrize("machine", MACHINES)
def test_a_prompt_and_a_stream_of_one_class_both_keep_going(machine):
    seconds, times = MACHINES[machine], []
    for has_stream in (False, True):
        cost = calibrate_on(TimedPipeline(seconds))
        sim = Simulation(pages=9000, checked=False, seconds=seconds, cost=cost)
        stream = sim.records[sim.add(8, 9999 if has_stream else 1).id]
        sim.step()
        prompt = sim.records[sim.add(2000, 1).id]
        while not prompt.token_times:
            sim.step()
        times.append(sim.now - prompt.arrived)
    assert times[1] < 1.6 * times[0]
    gaps = [(b - a) / seconds(ONE_TOKEN) for a, b in pairwise(stream.token_times)]
    assert sum(gaps) / len(gaps) < 4.6
    assert "experts" in machine or max(gaps) < 6


@machines
@pytest.mark.parametrize("stalled", [2, 3, 5, 8])
def test_serving_makes_up_for_a_stall_during_calibration(seconds, stalled):
    steps = count()
    stalling = TimedPipeline(lambda shape: seconds(shape) * (5 if next(steps) == stalled else 1))
    sim = bulk_job(seconds=seconds, cost=calibrate_on(stalling), starvation_seconds=1e6)
    alone = bulk_job(seconds=seconds)
    time_urgent(sim)
    assert time_urgent(sim)[1] < 1.1 * time_urgent(Simulation(seconds=seconds))[1]
    for each in (sim, alone):
        each.run()
    assert sim.now < 1.1 * alone.now
