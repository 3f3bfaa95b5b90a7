"""In a chat, stop strings apply to the answer and not to the thinking or the calls."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway.checkpoints import ModelMetadata
from headway.engine.chat.thinking import ThinkingParser
from headway.engine.detokenizer import Detokenizer
from headway.engine.input_processor import InputProcessor
from headway.engine.loading import load
from headway.engine.options import EngineOptions
from headway.llm import SamplingParams, StructuredOutputsParams
from headway.urgency import Urgency
from tests.drafting import draft_with, replies
from tests.engine import templates
from tests.engine.chat.test_formats import FORMATS, chat, read
from tests.engine.test_detokenizer import cut_at_first_stop, feed
from tests.tiny import CHATML

HELLO = [{"role": "user", "content": "Hello"}]
FRAGMENTS = st.sampled_from(["<think>", "</think>", "<", "</", "think", ">", "\n", " the", "🌊"])
STOPS = st.lists(st.lists(FRAGMENTS, min_size=1, max_size=2).map("".join), min_size=1, max_size=3)
PARAMS = SamplingParams(
    seed=0,
    max_tokens=100,
    stop=["e", "t", ">"],
    thinking_token_budget=20,
    structured_outputs=StructuredOutputsParams(choice=["a fine day"]),
)


@pytest.fixture(scope="module", params=["<think>", "{# <think></think> #}", "<think></think>"])
def input_processor(request, tmp_path_factory):
    """Its replies begin in thought, may open one, or cannot think."""
    model = templates.write_with_template(tmp_path_factory.mktemp("model"), CHATML + request.param)
    return InputProcessor(ModelMetadata.open(model), 128)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return templates.write_with_template(tmp_path_factory.mktemp("model"), templates.THINKING)


@given(text=st.lists(FRAGMENTS, max_size=10).map("".join), stops=STOPS)
def test_the_thought_is_whole_and_the_answer_ends_at_its_first_stop(input_processor, text, stops):
    tokenizer, prompt = input_processor.tokenizer, input_processor.chat_prompt(HELLO)
    reply = Detokenizer(tokenizer, stops, continues_text=True, chat=prompt)

    streamed = "".join(feed(reply, tokenizer, text)) + reply.flush()

    thought, answer = ThinkingParser(prompt.thinking).read(text, is_last=True)
    answer, stop = cut_at_first_stop(answer, stops)
    assert ThinkingParser(prompt.thinking).read(streamed, is_last=True) == (thought, answer)
    assert reply.stopped == stop
    assert text.startswith(streamed + stop) if stop else streamed == text


@pytest.mark.parametrize("format", FORMATS)
def test_a_stop_string_does_not_cut_a_call(model, format):
    tokenizer, prompt = ModelMetadata.open(model).tokenizer, chat(format)
    arguments = {"id": "a END b"}
    call = prompt.format.write([("edit", json.dumps(arguments))])

    def stopped(text):
        reply = Detokenizer(tokenizer, ("END",), continues_text=True, chat=prompt)
        return read(prompt, ["".join(feed(reply, tokenizer, text)), reply.flush()])

    assert stopped(call) == ("", "", [("edit", arguments)])
    assert stopped(f"So END {call}") == ("", "So ", [])
    assert stopped(f"{call}END more") == ("", "", [("edit", arguments)])


def test_a_reply_that_is_resumed_at_any_token_stops_at_the_same_place(model):
    loaded = load(model, EngineOptions(device="cpu"))
    prompt = loaded.input_processor.chat_prompt(HELLO)

    def deltas_after(output):
        (request,) = loaded.input_processor.requests(prompt, PARAMS, Urgency())
        loaded.core.add([replace(request, output=output)])
        deltas = []
        while loaded.core.has_work:
            deltas += loaded.core.step()
        return [(delta.token, delta.text, delta.stop_string) for delta in deltas]

    whole = deltas_after([])
    tokens, texts, stops = zip(*whole, strict=True)
    assert ("".join(texts).partition("</think>")[2].strip(), stops[-1]) == ("a fin", "e")
    for count in range(1, len(whole), 3):
        assert deltas_after(tokens[:count]) == whole[count:]


def test_drafts_do_not_move_the_stop(model):
    loaded = load(model, EngineOptions(device="cpu", speculation="off"))
    prompt = loaded.input_processor.chat_prompt(HELLO)
    expected = replies(loaded, prompt, PARAMS)
    (deltas,) = expected.values()
    reply = [*(delta.token for delta in deltas), 5, 6]
    asked = []

    def guess(request, tokens, limit):
        asked.append(len(tokens))
        return reply[len(tokens) - len(request.prompt) :][:4]

    draft_with(loaded.core, guess)
    assert replies(loaded, prompt, PARAMS) == expected
    assert len(asked) < len(deltas) / 2
