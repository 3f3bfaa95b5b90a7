"""Fits a translated chat to an upstream engine, whose template and options Headway cannot see."""

import re
from collections.abc import Iterator

from headway.exceptions import InvalidRequest, UpstreamError
from headway.protocols.openai.errors import CONTEXT_LENGTH_EXCEEDED
from headway.validation.values import Json

_REFUSALS = (400, 415, 422, 500)
"""llama.cpp answers 500 to an image that its model cannot see."""
_OPTIONAL_FIELDS = {
    "stream_options": "stream_options",
    "chat_template_kwargs": "chat_template_kwargs",
    "thinking_token_budget": "thinking_token_budget",
    "reasoning_effort": "reasoning.effort|does not support thinking",
    "max_tokens": f"{CONTEXT_LENGTH_EXCEEDED}|max_tokens.*max_model_len",
}
"""What an engine says to refuse each. Without `max_tokens`, the context is the lower limit."""
_THINKING_KEYS = ("reasoning_content", "reasoning")
_ATTACHMENTS = {
    "image_url": ("An image", "image|multimodal|vision"),
    "file": ("A file", r"\bfile|multimodal|content\S* type|content\[\]|message format"),
}


def portable_chat(chat: Json) -> Json:
    """The same request, in a form that as many engines and templates take as can be."""
    chat = chat | {"messages": _portable_messages(chat["messages"])} | _portable_choice(chat)
    return chat | {"stream_options": {"include_usage": True}} if chat.get("stream") else chat


def _portable_messages(messages: list[Json]) -> list[Json]:
    """Many templates refuse a system message after the first, or two user messages in a row."""
    portable: list[Json] = []
    for message in messages:
        role = "user" if portable and message["role"] == "system" else message["role"]
        if role == "user" and portable and portable[-1]["role"] == role:
            portable[-1]["content"] = _joined(portable[-1]["content"], message["content"])
        else:
            thinking = message.get("reasoning_content")  # each engine reads one of the two names
            named = dict.fromkeys(_THINKING_KEYS, thinking) if thinking else {}
            portable.append(message | named | {"role": role})
    return portable


def _joined(first: str | list[Json], second: str | list[Json]) -> str | list[Json]:
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    return [*_as_parts(first), *_as_parts(second)]


def _as_parts(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _portable_choice(chat: Json) -> Json:
    """llama.cpp takes any `tool_choice` but a string for `auto`, so the tools are cut down."""
    match chat.get("tool_choice"):
        case {"allowed_tools": {"mode": mode, "tools": chosen}}:
            fields = {"tool_choice": mode}
        case dict(named):
            chosen, fields = [named], {"tool_choice": "required", "parallel_tool_calls": False}
        case _:
            return {}
    tools = {tool["function"]["name"]: tool for tool in chat.get("tools", ())}
    names = dict.fromkeys(tool["function"]["name"] for tool in chosen)
    if unknown := names.keys() - tools.keys():
        problem = f"tool_choice asks for {min(unknown)}, which tools lacks"
        raise InvalidRequest(problem, "tool_choice")
    return fields | {"tools": [tools[name] for name in names]}


def without_refused(chat: Json, error: UpstreamError) -> Json | None:
    """The chat without what the error blames, or None if the request cannot do without that."""
    if error.status not in _REFUSALS:
        return None
    said = f"{error.code} {error.field} {error}".lower()
    return next((each for each in _reductions(chat, said) if each != chat), None)


def _reductions(chat: Json, said: str) -> Iterator[Json]:
    for field, refusal in _OPTIONAL_FIELDS.items():
        if re.search(refusal, said):
            yield _without(chat, field)
    for key in _THINKING_KEYS:
        if re.search(rf"\b{key}\b", said):
            yield chat | {"messages": [_without(message, key) for message in chat["messages"]]}
    for kind, (name, refusal) in _ATTACHMENTS.items():
        if re.search(refusal, said):
            *earlier, last = (_with_note(message, kind, name) for message in chat["messages"])
            # A question about a picture has no answer without it, but an agent can go on.
            is_question = last["role"] == "user" and "tools" not in chat
            yield chat | {"messages": [*earlier, chat["messages"][-1] if is_question else last]}


def _without(fields: Json, name: str) -> Json:
    return {key: value for key, value in fields.items() if key != name}


def _with_note(message: Json, kind: str, name: str) -> Json:
    if isinstance(content := message["content"], str):
        return message
    note = {"type": "text", "text": f"[{name} was left out here: you cannot read it.]"}
    parts = [note if part["type"] == kind else part for part in content]
    is_text = all(part["type"] == "text" for part in parts)
    return message | {"content": "\n".join(part["text"] for part in parts) if is_text else parts}
