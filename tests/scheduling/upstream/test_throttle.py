"""The throttle, before a simulated engine that serves in order of arrival."""

import random
from collections import Counter
from dataclasses import dataclass
from statistics import median

import pytest

from headway.scheduling.starvation import Starvation
from headway.scheduling.upstream.limits import FIRST_SIZE, UpstreamRequest
from headway.scheduling.upstream.throttle import Throttle
from headway.urgency import Urgency

CHAT_TOKENS = 20


@dataclass(frozen=True)
class Engine:
    slots: int
    seconds_a_row: float
    """What each running request adds to a step of 50 ms."""

    def step_seconds(self, rows):
        return 0.05 + self.seconds_a_row * rows


ONE_SLOT, CPU, GPU = Engine(1, 0), Engine(16, 0.02), Engine(128, 0.0002)


def new_request(priority=10, tenant="a", streams=False):
    return UpstreamRequest(Urgency(priority, tenant=tenant), "chat", 0, streams)


class Simulation:
    def __init__(self, engine, seed=0):
        self.engine, self.random, self.now = engine, random.Random(seed), 0.0
        self.throttle = Throttle(Starvation(10, 0.05))
        self.lengths = {}
        self.inside = {}  # the tokens made for each request, in the engine's order
        self.done, self.chat_seconds = [], []
        self.withdrawals = self.most_inside = 0

    def add(self, each, tokens):
        self.lengths[each] = tokens
        self.throttle.add(each, self.now)
        if not each.is_bulk:
            self.inside[each] = 0
        return each

    def add_job(self, lines=2000, **fields):
        for _ in range(lines):
            self.add(new_request(**fields), self.random.randint(20, 60))

    def run(self, seconds, chat_gap=None, streams=True):
        """Each chat comes about `chat_gap` seconds after the last has ended."""
        end, chat, due = self.now + seconds, None, self.now
        while self.now < end:
            if chat in self.lengths:
                due = self.now + chat_gap * self.random.uniform(0.5, 1.5)
            elif chat_gap is not None and self.now >= due:
                chat = self.add(new_request(0, streams=streams), CHAT_TOKENS)
            self.step()

    def step(self):
        withdraw, send = self.throttle.decide(self.now)
        for each in withdraw:
            assert each.is_bulk
            assert each.answered_at is None
            del self.inside[each]
        for each in send:
            assert each not in self.inside
            self.inside[each] = 0
        self.withdrawals += len(withdraw)
        self.most_inside = max(self.most_inside, len(self.inside))
        running = list(self.inside)[: self.engine.slots]
        self.now += self.engine.step_seconds(len(running))
        for each in running:
            self.inside[each] += 1
            if each.streams and each.answered_at is None:
                self.throttle.answered(each, self.now)
            if self.inside[each] == self.lengths[each]:
                self.finish(each)

    def finish(self, each):
        del self.inside[each]
        tokens = self.lengths.pop(each)
        self.throttle.finished(each, tokens, self.now)
        self.throttle.remove(each, self.now)
        if each.is_bulk:
            self.done.append((each, tokens))
        else:
            self.chat_seconds.append(self.now - each.sent_at)

    def bulk_share(self, seconds, **chat):
        """Of what the engine makes with every slot busy."""
        self.done.clear()
        self.run(seconds, **chat)
        best = self.engine.slots / self.engine.step_seconds(self.engine.slots)
        return sum(tokens for _, tokens in self.done) / seconds / best

    def slowdown(self, of=median):
        return of(self.chat_seconds) / (CHAT_TOKENS * self.engine.step_seconds(1))


@pytest.fixture(params=range(2))
def seed(request):
    return request.param


@pytest.mark.parametrize("engine", [ONE_SLOT, CPU, GPU])
def test_a_job_alone_fills_the_engine_without_flooding_it(engine, seed):
    simulation = Simulation(engine, seed)
    simulation.add_job(6000)
    simulation.run(40)
    assert simulation.bulk_share(100) > 0.95
    assert simulation.most_inside <= max(4 * engine.slots, 2 * FIRST_SIZE)
    assert not simulation.withdrawals


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(("engine", "share"), [(ONE_SLOT, 0.2), (CPU, 0.45), (GPU, 0.6)])
def test_chat_stays_quick_and_bulk_work_goes_on(engine, share, streams, seed):
    simulation = Simulation(engine, seed)
    simulation.add_job(6000)
    simulation.run(20)
    simulation.run(80, chat_gap=2, streams=streams)
    assert simulation.bulk_share(80, chat_gap=2, streams=streams) > share
    assert simulation.slowdown() < 2.5
    assert simulation.slowdown(max) < 8


@pytest.mark.parametrize("streams", [False, True])
def test_a_first_chat_that_was_held_up_does_not_set_the_baseline(streams):
    simulation = Simulation(CPU)
    simulation.add(new_request(0, streams=streams), CHAT_TOKENS)
    simulation.now += 20
    simulation.add_job()
    simulation.run(300, chat_gap=2, streams=streams)
    assert simulation.slowdown() < (2.5 if streams else 4)


