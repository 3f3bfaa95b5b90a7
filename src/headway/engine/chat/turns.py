"""Rewrites a chat as turns that its template can show.

A message is rewritten only where the template's traits call for it, and never because of a later
message. So the next turn's prompt extends this one's, and the prefix cache serves it.
"""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from headway.engine.chat.history import SYSTEM_ROLES, THINKING_KEYS, Message
from headway.engine.chat.template_traits import TemplateTraits, with_thought
from headway.models.reply_formats import ThinkingFormat, ToolFormat

_INSTRUCTIONS = """You can call functions to answer. These are available:
<tools>{tools}</tools>

When one helps with the user's request, reply with the calls alone, in exactly this form:
{example}
The results come back inside <tool_response> tags; use them to answer. When no function is needed, \
answer in plain words."""


def as_turns(
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]],
    traits: TemplateTraits,
    format: ToolFormat,
    thinking: ThinkingFormat | None,
) -> list[Message]:
    """Takes messages that are already escaped, since the markup that it adds must stay markup."""
    if tools and traits.is_prompted:
        messages = _with_tools_explained(messages, tools, format)
    turns = list(_with_results_shown(messages, traits))
    turns = _with_system_shown(turns, traits, has_tools=bool(tools))
    turns = _joined(turns, lambda earlier, later: _must_join(earlier, later, traits))
    turns = [_with_thinking(turn, traits, thinking) for turn in turns]
    if any("tool_calls" in turn for turn in turns):
        turns = _with_calls_shown(turns, traits, format)
    turns = [_with_thinking_key(turn, traits) for turn in _with_empty_turns(turns, traits)]
    if tools and traits.confuses_equal_messages:
        return [{**turn, "index": i} for i, turn in enumerate(turns)]  # so that no two are equal
    return turns


def _with_tools_explained(
    messages: Sequence[Message], tools: Sequence[Mapping[str, Any]], format: ToolFormat
) -> list[Message]:
    example = format.write([("function_name", '{"argument": "value"}')])
    text = _INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False), example=example)
    at = int(messages[0]["role"] in SYSTEM_ROLES)
    return [*messages[:at], {"role": "system", "content": text}, *messages[at:]]


def _with_results_shown(messages: Sequence[Message], traits: TemplateTraits) -> Iterator[Message]:
    follows_call = False
    for message in messages:
        if message["role"] != "tool":
            follows_call = "tool_calls" in message and traits.shows_calls
        elif not (follows_call or traits.shows_result_without_call):
            yield _user(f"<tool_response>{message['content']}</tool_response>")
            continue
        yield message


def _with_system_shown(
    messages: list[Message], traits: TemplateTraits, *, has_tools: bool
) -> list[Message]:
    leading = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    rest = messages[len(leading) :]
    if len(leading) > 1 and (traits.is_prompted or not traits.shows_several_systems):
        leading = [_merged(leading)]
    if leading and not traits.always_shows_system:
        # Mistral Nemo's template moves it to the user's last message. A plain question keeps that
        # form, but a loop of calls would lose the system prompt.
        is_plain_question = not has_tools and messages[-1]["role"] == "user"
        if not (is_plain_question and traits.shows_system):
            leading = [_user(_merged(leading)["content"])]

    groups = [[message] for message in leading]
    for message in rest:
        if message["role"] not in SYSTEM_ROLES or traits.shows_late_system:
            groups.append([message])
        elif message["content"]:
            # A turn of the user's would end the loop of tool calls, and many templates would then
            # drop the loop's thinking. So the text joins the message before it, where it can.
            note = _user(f"<system-reminder>\n{message['content']}\n</system-reminder>")
            if groups[-1][0]["role"] in ("user", "tool"):
                groups[-1].append(note)
            else:
                groups.append([note])
    return list(map(_merged, groups))


def _must_join(earlier: Message, later: Message, traits: TemplateTraits) -> bool:
    if earlier["role"] == later["role"] == "user":
        return not traits.lets_user_repeat
    if earlier["role"] == later["role"] == "assistant":
        # Calls that must go one a turn are joined first, so that each can be given its result.
        if "tool_calls" in earlier and traits.shows_calls and not traits.shows_parallel_calls:
            return True
        return not traits.lets_assistant_repeat
    return False


