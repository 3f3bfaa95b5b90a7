"""Multiplies out `$ref`, `allOf`, `anyOf` and `oneOf`, so that all that is said of one value can be
read in one place."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import chain, product
from typing import Any

from headway.engine.schemas.references import References, SchemaRefused
from headway.engine.schemas.strings import decimal_digits
from headway.validation.values import Json

MAX_ALTERNATIVES = 50_000
"""Found or written for one document. Unions can multiply exponentially in a short schema."""

BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
"""With the sign of the side that each limits."""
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
"""The other keywords that constrain a value. Each has the JSON type that it applies to, or "" for
all, and the Python type of its own value."""
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class TooManyAlternatives(SchemaRefused):
    pass


@dataclass(frozen=True, eq=False)
class _Choice:
    """The branch that is taken of a `oneOf`."""

    branches: list[list["Alternative"]]
    index: int


@dataclass(frozen=True)
class Alternative:
    """One way for a value to fit a schema: by fitting all of `parts`, and none of `rivals`."""

    parts: tuple[Json, ...] = ()
    """Schemas that hold only constraints, and no `allOf`, `anyOf` or `oneOf`."""
    tags: tuple[str, ...] = ()
    """The keys that discriminators name. pydantic needs them even where they have defaults."""
    choices: tuple[_Choice, ...] = ()
    is_referenced: bool = False
    """Whether a `$ref` led here, so that it may be used many times, or within itself."""

    def __and__(self, other: "Alternative") -> "Alternative":
        return Alternative(
            tuple({id(part): part for part in self.parts + other.parts}.values()),
            tuple(dict.fromkeys(self.tags + other.tags)),
            tuple(dict.fromkeys(self.choices + other.choices)),
            self.is_referenced or other.is_referenced,
        )

    def rivals(self) -> Iterator["Alternative"]:
        """Those of the other branches of each `oneOf`."""
        for choice in self.choices:
            yield from chain(*choice.branches[: choice.index], *choice.branches[choice.index + 1 :])

    def has(self, *keywords: str) -> bool:
        return any(part.keys() & keywords for part in self.parts)

    def each(self, keyword: str) -> list[Any]:
        """The keyword's value in each part that has it."""
        return [part[keyword] for part in self.parts if keyword in part]

    def names(self, keyword: str) -> list[str]:
        """The keys in every part's `properties`, `patternProperties` or `required`."""
        return list(dict.fromkeys(name for names in self.each(keyword) for name in names))

    @cached_property
    def required(self) -> list[str]:
        return list(dict.fromkeys([*self.names("required"), *self.tags]))

    @cached_property
    def keys(self) -> list[str]:
        """Those that are listed or required."""
        return list(dict.fromkeys([*self.names("properties"), *self.required]))

    @cached_property
    def values(self) -> list[Any] | None:
        """What `const` and `enum` leave, or None if there is neither."""
        lists = [[value] for value in self.each("const")]
        lists += [values for values in self.each("enum") if isinstance(values, list)]
        if not lists:
            return None
        # With their types, since Python takes `True` for 1.
        first, *others = ([(_type_of(value), value) for value in values] for values in lists)
        return [typed[1] for typed in first if all(typed in other for other in others)]

    @cached_property
    def constants(self) -> dict[str | None, set[object]]:
        """The scalars that each required key is limited to, and under None the value itself."""
        found: dict[str | None, list[Any] | None] = {None: self.values}
        for key in self.required if self.types == {"object"} else ():
            schemas = [each for each in self.schemas_of_key(key) if isinstance(each, dict)]
            found[key] = Alternative(tuple(schemas)).values
        return {
            key: set(values)
            for key, values in found.items()
            if values and not any(isinstance(value, dict | list) for value in values)
        }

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
        self._num_alternatives = 0

    def refuse(self, problem: str) -> None:
        """Returns only if lenient, and then the caller leaves out what has the problem."""
        if not self.is_lenient:
            raise SchemaRefused(f"cannot be followed: {problem}")

    def count(self, num_alternatives: int) -> None:
        """Counts towards `MAX_ALTERNATIVES`, and raises past it even if lenient."""
        self._num_alternatives += num_alternatives
        if self._num_alternatives > MAX_ALTERNATIVES:
            raise TooManyAlternatives(
                f"must have at most {MAX_ALTERNATIVES:,} parts once its unions are multiplied out"
            )

    def alternatives(self, schemas: Iterable[object]) -> list[Alternative]:
        """The ways to fit all of `schemas`."""
        factors = [self._expand(schema) for schema in schemas]
        return factors[0] if len(factors) == 1 else self._product(factors)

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
            factors = self._factors(schema)
            # A reply has its keys in the order that the schema gives them, inherited ones too.
            order = dict.fromkeys([*schema, "properties"])
            found = self._product([factors[keyword] for keyword in order if keyword in factors])
            if schema.get("unevaluatedProperties") is False:
                found = [_without_other_keys(each) for each in found]
            self._known[id(schema)] = found
        return self._known[id(schema)]

    def _product(self, factors: list[list[Alternative]]) -> list[Alternative]:
        """The ways to fit an alternative from each factor. One way alone multiplies nothing."""
        self.count(max(math.prod(map(len, factors)) - 1, 0))
        return [reduce(Alternative.__and__, each or [Alternative()]) for each in product(*factors)]

    def _factors(self, schema: Json) -> dict[str, list[Alternative]]:
        """By the keyword that each comes from. The schema's own constraints are `properties`."""
        part = self._constraints(schema)
        all_of, any_of, one_of = (part.pop(name, None) for name in ("allOf", "anyOf", "oneOf"))
        if part.get("unevaluatedProperties") is False:
            del part["unevaluatedProperties"]
        factors = {"properties": [Alternative((part,) if part else ())]}
        if (target := self._references.target(schema)) is not None:
            factors["$ref"] = [replace(each, is_referenced=True) for each in self._expand(target)]
        elif "$ref" in schema:
            self.refuse(
                f"the $ref {schema['$ref']!s:.100} is not in the schema, "
                "and Headway does not fetch other documents"
            )
        if _is_anything(part.get("not")):
            factors["not"] = []
        if all_of is not None:
            factors["allOf"] = self.alternatives(all_of)
        if any_of is not None:
            factors["anyOf"] = [*chain(*self._branches(schema, _with_decimal_merged(any_of)))]
        if one_of is not None:
            branches = self._branches(schema, one_of)
            factors["oneOf"] = [
                each & Alternative(choices=(_Choice(branches, index),))
                for index, branch in enumerate(branches)
                for each in branch
            ]
        return factors

    def _branches(self, union: Json, schemas: list[Any]) -> list[list[Alternative]]:
        branches = [self._expand(schema) for schema in schemas]
        self.count(sum(map(len, branches)))
        match union:
            case {"discriminator": {"propertyName": str(tag)}}:
                return [[_tagged(each, tag) for each in branch] for branch in branches]
        return branches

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


