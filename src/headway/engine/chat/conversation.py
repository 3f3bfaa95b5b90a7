"""Renders chat messages, tools and earlier calls as a prompt, and refuses to drop a message."""

import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from headway.checkpoints.chat_template import ChatTemplate
from headway.engine.chat.thinking import Thinking
from headway.engine.chat.tool_formats import ToolOptions
from headway.exceptions import InvalidRequest
from headway.models.reply_formats import LLAMA, PROMPTED, ToolFormat
from headway.scheduling.tokens.sequence import NO_HINTS, ReuseHints
from headway.validation.values import refusal

Message = Mapping[str, Any]
"""A `role` and a `content`: a string, None or a list of text parts. Templates see other keys."""
ROLES = ("system", "developer", "user", "assistant", "tool")

_ATTACHMENTS = {
    "image_url": "An image",
    "input_audio": "A recording",
    "audio_url": "A recording",
    "video_url": "A video",
    "file": "A file",
}
"""What the model is told was left out, for each type of part that is not text."""
_INSTRUCTIONS = """You can call functions to answer. These are available:
<tools>{tools}</tools>

When one helps with the user's request, reply with the calls alone, in exactly this form:
<tool_call>[{{"name": "function_name", "arguments": {{"argument": "value"}}}}]</tool_call>
The results come back inside <tool_response> tags; use them to answer. When no function is needed, \
answer in plain words."""


@dataclass(frozen=True)
class Conversation:
    """All that a template is given."""

    template: ChatTemplate
    messages: Sequence[Message]
    """Once `checked`, each has one string as its content."""
    tools: Sequence[Mapping[str, Any]]
    variables: Mapping[str, Any]
    format: ToolFormat
    add_generation_prompt: bool
    continue_final_message: bool

    def checked(self) -> "Conversation":
        """Checks what the user gave, and returns a copy with its messages in one form."""
        if not isinstance(self.messages, list | tuple) or not self.messages:
            raise refusal("messages", "be a list of at least one message", self.messages)
        if not isinstance(self.variables, Mapping):
            raise refusal("chat_template_kwargs", "map names to values", self.variables)
        for name in ("messages", "add_generation_prompt"):
            if name in self.variables:
                raise InvalidRequest(
                    f"chat_template_kwargs cannot set {name}; give it as a field of its own",
                    "chat_template_kwargs",
                )
        newest = _unanswered_user(self.messages)
        messages = [
            _normalised(message, f"messages[{i}]", self.template, is_newest=i == newest)
            for i, message in enumerate(self.messages)
        ]
        checked = replace(self, messages=messages)
        if (i := checked._first_dropped()) is not None:
            raise _invalid(
                f"the model's chat template would drop messages[{i}], whose role is "
                f"{self.messages[i]['role']!r}; move its text into a user message"
            )
        return checked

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
        raise _invalid(
            f"messages[{len(earlier)}] cannot be continued: it must be the assistant's, and have "
            "no tool calls; after a call, send its result"
        )

    def _first_dropped(self) -> int | None:
        """The index of a message whose text the template would not show."""
        # Templates trim and rewrite content, so its absence from the text would prove nothing.
        # A rendering with a marker for each content shows which messages get through.
        marker = _new_marker()
        marked = [
            {**message, "content": message["content"] and f"{marker}{i}x"}
            for i, message in enumerate(self.messages)
        ]
        shown = {part.partition("x")[0] for part in self._render(marked).split(marker)[1:]}
        for i, message in enumerate(self.messages):
            # Hermes shows a turn's calls in place of its text, and that turn is the model's own.
            if message["content"] and str(i) not in shown and "tool_calls" not in message:
                return i
        return None

    def _render(self, messages: Sequence[Message]) -> str:
        variables = self.variables
        if self.format is LLAMA:
            messages = list(_one_call_a_turn(messages))
        if self.format is PROMPTED and (self.tools or any("tool_calls" in m for m in messages)):
            messages = _as_plain_turns(messages, self.tools, self.template.shows_system)
        elif self.tools:
            variables = {**variables, "tools": self.tools}
        try:
            return self.template.render(
                messages, add_generation_prompt=self.add_generation_prompt, variables=variables
            )
        except Exception as error:  # whatever the template's own code raises on these messages
            cause = " ".join(str(error)[:300].split())
            raise _invalid(f"the model's chat template refused the messages: {cause}") from error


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


def _unanswered_user(messages: Sequence[object]) -> int | None:
    """The index of the user's last message, unless a reply follows it."""
    for i in reversed(range(len(messages))):
        match messages[i]:
            case {"role": "user"}:
                return i
            case {"role": "assistant"} if i < len(messages) - 1:  # the last may be a prefill
                break
    return None


