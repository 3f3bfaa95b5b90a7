"""A request gets the same tokens and logprobs whatever happens around it."""

import json
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from headway.backends.cpu.backend import CpuPass
from headway.backends.cpu.memory import plan_capacity
from headway.engine.loading import load
from headway.engine.options import EngineOptions
from headway.llm import LLM, RequestStatus, SamplingParams, StructuredOutputsParams
from headway.urgency import PriorityClass, Urgency
from tests.published import distinct_cases

RNG = np.random.default_rng(1)
PROMPTS = [RNG.integers(4, 400, length).tolist() for length in (1, 15, 16, 17, 33, 90, 200)]


def params(seed, **changes):
    settings = {"max_tokens": 40, "ignore_eos": True, "top_p": 0.95, "frequency_penalty": 0.3}
    return SamplingParams(seed=seed, logprobs=2, **settings | changes)


def reply(output):
    choice = output.outputs[0]
    return choice.token_ids, choice.text, choice.logprobs, output.prompt_logprobs


@contextmanager
def small_pools(pages, slots):
    def plan(*arguments, **options):
        capacity = plan_capacity(*arguments, **options)
        return replace(
            capacity,
            num_pages=pages,
            num_window_pages=min(pages, capacity.num_window_pages),
            num_state_slots=min(slots, capacity.num_state_slots),
        )

    with patch("headway.backends.cpu.backend.plan_capacity", plan):
        yield


@pytest.fixture(scope="module", params=["llama", *distinct_cases()], ids=str)
def folder(request, tiny_model, published):
    return tiny_model if request.param == "llama" else published(request.param)


@pytest.fixture(scope="module", params=[None, 1], ids=["plain", "scored"])
def cases(request, folder):
    """Parameters for each prompt, and its reply when it is alone with an empty cache."""
    each = [params(seed, prompt_logprobs=request.param) for seed in range(len(PROMPTS))]
    llm = LLM(folder, device="cpu")
    return each, [reply(llm.generate(p, s)[0]) for p, s in zip(PROMPTS, each, strict=True)]


@pytest.mark.parametrize("max_num_seqs", [2, 64])
def test_in_a_batch_and_then_on_a_cache_hit(folder, cases, max_num_seqs):
    each, alone = cases
    llm = LLM(folder, device="cpu", max_num_seqs=max_num_seqs)
    assert [reply(output) for output in llm.generate(PROMPTS, each)] == alone
    again = llm.generate(PROMPTS, each)
    assert [reply(output) for output in again] == alone
    assert again[-1].num_cached_tokens == (192 if each[0].prompt_logprobs is None else 0)


def test_after_losing_its_slot_and_its_pages(folder, cases):
    each, alone = cases
    with small_pools(pages=16, slots=8):
        engine = LLM(folder, device="cpu", max_num_seqs=3).engine
    ids = [engine.add_request(p, s, priority="bulk") for p, s in zip(PROMPTS, each, strict=True)]
    # Step sizes follow the machine's speed, so arrivals go by each request's progress.
    marks = {id: [len(p) // 2, len(p) + 9] for id, p in zip(ids, PROMPTS, strict=True)}
    outputs, preempted = {}, set()
    while engine.has_unfinished_requests():
        for id, sequence in engine.running.items():
            if marks.get(id) and sequence.computed > marks[id][0]:
                engine.add_request([marks[id].pop(0)] * 150, SamplingParams(max_tokens=2))
        preempted |= {id for id, s in engine.waiting.items() if s.status is RequestStatus.PREEMPTED}
        outputs |= {output.request_id: output for output in engine.step()}
    assert ids[-1] in preempted
    assert [reply(outputs[id]) for id in ids] == alone


def test_after_pauses_in_which_neighbours_are_preempted(folder, monkeypatch):
    model = load(folder, EngineOptions(device="cpu", max_num_seqs=4))
    bulk = [model.input_processor.requests(prompt, params(0), Urgency(10))[0] for prompt in PROMPTS]
    advance, paused = CpuPass.advance, []

    def replies():
        found = {request.id: [] for request in bulk}
        model.core.inbox.submit(bulk)
        while model.core.has_work:
            for delta in model.core.step():
                found.get(delta.request_id, []).append((delta.token, delta.logprobs))
        return found

    def advance_with_an_arrival_after_one_layer(self, pause):
        if pause.below is not PriorityClass.BULK or self.layers.start:
            return advance(self, pause)
        rest, self.layers = self.layers[1:], range(1)
        advance(self, None)
        self.layers = rest
        model.core.inbox.submit(
            model.input_processor.requests([9] * 20, params(0, max_tokens=1), Urgency())
        )
        paused.append(not advance(self, pause))
        return not paused[-1]

    with monkeypatch.context() as patch:
        patch.setattr(CpuPass, "advance", advance_with_an_arrival_after_one_layer)
        disturbed = replies()
    assert len(paused) > 40
    assert all(paused)
    model = load(folder, EngineOptions(device="cpu"))
    assert replies() == disturbed


def test_when_another_engine_resumes_it(folder):
    def deltas(request):
        core = load(folder, EngineOptions(device="cpu")).core
        core.add([request])
        found = []
        while core.has_work:
            found += core.step()
        return [(delta.token, delta.text, delta.logprobs, delta.finish_reason) for delta in found]

    input_processor = load(folder, EngineOptions(device="cpu")).input_processor
    (request,) = input_processor.requests(PROMPTS[4], params(0, stop=["e never"]), Urgency())
    whole = deltas(request)
    for cut in (1, 17, 39):
        output = [token for token, *_ in whole[:cut]]
        assert deltas(replace(request, output=output)) == whole[cut:]


def test_in_int8_and_under_a_schema(folder):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 3, "maxItems": 5}
    shape = StructuredOutputsParams(json=schema)
    each = params(0, n=3, structured_outputs=shape, max_tokens=200)
    llm = LLM(folder, device="cpu", quantize="int8", kv_cache_dtype="int8")
    (alone,), (*_, together) = llm.generate(PROMPTS[5], each), llm.generate(PROMPTS[3:6], each)
    assert together.outputs == alone.outputs
    assert all(3 <= len(json.loads(choice.text)) <= 5 for choice in alone.outputs)
