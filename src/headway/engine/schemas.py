"""Checks a JSON Schema for what its compiler would miss or choke on, and makes it a grammar."""

import json
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any
from urllib.parse import unquote

from headway.exceptions import InvalidRequest

Json = dict[str, Any]
Definition = Sequence[Mapping[str, Any]]
"""llguidance's grammars. The first is the reply's, and may name the others."""
Fault = Callable[[Definition], str | None]
"""Compiles a grammar, and says what is wrong with it."""

MAX_GRAMMAR_CHARACTERS = 2**18
MAX_DEPTH = 64
"""Of lists and objects, so about half as many levels of properties."""
MAX_REFERENCES = 500

_ONE_SPACE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""Given any freedom, some models write whitespace until they run out of tokens."""
_ONE_INDENT = {"whitespace_pattern": r" |\n[ \t]{0,20}"}


def reply_grammar(schema: Mapping[str, Any] | str) -> Json:
    """A model that wrote `{` to begin a new line, and may not, goes on with `"": `. So a reply is
    held to one line only if its schema says what the first key may be."""
    parsed = schema_grammar(schema)["json_schema"]
    names_keys = parsed.get("required") or parsed.get("additionalProperties") is False
    return {"json_schema": parsed if names_keys else parsed | {"x-guidance": _ONE_INDENT}}


def schema_grammar(schema: Mapping[str, Any] | str, **options: object) -> Json:
    """The schema's own options for the compiler could loosen it, so ours replace them."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema)
        check_size(text)
        parsed = json.loads(text, parse_constant=_refuse_constant)
    except InvalidRequest:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(f"must have JSON as its schema: {error}") from None
    if not isinstance(parsed, dict):
        raise invalid(f"must have an object as its schema; got {reprlib.repr(parsed)}")
    _check_references(parsed, {ref for each in _objects(parsed) if (ref := _reference(each))})
    return {"json_schema": parsed | {"x-guidance": _ONE_SPACE | options}}


def without_patterns(grammar: Json) -> Json:
    """A copy of a schema's grammar. Even leniently, the compiler refuses a look-around."""
    copy = deepcopy(grammar)
    for each in _objects(copy["json_schema"]):
        if isinstance(each.get("pattern"), str):
            del each["pattern"]
    return copy


def check_size(text: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise invalid(f"must be at most {MAX_GRAMMAR_CHARACTERS:,} characters; got {len(text):,}")


def invalid(problem: str) -> InvalidRequest:
    return InvalidRequest(f"structured_outputs {problem}", "structured_outputs")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"it has {name}")


def _objects(schema: Json) -> Iterator[Json]:
    level: list[Any] = [schema]
    for _ in range(MAX_DEPTH):
        yield from (each for each in level if isinstance(each, dict))
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for values in inside for each in values if isinstance(each, dict | list)]
    if level:
        raise invalid(f"must have a schema that nests at most {MAX_DEPTH} levels deep")


def _reference(schema: Json) -> str | None:
    return ref if isinstance(ref := schema.get("$ref"), str) else None


def _check_references(root: Json, references: set[str]) -> None:
    """A schema that must contain itself compiles, and then no reply can end."""
    if len(references) > MAX_REFERENCES:
        raise invalid(f"must have at most {MAX_REFERENCES} different values of $ref")
    endless = {ref: _target(root, ref) for ref in references}
    while ending := [ref for ref, target in endless.items() if _can_end(target, endless)]:
        for ref in ending:
            del endless[ref]
    if not _can_end(root, endless):
        raise invalid(f"cannot be satisfied: the $ref {min(endless):.100} has no end")


def _target(root: Any, reference: str) -> object:
    """What is not found here is for the compiler to find or refuse."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        root = root.get(key) if isinstance(root, dict) else None
    return root


def _can_end(schema: object, endless: Mapping[str, object]) -> bool:
    if not isinstance(schema, dict):
        return True
    needed = list(schema["allOf"]) if isinstance(schema.get("allOf"), list) else []
    match schema:
        case {"type": "object", "properties": dict(properties), "required": list(names)}:
            needed += [properties.get(name) for name in names if isinstance(name, str)]
        case {"type": "array", "items": items, "minItems": int(least)} if least:
            needed.append(items)
    choices = [each for key in ("anyOf", "oneOf") if isinstance(each := schema.get(key), list)]
    return (
        _reference(schema) not in endless
        and all(_can_end(each, endless) for each in needed)
        and all(any(_can_end(each, endless) for each in some) for some in choices if some)
    )
