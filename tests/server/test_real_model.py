import pytest

from tests.server.process import serving
from tests.server.wire import legacy_completions

pytestmark = pytest.mark.real_model


@pytest.fixture(scope="module")
def client(real_model):
    with serving(real_model) as server:
        yield server.openai


def test_a_question_gets_its_answer_and_the_reply_ends_by_itself(client):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = client.chat.completions.create(model="model", messages=messages, temperature=0)
    (choice,) = reply.choices

    assert "Paris" in choice.message.content
    assert "<|im_end|>" not in choice.message.content
    assert choice.finish_reason == "stop"


@legacy_completions
def test_a_character_split_over_tokens_is_streamed_whole(client):
    chunks = client.completions.create(
        model="model", prompt="🦑" * 12, temperature=0, max_tokens=6, stream=True
    )
    pieces = [chunk.choices[0].text for chunk in chunks]
    assert pieces == ["", "", "🦑", "", "", "🦑"]


@legacy_completions
def test_echo_scores_the_right_answer_higher_as_lm_eval_needs(client):
    prompts = [f"The capital of France is {city}" for city in ("Paris", "Berlin")]
    reply = client.completions.create(
        model="model", prompt=prompts, echo=True, max_tokens=0, logprobs=1
    )
    paris, berlin = (choice.logprobs for choice in reply.choices)

    assert paris.token_logprobs[-1] > berlin.token_logprobs[-1]
    assert (paris.tokens[-1], paris.text_offset[-1]) == (" Paris", prompts[0].index(" Paris"))
