from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway.checkpoints import ModelMetadata
from headway.engine.chat.conversation import ChatPrompt
from headway.engine.chat.thinking import Thinking, ThinkingState
from headway.engine.chat.tools import Tool, ToolOptions
from headway.engine.grammars.pool import wait
from headway.engine.input_processor import InputProcessor
from headway.engine.params import SamplingParams
from headway.models.reply_formats import HERMES, LLAMA, PROMPTED
from headway.urgency import Urgency
from tests.engine import templates
from tests.engine.chat.replies import parse
from tests.tiny import CHATML, END_OF_TURN

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [Tool("weather", "Looks outside", CITY, False), Tool("a.b", None, None, False)]
AUTO = ToolOptions(TOOLS, TOOLS, is_required=False, is_parallel=True)
TRICKY = r'{"city": "}\"\\</tool_call>{"}'
BOTH = [("weather", TRICKY), ("a.b", "{}")]
OSLO = [("weather", '{"city": "Oslo"}')]


def read(pieces, format, *, streams):
    thinking = Thinking(ThinkingState.MAYBE)
    return parse(ChatPrompt([], thinking, AUTO, format), pieces, streams=streams)


def as_text(text):
    return text, ("", text, [])


REPLIES = [
    (HERMES, HERMES.write(BOTH), ("", "", BOTH)),
    (PROMPTED, PROMPTED.write(BOTH), ("", "", BOTH)),
    (LLAMA, LLAMA.write(BOTH), ("", "", BOTH)),
    (HERMES, f"Let me see.\n{HERMES.write(OSLO)} Done.\n", ("", "Let me see. Done.", OSLO)),
    (
        HERMES,
        f"<think>\nIs <tool_call> right?\n\nYes.\n</think>\n\n{HERMES.write(OSLO)}",
        ("Is <tool_call> right?\n\nYes.", "", OSLO),
    ),
    (HERMES, "<think>never closed", ("never closed", "", [])),
    (
        HERMES,
        '<tool_call>{"arguments":{"city":"Oslo"},"name":"weather"}</tool_call>',
        ("", "", OSLO),
    ),
    (
        LLAMA,
        '{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}',
        ("", "", OSLO),
    ),
    (HERMES, *as_text("a <think> <tool_cal b \n")),
    (HERMES, *as_text('See\n<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call> ok')),
    (HERMES, *as_text("<tool_call>weather(Oslo)</tool_call><tool_call>")),
    (HERMES, *as_text('<tool_call>{"name": "weather", "arguments": [1]}</tool_call>')),
    (LLAMA, *as_text('{"name": "Ann", "age": 3}')),
    (LLAMA, *as_text(f"Write {LLAMA.write(OSLO)}")),
]


@pytest.mark.parametrize(("format", "reply", "expected"), REPLIES, ids=range(len(REPLIES)))
@given(data=st.data(), streams=st.booleans())
def test_a_reply_reads_alike_however_it_is_cut(format, reply, expected, data, streams):
    cuts = data.draw(st.lists(st.integers(0, len(reply))) | st.just(range(len(reply))))
    cuts = [0, *sorted(cuts), len(reply)]
    pieces = [reply[start:end] for start, end in pairwise(cuts)]
    assert read(pieces, format, streams=streams) == expected


def test_a_call_that_is_cut_short_is_text_unless_it_has_been_streamed():
    reply = HERMES.write(OSLO).partition("slo")[0]
    assert read([reply], HERMES, streams=False) == ("", reply, [])
    assert read([reply], HERMES, streams=True) == ("", "", [("weather", '{"city": "O')])


TEMPLATES = {
    "hermes": (templates.HERMES, HERMES),
    "llama": (templates.LLAMA, LLAMA),
    "plain": (CHATML, PROMPTED),
    "alternating": (templates.ALTERNATING, PROMPTED),
    "thinking": (templates.HERMES + "{# <think> #}", HERMES),
}


@pytest.fixture(scope="module", params=TEMPLATES)
def input_processor(request, tmp_path_factory):
    template, format = TEMPLATES[request.param]
    folder = templates.write_with_template(tmp_path_factory.mktemp("model"), template)
    input_processor = InputProcessor(ModelMetadata.open(folder), 2048)
    assert input_processor.chat_prompt([{"role": "user", "content": "Hi"}]).format is format
    return input_processor


