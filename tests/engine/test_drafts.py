"""On the C kernels, drafts change how many steps a reply takes, and nothing else."""

import random
from dataclasses import replace

import pytest

from headway.engine.loading import load
from headway.engine.options import EngineOptions
from headway.llm import SamplingParams, StructuredOutputsParams
from headway.urgency import Urgency
from tests.drafting import draft_with
from tests.engine import templates
from tests.published import qwen3_5
from tests.tiny import NUM_TOKENS, write_checkpoint

HELLO = [{"role": "user", "content": "Hello"}]
PARAMS = SamplingParams(n=3, seed=0, max_tokens=50, ignore_eos=True, logprobs=2)
DIGITS_ONCE = {"type": "array", "items": {"enum": [*range(9)]}, "uniqueItems": True, "minItems": 9}
CASES = {
    "sampled": {"top_p": 0.9},
    "penalties": {"frequency_penalty": 0.5, "repetition_penalty": 1.3},
    "scored prompt": {"prompt_logprobs": 1},
    "stop string": {"stop": ["e t", "s", "o"]},
    "stop tokens": {"stop_token_ids": list(range(50, 70))},
    "grammar": {"structured_outputs": StructuredOutputsParams(regex="[0-9]{9}(yes|no)[a-f]{20}")},
    "set": {"structured_outputs": StructuredOutputsParams(json=DIGITS_ONCE)},
}


def replies(loaded, prompt, params):
    """Each choice's deltas, by its seed."""
    requests = loaded.input_processor.requests(prompt, params, Urgency())
    found = {request.id: [] for request in requests}
    loaded.core.add(requests)
    while loaded.core.has_work:
        for delta in loaded.core.step():
            found[delta.request_id].append(replace(delta, request_id="", cached_tokens=0))
    return {request.sampling.seed: found[request.id] for request in requests}


def assert_unchanged_by_drafts(folder, prompt_of, params):
    loaded, rng = load(folder, EngineOptions(device="cpu")), random.Random(0)
    prompt, drafted = prompt_of(loaded.input_processor), []
    expected = replies(loaded, prompt, params)

    for wrong_share in (0, 0.3):

        def drafter(request, tokens, limit, wrong_share=wrong_share):
            reply = [delta.token for delta in expected[request.sampling.seed]]
            right = [*reply[len(tokens) - len(request.prompt) :], 5, 6][:4]
            drafted.append(right)
            return [rng.randrange(NUM_TOKENS) if rng.random() < wrong_share else t for t in right]

        draft_with(loaded.core, drafter)
        assert replies(loaded, prompt, params) == expected
        # It is asked once for each step of a reply, so fewer calls mean that drafts were accepted.
        assert len(drafted) < sum(len(deltas) - 1 for deltas in expected.values())
        drafted.clear()


@pytest.mark.parametrize("changes", CASES.values(), ids=CASES)
def test_a_reply_is_the_same_with_any_drafts(tiny_model, changes):
    assert_unchanged_by_drafts(tiny_model, lambda _: "Hello world", replace(PARAMS, **changes))


@pytest.mark.parametrize("bad", [-1, NUM_TOKENS, 10**6, 2**40])
def test_drafts_are_dropped_from_the_first_id_outside_the_vocabulary(tiny_model, bad):
    loaded, params = load(tiny_model, EngineOptions(device="cpu")), replace(PARAMS, n=1)
    expected = replies(loaded, "Hi", params)
    draft_with(loaded.core, lambda request, tokens, limit: [5, bad, 6])
    assert replies(loaded, "Hi", params) == expected

    loaded.core.add(loaded.input_processor.requests("Hi", params, Urgency()))
    loaded.core.step()
    assert [sequence.drafts for sequence in loaded.core.scheduler.running.values()] == [(5,)]


def test_with_recurrent_state_and_experts(published):
    assert_unchanged_by_drafts(published(qwen3_5.MOE), lambda _: "Hi", PARAMS)


def test_with_sliding_windows(tmp_path):
    assert_unchanged_by_drafts(write_checkpoint(tmp_path, "gemma3_text"), lambda _: "Hi", PARAMS)


@pytest.mark.parametrize("shape", [None, StructuredOutputsParams(regex="[0-9]{9}")])
def test_a_thinking_budget_ends_a_thought_in_the_middle_of_drafts(tmp_path, shape):
    model = templates.write_with_template(tmp_path, templates.THINKING)
    params = replace(PARAMS, thinking_token_budget=8, structured_outputs=shape)
    assert_unchanged_by_drafts(model, lambda inputs: inputs.chat_prompt(HELLO), params)
