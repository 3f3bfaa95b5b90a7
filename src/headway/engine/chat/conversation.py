"""Renders chat messages, tools and earlier calls as a prompt, and refuses to drop a message."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from headway.checkpoints import Tokenizer
from headway.checkpoints.chat_template import ChatTemplate
from headway.engine.chat.history import (
    SYSTEM_ROLES,
    THINKING_KEYS,
    Message,
    checked_messages,
    invalid,
    paired,
)
from headway.engine.chat.template_traits import TemplateTraits
from headway.engine.chat.thinking import Thinking, thinking_format_of
from headway.engine.chat.tool_schemas import fitted_tool
from headway.engine.chat.tools import Tool, ToolOptions, format_of, prompted_format_of
from headway.engine.chat.turns import as_turns
from headway.exceptions import InvalidRequest
from headway.models.reply_formats import ToolFormat
from headway.scheduling.tokens.sequence import NO_HINTS, ReuseHints
from headway.validation.values import refusal


class ChatConventions:
    """How one model's chats are written."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.template = template
        self.format = format_of(template, tokenizer)
        self.prompted_format = prompted_format_of(tokenizer)
        self.thinking = thinking_format_of(template, tokenizer)
        """None if the model does not think."""
        self.plain = TemplateTraits(template, has_tools=False, is_prompted=False)
        self.with_tools = TemplateTraits(template, has_tools=True, is_prompted=False)
        self.prompted = TemplateTraits(template, has_tools=False, is_prompted=True)
        """For a chat whose tools Headway explains itself, since the template does not show them."""