def test_a_baseline_that_was_set_too_fast_does_not_hold_bulk_work_back_for_ever():
    simulation = Simulation(GPU)
    cached = new_request(0, streams=True)
    cached.prompt_tokens = 2000
    simulation.add(cached, CHAT_TOKENS)
    simulation.add_job(9000)  # which outlasts the measurement
    simulation.run(200, chat_gap=2)
    assert simulation.bulk_share(40, chat_gap=2) > 0.6


def test_the_engine_fills_again_when_chat_has_ended():
    simulation = Simulation(CPU)
    simulation.add_job()
    simulation.run(30, chat_gap=1)
    simulation.run(80)
    assert simulation.bulk_share(150) > 0.93


@pytest.mark.parametrize("gap", [0, 2, 40])
def test_requests_longer_than_the_gaps_in_chat_still_finish(gap, seed):
    simulation = Simulation(ONE_SLOT, seed)
    lines = [simulation.add(new_request(), tokens=1300) for _ in range(3)]  # 65 s each
    simulation.run(1800, chat_gap=gap)
    assert [each for each, _ in simulation.done] == lines[:2]
    assert sum(seconds > 10 for seconds in simulation.chat_seconds) <= 2


def test_a_long_request_is_not_passed_for_ever_by_short_ones():
    simulation = Simulation(ONE_SLOT)
    long = simulation.add(new_request(), tokens=400)
    simulation.add_job()
    simulation.run(60, chat_gap=4)
    assert long not in simulation.lengths


def test_a_worse_bulk_priority_gets_a_small_share():
    simulation = Simulation(ONE_SLOT)
    simulation.add_job(priority=20)
    simulation.add_job(priority=10)
    simulation.run(1000)
    done = Counter(each.urgency.priority for each, _ in simulation.done)
    assert 0 < done[20] < 0.1 * done[10]


def test_tenants_share_alike_whoever_came_first(seed):
    simulation = Simulation(CPU, seed)
    simulation.add_job(tenant="early")
    simulation.run(30)
    simulation.add_job(tenant="late")
    simulation.run(30)
    simulation.bulk_share(300, chat_gap=5)
    done = Counter(each.urgency.tenant for each, _ in simulation.done)
    assert done["late"] == pytest.approx(done["early"], rel=0.15)


def filled(requests):
    throttle = Throttle(Starvation(10, 0.05))
    for each in requests:
        throttle.add(each, 0)
    throttle.decide(0)
    return throttle


def test_the_least_urgent_and_newest_are_withdrawn_first():
    worst, oldest, newest = requests = [new_request(20), new_request(10), new_request(10)]
    throttle, chat = filled([]), new_request(0)
    throttle.add(chat, 0)
    throttle.finished(chat, 1, 1)  # which allows one beside the next
    throttle.remove(chat, 1)
    for each in requests:
        throttle.add(each, 100)
    assert throttle.decide(100).send == [oldest, newest, worst]
    throttle.add(new_request(0), 101)
    assert throttle.decide(101) == ([newest, worst], [])


def test_an_answer_that_overtakes_its_withdrawal_stands():
    stream, chat = new_request(streams=True), new_request(0)
    throttle = filled([stream])
    throttle.add(chat, 1)
    assert throttle.decide(1).withdraw == [stream]
    throttle.answered(stream, 1)
    assert throttle.decide(2) == ([], [])
    throttle.remove(chat, 2)
    assert throttle.decide(2) == ([], [])


def test_a_burst_of_refusals_halves_what_is_in_flight_once():
    requests = [new_request() for _ in range(4 * FIRST_SIZE)]
    throttle = filled(requests)
    for each in requests[:FIRST_SIZE]:
        throttle.refused(each, 1)
    for each in requests[:FIRST_SIZE]:
        throttle.remove(each, 2)
    assert len(throttle.decide(2).send) == FIRST_SIZE // 2


@pytest.mark.parametrize("seed", range(10))
def test_every_request_ends_whatever_arrives_and_leaves(seed):
    simulation = Simulation(Engine(4, 0.01), seed)
    draw = simulation.random
    for _ in range(1000):
        if draw.random() < 0.15:
            each = new_request(
                draw.choice([-10, 0, 5, 10, 10]), draw.choice("ab"), draw.random() < 0.3
            )
            simulation.add(each, draw.randint(1, 60))
        if simulation.lengths and draw.random() < 0.03:
            each = draw.choice(list(simulation.lengths))
            del simulation.lengths[each]
            simulation.inside.pop(each, None)
            simulation.throttle.remove(each, simulation.now)
        if simulation.inside and draw.random() < 0.01:
            simulation.throttle.refused(draw.choice(list(simulation.inside)), simulation.now)
        simulation.step()
    simulation.run(300)
    assert not simulation.lengths
    assert not simulation.throttle.has_bulk_work
