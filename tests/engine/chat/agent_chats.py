"""Chats as coding agents send them, and what must hold of their prompts on every template."""

import json
import re
from typing import Literal

import tokenizers
from pydantic import BaseModel

from headway.checkpoints import ModelMetadata
from headway.engine.chat.tools import Tool, ToolOptions
from headway.engine.input_processor import InputProcessor
from tests.engine.templates import write_with_template
from tests.tiny import update_json


class Harbour(BaseModel):
    depth_in_fathoms: float
    neighbour: "Harbour | None" = None


class Voyage(BaseModel):
    harbour: Harbour
    masts: Literal[1, 2] = 1
    cargo: list[Literal["herring", "timber"]] | None = None


_LOOSE = {
    "description": {"type": "string", "description": "What the command is for"},
    "command": {"type": "string"},
    "limit": {"type": ["integer", "null"]},
    "anything": {},
}
_TOOLS = [
    Tool("run", "Runs a command", {"type": "object", "properties": _LOOSE}, strict=False),
    Tool("sail", None, Voyage.model_json_schema(), strict=False),
]
TOOLS = ToolOptions(_TOOLS, _TOOLS, is_required=False, is_parallel=True)
SCHEMA_WORDS = ["Runs a command", "What the command is for", "depth_in_fathoms", "herring"]


def say(role, text):
    return {"role": role, "content": text}


def calling(*commands, text=None, thought=None):
    """Each command is its call's id too."""
    calls = [
        {"id": f"call_{x}", "function": {"name": "run", "arguments": json.dumps({"command": x})}}
        for x in commands
    ]
    return {**say("assistant", text), "reasoning_content": thought, "tool_calls": calls}


def result(command, text):
    return {**say("tool", text), "tool_call_id": f"call_{command}"}


LOOP = [
    [say("developer", "Text01"), say("developer", "Text02"), say("user", "Text03")],
    [
        calling("Text05", "Text08", text="Text04", thought="Thought1"),
        result("Text08", "Text09"),
        result("Text05", "Text06"),
        say("system", "Text10"),
    ],
    [calling("Text11", thought="Thought2"), result("Text11", "Text12"), say("developer", "Text13")],
    [calling("Text14", thought="Thought3"), result("Text14", "Text15")],
]
"""What each request of a loop of tool calls adds to the one before."""


def _with_arguments(arguments):
    call = {"function": {"name": "run", "arguments": arguments}}
    return [
        say("user", "Text01"),
        {"role": "assistant", "tool_calls": [call]},
        say("tool", "Text03"),
    ]


def _numbered(*roles):
    return [say(role, f"Text{i:02}") for i, role in enumerate(roles, 1)]


CHATS = {
    "system last": _numbered("system", "user", "system"),
    "system after a reply": _numbered("system", "user", "assistant", "developer", "user"),
    "only a system": _numbered("system"),
    "repeated roles": _numbered("user", "user", "assistant", "assistant", "user"),
    "a greeting": _numbered("system", "assistant", "user"),
    "an empty reply": [say("user", "Text01"), say("assistant", ""), say("user", "Text02")],
    "a result with no call": _numbered("user", "assistant", "tool"),
    "a history cut after a call": _numbered("tool", "user"),
    "user after a result": [
        *(say("user", "Text01"), calling("Text02"), result("Text02", "Text03")),
        say("user", "Text04"),
    ],
    "a call with no result": [say("user", "Text01"), calling("Text02"), say("user", "Text03")],
    "a reply in pieces": [
        *(say("user", "Text01"), say("assistant", "Text02"), calling("Text03"), calling("Text06")),
        *(result("Text03", "Text04"), say("system", "Text08"), result("Text06", "Text07")),
    ],
    "arguments cut short": _with_arguments('{"command": "Text02'),
    "arguments in a list": _with_arguments('["Text02"]'),
}
"""Texts are numbered in their order, with each call just before its result."""


def processor_for(folder, template, markers, *, are_special=True):
    write_with_template(folder, template)
    file = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    (file.add_special_tokens if are_special else file.add_tokens)(markers)
    file.save(str(folder / "tokenizer.json"))
    update_json(folder / "config.json", vocab_size=512)
    return InputProcessor(ModelMetadata.open(folder), 16_384, needs_hints=True)


def text_of(inputs, messages, **options):
    return inputs.detokenize(inputs.chat_prompt(messages, **options).tokens)


def assert_shows_all(text, messages):
    """Each text once and in order, except that parallel calls may all come before their results."""
    sent, shown = (re.findall(r"(?<!call_)Text\d\d", each) for each in (repr(messages), text))
    assert sorted(shown) == sorted(sent), text
    calls = {*re.findall(r"Text\d\d", repr([each.get("tool_calls") for each in messages]))}
    for words in ([x for x in shown if x in calls], [x for x in shown if x not in calls]):
        assert words == sorted(words), text
    assert all(shown.index(x) <= sorted(shown).index(x) for x in calls), text


def assert_loop_extends_its_prompt(inputs, *, thinks):
    """Each prompt repeats the one before up to its last token, where recurrent state is kept."""
    messages, resumable = [], []
    for added in LOOP:
        messages += added
        thinking = {"enable_thinking": True}
        prompt = inputs.chat_prompt(messages, tool_options=TOOLS, template_kwargs=thinking)
        text = inputs.detokenize(prompt.tokens)
        assert_shows_all(text, messages)
        assert [word for word in SCHEMA_WORDS if word not in text] == []
        assert prompt.tokens[: len(resumable)] == resumable, text
        resumable = prompt.tokens[:-1]
    assert re.findall(r"Thought\d", text) == ["Thought1", "Thought2", "Thought3"] * thinks, text


def assert_markers_stay_text(inputs, markers):
    """In every part of an exchange, they add no token that is one of them."""

    def count(text):
        messages = [
            say("user", text),
            calling("a", text, text="Wait", thought="So"),
            *(result("a", text), result(text, "b"), say("system", text)),
        ]
        tokens = inputs.chat_prompt(messages, tool_options=TOOLS).tokens
        return [token for token in tokens if token in ids]

    ids = set(map(inputs.tokenizer.token_id, markers))
    assert count("".join(markers)) == count("plain")
