"""Writes the alternatives of a schema out again, in keywords that llguidance enforces."""

import json
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from headway.engine.schemas.alternatives import (
    BOUNDS,
    CONDITIONS,
    COPIED,
    Alternative,
    Expander,
    TooManyAlternatives,
    matches,
)
from headway.engine.schemas.references import SchemaRefused
from headway.engine.schemas.strings import has_look_around, patterns_of, within_lengths
from headway.validation.values import Json

SET_MARK = "x-headway-set"
"""Stands for `uniqueItems` in a rewritten schema. llguidance ignores it; `SetMatcher` does not."""
_LARGEST_BOUND = 9 * 10**18
"""llguidance reads bounds as 64-bit integers."""
_OBJECT = {"type": "object"}
_KEY_TYPES = {"integer": r"^(0|-?[1-9]\d*)$", "number": r"^-?(0|[1-9]\d*)(\.\d+)?$"}
"""Patterns for the keys of a `propertyNames` whose type is not a string."""


def rewrite(root: Json, *, is_lenient: bool) -> Json:
    """Raises `SchemaRefused` for what cannot be enforced, or if `is_lenient` leaves it out. Some
    such keywords are copied instead, for llguidance to do the same."""
    try:
        return _Rewriter(root, is_lenient).document()
    except TooManyAlternatives:
        if not is_lenient:
            raise
        return {"type": root["type"]} if "type" in root else {}
    except RecursionError:
        raise SchemaRefused("must have fewer values of $ref that lead only to others") from None


class _AllowedKeys(NamedTuple):
    """What an object's `propertyNames` allows."""

    names: list[str]
    """Its constants, and those of the object's listed keys that fit it."""
    patterns: dict[str, str]
    """Each with the pattern of the object's `patternProperties` that it narrows, if any."""


class _Rewriter:
    def __init__(self, root: Json, is_lenient: bool) -> None:
        self._root = root
        self._expander = Expander(root, is_lenient=is_lenient)
        self._names: dict[tuple[object, ...], str] = {}
        self._unwritten = deque[tuple[str, Alternative]]()

    def document(self) -> Json:
        """The root is written in place, so that a caller can read its keys."""
        # If none is possible, llguidance is given one anyway, since its error names the cause.
        found = self._possible([self._root]) or self._expander.alternatives([self._root])[:1]
        root = {"enum": []} if not found else self._union([self._plain(each) for each in found])
        definitions = {}
        while self._unwritten:
            name, alternative = self._unwritten.popleft()
            definitions[name] = self._plain(alternative)
        return {**root, "$defs": definitions} if definitions else root

    def _schema(self, schemas: Iterable[object]) -> Any:
        """One schema for the values that fit all of `schemas`."""
        found = self._possible(schemas)
        return self._union([self._named(a) if a.is_referenced else self._plain(a) for a in found])

    @staticmethod
    def _union(branches: list[Json]) -> Any:
        return {"anyOf": branches} if len(branches) > 1 else branches[0] if branches else False

    def _possible(self, schemas: Iterable[object]) -> list[Alternative]:
        """Parts may contradict one another, and llguidance would refuse to define such a value."""
        found = [
            _typed(each)
            for each in self._expander.alternatives(schemas)
            if each.types and (len(each.parts) < 2 or not self._expander.is_empty(each))
        ]
        self._expander.count(len(found))
        if any(self._overlap(each, rival) for each in found for rival in each.rivals()):
            self._expander.refuse(
                "the branches of a oneOf must differ in type, in a constant or in a required key. "
                "Use anyOf if a value may fit several"
            )
        return found

    def _overlap(self, alternative: Alternative, rival: Alternative) -> bool:
        """Whether a value that is written for `alternative` might fit `rival`."""
        for key, ours in alternative.constants.items():
            if ours.isdisjoint(rival.constants.get(key, ours)):
                return False  # a shortcut, since a `oneOf` may have hundreds of branches
        both = alternative & replace(rival, tags=())
        is_closed = _lists_its_keys(alternative) and not alternative.names("patternProperties")
        if both.types == {"object"} and is_closed and {*both.required} - {*alternative.keys}:
            return False
        return not self._expander.is_empty(both)

    def _named(self, alternative: Alternative) -> Json:
        key = (*map(id, alternative.parts), *alternative.tags)
        if key not in self._names:
            self._names[key] = f"rewritten{len(self._names)}"
            self._unwritten.append((self._names[key], alternative))
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _plain(self, alternative: Alternative) -> Json:
        constraints = [copied for part in alternative.parts if (copied := _copied(part))]
        if "string" in alternative.types:
            constraints += [{"pattern": each} for each in self._patterns(alternative)]
        schema: Json = {}
        if "object" in alternative.types:
            schema |= self._object(alternative)
        if "array" in alternative.types:
            schema |= self._array(alternative)
        for each in constraints:
            if any(schema.get(key, value) != value for key, value in each.items()) or (
                schema.keys() & BOUNDS and each.keys() & BOUNDS  # draft 4 writes a bound as a pair
            ):
                schema.setdefault("allOf", []).append(each)
            else:
                schema |= each
        return schema

    def _patterns(self, alternative: Alternative) -> list[str]:
        found = dict.fromkeys(each for part in alternative.parts for each in patterns_of(part))
        return [each for each in found if not (self._expander.is_lenient and has_look_around(each))]

    def _array(self, alternative: Alternative) -> Json:
        parts = [_items(part) for part in alternative.parts]
        schema: Json = {}
        if length := max((len(first) for first, _ in parts), default=0):
            schema["prefixItems"] = [
                self._schema(first[n] if n < len(first) else rest for first, rest in parts)
                for n in range(length)
            ]
        if any(rest is not True for _, rest in parts):
            schema["items"] = self._schema(rest for _, rest in parts)
        if any(alternative.each("uniqueItems")):
            schema[SET_MARK] = True
        return schema

    def _object(self, alternative: Alternative) -> Json:
        keys = alternative.keys
        patterns = {each: each for each in alternative.names("patternProperties")}
        others = alternative.each("additionalProperties")
        if _lists_its_keys(alternative):
            others.append(False)
        schema: Json = {}
        forbidden: set[str] = set()
        allowed = self._allowed_keys(alternative)
        if allowed and allowed.patterns and not patterns:
            # In an `allOf`, so that `others` applies to the keys that match, unless listed.
            only_allowed = {
                "properties": dict.fromkeys(allowed.names, True),
                "patternProperties": dict.fromkeys(allowed.patterns, True),
                "additionalProperties": False,
            }
            schema["allOf"] = [only_allowed]
        elif allowed:
            forbidden = {*keys} - {*allowed.names}
            is_open = False not in others
            more = [k for k in allowed.names if is_open or any(matches(p, k) for p in patterns)]
            keys, patterns, others = [*keys, *more], allowed.patterns, [False]
        listed = {
            "properties": {
                key: key not in forbidden and self._schema(alternative.schemas_of_key(key))
                for key in dict.fromkeys(keys)
            },
            "required": alternative.required,
            "patternProperties": {
                written: self._schema(alternative.schemas_of_pattern(original))
                for written, original in patterns.items()
            },
        }
        schema |= {keyword: value for keyword, value in listed.items() if value}
        return schema | ({"additionalProperties": self._schema(others)} if others else {})

    def _allowed_keys(self, alternative: Alternative) -> _AllowedKeys | None:
        """None if `propertyNames` is missing, or allows any key."""
        allowed = _AllowedKeys([], {})
        for names in self._expander.alternatives(alternative.each("propertyNames")):
            if names.values is None and _key_pattern(names, "") == "":
                return None
            candidates = alternative.keys if names.values is None else names.values
            allowed.names.extend(key for key in map(_as_key, candidates) if _is_key(names, key))
            if names.values is not None:
                continue
            for pattern in alternative.names("patternProperties") or [""]:
                if (narrowed := _key_pattern(names, pattern)) is None:
                    self._expander.refuse(
                        "propertyNames must be constants, a format, a pattern or lengths, "
                        "and only a simple pattern can have lengths too"
                    )
                    return None
                allowed.patterns[narrowed] = pattern
        return allowed