def test_every_template_shows_the_tools_and_all_of_an_exchange(input_processor):
    calls = [
        {"id": id, "function": {"name": "weather", "arguments": arguments}}
        for id, arguments in (("1", '{"city": "Tromsø"}'), ("2", '{"city": "Cut'))
    ]
    messages = [
        {"role": "user", "content": "Question"},
        {"role": "assistant", "content": "Preamble", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "2", "content": "Second"},
        {"role": "tool", "tool_call_id": "1", "content": "First"},
        {"role": "user", "content": "Thanks"},
    ]
    text = input_processor.detokenize(
        input_processor.chat_prompt(messages, tool_options=AUTO).tokens
    )
    expected = ["Looks outside", "Question", "Preamble", '{"city": "Tromsø"}', "Cut", "First"]
    assert [word for word in [*expected, "Second", "Thanks"] if word not in text] == []


def allows(input_processor, tool_options, text):
    prompt = input_processor.chat_prompt(
        [{"role": "user", "content": "Hi"}], tool_options=tool_options
    )
    matcher = input_processor.requests(prompt, SamplingParams(), Urgency())[0].matcher
    tokens = input_processor.tokenize(text(prompt.format), add_special_tokens=False)
    worker = input_processor.grammars.launch(
        matcher.source, matcher.key(Urgency()), 10, is_quick=True
    )
    for news in ({}, {1: tokens}):  # the first answer only compiles
        worker.ask(news, seconds=10)
        while not (answer := worker.answer()):
            wait([worker], 1)
    place = answer.masks[1]
    return place.is_complete or (not place.problem and bool(place.allowed[0] >> END_OF_TURN & 1))


@pytest.mark.parametrize("strict", [False, True])
def test_a_model_that_may_choose_can_write_text_or_calls_but_no_broken_call(
    input_processor, strict
):
    tools = [Tool("weather", None, CITY, strict), TOOLS[1]]
    tool_options = ToolOptions(tools, tools, is_required=False, is_parallel=True)
    assert allows(input_processor, tool_options, lambda _: "Any <b>text</b> {}")
    assert allows(input_processor, tool_options, lambda format: format.write(BOTH))
    assert allows(
        input_processor,
        tool_options,
        lambda format: "See: " * bool(format.openers) + format.write(OSLO),
    )
    assert not allows(
        input_processor, tool_options, lambda format: format.write([("weather", "{city}")])
    )
    assert not allows(
        input_processor, tool_options, lambda format: format.write(OSLO).partition("slo")[0]
    )
    if strict:
        assert not allows(
            input_processor, tool_options, lambda format: format.write([("weather", '{"city": 1}')])
        )


def test_a_required_call_may_follow_only_a_thought(input_processor):
    tool_options = ToolOptions(TOOLS, TOOLS[:1], is_required=True, is_parallel=False)
    assert allows(input_processor, tool_options, lambda format: format.write(OSLO))
    assert not allows(input_processor, tool_options, lambda format: format.write(OSLO * 2))
    assert not allows(input_processor, tool_options, lambda format: format.write(BOTH[1:]))
    assert not allows(input_processor, tool_options, lambda format: "See: " + format.write(OSLO))
    thinks = (
        input_processor.chat_prompt([{"role": "user", "content": "Hi"}]).thinking.state
        is ThinkingState.MAYBE
    )
    thought = f"<think>\n{HERMES.write([('weather', '{')])}</think>\n\n"
    assert (
        allows(input_processor, tool_options, lambda format: thought + format.write(OSLO)) == thinks
    )


@pytest.mark.parametrize(
    ("parameters", "strict"),
    [
        (CITY | {"properties": {"city": {"type": "string", "pattern": "^(?!x)"}}}, False),
        (CITY | {"properties": {}}, True),
    ],
    ids=["look-around", "undescribed"],
)
def test_a_required_argument_is_enforced_in_an_awkward_schema(input_processor, parameters, strict):
    tools = [Tool("weather", None, parameters, strict)]
    tool_options = ToolOptions(tools, tools, is_required=True, is_parallel=False)
    assert allows(input_processor, tool_options, lambda format: format.write(OSLO))
    assert not allows(
        input_processor, tool_options, lambda format: format.write([("weather", "{}")])
    )


def test_a_reply_can_be_sent_back_to_a_template_that_shows_only_its_calls(tmp_path):
    template = templates.HERMES.replace("m.content", "m.content if not m.tool_calls")
    input_processor = InputProcessor(
        ModelMetadata.open(templates.write_with_template(tmp_path, template)), 2048
    )
    reply = {"role": "assistant", "content": "Wait", "tool_calls": [{"function": {"name": "a.b"}}]}
    assert "<tool_call>" in input_processor.detokenize(input_processor.chat_prompt([reply]).tokens)
