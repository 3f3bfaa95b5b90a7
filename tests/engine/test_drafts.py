"""On the C kernels, drafts change how many steps a reply takes, and nothing else."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from headway.backends.cpu import CpuBackend
from headway.backends.interface import BackendOptions
from headway.checkpoints import Checkpoint
from headway.engine.chat.tools import Tool, ToolOptions
from headway.engine.input_processor import InputProcessor
from headway.engine.line_limits import LineLimits
from headway.engine.speculation.draft_head import HeadDrafter
from headway.engine.speculation.ngrams import NgramDrafter
from headway.engine.speculation.speculator import Speculator
from headway.llm import SamplingParams, StructuredOutputsParams
from headway.scheduling.tokens.drafts import Draft
from headway.scheduling.tokens.limits import SchedulerPolicy
from headway.scheduling.tokens.masks import MaskPlanner
from headway.scheduling.tokens.sequence import Status
from headway.urgency import PriorityClass, Urgency
from tests.drafting import draft_with
from tests.engine import templates
from tests.published import gemma4, qwen3_5, qwen4
from tests.scheduling.tokens.fake_model import FakeEngine
from tests.tiny import BOS, END_OF_TURN, NUM_TOKENS

CONTEXT = 112
EXAMPLES = 10
ENDINGS = ["stop", "stop string", "length", "line limit"]
EVENTS = [*ENDINGS, "rejected", "paused drafts", "preempted", "cache hit"]
"""Each must happen to each model, or the test proves less than it seems to."""
MODELS = {
    "dense": (None, "auto"),
    "sliding": (gemma4.A4B, "int8"),
    "recurrent": (qwen3_5.MOE, "auto"),
    "sparse": (qwen4.SMALL, "auto"),
}
"""A published case, and the type of its KV cache. All but the first have experts, and the
recurrent one has a draft head."""
UNUSED = BOS
"""It is never sampled, and its embedding is not finite, as that of an untrained token may be."""
BAD_TOKENS = [UNUSED, UNUSED, END_OF_TURN, -1, NUM_TOKENS, 10**6, 2**40]
CONFIDENCES = [0, 0.3, 0.9, 1, 1, 1, float("nan")]

DIGITS_ONCE = {"type": "array", "items": {"enum": [*range(9)]}, "uniqueItems": True, "minItems": 9}
PET = {
    "properties": {"name": {"type": "string", "maxLength": 4}, "kind": {"enum": ["fox", "日本語"]}},
    "required": ["name", "kind"],
    "additionalProperties": False,
}
SHAPES = [{"json": PET}, {"json": DIGITS_ONCE}, {"regex": "[0-9]{9} the (tide|boat)s? [a-f]{9,}"}]
TOOLS = [Tool("pet", None, PET, strict=True)]


class Kernels:
    """A stage on the C kernels, which pauses where `FakePipeline` says."""

    def __init__(self, folder, dtype, layers=None, capacity=None):
        options = BackendOptions(
            CONTEXT, 8, None, NUM_TOKENS, [UNUSED], capacity, threads=1, kv_cache_dtype=dtype
        )
        self._backend = CpuBackend(Checkpoint.open(folder, layers).with_draft_head(), options)
        self.capacity = self._backend.capacity
        self.layers_until_pause = None

    def begin(self, batch):
        forward = self._backend.begin(batch)
        forward.activations()[batch.tokens == UNUSED] = np.nan
        forward.advance = partial(self._advance, forward, forward.advance)
        return forward

    def _advance(self, forward, advance, pause):
        layers = forward.layers
        if not pause or self.layers_until_pause is None or self.layers_until_pause >= len(layers):
            return advance(None)
        forward.layers = layers[: self.layers_until_pause]
        advance(None)
        forward.layers = layers[self.layers_until_pause :]
        return False


@dataclass
class Model:
    whole: Kernels
    stages: list[Kernels]
    inputs: InputProcessor

    def engine(self, *, backends=None, depth=1, policy=None, **capacity):
        """Its memory holds whatever earlier engines have left there."""
        capacity, policy = replace(self.whole.capacity, **capacity), policy or SchedulerPolicy(8)
        return FakeEngine(capacity, policy, backends or [self.whole], depth, self.inputs.tokenizer)


@pytest.fixture(scope="module")
def models(tmp_path_factory, published):
    """All models have one tokenizer, so they share a template and the grammars' processes."""
    dense = templates.write_with_template(tmp_path_factory.mktemp("dense"), templates.THINKING)
    inputs = InputProcessor(Checkpoint.open(dense), CONTEXT, needs_hints=True)

    @cache
    def model(name):
        case, dtype = MODELS[name]
        folder = published(case) if case else dense
        whole, spec = Kernels(folder, dtype), Checkpoint.open(folder).spec
        halves = range(cut := spec.cuts[len(spec.cuts) // 2]), range(cut, len(spec.layers))
        stages = [Kernels(folder, dtype, half, whole.capacity) for half in halves]
        return Model(whole, stages, inputs)

    with pytest.MonkeyPatch.context() as patch:  # so that masks keep up on a busy machine too
        patch.setattr(MaskPlanner, "draft_seconds", lambda *_: 60)
        patch.setattr("headway.engine.grammars.pool._NICENESS", dict.fromkeys(PriorityClass, 0))
        yield model


def run_alone(engine, request):
    engine.core.add([request])
    engine.run()
    return engine.deltas.pop(request.id)


def comparable(deltas):
    """Whether a prompt finds a prefix in the cache depends on what runs beside it."""
    return [replace(delta, request_id="", cached_tokens=0) for delta in deltas]


class Liar:
    """Either kind of drafter. Its confidences have nothing to do with its guesses."""

    source = "liar"

    def __init__(self, guess, rng):
        self._guess, self._rng, self._requests = guess, rng, {}

    def propose(self, request, sequence, limit):
        tokens = self._guess(request, sequence.tokens, limit)
        return Draft(self.source, tokens, self._rng.choices(CONFIDENCES, k=len(tokens)))

    def add(self, request, sequence):
        self._requests[sequence] = request

    def extend(self, drafts):
        for sequence, draft in drafts.items():
            for token in self._guess(self._requests[sequence], sequence.tokens + draft.tokens, 1)[
                :1
            ]:
                draft.append(token, self._rng.choice(CONFIDENCES))

    def seconds(self, drafts):
        return 0

    def is_ready(self, sequence):
        return self._rng.random() < 0.9

    def catch_up(self, sequences, saving):
        pass

    def end_round(self):
        pass

    def forget(self, sequence):
        pass


class Scenario:
    """Random requests for an engine with little memory, and a drafter that knows their replies."""

    def __init__(self, model, rng, seen):
        self.model, self.rng, self.seen = model, rng, seen
        self.requests, self.expected, self.texts, self.prompts = [], {}, {}, [[]]
        for _ in range(rng.randint(3, 6)):
            self.add_request()

    def add_request(self):
        rng, inputs = self.rng, self.model.inputs
        params, limits = self.random_params(), rng.choice([None, None, LineLimits(min_indent=1)])
        prompt = rng.choice([self.random_chat, self.random_prompt, self.random_prompt])()
        if getattr(prompt, "tool_options", None):
            params = replace(params, structured_outputs=None)
        urgency = Urgency(rng.choice([-10, 0, 0, 10]))
        # A request's thinking budget follows its reply, so each run needs a request of its own.
        plain, request = (
            replace(inputs.requests(prompt, params, each)[0], line_limits=limits)
            for each in (Urgency(), urgency)
        )
        deltas = comparable(run_alone(self.model.engine(), plain))
        reply = [delta.token for delta in deltas if delta.token is not None]
        given = rng.choice([0, 0, 0, rng.randrange(len(deltas))])  # as if another engine had died
        self.requests.append(replace(request, output=reply[:given]))
        self.expected[request.id] = deltas[given:]
        self.texts[request.id] = [*request.prompt, *reply]
        self.prompts += [self.texts[request.id], self.decoy(self.texts[request.id])]
        reason = "stop string" if deltas[-1].stop_string else deltas[-1].finish_reason
        is_cut = reason == "length" and len(reply) < request.max_tokens
        self.seen["line limit" if is_cut else reason] += 1

    def random_params(self):
        rng = self.rng
        (newline,) = self.model.inputs.tokenize("\n", add_special_tokens=False)
        options = {
            "temperature": rng.choice([0, 0.5, 1.5]),
            "top_p": 0.9,
            "top_k": 5,
            "min_p": 0.05,
            "frequency_penalty": 0.7,
            "presence_penalty": -1,
            "repetition_penalty": 1.3,
            "logit_bias": {newline: 4, END_OF_TURN: 1.5},
            "stop": ["e t", "ou", *"sain9"],
            "stop_token_ids": range(50, 60),
            "prompt_logprobs": 1,
            "structured_outputs": StructuredOutputsParams(**rng.choice(SHAPES)),
        }
        return SamplingParams(
            seed=rng.randrange(1000),
            max_tokens=rng.choice([rng.randint(0, 9), 40, 40, None]),
            logprobs=rng.choice([None, 0, 2]),
            thinking_token_budget=rng.randint(0, 12),
            **{name: value for name, value in options.items() if rng.random() < 0.3},
        )

    def random_chat(self):
        chat = self.model.inputs.chat_prompt([{"role": "user", "content": "Hello"}])
        tools = ToolOptions(TOOLS, TOOLS, is_required=True, is_parallel=False)
        return replace(chat, tool_options=self.rng.choice([None, tools]))

    def random_prompt(self):
        """Most go on from an earlier text, and so read what its steps left in the prefix cache."""
        rng = self.rng
        earlier = rng.choice(self.prompts)[: rng.choice([33, 49, 81])]
        return earlier + rng.choices(range(4, NUM_TOKENS), k=rng.randint(1, 20))

    @staticmethod
    def decoy(text):
        """The text as a nearly right drafter has it, with a wrong token at the end of each page."""
        return [4 if at % 16 == 15 and at > 16 else token for at, token in enumerate(text)]

    def guess(self, request, tokens, limit):
        rng, text = self.rng, self.texts[request.id]
        text = self.decoy(text) if rng.random() < 0.3 else text
        drafts = text[len(tokens) :][: rng.choice([0, 1, 3, 6, 20, CONTEXT])]
        drafts += rng.choices(range(NUM_TOKENS), k=rng.choice([0, 3, 2 * CONTEXT]))
        if drafts and rng.random() < 0.5:
            drafts[rng.randrange(min(8, len(drafts)))] = rng.choice([*BAD_TOKENS, *text[-5:]])
        return drafts

    def new_engine(self):
        rng, model = self.rng, self.model
        capacity, pages = model.whole.capacity, rng.choice([7, 9, 12, 40])
        is_split = rng.random() < 0.4
        engine = model.engine(
            backends=model.stages if is_split else None,
            depth=rng.randint(1, 1 + is_split),
            policy=SchedulerPolicy(
                rng.choice([2, 3, 8]), rng.choice([1.05, 3]), rng.choice([0, 1e9, 1e9])
            ),
            num_pages=pages,
            num_window_pages=min(capacity.num_window_pages, rng.choice([7, pages])),
            num_state_slots=min(capacity.num_state_slots, rng.choice([5, 8, 12, 30])),
            max_step_rows=rng.choice([12, 512]),
        )
        if rng.random() < 0.5:  # steps verify every draft that fits
            draft_with(engine.core, self.guess)
            return engine
        scheduler, liar = engine.scheduler, Liar(self.guess, rng)
        head = HeadDrafter(scheduler.cache) if capacity.has_draft_head else None
        drafters = [NgramDrafter(), *[liar] * rng.randrange(2)]
        engine.core.speculator = Speculator(scheduler, NUM_TOKENS, drafters, liar, head)
        return engine

    def play(self):
        rng, engine, waiting = self.rng, self.new_engine(), self.requests[::-1]
        scheduler = engine.scheduler
        while waiting or engine.core.has_work:
            if waiting and (rng.random() < 0.15 or not engine.core.has_work):
                engine.core.inbox.submit([waiting.pop()])
            if scheduler.running and rng.random() < 0.02:
                engine.core.inbox.donate([rng.choice([*scheduler.running])], rng.choice([-10, 0]))
            engine.step(rng.choice([None, None, None, 0, 1]), stage=rng.randrange(2))
            steps = scheduler.unfinished_steps.values()
            self.seen["paused drafts"] += any(c.drafts for step in steps for c in step.chunks)
            statuses = [sequence.status for sequence in scheduler.waiting.values()]
            self.seen["preempted"] += Status.PREEMPTED in statuses
        for id, expected in self.expected.items():
            assert comparable(engine.deltas[id]) == expected
            self.seen["cache hit"] += engine.deltas[id][0].cached_tokens > 0
        assert all(pool.unheld == pool.size for pool in scheduler.cache.pools)
        sampled = [len(samples) for batch in engine.batches for samples in batch.samples if samples]
        tokens = sum(map(len, self.expected.values()))
        self.seen["head"] += sum(any(batch.draft_requests) for batch in engine.batches)
        self.seen.update(tokens=tokens, decodes=len(sampled), rejected=sum(sampled) - tokens)


@pytest.mark.parametrize("name", MODELS)
def test_no_drafter_changes_a_reply(models, name):
    seen = Counter()

    @settings(max_examples=EXAMPLES, phases=[Phase.generate])  # a seed cannot be shrunk
    @given(st.randoms(use_true_random=True))
    def check(rng):
        Scenario(models(name), rng, seen).play()

    check()
    assert seen["tokens"] > 1.3 * seen["decodes"], "drafts were accepted"
    assert [event for event in EVENTS if seen[event] <= 0] == []
    assert bool(seen["head"]) == (name == "recurrent")


@pytest.mark.parametrize("name", ["sliding", "recurrent"])
def test_long_drafts_leave_the_state_that_a_chats_next_turn_resumes_from(models, name):
    model, texts = models(name), {}

    def chat(engine):
        history, turns = [5] * 9, []
        for turn, length in zip(count(), [41, 23, 20, 1]):
            params = SamplingParams(seed=turn, max_tokens=length, ignore_eos=True, logprobs=0)
            (request,) = model.inputs.requests(history, params, Urgency())
            turns.append(deltas := run_alone(engine, replace(request, id=str(turn))))
            texts[str(turn)] = history = [*history, *(delta.token for delta in deltas), 6, 7]
        return turns

    pools = {"num_window_pages": min(7, model.whole.capacity.num_window_pages)}
    expected = chat(model.engine(**pools))
    engine = model.engine(**pools)
    draft_with(engine.core, lambda request, tokens, limit: texts[request.id][len(tokens) :])
    assert chat(engine) == expected
    assert [deltas[0].cached_tokens for deltas in expected] == [0, 48, 64, 96]
    assert len(engine.batches) < 25
