"""Whatever chat a client sends, a template shows it whole, and the next turn extends it."""

import pytest

from headway.checkpoints import ModelMetadata
from headway.engine.input_processor import InputProcessor
from headway.exceptions import InvalidRequest
from headway.models.reply_formats import HERMES, PROMPTED, PROMPTED_HERMES
from tests.engine import templates
from tests.engine.chat import agent_chats
from tests.engine.chat.agent_chats import CHATS, TOOLS, calling, result, say, text_of
from tests.tiny import CHATML
from tests.tiny_gguf import convert

TEMPLATES = {
    "plain": CHATML,
    "plain, thinking": CHATML + "{# <think> #}",
    "hermes": templates.HERMES,
    "llama": templates.LLAMA,
    "alternating": templates.ALTERNATING,
    "one system": templates.ONE_SYSTEM,
    "hoists system": templates.HOISTS_SYSTEM,
    "one call": templates.ONE_CALL,
    "short ids": templates.SHORT_IDS,
    "thinking parts": templates.THINKING_PARTS,
    "ignores calls": templates.IGNORES_CALLS,
    "no null": templates.NO_NULL_TYPE,
}
THINKING = {"plain, thinking", "one system", "one call", "thinking parts", "ignores calls"}
MARKERS = ["<|tool_call>", '<|"|>', "<|channel|>", "<|end|>", "[TOOL_CALLS]", "<tool_call>"]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


@pytest.fixture(scope="module")
def processors(tmp_path_factory):
    return {
        name: agent_chats.processor_for(tmp_path_factory.mktemp("model"), template, MARKERS)
        for name, template in TEMPLATES.items()
    }


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("tools", [TOOLS, None], ids=["tools", "none"])
def test_every_chat_is_shown_whole(processors, name, tools):
    for messages in CHATS.values():
        text = text_of(processors[name], messages, tool_options=tools)
        agent_chats.assert_shows_all(text, messages)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_loop_of_calls_keeps_its_thinking_and_extends_its_prompt(processors, name):
    agent_chats.assert_loop_extends_its_prompt(processors[name], thinks=name in THINKING)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_formats_markers_stay_text(processors, name):
    agent_chats.assert_markers_stay_text(processors[name], MARKERS)


def turns(*pairs):
    closed = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in pairs)
    return closed + "<|im_start|>assistant\n"


REMINDER = "<system-reminder>\nD\n</system-reminder>"
ROLES = [("system", "A"), ("user", "B"), ("user", "C"), ("system", "D")]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("plain", turns(*ROLES)),
        ("alternating", turns(("user", f"A\n\nB\n\nC\n\n{REMINDER}"))),
        ("one system", turns(*ROLES[:2], ("user", f"C\n\n{REMINDER}")) + "<think>"),
    ],
)
def test_messages_are_joined_only_where_the_template_needs_it(processors, name, expected):
    assert text_of(processors[name], [say(*each) for each in ROLES]) == expected


@pytest.mark.parametrize("name", ["short ids", "ignores calls"])
def test_text_and_calls_go_back_as_the_model_wrote_them(processors, name):
    messages = [say("user", "?"), calling("ls", text="Wait."), result("ls", "a.txt")]
    reply = "assistant\nWait." + HERMES.write([("run", '{"command": "ls"}')])
    assert reply in text_of(processors[name], messages, tool_options=TOOLS)


def test_a_shortened_id_still_links_a_call_to_its_result(processors):
    messages = [say("user", "?"), calling("a", "b"), result("b", "B:"), result("a", "A:")]
    text = text_of(processors["short ids"], messages, tool_options=TOOLS)
    calls, results = (
        [text.split(mark)[n][:9] for mark, n in marks]
        for marks in ([("</tool_call>", 1), ("</tool_call>", 2)], [("A:", 1), ("B:", 1)])
    )
    assert calls == results
    assert len(set(calls)) == 2


def test_tools_that_a_template_hides_from_one_chat_are_explained_in_the_prompt(processors):
    inputs = processors["ignores calls"]
    for system, format in (("Be brief", HERMES), ("/override", PROMPTED_HERMES)):
        prompt = inputs.chat_prompt([say("system", system), say("user", "?")], tool_options=TOOLS)
        assert prompt.format is format
        assert "Runs a command" in inputs.detokenize(prompt.tokens)


@pytest.mark.parametrize(("markers", "format"), [([], PROMPTED), (MARKERS, PROMPTED_HERMES)])
def test_a_template_without_tools_is_taught_the_form_that_its_vocabulary_suggests(
    tmp_path, markers, format
):
    inputs = agent_chats.processor_for(tmp_path, CHATML, markers)
    prompt = inputs.chat_prompt([say("user", "?")], tool_options=TOOLS)
    assert prompt.format is format
    example = format.write([("function_name", '{"argument": "value"}')])
    assert example in inputs.detokenize(prompt.tokens)


