"""Rewrites a tool's schema for a template that would fail on it, or show only a part of it."""

import json
from collections.abc import Mapping
from typing import Any

from headway.engine.chat.template_traits import TemplateTraits

_SCHEMA_WORDS = {"description", "type", "properties", "required", "nullable"}
"""Gemma 4's template takes a parameter with one of these names for a keyword, and omits it."""
_COMPOSITE = {"$ref", "anyOf", "oneOf", "allOf", "const", "properties", "prefixItems"}
_NOT_STRUCTURE = {"type", "title", "description", "required", "additionalProperties", "$schema"}


def fitted_tool(tool: Mapping[str, Any], traits: TemplateTraits) -> Mapping[str, Any]:
    function = tool["function"]
    schema = function["parameters"]
    if traits.is_prompted or not isinstance(properties := schema.get("properties", {}), Mapping):
        return tool
    if not traits.shows_whole_schemas:
        return {**tool, "function": _restated(function, properties)}
    if properties and not traits.takes_null_type:
        listed = {name: _without_null_type(x) for name, x in properties.items()}
        return {**tool, "function": {**function, "parameters": {**schema, "properties": listed}}}
    return tool


def _without_null_type(schema: object) -> object:
    """An equivalent schema, with a type that may be `null` moved to where no summary looks."""
    inner = schema
    while isinstance(inner, Mapping):
        if "null" in str(inner.get("type")):
            return {"allOf": [schema]}
        inner = inner.get("additionalProperties")
    return schema


def _restated(function: Mapping[str, Any], properties: Mapping[str, Any]) -> Mapping[str, Any]:
    """Adds to the description, as JSON, the parameters that a summary would not convey."""
    schema = function["parameters"]
    hard = {name: x for name, x in properties.items() if name in _SCHEMA_WORDS or not _is_simple(x)}
    others = {key: x for key, x in schema.items() if key not in (*_NOT_STRUCTURE, "properties")}
    if not hard and others.keys().isdisjoint(_COMPOSITE):
        return function
    restated = json.dumps({"properties": hard, **others}, ensure_ascii=False)
    description = f"{function['description']} Further to its parameters' schema: {restated}"
    listed = {name: _summarised(x) if name in hard else x for name, x in properties.items()}
    changes = {"description": description.lstrip(), "parameters": {**schema, "properties": listed}}
    return {**function, **changes}


def _is_simple(schema: object) -> bool:
    """Whether it is a string, a choice of strings, a number, a boolean or a list of one of them."""
    while isinstance(schema, Mapping) and schema.keys().isdisjoint(_COMPOSITE):
        match schema:
            case {"type": "array", "items": items}:
                schema = items
            case {"enum": _}:
                return schema.get("type") == "string" and isinstance(schema.get("default", ""), str)
            case {"type": str()}:
                return not isinstance(schema.get("additionalProperties"), Mapping)
            case _:
                return "type" not in schema
    return False


def _summarised(schema: object) -> Mapping[str, Any]:
    """Only what every template can show. gpt-oss's fails on a choice whose default is a number."""
    fields = schema.items() if isinstance(schema, Mapping) else ()
    return {key: x for key, x in fields if key in ("type", "description") and isinstance(x, str)}
