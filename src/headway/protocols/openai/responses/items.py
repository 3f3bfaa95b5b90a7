"""From a request's instructions and input items to the turns of a chat."""

from headway.protocols.parsing import Json
from headway.protocols.translation.turns import Turns, string_at, typed_parts, unsupported_type
from headway.validation.values import refusal

_ITEMS = ("message", "function_call", "function_call_output", "reasoning")
_TEXTS = ("input_text", "output_text", "text", "refusal")
_THOUGHTS = ("reasoning_text", "summary_text")
_ROLES = ("system", "developer", "user", "assistant")


def read_input(instructions: str | None, items: str | list[Json]) -> Turns:
    turns = Turns()
    if instructions:
        turns.say("instructions", "system", [instructions])
    if isinstance(items, str):
        turns.say("input", "user", [items])
    else:
        for i, item in enumerate(items):
            _add(turns, item, f"input[{i}]")
    if not turns.messages:
        raise refusal("input", "have at least one item", items)
    return turns


def _add(turns: Turns, item: Json, where: str) -> None:
    untyped = "item_reference" if item.keys() - {"type"} == {"id"} else "message"
    match item.get("type") or untyped:
        case "message":
            if (role := item.get("role")) not in _ROLES:
                raise refusal(f"{where}.role", f"be one of {', '.join(_ROLES)}", role)
            role = "system" if role == "developer" else role
            turns.say(where, role, _texts(item, "content", where, _TEXTS))
        case "function_call":
            fields = (string_at(item, key, where) for key in ("call_id", "name", "arguments"))
            turns.call(where, *fields)
        case "function_call_output":
            id = string_at(item, "call_id", where)
            turns.answer_call(where, id, _texts(item, "output", where, _TEXTS))
        case "reasoning":
            texts = _texts(item, "content", where, _THOUGHTS)
            if thought := "\n".join(texts or _texts(item, "summary", where, _THOUGHTS)):
                turns.think(where, thought)
        case kind:
            raise unsupported_type(where, kind, _ITEMS)


def _texts(item: Json, key: str, where: str, kinds: tuple[str, ...]) -> list[str]:
    return [
        string_at(part, "refusal" if part["type"] == "refusal" else "text", place)
        for part, place in typed_parts(item.get(key), f"{where}.{key}", kinds)
    ]