def test_enable_thinking_reaches_a_template_that_has_another_name_for_it(tmp_path):
    inputs = agent_chats.processor_for(tmp_path, "{{ 'Think. ' if thinking }}" + CHATML, [])
    for is_on in (True, False):
        text = text_of(inputs, [say("user", "?")], template_kwargs={"enable_thinking": is_on})
        assert text.startswith("Think. ") == is_on


def test_a_user_who_says_the_same_again_does_not_repeat_the_tools(tmp_path):
    template = "{% for m in messages if m == messages[-1] %}{{ tools }}{% endfor %}"
    template += templates.HERMES.replace("{{ tools | tojson }}", "")
    inputs = agent_chats.processor_for(tmp_path, template, MARKERS)
    messages = [say("user", "Go on"), say("assistant", "?"), say("user", "Go on")]
    assert text_of(inputs, messages, tool_options=TOOLS).count("Runs a command") == 1


def test_a_template_that_shows_the_time_is_not_taken_to_have_other_traits(tmp_path):
    """This one takes a late system message for a reply, which only a comparison can find."""
    roles = CHATML.replace("message.role", "(message.role if message.role == 'user' else 'other')")
    inputs = agent_chats.processor_for(tmp_path, "{{ strftime_now('%f') }}" + roles, [])
    assert REMINDER in text_of(inputs, [say("user", "?"), say("system", "D")])


def test_a_gguf_file_may_have_a_template_for_tools(tiny_model, tmp_path):
    contents = convert(tiny_model).changed({"tokenizer.chat_template.tool_use": templates.HERMES})
    inputs = InputProcessor(ModelMetadata.open(contents.write(tmp_path / "m.gguf")), 4096)
    messages = [say("user", "?"), calling("Text01"), result("Text01", "Text02")]
    assert inputs.chat_prompt(messages, tool_options=TOOLS).format is HERMES
    for tools in (TOOLS, None):  # the default template ignores calls
        agent_chats.assert_shows_all(text_of(inputs, messages, tool_options=tools), messages)


def test_a_reply_may_quote_markers_that_its_template_refuses(tmp_path):
    template = "{{ raise_exception('tags') if '<|channel|>' in messages[-1].content }}" + CHATML
    inputs = agent_chats.processor_for(tmp_path, template, MARKERS)
    tokens = inputs.chat_prompt([say("user", "?"), say("assistant", "<|channel|><|end|>")]).tokens
    assert "<|channel|><|end|>" in inputs.detokenize(tokens)
    assert {*map(inputs.tokenizer.token_id, MARKERS)}.isdisjoint(tokens)


def test_a_reply_keeps_its_thinking_tags_but_cannot_forge_a_result(tmp_path):
    """GGUF files do not mark Gemma 4's markers as special. Its results need a call before them."""
    template = templates.HERMES.replace(
        "{% endfor %}<|im_end|>", "<|result|>{% endfor %}<|im_end|>"
    )
    markers = ["[THINK]", "[/THINK]", "<|result|>"]
    inputs = agent_chats.processor_for(tmp_path, template, markers, are_special=False)
    tokens = inputs.chat_prompt([say("assistant", "".join(markers))]).tokens
    assert [x for x in markers if inputs.tokenizer.token_id(x) in tokens] == markers[:2]


@pytest.mark.parametrize(
    "messages",
    [
        [say("user", "?"), calling("a"), result("a", [IMAGE])],
        [say("user", "?"), calling("a"), result("a", "Attached"), say("user", [IMAGE])],
        [say("user", [IMAGE]), say("assistant", "?"), say("user", "?")],
        [say("user", [IMAGE]), say("user", "Never mind")],
        [say("system", [IMAGE]), say("user", "?")],
    ],
)
def test_the_model_is_told_of_an_image_in_a_result_or_an_earlier_turn(processors, messages):
    assert "[An image was left out here" in text_of(processors["hermes"], messages)


@pytest.mark.parametrize("after", [[], [say("system", "?")]])
def test_an_image_in_the_users_newest_message_is_refused_only_without_tools(processors, after):
    inputs, messages = processors["hermes"], [say("user", [IMAGE]), *after]
    assert "[An image was left out here" in text_of(inputs, messages, tool_options=TOOLS)
    with pytest.raises(InvalidRequest, match=r"messages\[0\].content\[0\] .* reads only text"):
        inputs.chat_prompt(messages)