def _typed(alternative: Alternative) -> Alternative:
    """A schema that lists keys and says nothing of other types is meant for an object."""
    if alternative.has("type", "const", "enum", "items") or not alternative.names("properties"):
        return alternative
    return alternative & Alternative((_OBJECT,))


def _lists_its_keys(alternative: Alternative) -> bool:
    """Whether to forbid other keys though the schema does not: a model would invent them."""
    if alternative.has("additionalProperties", "const", "enum", *CONDITIONS):
        return False
    if alternative.names("patternProperties"):
        return True
    count = len(alternative.keys)
    needs_more = any(isinstance(n, int) and n > count for n in alternative.each("minProperties"))
    return bool(alternative.names("properties")) and not needs_more


def _copied(part: Json) -> Json:
    copied = {key: value for key, value in part.items() if key in COPIED}
    for key, sign in BOUNDS.items():
        if isinstance(bound := copied.get(key), int | float) and sign * bound > _LARGEST_BOUND:
            copied[key] = sign * _LARGEST_BOUND
    return copied


def _items(part: Json) -> tuple[list[object], object]:
    """The schemas of an array's first items, and of the rest. Draft 7 has other names for them."""
    if isinstance(part.get("items"), list):
        return part["items"], part.get("additionalItems", True)
    return part.get("prefixItems", []), part.get("items", True)


def _as_key(value: object) -> str:
    """pydantic lists the keys of an `IntEnum` as numbers, and reads them from their digits."""
    return value if isinstance(value, str) else json.dumps(value)


def _is_key(names: Alternative, key: str) -> bool:
    """Whether the key has the patterns and lengths that `names` asks for."""
    patterns = [pattern for part in names.parts for pattern in patterns_of(part)]
    least, most = _lengths(names)
    is_within = least <= len(key) and (most is None or len(key) <= most)
    return is_within and all(matches(pattern, key) for pattern in patterns)


def _lengths(names: Alternative) -> tuple[int, int | None]:
    least, most = (
        [length for length in names.each(keyword) if isinstance(length, int)]
        for keyword in ("minLength", "maxLength")
    )
    return max(least, default=0), min(most, default=None)


def _key_pattern(names: Alternative, pattern: str) -> str | None:
    """One pattern for the keys that fit `names` and `pattern`: llguidance cannot take several.
    It is empty if any key fits, and None if there is no such pattern."""
    if names.choices or names.has("not", *CONDITIONS):
        return None
    patterns = {pattern} - {""}
    for part in names.parts:
        own = part.get("pattern", "")
        # zod writes a format together with a pattern for the whole key, which implies the format.
        is_whole = own.startswith("^") and own.endswith("$") and not has_look_around(own)
        patterns.update([own] if is_whole else patterns_of(part))
    if "string" not in names.types:
        kind = next((kind for kind in ("number", "integer") if kind in names.types), None)
        if not kind:
            return None
        patterns.add(_KEY_TYPES[kind])
    if len(patterns) > 1:
        return None
    least, most = _lengths(names)
    if not least and most is None:
        return next(iter(patterns), "")
    return within_lengths(next(iter(patterns), r"^[\s\S]*$"), least, most)