@dataclass(frozen=True)
class Conversation:
    """All that a template is given."""

    conventions: ChatConventions
    messages: Sequence[Message]
    """Once `checked`, each has one string as its content."""
    tools: Sequence[Mapping[str, Any]]
    variables: Mapping[str, Any]
    format: ToolFormat
    add_generation_prompt: bool
    continue_final_message: bool

    def checked(self) -> "Conversation":
        """Checks what the user gave, and returns a copy with its messages in one form."""
        if not isinstance(self.variables, Mapping):
            raise refusal("chat_template_kwargs", "map names to values", self.variables)
        for name in ("messages", "add_generation_prompt"):
            if name in self.variables:
                raise InvalidRequest(
                    f"chat_template_kwargs cannot set {name}; give it as a field of its own",
                    "chat_template_kwargs",
                )
        chat = replace(self, messages=checked_messages(self.messages, has_tools=self._has_tools))
        shown = chat._shown()
        if self.tools and "tools" not in shown and not self.format.is_prompted:
            # A template may hide the tools from one chat, as SmolLM3's does on /system_override.
            return replace(self, format=self.conventions.prompted_format).checked()
        chat._refuse_dropped(shown)
        return chat._prepared()

    def render(self) -> tuple[str, str]:
        """The prompt in two parts: up to the reply, and as much of the reply as has been given."""
        if not self.continue_final_message:
            return self._render(self.messages), ""
        # The last message's text bypasses the template, which would trim it and end its turn.
        *earlier, last = self.messages
        if last["role"] == "assistant" and "tool_calls" not in last:
            marker = _new_marker()
            text = self._render([*earlier, {**last, "content": marker}])
            before, found, _ = text.rpartition(marker)
            if found:
                return before, last["content"]
        raise invalid(
            f"messages[{len(earlier)}] cannot be continued: it must be the assistant's, and have "
            "no tool calls; after a call, send its result"
        )

    @property
    def _has_tools(self) -> bool:
        """`headway.llm` gives its tools as a variable of the template."""
        return bool(self.tools) or self.variables.get("tools") is not None

    @property
    def _traits(self) -> TemplateTraits:
        has_calls = any("tool_calls" in message for message in self.messages)
        if self.format.is_prompted and (self.tools or has_calls):
            return self.conventions.prompted
        return self.conventions.with_tools if self._has_tools else self.conventions.plain

    def _prepared(self) -> "Conversation":
        """Makes the changes that read the user's text, which must come before it is escaped."""
        traits, messages = self._traits, self.messages
        if any(x["role"] == "developer" for x in messages) and not traits.has_developer_role:
            messages = [
                {**x, "role": "system"} if x["role"] == "developer" else x for x in messages
            ]
        messages = paired(messages, short_ids=traits.needs_short_ids)
        return replace(self, messages=messages, tools=[fitted_tool(x, traits) for x in self.tools])

    def _shown(self) -> set[str]:
        """What the template shows: "tools", message 3's text as "3", and its first call as "3.0".

        Templates trim and rewrite text, so its absence from the prompt would prove nothing. The
        chat is rendered with a marker for each text instead.
        """
        marker = _new_marker()

        def marked(i: int, message: Message) -> Message:
            # Templates read switches in the system prompt.
            kept = message["content"] if i == 0 and message["role"] in SYSTEM_ROLES else ""
            fields: dict[str, Any] = {"content": message["content"] and f"{marker}{i}x{kept}"}
            fields |= {key: "?" for key in THINKING_KEYS if message.get(key)}
            if "tool_calls" in message:
                fields["tool_calls"] = [
                    {**x, "function": {**x["function"], "arguments": {"a": f"{marker}{i}.{j}x"}}}
                    for j, x in enumerate(message["tool_calls"])
                ]
            return {**message, **fields}

        messages = [marked(i, message) for i, message in enumerate(self.messages)]
        tools = (
            [Tool("probe", f"{marker}toolsx", None, strict=False).render()] if self.tools else []
        )
        chat = replace(self, messages=messages, tools=tools)._prepared()
        return {part.partition("x")[0] for part in chat._render(chat.messages).split(marker)[1:]}

    def _refuse_dropped(self, shown: set[str]) -> None:
        traits = self._traits
        for i, message in enumerate(self.messages):
            expected = [f"{i}.{j}" for j in range(len(message.get("tool_calls", ())))]
            # gpt-oss's template counts the text beside a call as thinking, and in time drops it.
            if message["content"] and not (expected and traits.shows_text_before_calls):
                expected.append(str(i))
            if not shown.issuperset(expected):
                raise invalid(
                    f"the model's chat template would drop messages[{i}], whose role is "
                    f"{message['role']!r}; move its text into a user message"
                )

    def _render(self, messages: Sequence[Message]) -> str:
        traits = self._traits
        turns = as_turns(messages, self.tools, traits, self.format, self.conventions.thinking)
        if any("tool_calls" in turn for turn in turns) and not traits.shows_text_before_calls:
            return self._render_with_text_before_calls(turns, traits.call_opener)
        return self._run_template(turns)

    def _render_with_text_before_calls(self, turns: list[Message], opener: str) -> str:
        """For a template that drops or moves the text that a model writes before its calls.

        A marker in the first call's name shows where in the prompt that text belongs.
        """
        marker, marked = _new_marker(), list(turns)
        for i, turn in enumerate(turns):
            if turn["content"] and "tool_calls" in turn:
                first, *others = turn["tool_calls"]
                function = {**first["function"], "name": f"{marker}{i}x{first['function']['name']}"}
                calls = [{**first, "function": function}, *others]
                marked[i] = {**turn, "content": "", "tool_calls": calls}
        return re.sub(
            rf"({re.escape(opener)})?{marker}(\d+)x",
            lambda found: turns[int(found[2])]["content"] + opener if found[1] else "",
            self._run_template(marked),
        )

    def _run_template(self, turns: Sequence[Message]) -> str:
        variables = self.variables
        if "enable_thinking" in variables and self.conventions.plain.reads_thinking_variable:
            variables = {"thinking": variables["enable_thinking"], **variables}
        if self.tools and not self.format.is_prompted:
            variables = {**variables, "tools": self.tools}
        try:
            return self.conventions.template.render(
                turns, add_generation_prompt=self.add_generation_prompt, variables=variables
            )
        except Exception as error:  # whatever the template's own code raises on these messages
            cause = " ".join(str(error)[:300].split())
            raise invalid(f"the model's chat template refused the messages: {cause}") from error


@dataclass(frozen=True)
class ChatPrompt:
    tokens: list[int]
    thinking: Thinking
    tool_options: ToolOptions | None
    format: ToolFormat
    is_prefilled: bool = False
    """Whether the prompt ends with the first words of the reply."""
    hints: ReuseHints = NO_HINTS


def _new_marker() -> str:
    """A random marker, so that no text in a chat can be mistaken for it."""
    return f"Message{secrets.token_hex(8)}Marker"
