"""Puts tools, earlier calls and their results into the form that a template can show."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from headway.checkpoints.chat_template import ChatTemplate
from headway.engine.chat.tools.formats import LLAMA, PROMPTED, ToolFormat
from headway.exceptions import InvalidRequest

Message = Mapping[str, Any]
"""A `role` and a `content`: a string, None or a list of text parts. Templates see other keys."""
RenderedTool = Mapping[str, Any]

_INSTRUCTIONS = """You can call functions to answer. These are available:
<tools>{tools}</tools>

When one helps with the user's request, reply with the calls alone, in exactly this form:
<tool_call>[{{"name": "function_name", "arguments": {{"argument": "value"}}}}]</tool_call>
The results come back inside <tool_response> tags; use them to answer. When no function is needed, \
answer in plain words."""


def plain_calls(calls: object, where: str) -> list[Message]:
    """Templates want arguments parsed. Those of a call that was cut short stay as text."""
    if not isinstance(calls, list | tuple):
        raise InvalidRequest(f"{where} must be a list; got {calls!r:.60}", "messages")
    plain: list[Message] = []
    for i, call in enumerate(calls):
        match call:
            case {"function": {"name": str(name), **rest}}:
                function = {"name": name, "arguments": _parsed(rest.get("arguments") or {})}
                plain.append({"id": call.get("id") or "", "type": "function", "function": function})
            case _:
                cause = f"must have a function with a name; got {call!r:.60}"
                raise InvalidRequest(f"{where}[{i}] {cause}", "messages")
    return plain


def adapt(
    messages: Sequence[Message],
    tools: Sequence[RenderedTool],
    format: ToolFormat,
    template: ChatTemplate,
) -> Sequence[Message]:
    if format is LLAMA:
        return list(_one_call_a_turn(messages))
    if format is PROMPTED and (tools or any("tool_calls" in message for message in messages)):
        return _as_plain_turns(messages, tools, template.shows_system)
    return messages


def _parsed(arguments: object) -> object:
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments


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
    messages: Sequence[Message], tools: Sequence[RenderedTool], shows_system: bool
) -> list[Message]:
    """Neighbours with one role are joined, since some templates insist that roles alternate."""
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
