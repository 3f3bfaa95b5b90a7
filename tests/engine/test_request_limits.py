import pytest

from headway.checkpoints import Checkpoint
from headway.engine.input_processor import (
    MAX_LOGPROB_VALUES,
    MAX_TOKENS_IN_ALL,
    InputProcessor,
    prompt_logprob_values,
)
from headway.exceptions import InvalidRequest
from headway.llm import SamplingParams
from headway.protocols.openai.completions import CompletionBody
from headway.urgency import Urgency


@pytest.fixture(scope="module")
def input_processor(tiny_model):
    return InputProcessor(Checkpoint.open(tiny_model), max_model_len=2**18)


def prepare(input_processor, **fields):
    return CompletionBody.model_validate(fields).prepare(input_processor, Urgency())


@pytest.mark.parametrize(("prompts", "tokens", "top"), [(128, 4096, 1), (1, 2**17, 10)])
def test_what_an_evaluation_asks_for_is_within_the_limits(input_processor, prompts, tokens, top):
    prompt = [[5] * tokens] * prompts
    reply = prepare(input_processor, prompt=prompt, echo=True, logprobs=top, max_tokens=1)
    assert prompt_logprob_values(reply.requests) == prompts * tokens * (top + 1)


@pytest.mark.parametrize(
    ("params", "field"),
    [
        ({"n": 100, "prompt_logprobs": 20}, "prompt_logprobs"),
        ({"n": 100, "logprobs": 20, "max_tokens": 1000}, "logprobs"),
        ({"n": 128, "max_tokens": 2**17}, "n"),
    ],
)
def test_choices_that_multiply_past_a_limit_are_refused(input_processor, params, field):
    with pytest.raises(InvalidRequest, match="at most") as raised:
        input_processor.requests([5] * 1000, SamplingParams(**params), Urgency())
    assert raised.value.field == field


@pytest.mark.parametrize(
    ("params", "room"),
    [
        ({"logprobs": 1}, 2**18 - 1),
        ({"n": 4, "logprobs": 15}, MAX_LOGPROB_VALUES // 64),
        ({"n": 128}, MAX_TOKENS_IN_ALL // 128 - 1),
    ],
)
@pytest.mark.parametrize("max_tokens", [None, 2**18, 2**62])
def test_a_reply_that_may_fill_the_context_ends_at_a_limit_and_is_not_refused(
    input_processor, params, room, max_tokens
):
    params = SamplingParams(max_tokens=max_tokens, **params)
    requests = input_processor.requests([5], params, Urgency())
    assert {request.max_tokens for request in requests} == {room}


def test_echoed_text_has_a_limit_of_its_own(input_processor):
    sizes = list(map(len, input_processor.tokenizer.all_token_bytes()))
    prompt = [sizes.index(max(sizes))] * 120_000
    with pytest.raises(InvalidRequest, match="echo must come to at most 67,108,864 characters"):
        prepare(input_processor, prompt=prompt, n=128, echo=True)
