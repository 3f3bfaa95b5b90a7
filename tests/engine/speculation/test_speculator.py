"""How much an engine drafts as acceptance rises and falls, on a machine with known costs."""

from collections import Counter

import pytest

from headway.backends.sampling import Sampling
from headway.engine.messages import Request
from headway.engine.speculation.speculator import Speculator
from headway.scheduling.tokens.cost import ONE_TOKEN
from headway.scheduling.tokens.drafts import Draft
from headway.scheduling.tokens.limits import BackendCapacity, SchedulerPolicy
from headway.urgency import Urgency
from tests.scheduling.tokens.fake_model import VOCAB, FakeBackend, FakeEngine, run_alone
from tests.scheduling.tokens.simulation import PAGE, true_seconds
from tests.scheduling.tokens.test_drafts import TrueCost, expert_seconds

LAYERS = ["full"]


class Oracle:
    """Drafts in either way, with a confidence that says nothing of whether it `is_right`."""

    source = "oracle"

    def __init__(self, pass_seconds):
        self.is_right, self.pass_seconds, self.texts, self.calls = True, pass_seconds, {}, Counter()

    def guess(self, sequence, ahead):
        right = self.texts[sequence.id][len(sequence.tokens) + ahead]
        return right if self.is_right else (right + 1) % VOCAB

    def propose(self, request, sequence, limit):
        self.calls[sequence.id] += 1
        return Draft(self.source, [self.guess(sequence, n) for n in range(limit)], [0.8] * limit)

    def end_round(self):
        pass

    def extend(self, drafts):
        for sequence, draft in drafts.items():
            self.calls[sequence.id] += 1
            draft.append(self.guess(sequence, len(draft.tokens)), 0.8)

    def seconds(self, drafts):
        return self.pass_seconds

    def is_ready(self, sequence):
        return True

    def add(self, *_):
        pass

    catch_up = forget = add


class Drafting:
    def __init__(self, seconds=true_seconds, pass_share=None, **policy):
        """`pass_share` is a stepwise drafter's time for a token, as a share of a step."""
        capacity = BackendCapacity(2000, PAGE, 512, can_pause=True, max_step_samples=512)
        backends, cost = [FakeBackend(LAYERS, 0)], TrueCost(seconds)
        self.engine = FakeEngine(capacity, SchedulerPolicy(64, **policy), backends, cost=cost)
        self.oracle = oracle = Oracle(pass_share and pass_share * seconds(ONE_TOKEN))
        scheduler, sources = self.engine.scheduler, ([], oracle) if pass_share else ([oracle], None)
        self.engine.core.speculator = Speculator(scheduler, VOCAB, *sources)

    def add(self, id, max_tokens, priority=0):
        request = Request(id, [1, 2], Sampling(len(id)), max_tokens, Urgency(priority))
        self.oracle.texts[id] = [1, 2, *(each.token for each in run_alone(LAYERS, 0, request))]
        self.engine.core.add([request])

    def run(self, steps):
        """The rows of each step."""
        for _ in range(steps):
            self.engine.step()
        return [len(batch.tokens) for batch in self.engine.batches[-steps:]]


def test_wrong_drafts_stop_taking_rows_and_right_ones_soon_get_them_back():
    drafting = Drafting(expert_seconds)
    drafting.add("a", 400)
    drafting.oracle.is_right = False
    assert drafting.run(60)[1] > 1
    assert drafting.run(20) == [1] * 20
    drafting.oracle.is_right = True
    assert drafting.run(120)[-1] > 1


def test_a_useless_model_is_tried_seldom_and_used_again_once_it_is_right():
    drafting = Drafting(pass_share=0.2)
    drafting.add("a", 700)
    drafting.oracle.is_right = False
    drafting.run(100)
    drafting.oracle.calls.clear()
    drafting.run(300)
    assert 0 < drafting.oracle.calls["a"] * 0.2 < 0.02 * 300
    drafting.oracle.is_right = True
    assert min(drafting.run(80)[-5:]) > 2


@pytest.mark.parametrize(("pass_share", "streams"), [(1.0, 1), (0.1, 64)])
def test_a_model_that_cannot_pay_is_never_run(pass_share, streams):
    drafting = Drafting(pass_share=pass_share)
    for number in range(streams):
        drafting.add(str(number), 12)
    drafting.engine.run()
    assert not drafting.oracle.calls


@pytest.mark.parametrize("pass_share", [None, 0.1])
def test_nothing_is_drafted_for_work_that_rides_beside_a_better_class(pass_share):
    drafting = Drafting(pass_share=pass_share, max_slowdown=3)
    drafting.add("urgent", 200, -10)
    drafting.add("bulk", 200, 10)
    drafting.run(8)
    assert drafting.engine.deltas["bulk"]
    assert set(drafting.oracle.calls) == {"urgent"}


def test_a_model_stops_drafting_when_a_better_class_arrives():
    drafting = Drafting(pass_share=0.05)
    oracle, extend = drafting.oracle, drafting.oracle.extend

    def interrupted(drafts):
        extend(drafts)
        drafting.engine.core.inbox.pause_word[0] = -1

    drafting.add("a", 50)
    drafting.run(3)
    assert oracle.calls.pop("a") > 1
    oracle.extend = interrupted
    drafting.run(1)
    assert oracle.calls["a"] == 1


def test_the_meter_counts_drafts_and_every_token():
    drafting = Drafting()
    drafting.add("a", 60)
    rows = drafting.run(3)
    drafting.oracle.is_right = False
    rows += drafting.run(3)
    ((_, stats),) = drafting.engine.core.meter.read().increments
    assert stats.spec_decode_num_drafts == 5
    assert stats.spec_decode_num_draft_tokens == sum(rows[1:]) - 5
    assert stats.spec_decode_num_accepted_tokens == sum(rows[1:4]) - 3 == stats.output_tokens - 6
    assert sum(stats.between_tokens.counts) == stats.output_tokens - 1