def _normalised(message: object, where: str, template: ChatTemplate, *, is_newest: bool) -> Message:
    """The message with a role that the template can use, and its content as one string."""
    if not isinstance(message, Mapping):
        raise _invalid(f"{where} must have a role and a content; got {message!r:.60}")
    role = message.get("role")
    if role not in ROLES:
        raise _invalid(f"{where}.role must be one of {', '.join(ROLES)}; got {role!r:.60}")
    if role == "developer" and not template.knows_role(role):
        role = "system"
    # Templates ask whether a key such as `tool_calls` is there, not whether it holds anything.
    others = {key: value for key, value in message.items() if value not in (None, [])}
    if "tool_calls" in others:
        others["tool_calls"] = _normalised_calls(others["tool_calls"], f"{where}.tool_calls")
    if "reasoning" in others:
        others.setdefault("reasoning_content", others["reasoning"])
    # Whoever has just attached an image can take it off. Clients send earlier turns and tools'
    # results again with every request, so to refuse an image there would end the conversation.
    needs_text = is_newest or role in ("system", "developer")
    content = _text(message.get("content"), f"{where}.content", needs_text=needs_text)
    return {**others, "role": role, "content": content}


def _normalised_calls(calls: object, where: str) -> list[Message]:
    """Parses each call's arguments, as templates expect. Truncated arguments stay text."""
    if not isinstance(calls, list | tuple):
        raise _invalid(f"{where} must be a list; got {calls!r:.60}")
    normalised: list[Message] = []
    for i, call in enumerate(calls):
        match call:
            case {"function": {"name": str(name), **rest}}:
                function = {"name": name, "arguments": _parsed(rest.get("arguments") or {})}
                normalised.append(
                    {"id": call.get("id") or "", "type": "function", "function": function}
                )
            case _:
                raise _invalid(f"{where}[{i}] must have a function with a name; got {call!r:.60}")
    return normalised


def _parsed(arguments: object) -> object:
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments


def _text(content: object, where: str, *, needs_text: bool) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise _invalid(f"{where} must be a string or a list of text parts; got {content!r:.60}")
    texts = []
    for i, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind in _ATTACHMENTS and not needs_text:
                texts.append(f"[{_ATTACHMENTS[kind]} was left out here: you can read only text.]")
            case {"type": str(kind)} if kind in _ATTACHMENTS:
                raise _invalid(
                    f"{where}[{i}] has the type {kind!r}, but this model reads only text; "
                    "send the message without it"
                )
            case {"type": str(kind)} if kind not in ("text", "refusal"):
                raise _invalid(f"{where}[{i}] has the type {kind!r:.60}; only text is supported")
            case _:
                raise _invalid(
                    f'{where}[{i}] must be {{"type": "text", "text": "..."}}; got {part!r:.60}'
                )
    return "\n".join(texts)


def _invalid(message: str) -> InvalidRequest:
    return InvalidRequest(message, "messages")


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Llama's template refuses two calls in a message, and drops any text beside one."""
    rest = list(reversed(messages))
    while rest:
        message = rest.pop()
        if message["content"] or "tool_calls" not in message:
            yield {key: value for key, value in message.items() if key != "tool_calls"}
        results = []
        while "tool_calls" in message and rest and rest[-1]["role"] == "tool":
            results.append(rest.pop())
        for call in message.get("tool_calls", ()):
            yield {"role": "assistant", "content": "", "tool_calls": [call]}
            own = next((each for each in results if each.get("tool_call_id") == call["id"]), None)
            if own is not None:
                results.remove(own)
                yield own
        yield from results


def _as_plain_turns(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], shows_system: bool
) -> list[Message]:
    """Writes tools, calls and results as plain text. Neighbouring messages with one role are
    joined, since some templates insist that roles alternate."""
    turns = [_as_turn(message) for message in messages]
    if tools:
        listed = json.dumps(tools, ensure_ascii=False)
        role = "system" if shows_system else "user"
        turns.insert(int(turns[0][0] == "system"), (role, _INSTRUCTIONS.format(tools=listed)))
    joined: list[tuple[str, list[str]]] = []
    for role, text in turns:
        if not joined or joined[-1][0] != role:
            joined.append((role, []))
        joined[-1][1].append(text)
    return [{"role": role, "content": "\n\n".join(texts)} for role, texts in joined]


def _as_turn(message: Message) -> tuple[str, str]:
    if message["role"] == "tool":
        return "user", f"<tool_response>{message['content']}</tool_response>"
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [
        (each["name"], json.dumps(each["arguments"], ensure_ascii=False)) for each in functions
    ]
    return message["role"], message["content"] + (PROMPTED.write(calls) if calls else "")
