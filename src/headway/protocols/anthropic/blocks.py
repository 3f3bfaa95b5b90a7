"""Reads the system prompt and the content blocks of a Messages request into a chat's messages."""

import json

from headway.exceptions import InvalidRequest
from headway.protocols.anthropic.tools import DeclaredTools, ToolDefinition
from headway.protocols.encoded_thinking import decode_thinking
from headway.protocols.parsing import parse_body
from headway.protocols.translation import MessageBuilder, Part, string_at, typed_parts
from headway.validation.values import Json, refusal

_CONTENT = ("text", "image", "document", "search_result")
_RESULT_CONTENT = (*_CONTENT, "tool_reference")
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_SERVER_RESULTS = (
    "advisor_tool_result",
    "bash_code_execution_tool_result",
    "code_execution_tool_result",
    "text_editor_code_execution_tool_result",
    "tool_search_tool_result",
    "web_fetch_tool_result",
    "web_search_tool_result",
)
_UNREAD = ("redacted_thinking", "fallback", "mcp_tool_listing")
"""Blocks that only Anthropic's own servers can use."""
_BLOCKS = {
    "system": ("text", "tool_addition", "tool_removal"),
    "user": (*_CONTENT, "tool_result", "container_upload", "compaction"),
    "assistant": (
        *("text", "thinking", "compaction", "mcp_tool_result"),
        *(*_CALLS, *_SERVER_RESULTS, *_UNREAD),
    ),
}


def read_messages(
    system: str | list[Json] | None, messages: list[Json], tools: DeclaredTools
) -> MessageBuilder:
    """Also loads and removes `tools`, where the messages do."""
    builder = MessageBuilder()
    if any(texts := _parts(system, "system", ("text",), tools)):
        builder.add_content("system", "system", texts)
    last_user = max((i for i, each in enumerate(messages) if each.get("role") == "user"), default=0)
    for i, message in enumerate(messages):
        where, content = f"messages[{i}]", message.get("content")
        if (role := string_at(message, "role", where)) not in _BLOCKS:
            raise refusal(f"{where}.role", f"be one of {', '.join(_BLOCKS)}", role)
        is_cleared = message.get("clear_at") == "next_user_message" and i < last_user
        if role == "system" and (is_cleared or not content):
            continue
        if content is None:
            raise InvalidRequest(f"{where}.content is required", f"{where}.content")
        content = "" if content == [] else content  # an empty message still counts
        for block, path in typed_parts(content, f"{where}.content", _BLOCKS[role]):
            _add_block(builder, role, block, path, tools)
    if not builder.paths:
        raise refusal("messages", "have at least one message with content", messages)
    return builder


def _add_block(
    builder: MessageBuilder, role: str, block: Json, where: str, tools: DeclaredTools
) -> None:
    if (kind := block["type"]) == "thinking":
        thinking = string_at(block, "thinking", where)
        builder.add_reasoning(where, thinking or decode_thinking(block.get("signature")))
    elif kind in _CALLS:
        id, name = string_at(block, "id", where), string_at(block, "name", where)
        builder.add_tool_call(where, id, name, _as_text(_object_at(block, "input", where)))
    elif kind.endswith("tool_result"):
        id = string_at(block, "tool_use_id", where)
        builder.add_tool_result(where, id, _result_parts(block, where, tools))
    else:
        builder.add_content(where, role, _block_parts(block, where, tools))


def _result_parts(block: Json, where: str, tools: DeclaredTools) -> list[Part]:
    content, where = block.get("content"), f"{where}.content"
    if block["type"] not in _SERVER_RESULTS:
        parts = _parts(content, where, _RESULT_CONTENT, tools)
        has_failed = block.get("is_error") or block.get("status") == "failed"
        return ["Error:", *parts] if has_failed else parts  # templates have no other place for it
    if isinstance(content, dict) and content.get("type") == "web_fetch_result":
        return _document_parts(_object_at(content, "content", where), f"{where}.content", tools)
    results = content if isinstance(content, list) else [content]
    return [_as_text(_unencrypted(each)) for each in results]


def _parts(content: object, where: str, kinds: tuple[str, ...], tools: DeclaredTools) -> list[Part]:
    blocks = typed_parts(content, where, kinds)
    return [part for block, path in blocks for part in _block_parts(block, path, tools)]


def _block_parts(block: Json, where: str, tools: DeclaredTools) -> list[Part]:
    match block["type"]:
        case "text":
            return [string_at(block, "text", where)]
        case "image":
            return [_attachment("image_url", block, where)]
        case "document":
            return _document_parts(block, where, tools)
        case "search_result":
            texts = _parts(block.get("content"), f"{where}.content", ("text",), tools)
            return [*_strings(block, "title", "source"), *texts]
        case "container_upload":
            return [{"type": "file", "file": {"file_id": string_at(block, "file_id", where)}}]
        case "compaction":
            return _strings(block, "content")
        case "tool_reference":
            return [tools.load(string_at(block, "tool_name", where))]
        case "tool_addition" | "tool_removal":
            return _tool_change(block, where, tools)
    return []  # one of `_UNREAD`


def _document_parts(block: Json, where: str, tools: DeclaredTools) -> list[Part]:
    source, at = _object_at(block, "source", where), f"{where}.source"
    heading = _strings(block, "title", "context")
    if source.get("type") == "text":
        return [*heading, string_at(source, "data", at)]
    if source.get("type") == "content":
        return [*heading, *_parts(source.get("content"), f"{at}.content", ("text", "image"), tools)]
    return [*heading, _attachment("file", block, where)]


def _attachment(kind: str, block: Json, where: str) -> Json:
    """An image or a PDF as a chat's part of the type `kind`. Headway never fetches its URL."""
    source, where = _object_at(block, "source", where), f"{where}.source"
    match source.get("type"):
        case "base64":
            media_type, data = (string_at(source, key, where) for key in ("media_type", "data"))
            url = f"data:{media_type};base64,{data}"
        case "url":
            url = string_at(source, "url", where)
        case "file":
            return {"type": "file", "file": {"file_id": string_at(source, "file_id", where)}}
        case other:
            raise refusal(f"{where}.type", "be base64, url or file", other)
    fields = {"filename": "document.pdf", "file_data": url} if kind == "file" else {"url": url}
    return {"type": kind, kind: fields}


def _tool_change(block: Json, where: str, tools: DeclaredTools) -> list[Part]:
    tool, where = _object_at(block, "tool", where), f"{where}.tool"
    name = None
    if tool.get("type") == "tool_reference":
        name = string_at(tool, "name", where)
    elif tool.get("type") == "tool_definition":
        definition = parse_body(ToolDefinition, _object_at(tool, "definition", where))
        name = tools.define(definition, f"{where}.definition")
    if name is None:  # a hosted tool
        return []
    return [tools.load(name) if block["type"] == "tool_addition" else tools.remove(name)]


def _object_at(item: Json, key: str, where: str) -> Json:
    if not isinstance(value := item.get(key), dict):
        raise refusal(f"{where}.{key}", "be an object", value)
    return value


def _strings(block: Json, *keys: str) -> list[Part]:
    return [block[key] for key in keys if isinstance(block.get(key), str)]


def _unencrypted(result: object) -> object:
    if not isinstance(result, dict):
        return result
    return {key: value for key, value in result.items() if not key.startswith("encrypted_")}


def _as_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
