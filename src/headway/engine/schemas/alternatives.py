"""Multiplies out `$ref`, `allOf`, `anyOf` and `oneOf`, so that all that is said of one value can be
read in one place."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import chain, product
from typing import Any

from headway.engine.schemas.references import References, SchemaRefused
from headway.engine.schemas.strings import decimal_digits
from headway.validation.values import Json

BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
CONDITIONS = {
    *("if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}
"""Keywords that llguidance refuses, and that may ask for more keys than a schema lists."""
COPIED = {
    *("type", "const", "enum", "multipleOf", "minLength", "maxLength", "minItems", "maxItems"),
    *("minProperties", "maxProperties", "not", "contains", "unevaluatedItems"),
    *BOUNDS,
    *CONDITIONS,
}
"""Keywords that llguidance is left to enforce or refuse."""
_SCHEMA: Any = dict | bool
_REWRITTEN: dict[str, tuple[str, Any]] = {
    **dict.fromkeys(("allOf", "anyOf", "oneOf"), ("", list)),
    **dict.fromkeys(("properties", "patternProperties"), ("object", dict)),
    **dict.fromkeys(("additionalProperties", "propertyNames"), ("object", _SCHEMA)),
    **dict.fromkeys(("pattern", "format", "contentEncoding"), ("string", str)),
    "required": ("object", list),
    "prefixItems": ("array", list),
    "items": ("array", _SCHEMA | list),
    "additionalItems": ("array", _SCHEMA),
    "uniqueItems": ("array", bool),
}
"""The other keywords that constrain a value: its type, if only one, and what each must hold."""
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


@dataclass(frozen=True)
class Alternative:
    """One way for a value to fit a schema: by fitting all of `parts`, and none of `rivals`."""

    parts: tuple[Json, ...] = ()
    """Schemas that hold only constraints, and no `allOf`, `anyOf` or `oneOf`."""
    tags: tuple[str, ...] = ()
    """The keys that discriminators name. pydantic needs them even where they have defaults."""
    rivals: tuple["Alternative", ...] = ()
    """From the other branches of each `oneOf`."""
    is_referenced: bool = False
    """Whether a `$ref` led here, so that it may be used many times, or within itself."""

    def __and__(self, other: "Alternative") -> "Alternative":
        return Alternative(
            tuple({id(part): part for part in self.parts + other.parts}.values()),
            tuple(dict.fromkeys(self.tags + other.tags)),
            self.rivals + other.rivals,
            self.is_referenced or other.is_referenced,
        )

    def each(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def names(self, keyword: str) -> list[str]:
        """The keys in every part's `properties`, `patternProperties` or `required`."""
        return list(dict.fromkeys(name for names in self.each(keyword) for name in names))

    @cached_property
    def required(self) -> list[str]:
        return list(dict.fromkeys([*self.names("required"), *self.tags]))

    @cached_property
    def values(self) -> list[Any] | None:
        """What `const` and `enum` leave, or None if there is neither."""
        lists = [[value] for value in self.each("const")]
        lists += [values for values in self.each("enum") if isinstance(values, list)]
        if not lists:
            return None
        return [value for value in lists[0] if all(value in other for other in lists[1:])]

    @cached_property
    def types(self) -> set[str]:
        """The types that the value may have. `number` comes with `integer`."""
        allowed = [each if isinstance(each, list) else [each] for each in self.each("type")]
        if self.values is not None:
            allowed.append([_type_of(value) for value in self.values])
        sets = [{*each, "integer"} if "number" in each else set(each) for each in allowed]
        return set(_TYPES.values()).intersection(*sets)

    def schemas_of_key(self, key: str) -> Iterator[object]:
        for part in self.parts:
            patterns = part.get("patternProperties", {})
            found = [schema for pattern, schema in patterns.items() if matches(pattern, key)]
            if key in part.get("properties", {}):
                found.append(part["properties"][key])
            yield from found or [part.get("additionalProperties", True)]

    def schemas_of_pattern(self, pattern: str) -> Iterator[object]:
        for part in self.parts:
            others = part.get("additionalProperties", True)
            yield part.get("patternProperties", {}).get(pattern, others)


