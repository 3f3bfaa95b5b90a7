"""Reads the items of a Responses request's `input` as the messages of a chat."""

from headway.protocols.translation import (
    MessageBuilder,
    string_at,
    typed_parts,
    unsupported_type,
)
from headway.validation.values import Json, refusal

_ITEM_TYPES = ("message", "function_call", "function_call_output", "reasoning")
_TEXT_TYPES = ("input_text", "output_text", "text", "refusal")
_REASONING_TYPES = ("reasoning_text", "summary_text")
_ROLES = ("system", "developer", "user", "assistant")


def read_input(instructions: str | None, items: str | list[Json]) -> MessageBuilder:
    builder = MessageBuilder()
    if instructions:
        builder.add_content("instructions", "system", [instructions])
    if isinstance(items, str):
        builder.add_content("input", "user", [items])
    else:
        for i, item in enumerate(items):
            _add_item(builder, item, f"input[{i}]")
    if not builder.paths:
        raise refusal("input", "have at least one item", items)
    return builder


def _add_item(builder: MessageBuilder, item: Json, where: str) -> None:
    untyped = "item_reference" if item.keys() - {"type"} == {"id"} else "message"
    match item.get("type") or untyped:
        case "message":
            if (role := item.get("role")) not in _ROLES:
                raise refusal(f"{where}.role", f"be one of {', '.join(_ROLES)}", role)
            role = "system" if role == "developer" else role
            builder.add_content(where, role, _texts(item, "content", where, _TEXT_TYPES))
        case "function_call":
            fields = (string_at(item, key, where) for key in ("call_id", "name", "arguments"))
            builder.add_tool_call(where, *fields)
        case "function_call_output":
            id = string_at(item, "call_id", where)
            builder.add_tool_result(where, id, _texts(item, "output", where, _TEXT_TYPES))
        case "reasoning":
            texts = _texts(item, "content", where, _REASONING_TYPES)
            if reasoning := "\n".join(texts or _texts(item, "summary", where, _REASONING_TYPES)):
                builder.add_reasoning(where, reasoning)
        case kind:
            raise unsupported_type(where, kind, _ITEM_TYPES)


def _texts(item: Json, key: str, where: str, kinds: tuple[str, ...]) -> list[str]:
    return [
        string_at(part, "refusal" if part["type"] == "refusal" else "text", path)
        for part, path in typed_parts(item.get(key), f"{where}.{key}", kinds)
    ]
