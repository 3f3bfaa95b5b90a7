"""Fits a translated chat to an upstream engine, whose template and options Headway cannot see."""

import re
from collections.abc import Collection, Iterator

from headway.engine.chat.history import ATTACHMENTS, plain_question
from headway.exceptions import InvalidRequest, UpstreamError
from headway.protocols.openai.errors import CONTEXT_LENGTH_EXCEEDED
from headway.validation.values import Json

_REFUSAL_STATUSES = (400, 415, 422, 500)
"""llama.cpp answers 500 to an image that its model cannot see."""
_FIELD_REFUSALS = {
    "stream_options": "stream_options",
    "chat_template_kwargs": "chat_template_kwargs",
    "thinking_token_budget": "thinking_token_budget",
    "reasoning_effort": "reasoning.effort|does not support thinking",
    "max_tokens": f"{CONTEXT_LENGTH_EXCEEDED}|max_tokens.*max_model_len",
}
"""How engines refuse each field that a chat can do without. `max_tokens` is such a field only
where the context ends the reply sooner."""
_THINKING_KEYS = ("reasoning_content", "reasoning")
"""Each engine reads earlier thinking under one of these."""
_PART_REFUSALS = {
    "image_url": (
        r"not a multimodal|not support (image|vision|multimodal)|at most 0 image"
        r"|(image input|multimodal content) is not supported|required for image input"
        r"|image.urls? (is|are) only|unknown variant .image_url|only .?text"
    ),
    "file": (
        r"(part type:|unknown variant) .?file|unsupported content\S*type|invalid message format"
        r"|either 'text' or|only .?text"
    ),
}
"""How engines say that they read no part of this type. A model that can see must not lose its
images over an error that only mentions one, such as a broken image or a prompt that is too long."""


def portable_chat(chat: Json) -> Json:
    """The same request, with its fields as the most engines take them."""
    chat = _with_plain_choice(chat) | {"messages": [*map(_with_thinking_keys, chat["messages"])]}
    return chat | {"stream_options": {"include_usage": True}} if chat.get("stream") else chat


def _with_thinking_keys(message: Json) -> Json:
    thinking = message.get("reasoning_content")
    return message | dict.fromkeys(_THINKING_KEYS, thinking) if thinking else message


def _with_plain_choice(chat: Json) -> Json:
    """Sends only the tools that may be called, since llama.cpp ignores a `tool_choice` that names
    tools, and Ollama every `tool_choice`."""
    match chat.get("tool_choice"):
        case "none":
            return _without(chat, "tools", "tool_choice", "parallel_tool_calls")
        case "required" if "tools" not in chat:
            raise _lacks("a tool")
        case {"allowed_tools": {"mode": mode, "tools": chosen}}:
            fields = {"tool_choice": mode}
        case dict(named):
            chosen, fields = [named], {"tool_choice": "required", "parallel_tool_calls": False}
        case _:
            return chat
    tools = {tool["function"]["name"]: tool for tool in chat.get("tools", ())}
    names = dict.fromkeys(tool["function"]["name"] for tool in chosen)
    if unknown := names.keys() - tools.keys():
        raise _lacks(min(unknown))
    return chat | fields | {"tools": [tools[name] for name in names]}


def _lacks(tool: str) -> InvalidRequest:
    return InvalidRequest(f"tool_choice asks for {tool}, which tools lacks", "tool_choice")


def with_joined_turns(chat: Json) -> Json:
    """Many templates refuse a system message after the first, or two user messages in a row."""
    turns: list[Json] = []
    for message in chat["messages"]:
        role = "user" if turns and message["role"] == "system" else message["role"]
        if role == "user" and turns and turns[-1]["role"] == role:
            turns[-1]["content"] = _joined(turns[-1]["content"], message["content"])
        else:
            turns.append(message | {"role": role})
    return chat | {"messages": turns}


def _joined(first: str | list[Json], second: str | list[Json]) -> str | list[Json]:
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    return [*_as_parts(first), *_as_parts(second)]


def _as_parts(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def without_refused(chat: Json, error: UpstreamError, kept: Collection[str]) -> tuple[str, Json]:
    """What the error blames, and the chat without it. Raises if the request needs that, as it does
    the fields in `kept`."""
    if error.status in _REFUSAL_STATUSES:
        for blamed, reduced in _reductions(chat, error):
            if reduced != chat and blamed not in kept:
                return blamed, reduced
    raise error


def _reductions(chat: Json, error: UpstreamError) -> Iterator[tuple[str, Json]]:
    said, messages = f"{error.code} {error.field} {error}".lower(), chat["messages"]
    for field, refusal in _FIELD_REFUSALS.items():
        if re.search(refusal, said):
            yield field, _without(chat, field)
    for key in _THINKING_KEYS:
        if re.search(rf"\b{key}\b", said):
            yield f"earlier {key}", chat | {"messages": [_without(each, key) for each in messages]}
    for kind, refusal in _PART_REFUSALS.items():
        if re.search(refusal, said):
            noted = [_with_notes(message, kind) for message in messages]
            question = plain_question(messages, has_tools="tools" in chat)
            if question is None or noted[question] == messages[question]:
                yield f"{kind} parts", chat | {"messages": noted}


def _without(fields: Json, *names: str) -> Json:
    return {key: value for key, value in fields.items() if key not in names}


def _with_notes(message: Json, kind: str) -> Json:
    """The message with a note in place of each part of the type `kind`."""
    if all(part["type"] != kind for part in _as_parts(message["content"])):
        return message
    note = {"type": "text", "text": f"[{ATTACHMENTS[kind]} was left out here: you cannot read it.]"}
    parts = [note if part["type"] == kind else part for part in message["content"]]
    is_text = all(part["type"] == "text" for part in parts)
    return message | {"content": "\n".join(part["text"] for part in parts) if is_text else parts}
