"""Coding agents' chats on the published templates, which llama.cpp carries.

It needs the llama.cpp that the benchmarks install, so it runs only when named:

    pytest tests/engine/chat/published_prompts.py
"""

import re

import pytest

from benchmarks.locations import LLAMA_CPP
from headway.engine.chat.tools import Tool, ToolOptions
from headway.models.reply_formats import MARKER
from tests.engine.chat import agent_chats
from tests.engine.chat.agent_chats import CHATS, TOOLS, assert_shows_all, say, text_of
from tests.tiny import CHATML

FOLDER = LLAMA_CPP / "src/models/templates"
pytestmark = pytest.mark.skipif(not FOLDER.exists(), reason="needs llama.cpp")

THINKING = [
    "Qwen3.5-4B",
    "Qwen-Qwen3-0.6B",
    "google-gemma-4-31B-it",
    "openai-gpt-oss-120b",
    "LFM2.5-8B-A1B",
    "GLM-4.6",
    "GLM-4.7-Flash",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "HuggingFaceTB-SmolLM3-3B",
    "ibm-granite-granite-3.3-2B-Instruct",
]
"""Those that show the thinking of a loop of tool calls."""
OTHERS = [
    "Qwen3-Coder",
    "Qwen-Qwen2.5-7B-Instruct",
    "google-gemma-2-2b-it",
    "LFM2-8B-A1B",
    "LFM2.5-Instruct",
    "ibm-granite-granite-4.0",
    "ibm-granite-granite-4.1",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "unsloth-mistral-Devstral-Small-2507",
    "meta-llama-Llama-3.1-8B-Instruct",
    "meta-llama-Llama-3.2-3B-Instruct",
    "meta-llama-Llama-3.3-70B-Instruct",
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
]
WITHOUT_TOOLS = ["google-gemma-2-2b-it", "HuggingFaceTB-SmolLM3-3B"]
"""llama.cpp's edition of SmolLM3's template has lost its tools."""
WITHOUT_CALLS = ["ibm-granite-granite-3.3-2B-Instruct", "LFM2-8B-A1B", "LFM2.5-Instruct"]
"""Those that show tools, but expect earlier calls in a reply's text."""
UNNAMED_MARKERS = {"LFM2": ["<|tool_call_start|>", "<|tool_call_end|>"]}
"""What the vocabulary has, though some of the family's templates do not mention it."""


def markers_of(name):
    source = (FOLDER / f"{name}.jinja").read_text()
    shape = r"<\|[^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(think|tool_\w+|arg_\w+|\w+_of_turn)>"
    found = {each for each in MARKER.findall(source) if re.fullmatch(shape, each)}
    return sorted({*found, *UNNAMED_MARKERS.get(name[:4], ())})


@pytest.fixture(scope="module", params=THINKING + OTHERS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def folder(name, tmp_path_factory):
    return tmp_path_factory.mktemp(name)


@pytest.fixture(scope="module")
def inputs(name, folder):
    """A tiny vocabulary, with the template's markers as special tokens."""
    source = (FOLDER / f"{name}.jinja").read_text()
    if name.endswith("tool_use"):
        source = [
            {"name": "default", "template": CHATML},
            {"name": "tool_use", "template": source},
        ]
    return agent_chats.processor_for(folder, source, markers_of(name))


def test_an_ordinary_chat_has_the_tokens_that_transformers_gives_it(name, folder, inputs):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(folder)
    schema = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}}
    tools = [Tool("tide", "Finds the tide", schema, strict=False)]
    function = {"name": "tide", "arguments": {"port": "Leith"}}
    call = {"id": "call00001", "type": "function", "function": function}
    exchange = [
        {**say("assistant", ""), "tool_calls": [call]},
        {**say("tool", "High"), "tool_call_id": call["id"], "name": "tide"},
    ]
    asking = [say("user", "Is <b>it</b> in? " * 300), say("assistant", "Where?"), say("user", "Ah")]
    chats = [(asking, None)]
    if "gemma-2" not in name:
        chats.append(([say("system", "Be brief."), *asking], None))
    if name not in WITHOUT_TOOLS:
        chats.append((asking, tools))
    if name not in WITHOUT_TOOLS + WITHOUT_CALLS:
        chats.append((asking + exchange, tools))
    for messages, offered in chats:
        expected = reference.apply_chat_template(
            messages, tools=offered and [tools[0].render()], add_generation_prompt=True
        )
        options = offered and ToolOptions(tools, tools, is_required=False, is_parallel=True)
        prompt = inputs.chat_prompt(messages, tool_options=options, tenant="ann")
        assert prompt.tokens == expected["input_ids"]


def test_a_model_that_has_a_format_gets_it(name, inputs):
    prompt = inputs.chat_prompt([say("user", "?")], tool_options=TOOLS)
    assert prompt.format.is_prompted == (name in WITHOUT_TOOLS)


@pytest.mark.parametrize("tools", [TOOLS, None], ids=["tools", "none"])
@pytest.mark.parametrize("chat", CHATS)
def test_a_chat_is_shown_whole(name, inputs, chat, tools):
    messages = CHATS[chat]
    if "Nemo" in name and not tools and chat in ("system after a reply", "a greeting"):
        messages = messages[1:]  # its template moves the system prompt to the user's last message
    assert_shows_all(text_of(inputs, messages, tool_options=tools), messages)


def test_a_loop_extends_its_prompt(name, inputs):
    agent_chats.assert_loop_extends_its_prompt(inputs, thinks=name in THINKING)


def test_a_user_who_says_the_same_again_does_not_repeat_the_tools(inputs):
    messages = [say("user", "Go on"), say("assistant", "?"), say("user", "Go on")]
    assert text_of(inputs, messages, tool_options=TOOLS).count("Runs a command") == 1


def test_markers_stay_text(name, inputs):
    agent_chats.assert_markers_stay_text(inputs, markers_of(name))
