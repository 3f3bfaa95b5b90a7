"""Checks the messages that a client sends, gives them one form, and pairs results with calls."""

import json
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any

from headway.exceptions import InvalidRequest
from headway.validation.values import refusal

Message = Mapping[str, Any]
"""A `role` and a `content`: a string, None or a list of parts. Templates see other keys."""
SYSTEM_ROLES = ("system", "developer")
ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Where clients put a reply's thinking, and where templates look for it."""

_SHORT_ID_LENGTH = 9
ATTACHMENTS = {
    "image_url": "An image",
    "input_audio": "A recording",
    "audio_url": "A recording",
    "video_url": "A video",
    "file": "A file",
}
"""What the model is told was left out, for each type of part that is not text."""


def checked_messages(messages: Sequence[Message], *, has_tools: bool) -> list[Message]:
    """An attachment, such as an image, becomes a note, except in the `plain_question`."""
    if not isinstance(messages, list | tuple) or not messages:
        raise refusal("messages", "be a list of at least one message", messages)
    question = plain_question(messages, has_tools=has_tools)
    return [
        _normalised(message, f"messages[{i}]", needs_text=i == question)
        for i, message in enumerate(messages)
    ]


def paired(messages: Sequence[Message], *, short_ids: bool) -> list[Message]:
    """Gives each result the id and the name of its call, and puts results in their calls' order.

    Most templates show no ids, so only that order tells the model which result is which. A system
    message among the results goes after them.
    """
    done: list[Message] = []
    rest = deque(messages)
    while rest:
        calls: list[Message] = []
        while rest and rest[0]["role"] == "assistant" and "tool_calls" in rest[0]:
            message = rest.popleft()
            own = [
                {**call, "id": _id(call["id"] or f"{len(done)}.{i}", short_ids or not call["id"])}
                for i, call in enumerate(message["tool_calls"])
            ]
            done.append({**message, "tool_calls": own})
            calls += own
        following = []
        while rest and rest[0]["role"] in (("tool", *SYSTEM_ROLES) if calls else ("tool",)):
            following.append(rest.popleft())
        done += _in_order([each for each in following if each["role"] == "tool"], calls, short_ids)
        done += [each for each in following if each["role"] != "tool"]
        if not (calls or following):
            done.append(rest.popleft())
    return done


def _in_order(results: list[Message], calls: list[Message], short_ids: bool) -> list[Message]:
    """A result with no id answers the call in its own position. One that answers none goes last."""
    unanswered = defaultdict[str, deque[int]](deque)
    for position, call in enumerate(calls):
        unanswered[call["id"]].append(position)
    placed = []
    for i, result in enumerate(results):
        if id := result.get("tool_call_id"):
            id = _id(id, short_ids)
        else:
            id = calls[i]["id"] if i < len(calls) else _id("", is_short=True)
        position = unanswered[id].popleft() if unanswered[id] else len(calls)
        name = {"name": calls[position]["function"]["name"]} if position < len(calls) else {}
        placed.append((position, {**name, **result, "tool_call_id": id}))
    return [result for _, result in sorted(placed, key=lambda each: each[0])]


def _id(given: object, is_short: bool) -> str:
    """A hash, so that a call has the same id in every prompt of its conversation."""
    id = str(given)
    if not is_short or (len(id) == _SHORT_ID_LENGTH and id.isalnum()):
        return id
    return blake2b(id.encode(errors="replace")).hexdigest()[:_SHORT_ID_LENGTH]


def plain_question(messages: Sequence[object], *, has_tools: bool) -> int | None:
    """The index of the user's last message, if it awaits a reply and no tools are involved.

    Only there is an attachment refused: the question has no answer without it, and its author can
    take it off. Agents send what was refused with every later request, so they could not go on.
    """
    roles = [each.get("role") if isinstance(each, Mapping) else None for each in messages]
    if has_tools or "tool" in roles:
        return None
    last = max((i for i, role in enumerate(roles) if role == "user"), default=None)
    return None if last is None or "assistant" in roles[last:-1] else last  # -1: a prefill


def _normalised(message: object, where: str, *, needs_text: bool) -> Message:
    """The message with its content as one string, and its thinking as `reasoning_content`."""
    if not isinstance(message, Mapping):
        raise invalid(f"{where} must have a role and a content; got {message!r:.60}")
    role = message.get("role")
    if role not in ROLES:
        raise invalid(f"{where}.role must be one of {', '.join(ROLES)}; got {role!r:.60}")
    # Templates ask whether a key such as `tool_calls` is there, not whether it holds anything.
    others = {key: value for key, value in message.items() if value not in (None, [])}
    if "tool_calls" in others:
        others["tool_calls"] = _normalised_calls(others["tool_calls"], f"{where}.tool_calls")
    for key in THINKING_KEYS:
        if isinstance(others.get(key), str) and not others.get("reasoning_content"):
            others["reasoning_content"] = others[key]
    if not isinstance(thought := others.get("reasoning_content", ""), str):
        raise invalid(f"{where}.reasoning_content must be a string; got {thought!r:.60}")
    content = _text(message.get("content"), f"{where}.content", needs_text=needs_text)
    return {**others, "role": role, "content": content}


def _normalised_calls(calls: object, where: str) -> list[Message]:
    """Parses each call's arguments, as templates expect. Truncated arguments stay text."""
    if not isinstance(calls, list | tuple):
        raise invalid(f"{where} must be a list; got {calls!r:.60}")
    normalised: list[Message] = []
    for i, call in enumerate(calls):
        match call:
            case {"function": {"name": str(name), **rest}}:
                function = {"name": name, "arguments": _parsed(rest.get("arguments") or {})}
                normalised.append(
                    {"id": call.get("id") or "", "type": "function", "function": function}
                )
            case _:
                raise invalid(f"{where}[{i}] must have a function with a name; got {call!r:.60}")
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
        raise invalid(f"{where} must be a string or a list of text parts; got {content!r:.60}")
    texts = []
    for i, part in enumerate(content):
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind in ATTACHMENTS and not needs_text:
                texts.append(f"[{ATTACHMENTS[kind]} was left out here: you can read only text.]")
            case {"type": str(kind)} if kind in ATTACHMENTS:
                raise invalid(
                    f"{where}[{i}] has the type {kind!r}, but this model reads only text; "
                    "send the message without it"
                )
            case {"type": str(kind)} if kind not in ("text", "refusal"):
                raise invalid(f"{where}[{i}] has the type {kind!r:.60}; only text is supported")
            case _:
                raise invalid(
                    f'{where}[{i}] must be {{"type": "text", "text": "..."}}; got {part!r:.60}'
                )
    return "\n".join(texts)


def invalid(message: str) -> InvalidRequest:
    return InvalidRequest(message, "messages")
