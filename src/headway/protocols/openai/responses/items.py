"""Reads the items of a Responses request's `input` as the messages of a chat."""

import json

from headway.exceptions import InvalidRequest
from headway.protocols.body import Fields
from headway.protocols.encoded_thinking import decode_thinking
from headway.protocols.openai.custom_tools import custom_arguments
from headway.protocols.openai.responses.tools import OfferedTools, ResponsesTools
from headway.protocols.parsing import parse_body
from headway.protocols.translation import (
    MessageBuilder,
    Part,
    string_at,
    typed_parts,
    unsupported_type,
)
from headway.validation.values import Json, refusal

_ROLES = ("system", "developer", "user", "assistant")
_USUAL_ITEM_TYPES = ("message", "function_call", "function_call_output", "reasoning")
_TEXT_TYPES = ("input_text", "output_text", "text", "refusal")
_OTHER_PART_TYPES = ("input_image", "input_file", "input_audio", "encrypted_content")
_REASONING_TYPES = ("reasoning_text", "summary_text")
_HOSTED_ITEM_TYPES = (
    "mcp_list_tools",
    "mcp_approval_request",
    "mcp_approval_response",
    "program",
    "program_output",
    "reasoning_deadline",
    "current_time_reminder",
)
"""Records of what OpenAI's service did, which the model is not shown."""
_ENCRYPTED = "[Part of the conversation was left out here: it is encrypted.]"


class _ToolsItem(Fields):
    tools: ResponsesTools


def read_input(
    instructions: str | None, items: str | list[Json], tools: OfferedTools
) -> MessageBuilder:
    """Also adds to `tools` those that the items define."""
    builder = MessageBuilder()
    if instructions:
        builder.add_content("instructions", "system", [instructions])
    if isinstance(items, str):
        builder.add_content("input", "user", [items])
    else:
        for i, item in enumerate(items):
            _add_item(builder, tools, item, f"input[{i}]")
    if not builder.paths:
        raise refusal("input", "have at least one item", items)
    return builder


def _add_item(builder: MessageBuilder, tools: OfferedTools, item: Json, where: str) -> None:
    match item.get("type") or "message":
        case "message":
            _add_message(builder, item, where)
        case "agent_message":  # what one of Codex's agents sends to another
            builder.add_content(where, "user", _parts(item, "content", where))
        case "reasoning":
            if thinking := _thinking(item, where):
                builder.add_reasoning(where, thinking)
        case "function_call" | "custom_tool_call":
            _add_call(builder, tools, item, where)
        case "function_call_output" if item.get("name") and not item.get("call_id"):
            builder.add_content(where, "user", _parts(item, "output", where))  # answers no call
        case "function_call_output" | "custom_tool_call_output":
            id = string_at(item, "call_id", where)
            builder.add_tool_result(where, id, _parts(item, "output", where))
        case "tool_search_output" if item.get("call_id"):
            # The result defines the tools. In the prompt's list, they would end the cached prefix.
            found = tools.add(_tools(item, where), is_deferred=True)
            text = f"You can now call these functions: {_json(found)}" if found else "None found."
            builder.add_tool_result(where, string_at(item, "call_id", where), [text])
        case "tool_search_output" | "additional_tools":
            tools.add(_tools(item, where), is_deferred=False)
        case "compaction" | "compaction_summary" | "context_compaction":
            builder.add_content(where, "user", [_ENCRYPTED])
        case str(kind) if kind.endswith("_call"):
            _add_built_in_call(builder, tools, item, where)
        case str(kind) if kind.endswith("_call_output"):
            _add_built_in_output(builder, item, where)
        case "configuration_update" if not (item.get("tools") or item.get("text")):
            pass  # `updated_effort` reads it
        case kind if kind not in _HOSTED_ITEM_TYPES:
            raise unsupported_type(where, kind, _USUAL_ITEM_TYPES)


