"""With any mixture of state and any drafts, a request gets the reply that it would get alone."""

import random

import pytest

from headway.backends.sampling import Sampling
from headway.engine.messages import Request
from headway.scheduling.tokens.limits import BackendCapacity, SchedulerPolicy
from headway.scheduling.tokens.sequence import ReuseHints
from headway.urgency import Urgency
from tests.drafting import draft_with
from tests.scheduling.tokens.fake_model import POISON, VOCAB, FakeBackend, FakeEngine, run_alone
from tests.scheduling.tokens.simulation import PAGE

MODELS = ["full", "window", "slots", "full window", "slots full", "window slots full"]
SEEDS = 30


class Scenario:
    """A random engine with tiny pools, and random traffic for it."""

    def __init__(self, kinds, seed):
        self.rng = rng = random.Random(seed)
        count, depth = rng.choice([(1, 1), (1, 1), (2, 1), (2, 2), (3, 3)])
        stages = [rng.sample(kinds * 2, 2 * len(kinds)) for _ in range(count)]
        self.layers = [kind for stage in stages for kind in stage]
        self.capacity = BackendCapacity(
            num_pages=rng.randint(2, 40),
            page_size=PAGE,
            max_step_rows=rng.choice([6, 16, 512]),
            can_pause=True,
            max_step_samples=rng.choice([0, 6, 512, 512]),
            window=rng.choice([1, 3, 4, 5, 10, 200]) if "window" in kinds else 0,
            num_window_pages=rng.randint(2, 24) if "window" in kinds else 0,
            num_state_slots=rng.choice([2, 3, 5, 6, 8, 12, 40]) if "slots" in kinds else 0,
        )
        policy = SchedulerPolicy(
            max_num_seqs=rng.randint(1, 6),
            max_slowdown=rng.choice([1.05, 3]),
            starvation_seconds=rng.choice([0, 1e9]),
            starvation_share=rng.choice([0.05, 0.5]),
        )
        backends = [FakeBackend(layers, self.capacity.window) for layers in stages]
        self.engine = FakeEngine(self.capacity, policy, backends, depth)
        if rng.choice([False, True, True]):
            draft_with(self.engine.core, self.draft)
        self.requests, self.expected, self.aborted = {}, {}, set()

    def play(self):
        rng, engine, losses = self.rng, self.engine, 0
        for _ in range(rng.randint(20, 70)):
            live = [*engine.scheduler.running, *engine.scheduler.waiting]
            (event,) = rng.choices(
                ["add", "steps", "pause", "donate", "abort", "lose"], [8, 6, 8, 2, 1, 0.3]
            )
            if event == "add":
                engine.core.add([self.new_request()])
            elif event == "steps":
                for _ in range(rng.randint(1, 6)):
                    engine.step(stage=rng.randrange(3))
            elif event == "pause":
                engine.step(layers_until_pause=rng.randrange(3), stage=rng.randrange(3))
            elif event == "donate" and live:
                engine.core.inbox.donate([rng.choice(live)], rng.choice([-10, 0, 1]))
            elif event == "abort" and live:
                self.aborted.add(id := rng.choice(live))
                engine.core.abort([id])
            elif event == "lose" and (losses := losses + 1) < 4:
                engine.pipeline.is_lost = True
        engine.run()

    def new_request(self):
        """Most prompts start as an earlier conversation did, and go their own way somewhere."""
        rng, room = self.rng, self.capacity.num_tokens
        earlier = self.conversation(rng.choice([*self.requests])) if self.requests else []
        prompt = earlier[: rng.choice([0, rng.randint(0, len(earlier)), 60])]
        prompt = (prompt + rng.choices(range(VOCAB), k=rng.randint(1, 20)))[: room - 1]
        request = Request(
            str(len(self.requests)),
            prompt,
            Sampling(rng.randrange(2), presence_penalty=rng.randrange(2)),
            max_tokens=min(rng.randint(1, 24), room - len(prompt)),
            urgency=Urgency(rng.choice([-10, -1, 0, 0, 1, 10, 10]), tenant=rng.choice("aab")),
            stop=rng.choice([(), (), ("ab",)]),
            stop_token_ids=rng.choice([frozenset()] * 5 + [frozenset([3])]),
            logprobs=0,
            hints=ReuseHints(*(rng.randint(0, len(prompt)) for _ in range(3)), rng.random() < 0.7),
        )
        self.requests[request.id] = request
        self.expected[request.id] = run_alone(self.layers, self.capacity.window, request)
        return request

    def conversation(self, id):
        return [*self.requests[id].prompt, *(each.token for each in self.expected[id])]

    def draft(self, request, tokens, limit):
        """Right for a while, then wrong, past the reply's end and over the limit."""
        rng = self.rng
        right = self.conversation(request.id)[len(tokens) :][: rng.randint(0, 9)]
        return right + rng.choices(range(POISON + 1), k=rng.randint(0, 4))


@pytest.mark.parametrize("model", MODELS)
def test_every_request_gets_its_own_reply_and_frees_its_state(model):
    hits = accepted = 0
    for seed in range(SEEDS):
        scenario = Scenario(model.split(), f"{model} {seed}")
        scenario.play()
        engine = scenario.engine
        assert all(pool.unheld == pool.size for pool in engine.scheduler.cache.pools), seed
        assert not engine.scheduler.unfinished_steps, seed
        for id in scenario.requests:
            deltas, expected = engine.deltas[id], scenario.expected[id]
            assert [delta.is_last for delta in deltas] == [False] * (len(deltas) - 1) + [True], seed
            if id in scenario.aborted:
                deltas, expected = deltas[:-1], expected[: len(deltas) - 1]
            assert [(d.token, d.logprobs) for d in deltas] == [(e.token, e) for e in expected], seed
            hits += any(delta.cached_tokens for delta in deltas)
        accepted += sum(map(len, engine.deltas.values())) > sum(
            bool(samples) for batch in engine.batches for samples in batch.samples
        )
    assert hits > SEEDS
    assert accepted > SEEDS / 10