class Expander:
    """Finds the alternatives of the schemas in one document."""

    def __init__(self, root: Json, *, is_lenient: bool) -> None:
        self.is_lenient = is_lenient
        self._references = References(root)
        self._known: dict[int, list[Alternative]] = {}  # by a schema's `id`
        self._expanded: list[Json] = []  # kept, so that no `id` is used twice

    def refuse(self, problem: str) -> None:
        """Returns only if lenient, and then the caller leaves out what has the problem."""
        if not self.is_lenient:
            raise SchemaRefused(f"cannot be followed: {problem}")

    def alternatives(self, schemas: Iterable[object]) -> list[Alternative]:
        """The ways to fit all of `schemas`."""
        return _combined([self._expand(schema) for schema in schemas])

    def is_empty(self, alternative: Alternative, depth: int = 3) -> bool:
        """True only if nothing fits, going by types and constants down to `depth` keys."""
        if alternative.types != {"object"} or not depth:
            return not alternative.types
        return any(
            all(
                self.is_empty(each, depth - 1)
                for each in self.alternatives(alternative.schemas_of_key(key))
            )
            for key in alternative.required
        )

    def _expand(self, schema: object) -> list[Alternative]:
        if not isinstance(schema, dict):
            if not isinstance(schema, bool):
                self.refuse(f"a schema must be an object or a boolean; got {schema!r:.60}")
            return [] if schema is False else [Alternative()]
        if id(schema) not in self._known:
            self._expanded.append(schema)
            self._known[id(schema)] = []  # a union gains nothing by being one of its own branches
            found = _combined(list(self._factors(schema)))
            if schema.get("unevaluatedProperties") is False:
                found = [_without_other_keys(each) for each in found]
            self._known[id(schema)] = found
        return self._known[id(schema)]

    def _factors(self, schema: Json) -> Iterator[list[Alternative]]:
        """A value fits the schema if it fits an alternative from each of these."""
        part = self._constraints(schema)
        if (target := self._references.target(schema)) is not None:
            yield [replace(each, is_referenced=True) for each in self._expand(target)]
        elif "$ref" in schema:
            self.refuse(
                f"the $ref {schema['$ref']!s:.100} is not in the schema, "
                "and Headway does not fetch other documents"
            )
        if _is_anything(part.get("not")):
            yield []
        if part.get("unevaluatedProperties") is False:
            del part["unevaluatedProperties"]
        all_of, any_of, one_of = (part.pop(name, None) for name in ("allOf", "anyOf", "oneOf"))
        yield [Alternative((part,) if part else (), _tags(schema))]
        yield from map(self._expand, all_of or ())
        if any_of is not None:
            yield [each for branch in self._decimal(any_of) for each in self._expand(branch)]
        if one_of is not None:
            branches = [self._expand(branch) for branch in one_of]
            yield [
                each & Alternative(rivals=tuple(chain(*branches[:n], *branches[n + 1 :])))
                for n, branch in enumerate(branches)
                for each in branch
            ]

    def _constraints(self, schema: Json) -> Json:
        """Without annotations, and without the keywords of types that the schema rules out."""
        part, types = {}, schema.get("type", list(_TYPES.values()))
        types = types if isinstance(types, list) else [types]
        for key, value in schema.items():
            kind, holds = _REWRITTEN.get(key, ("", object))
            if (key not in COPIED and key not in _REWRITTEN) or (kind and kind not in types):
                continue
            if (
                isinstance(value, holds)
                and (key != "required" or all(isinstance(name, str) for name in value))
                and (key != "type" or all(name in _TYPES.values() for name in types))
            ):
                part[key] = value
            else:
                self.refuse(f"{key} cannot be {json.dumps(value):.60}")
        return part

    def _decimal(self, branches: list[Any]) -> list[Any]:
        """pydantic writes a `Decimal` as a number or a string. It checks both for the range, which
        it states only of the number, and for the digits, which it states only of the string."""
        match branches:
            case [{"type": "number"} as number, {"type": "string"} as string] if (
                digits := decimal_digits(string.get("pattern"))
            ):
                whole, places = digits
            case _:
                return branches
        if not number.keys() & {*BOUNDS, "multipleOf"}:
            return branches if whole is places is None else [string]
        limits: Json = {} if places is None else {"multipleOf": float(f"1e-{places}")}
        if whole is not None:
            bound = 10 ** min(whole, 18)
            limits |= {"exclusiveMinimum": -bound, "exclusiveMaximum": bound}
        return [{"allOf": [number, limits]}]


def matches(pattern: str, key: str) -> bool:
    """By llguidance, since Python reads some patterns differently and others not at all."""
    from llguidance import LLMatcher

    schema = {"const": key, "pattern": pattern}
    return not LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))


def _combined(factors: list[list[Alternative]]) -> list[Alternative]:
    if len(factors) == 1:
        return factors[0]
    return [reduce(Alternative.__and__, each, Alternative()) for each in product(*factors)]


def _type_of(value: object) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPES[type(value)]


def _tags(schema: Json) -> tuple[str, ...]:
    match schema:
        case {"discriminator": {"propertyName": str(name)}} if schema.keys() & {"anyOf", "oneOf"}:
            return (name,)
    return ()


def _is_anything(schema: object) -> bool:
    """The reference is zod-to-json-schema's spelling of `{}` in its target for OpenAI."""
    return schema in (True, {}, {"$ref": "#/definitions/OpenAiAnyType"})


def _without_other_keys(alternative: Alternative) -> Alternative:
    if alternative.each("additionalProperties"):  # which evaluates every key
        return alternative
    keywords = ("properties", "patternProperties")
    listed = {keyword: dict.fromkeys(alternative.names(keyword), True) for keyword in keywords}
    return alternative & Alternative((listed | {"additionalProperties": False},))