def updated_effort(items: str | list[Json]) -> str | None:
    """The reasoning effort that the last `configuration_update` sets."""
    for item in reversed(items) if isinstance(items, list) else ():
        match item:
            case {"type": "configuration_update", "reasoning": {"effort": str(effort)}}:
                return effort
    return None


def _add_message(builder: MessageBuilder, item: Json, where: str) -> None:
    if (role := item.get("role")) not in _ROLES:
        raise refusal(f"{where}.role", f"be one of {', '.join(_ROLES)}", role)
    parts = _parts(item, "content", where)
    # An image in the user's last message may be refused. Were that item joined to the next, a
    # client that kept it would be refused on every later turn.
    is_apart = role == "user" and not all(isinstance(part, str) for part in parts)
    if is_apart:
        builder.end_message()
    builder.add_content(where, "system" if role == "developer" else role, parts)
    if is_apart:
        builder.end_message()


def _add_call(builder: MessageBuilder, tools: OfferedTools, item: Json, where: str) -> None:
    id, name = (string_at(item, key, where) for key in ("call_id", "name"))
    namespace = string_at(item, "namespace", where) if item.get("namespace") else None
    if item["type"] == "function_call":
        arguments = string_at(item, "arguments", where)
    else:
        arguments = custom_arguments(string_at(item, "input", where))
    builder.add_tool_call(where, id, tools.function_name(namespace, name), arguments)


def _add_built_in_call(
    builder: MessageBuilder, tools: OfferedTools, item: Json, where: str
) -> None:
    """A tool search, or a call that another model made to a tool such as `shell`. One without a
    `call_id` is left out: OpenAI's service ran it, so the input has no result for it."""
    if item.get("call_id"):
        name = tools.function_name(None, item["type"].removesuffix("_call"))
        arguments = item.get("arguments") or item.get("action") or item.get("operation") or {}
        builder.add_tool_call(where, string_at(item, "call_id", where), name, _json(arguments))


def _add_built_in_output(builder: MessageBuilder, item: Json, where: str) -> None:
    id = string_at(item, "call_id" if item.get("call_id") else "id", where)
    output = item.get("output") or ""
    is_image = isinstance(output, dict) and output.get("type") == "computer_screenshot"
    builder.add_tool_result(where, id, [_image(item["output"]) if is_image else _json(output)])


def _tools(item: Json, where: str) -> ResponsesTools:
    try:
        return parse_body(_ToolsItem, item).tools
    except InvalidRequest as error:
        raise InvalidRequest(f"{where}.{error}", f"{where}.{error.field}") from None


def _json(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _thinking(item: Json, where: str) -> str:
    """Clients differ in which of a reasoning item's fields they send back."""

    def text(key: str) -> str:
        parts = typed_parts(item.get(key), f"{where}.{key}", _REASONING_TYPES)
        return "\n".join(string_at(part, "text", path) for part, path in parts)

    return text("content") or decode_thinking(item.get("encrypted_content")) or text("summary")


def _parts(item: Json, key: str, where: str) -> list[Part]:
    parts = typed_parts(item.get(key), f"{where}.{key}", _TEXT_TYPES + _OTHER_PART_TYPES)
    return [_part(part, path) for part, path in parts]


def _part(part: Json, where: str) -> Part:
    match part["type"]:
        case "input_image":
            return _image(part)
        case "input_file":
            keys = ("file_data", "file_id", "filename")
            return {"type": "file", "file": {key: part[key] for key in keys if part.get(key)}}
        case "input_audio" if "input_audio" in part:
            return part
        case "input_audio":
            return {"type": "audio_url", "audio_url": {"url": part.get("audio_url")}}
        case "encrypted_content":
            return _ENCRYPTED
    return string_at(part, "refusal" if part["type"] == "refusal" else "text", where)


def _image(part: Json) -> Json:
    return {"type": "image_url", "image_url": {"url": part.get("image_url")}}
