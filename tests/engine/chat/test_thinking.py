from dataclasses import replace

import pytest

from headway.checkpoints import ModelMetadata
from headway.engine.chat.thinking import Thinking, ThinkingBudget, ThinkingState
from headway.engine.input_processor import InputProcessor
from headway.engine.loading import load
from headway.engine.options import EngineOptions
from headway.llm import LLM, SamplingParams, StructuredOutputsParams
from headway.urgency import Urgency
from tests.engine import templates

CLOSER = "</think>"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return templates.write_with_template(tmp_path_factory.mktemp("model"), templates.THINKING)


@pytest.mark.parametrize(
    ("prefill", "expected"),
    [("Well,", "NEVER"), ("<think>\nFirst,", "BEGUN"), ("<think>Hm</think>So", "NEVER")],
)
def test_a_prefill_decides_whether_the_reply_goes_on_in_thought(model, prefill, expected):
    messages = [*HELLO, {"role": "assistant", "content": prefill}]
    prompt = InputProcessor(ModelMetadata.open(model), 128).chat_prompt(
        messages, continue_final_message=True
    )
    assert prompt.thinking.state is ThinkingState[expected]


def test_a_chat_in_process_can_turn_thinking_off(model):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["no"]))
    llm, unthinking = LLM(model), {"enable_thinking": False}
    (reply,) = llm.chat(HELLO, params, chat_template_kwargs=unthinking)
    pieces = llm.stream(HELLO, params, chat_template_kwargs=unthinking)
    assert reply.outputs[0].text == "".join(piece.outputs[0].text for piece in pieces) == "no"


@pytest.mark.parametrize("budget", [0, 7])
def test_a_thought_is_closed_at_its_budget_and_is_the_same_until_then(model, budget):
    llm, free = LLM(model), SamplingParams(n=4, seed=0, max_tokens=24, ignore_eos=True)
    closing = ModelMetadata.open(model).tokenizer.encode(f"\n{CLOSER}", add_special_tokens=False)
    long, short = llm.chat([HELLO] * 2, [free, replace(free, thinking_token_budget=budget)])
    for one, other in zip(long.outputs, short.outputs, strict=True):
        expected = [*one.token_ids[:budget], *closing]
        assert list(other.token_ids[: len(expected)]) == expected
        assert other.text.count(CLOSER) == 1


@pytest.mark.parametrize("lifted_after", [6, 11])
def test_a_request_that_is_lifted_keeps_its_budget(model, lifted_after):
    loaded = load(model, EngineOptions(device="cpu"))
    params = SamplingParams(seed=0, max_tokens=24, ignore_eos=True, thinking_token_budget=10)

    def reply(lifted_after):
        prompt, tokens = loaded.input_processor.chat_prompt(HELLO), []
        (request,) = loaded.input_processor.requests(prompt, params, Urgency(10))
        loaded.core.add([request])
        while loaded.core.has_work:
            tokens += [delta.token for delta in loaded.core.step()]
            if len(tokens) == lifted_after:
                loaded.core.inbox.donate([request.id], 0)
        return tokens

    assert reply(lifted_after) == reply(None)


def test_a_shape_follows_a_thought_that_was_cut_inside_a_character(model):
    """Of so many random thoughts, some are."""
    shape = StructuredOutputsParams(choice=["no"])
    params = SamplingParams(
        n=32, seed=0, max_tokens=40, thinking_token_budget=5, structured_outputs=shape
    )
    for output in LLM(model).chat(HELLO, params)[0].outputs:
        assert output.text.partition(CLOSER)[2].strip() == "no"


@pytest.mark.parametrize(
    ("reply", "is_closed"), [("<think>Hm", True), ("<think>Hm</think>So", False), ("So", False)]
)
def test_a_budget_leaves_an_answer_alone(model, reply, is_closed):
    tokenizer = ModelMetadata.open(model).tokenizer
    tokens = tokenizer.encode(reply, add_special_tokens=False)
    budget = ThinkingBudget(len(tokens), Thinking(ThinkingState.MAYBE), tokenizer)
    budget.follow(tokens, 0)
    assert (budget.narrow(None) is not None) == is_closed
