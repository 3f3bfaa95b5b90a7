"""From a request's system prompt and content blocks to the turns of a chat."""

from headway.exceptions import InvalidRequest
from headway.protocols.parsing import Json
from headway.protocols.translation.turns import Turns, string_at, typed_parts
from headway.validation.values import refusal

_BLOCKS = {
    "system": ("text",),
    "user": ("text", "tool_result"),
    "assistant": ("text", "tool_use", "thinking", "redacted_thinking"),
}


def read_messages(system: str | list[Json] | None, messages: list[Json]) -> Turns:
    turns = Turns()
    if any(texts := _texts(system, "system")):
        turns.say("system", "system", texts)
    for i, message in enumerate(messages):
        where = f"messages[{i}]"
        if (role := string_at(message, "role", where)) not in _BLOCKS:
            raise refusal(f"{where}.role", f"be one of {', '.join(_BLOCKS)}", role)
        if (content := message.get("content")) is None:
            raise InvalidRequest(f"{where}.content is required", f"{where}.content")
        content = "" if content == [] else content  # it is a turn all the same
        for block, place in typed_parts(content, f"{where}.content", _BLOCKS[role]):
            _add(turns, role, block, place)
    return turns


def _add(turns: Turns, role: str, block: Json, where: str) -> None:
    match block["type"]:
        case "text":
            turns.say(where, role, [string_at(block, "text", where)])
        case "thinking":
            turns.think(where, string_at(block, "thinking", where))
        case "redacted_thinking":  # which only Anthropic can read
            turns.say(where, role, [])
        case "tool_use":
            id, name = string_at(block, "id", where), string_at(block, "name", where)
            if not isinstance(arguments := block.get("input"), dict):
                raise refusal(f"{where}.input", "be an object", arguments)
            turns.call(where, id, name, arguments)
        case "tool_result":
            texts = _texts(block.get("content"), f"{where}.content")
            if block.get("is_error") or block.get("status") == "failed":
                texts.insert(0, "Error:")  # templates have no other place for it
            turns.answer_call(where, string_at(block, "tool_use_id", where), texts)


def _texts(content: object, where: str) -> list[str]:
    return [string_at(block, "text", at) for block, at in typed_parts(content, where, ("text",))]