def _with_thinking(
    message: Message, traits: TemplateTraits, tags: ThinkingFormat | None
) -> Message:
    """Moves the thinking that led to a call into the text, or the reverse, as a template needs."""
    thought, text = message.get("reasoning_content"), message["content"]
    if not (thought and "tool_calls" in message):
        return message
    if traits.thinking_key is None:
        if tags is None or tags.has_channels or text.startswith(tags.opener):
            return message
        if traits.keeps_thought_in_content:
            # With line breaks inside the tags, SmolLM3 goes on to answer within its next thought.
            return {**message, "content": f"{tags.opener}{thought}{tags.closer}\n{text}"}
    elif text and not traits.shows_thought_beside_text:
        both = f"{thought}\n\n{text}"
        return {**message, "content": "", "reasoning_content": both, traits.thinking_key: both}
    return message


def _with_thinking_key(message: Message, traits: TemplateTraits) -> Message:
    thought = message.get("reasoning_content")
    if thought and message["role"] == "assistant" and traits.thinking_key:
        return with_thought(message, traits.thinking_key, thought)
    return message


def _with_calls_shown(
    messages: list[Message], traits: TemplateTraits, format: ToolFormat
) -> list[Message]:
    if not traits.shows_calls:
        return [_with_calls_as_text(message, format) for message in messages]
    if not traits.shows_any_arguments:
        messages = list(map(_with_objects_as_arguments, messages))
    if not (traits.shows_text_before_calls or traits.call_opener):
        messages = list(_with_text_apart(messages))
    return messages if traits.shows_parallel_calls else list(_one_call_a_turn(messages))


def _with_calls_as_text(message: Message, format: ToolFormat) -> Message:
    if "tool_calls" not in message:
        return message
    functions = (call["function"] for call in message["tool_calls"])
    calls = [(f["name"], json.dumps(f["arguments"], ensure_ascii=False)) for f in functions]
    return {**_without_calls(message), "content": message["content"] + format.write(calls)}


def _with_objects_as_arguments(message: Message) -> Message:
    def wrapped(call: Message) -> Message:
        if isinstance(arguments := call["function"]["arguments"], Mapping):
            return call
        return {**call, "function": {**call["function"], "arguments": {"arguments": arguments}}}

    if "tool_calls" not in message:
        return message
    return {**message, "tool_calls": list(map(wrapped, message["tool_calls"]))}


def _with_text_apart(messages: Iterable[Message]) -> Iterator[Message]:
    for message in messages:
        if message["content"] and "tool_calls" in message:
            yield _without_calls(message)
            yield {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
        else:
            yield message


def _one_call_a_turn(messages: Iterable[Message]) -> Iterator[Message]:
    """Each call is followed by its result. The results are already in their calls' order."""
    rest = deque(messages)
    while rest:
        message = rest.popleft()
        if "tool_calls" not in message:
            yield message
        for call in message.get("tool_calls", ()):
            yield {**message, "tool_calls": [call]}
            message = {"role": "assistant", "content": ""}
            if rest and rest[0].get("tool_call_id") == call["id"]:
                yield rest.popleft()


def _with_empty_turns(messages: list[Message], traits: TemplateTraits) -> Iterator[Message]:
    """Adds an empty turn wherever the template insists on one."""
    start = next((i for i, x in enumerate(messages) if x["role"] not in SYSTEM_ROLES), None)
    lacks_user = all(message["role"] != "user" for message in messages) and traits.needs_user
    if start is None:
        yield from [*messages, _user("")] if lacks_user else messages
        return
    yield from messages[:start]
    if lacks_user or (messages[start]["role"] != "user" and not traits.lets_assistant_begin):
        yield _user("")
    is_calling = False
    for message in messages[start:]:
        role = message["role"]
        if role == "user" and is_calling and not traits.lets_user_follow_call:
            yield {"role": "assistant", "content": traits.empty_reply}
        if role == "assistant" and not (message["content"] or "tool_calls" in message):
            yield {**message, "content": traits.empty_reply}
        else:
            yield message
        if role in ("user", "assistant"):
            is_calling = "tool_calls" in message


def _joined(
    messages: Iterable[Message], must_join: Callable[[Message, Message], bool]
) -> list[Message]:
    groups: list[list[Message]] = []
    for message in messages:
        if groups and must_join(groups[-1][-1], message):
            groups[-1].append(message)
        else:
            groups.append([message])
    return list(map(_merged, groups))


def _merged(messages: Sequence[Message]) -> Message:
    """The first message, with the texts and the calls of them all."""
    if len(messages) == 1:
        return messages[0]
    merged = dict(messages[0])
    for key in ("content", *THINKING_KEYS):
        if texts := [str(message[key]) for message in messages if message.get(key)]:
            merged[key] = "\n\n".join(texts)
    if calls := [call for message in messages for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged


def _without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _user(text: str) -> Message:
    return {"role": "user", "content": text}
