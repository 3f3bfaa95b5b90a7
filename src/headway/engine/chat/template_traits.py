"""What a chat template can show, found by rendering small chats with it."""

import re
from collections.abc import Mapping
from functools import cached_property
from os.path import commonprefix
from typing import Any

from headway.checkpoints.chat_template import ChatTemplate
from headway.engine.chat.history import THINKING_KEYS, Message
from headway.engine.chat.tools import Tool

THINKING_PART = "content"
"""Stands for the key of a template that reads thinking as a part of a message's content."""

_WORD = re.compile(r"Probe[A-Za-z]+\d")
"""A word of a probe that the template should show."""


def with_thought(message: Message, key: str, thought: str) -> Message:
    if key != THINKING_PART:
        return {key: thought, **message}
    text = {"type": "text", "text": message["content"]}
    return {**message, "content": [{"type": "thinking", "thinking": thought}, text]}


class TemplateTraits:
    """Each trait is probed once, when a chat first depends on it. Thread-safe.

    `has_tools` says whether the template is given tools, which may select another template.
    `is_prompted` says that calls and results are to be plain text, whatever the template can show.
    """

    def __init__(self, template: ChatTemplate, *, has_tools: bool, is_prompted: bool) -> None:
        self._template = template
        self._variables = _tools(None) if has_tools else {}
        self.is_prompted = is_prompted

    @cached_property
    def has_developer_role(self) -> bool:
        """Whether it names the role, rather than copying it out, and tells it from `system`."""
        chat = [_say("developer", 1), _user(1)]
        is_named = self._template.knows_role("developer")
        return is_named and self._shows_as_own_role(chat, 0, "system")

    @cached_property
    def shows_system(self) -> bool:
        return self._shows(_system(1), _user(1))

    @cached_property
    def always_shows_system(self) -> bool:
        """Mistral Nemo's template shows it only if the user spoke last."""
        return self._shows(_system(1), _user(1), _assistant(1))

    @cached_property
    def shows_several_systems(self) -> bool:
        """At the start of a chat. Llama's template takes the second for the user's message."""
        return self._shows_as_own_role([_system(1), _system(2), _user(1), _assistant(1)], 1, "user")

    @cached_property
    def shows_late_system(self) -> bool:
        """In its place, whichever message it follows."""
        chat = [_system(1), _user(1), _system(2), _assistant(1), _system(3), _user(2)]
        if self.shows_calls:
            chat += [_calls(1), _result(1), _system(4), _assistant(2)]
        return self._shows_as_own_role(chat, 2, "assistant")

    @cached_property
    def needs_user(self) -> bool:
        return not self._render(_system(1))

    @cached_property
    def lets_assistant_begin(self) -> bool:
        return self._shows_as_own_role([_assistant(1), _user(1)], 0, "user")

    @cached_property
    def lets_user_repeat(self) -> bool:
        return not self.is_prompted and self._shows(_user(1), _user(2), _assistant(1))

    @cached_property
    def lets_assistant_repeat(self) -> bool:
        """Gemma 4's template shows both messages, but opens a turn only for the first."""
        chat = _user(1), _assistant(1), _assistant(2), _user(2)
        if self.is_prompted or not self._shows(*chat):
            return False
        first, second, *_ = re.split(r"ProbeAssistant\d", self._render(*chat))
        header = first[len(commonprefix([first, self._render(_user(1))])) :]  # noqa: RUF071
        return second.endswith(header)

    @cached_property
    def lets_user_follow_call(self) -> bool:
        """With or without a result between them."""
        return self._shows(_user(1), _calls(1), _result(1), _user(2), _calls(2), _user(3))

    @cached_property
    def confuses_equal_messages(self) -> bool:
        """Mistral's templates list the tools before each message that equals the user's last."""
        chat = _user(1), _assistant(1), _user(1)
        return self._render(*chat) != self._render(*chat[:2], {**chat[2], "index": 2})

    @cached_property
    def empty_reply(self) -> str:
        """The content of an assistant's message that says nothing. Some refuse an empty one."""
        return "" if self._shows(_user(1), {"role": "assistant", "content": ""}, _user(2)) else " "

    @cached_property
    def shows_calls(self) -> bool:
        return not self.is_prompted and self._shows(_user(1), _calls(1), _result(1))

    @cached_property
    def shows_parallel_calls(self) -> bool:
        return self._shows(_user(1), _calls(1, 2), _result(1), _result(2))

    @cached_property
    def shows_result_without_call(self) -> bool:
        """A client that cuts off the start of a long chat may keep a result and lose its call."""
        first, second = ({**_say("tool", n), "tool_call_id": _call(n)["id"]} for n in (1, 2))
        chat = _user(1), first, _user(2), _assistant(1), second
        return not self.is_prompted and self._shows(*chat)

    @cached_property
    def shows_text_before_calls(self) -> bool:
        return self._shows(_user(1), _calls(1, text="ProbeText1"), _result(1))

    @cached_property
    def call_opener(self) -> str:
        """What it writes between the start of a reply and the name of that reply's first call.

        Empty if text cannot stand before it, as when a call is bare JSON.
        """
        start = self._render(_user(1), _assistant(1)).partition("ProbeAssistant")[0]
        call = {"role": "assistant", "content": "", "tool_calls": [_call(1, name="ProbeName")]}
        before, found, _ = self._render(_user(1), call).partition("ProbeName")
        opener = before[len(start) :] if found and before.startswith(start) else ""
        return "" if opener.startswith("{") else opener

    @cached_property
    def shows_any_arguments(self) -> bool:
        """Even those that are not an object."""
        calls = ({**_calls(1), "tool_calls": [_call(1, x)]} for x in ("ProbeA1", ["ProbeA1"]))
        return all(self._shows(_user(1), each, _result(1)) for each in calls)

    @cached_property
    def needs_short_ids(self) -> bool:
        """Mistral's templates insist that a call's id has nine characters."""
        id = "call_" + "0" * 24
        call = {**_calls(1), "tool_calls": [{**_call(1), "id": id}]}
        chat = _user(1), call, {**_result(1), "tool_call_id": id}
        return self.shows_calls and not self._shows(*chat)

    @cached_property
    def shows_whole_schemas(self) -> bool:
        """Others write a summary of each parameter, which leaves out references and unions."""
        schema = {
            "type": "object",
            "properties": {"key": {"anyOf": [{"$ref": "#/$defs/a"}, {"const": "ProbeUnion1"}]}},
            "$defs": {"a": {"const": "ProbeReference1"}},
        }
        text = self._template.try_render([_user(1)], _tools(schema))
        return "ProbeUnion1" in text and "ProbeReference1" in text

    @cached_property
    def takes_null_type(self) -> bool:
        """Hermes's template recurses for ever on a parameter whose types include `null`."""
        schema = {"type": "object", "properties": {"key": {"type": ["string", "null"]}}}
        return bool(self._template.try_render([_user(1)], _tools(schema)))

    @cached_property
    def reads_thinking_variable(self) -> bool:
        """Granite 3.3's template has `thinking` where most have `enable_thinking`."""
        on, off = (self._template.try_render([_user(1)], {"thinking": x}) for x in (True, False))
        return on != off

    @cached_property
    def thinking_key(self) -> str | None:
        """The key under which it reads a reply's thinking, within a loop of tool calls."""
        keys = (*THINKING_KEYS, THINKING_PART)
        return next((key for key in keys if self._shows_thought(key, text="")), None)

    @cached_property
    def shows_thought_beside_text(self) -> bool:
        """gpt-oss's template refuses a message that has thinking, text and calls."""
        if not (self.thinking_key and self.shows_calls and self.shows_text_before_calls):
            return True
        return self._shows_thought(self.thinking_key, text="ProbeText1")

    @cached_property
    def keeps_thought_in_content(self) -> bool:
        reply = {"role": "assistant", "content": "<think>ProbeThought1</think>ProbeText1"}
        return self._shows(_user(1), reply, _user(2), _assistant(2), _user(3))

    def render_exchange(self) -> str:
        """A call and its result, which show the markup that the template puts around them."""
        return self._render(_user(1), _calls(1), _result(1))

    def _shows_thought(self, key: str, text: str) -> bool:
        reply, result = _calls(1, text=text), _result(1)
        if not self.shows_calls:
            reply = _assistant(1)
            if not self.shows_result_without_call:
                result = {"role": "user", "content": "<tool_response>?</tool_response>"}
        chat = _user(1), with_thought(reply, key, "ProbeThought1"), result
        # A template that knows no parts may print their list as it is.
        return self._shows(*chat) and not re.search("""["']thinking["']""", self._render(*chat))

    def _shows_as_own_role(self, chat: list[Message], index: int, other_role: str) -> bool:
        """Whether it shows the chat, and does not take one message for `other_role`'s."""
        changed = [*chat[:index], {**chat[index], "role": other_role}, *chat[index + 1 :]]
        return self._shows(*chat) and self._render(*chat) != self._render(*changed)

    def _shows(self, *messages: Message) -> bool:
        """Whether it shows all the words of these messages, in their order."""
        shown = iter(_WORD.findall(self._render(*messages)))
        return all(word in shown for word in _WORD.findall(repr(messages)))

    def _render(self, *messages: Message) -> str:
        return self._template.try_render(messages, self._variables)


def _tools(parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    return {"tools": [Tool("probe", "?", parameters, strict=False).render()]}


def _say(role: str, n: int) -> Message:
    return {"role": role, "content": f"Probe{role.title()}{n}"}


def _user(n: int) -> Message:
    return _say("user", n)


def _system(n: int) -> Message:
    return _say("system", n)


def _assistant(n: int) -> Message:
    return _say("assistant", n)


def _call(n: int, arguments: object = None, name: str = "probe") -> Message:
    function = {"name": name, "arguments": arguments or {"key": f"ProbeArgument{n}"}}
    return {"id": f"call{n:05}", "type": "function", "function": function}


def _calls(*numbers: int, text: str = "") -> Message:
    return {"role": "assistant", "content": text, "tool_calls": [_call(n) for n in numbers]}


def _result(n: int) -> Message:
    return {**_say("tool", n), "tool_call_id": f"call{n:05}", "name": "probe"}