def matches(pattern: str, key: str) -> bool:
    """By llguidance, since Python reads some patterns differently and others not at all."""
    from llguidance import LLMatcher

    schema = {"const": key, "pattern": pattern}
    return not LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))


def _with_decimal_merged(branches: list[Any]) -> list[Any]:
    """pydantic writes a `Decimal` as a number or a string. It checks both for the range, which it
    states only of the number, and for the digits, which it states only of the string."""
    match branches:
        case [{"type": "number"} as number, {"type": "string"} as string, *others] if (
            digits := decimal_digits(string.get("pattern"))
        ):
            whole, places = digits
        case _:
            return branches
    if not number.keys() & {*BOUNDS, "multipleOf"}:
        return branches if whole is places is None else [string, *others]
    limits: Json = {} if places is None else {"multipleOf": float(f"1e-{places}")}
    if whole is not None:
        bound = 10 ** min(whole, 18)
        limits |= {"exclusiveMinimum": -bound, "exclusiveMaximum": bound}
    return [{"allOf": [number, limits]}, *others]


def _type_of(value: object) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPES[type(value)]


def _tagged(alternative: Alternative, tag: str) -> Alternative:
    is_listed = tag in alternative.names("properties")
    return alternative & Alternative(tags=(tag,)) if is_listed else alternative


def _is_anything(schema: object) -> bool:
    """The reference is zod-to-json-schema's spelling of `{}` in its target for OpenAI."""
    return schema in (True, {}, {"$ref": "#/definitions/OpenAiAnyType"})


def _without_other_keys(alternative: Alternative) -> Alternative:
    if alternative.each("additionalProperties"):  # which evaluates every key
        return alternative
    keywords = ("properties", "patternProperties")
    listed = {keyword: dict.fromkeys(alternative.names(keyword), True) for keyword in keywords}
    return alternative & Alternative((listed | {"additionalProperties": False},))
