"""Finds what each `$ref` of a schema refers to."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote, urljoin

from headway.validation.values import Json

MAX_DEPTH = 64
"""The deepest nesting of lists and objects, so about half as many levels of properties."""
MAX_REFERENCES = 500


class SchemaRefused(Exception):
    """Its message goes after the name of the field that holds the schema."""


class References:
    """Resolves pointers, anchors and `$id`s within one document, and checks the limits above."""

    def __init__(self, root: Json) -> None:
        self._named: dict[str, Json] = {"": root}
        self._uris: dict[int, str] = {}  # by the `id` of each object that has a `$ref`
        for schema, base in _objects(root):
            if identifier := _identifier(schema, root):
                fragment = identifier.partition("#")[2]  # an anchor, in draft 7
                self._named.setdefault(_join(base, f"#{fragment}"), schema)
            if isinstance(anchor := schema.get("$anchor"), str):
                self._named.setdefault(f"{base}#{anchor}", schema)
            if isinstance(reference := schema.get("$ref"), str):
                self._uris[id(schema)] = _join(base, reference)
        if len(set(self._uris.values())) > MAX_REFERENCES:
            raise SchemaRefused(f"must have at most {MAX_REFERENCES} different values of $ref")
        self._check_ends(root)

    def target(self, schema: Json) -> object:
        """What the schema's `$ref` refers to. None if it has none, or that is not here."""
        uri = self._uris.get(id(schema))
        return None if uri is None else self._resolve(uri)

    def _resolve(self, uri: str) -> object:
        document, _, pointer = uri.partition("#")
        if not pointer.startswith("/"):
            return self._named.get(uri)
        return follow_pointer(self._named.get(document), pointer)

    def _check_ends(self, root: Json) -> None:
        """Refuses a schema that must contain itself. It would compile, but no reply could end."""
        endless = {uri: self._resolve(uri) for uri in self._uris.values()}
        while ending := [uri for uri, target in endless.items() if self._can_end(target, endless)]:
            for uri in ending:
                del endless[uri]
        if not self._can_end(root, endless):
            raise SchemaRefused(
                f"cannot be satisfied: the $ref {min(endless) or '#':.100} has no end"
            )

    def _can_end(self, schema: object, endless: Mapping[str, object]) -> bool:
        if not isinstance(schema, dict):
            return True
        needed = list(schema["allOf"]) if isinstance(schema.get("allOf"), list) else []
        match schema:
            case {"type": "object", "properties": dict(properties), "required": list(names)}:
                needed += [properties.get(name) for name in names if isinstance(name, str)]
            case {"type": "array", "items": items, "minItems": int(least)} if least:
                needed.append(items)
        unions = [each for key in ("anyOf", "oneOf") if isinstance(each := schema.get(key), list)]
        return (
            self._uris.get(id(schema)) not in endless
            and all(self._can_end(each, endless) for each in needed)
            and all(any(self._can_end(each, endless) for each in some) for some in unions if some)
        )


def follow_pointer(found: Any, pointer: str) -> object:
    """What a JSON pointer, as a URI spells it, names in a document. None if it names nothing."""
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(found, list):
            found = {str(index): each for index, each in enumerate(found)}
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _objects(root: Json) -> Iterator[tuple[Json, str]]:
    """Every object in a schema, the outermost first, with the URI that its `$ref` is read from."""
    level: list[tuple[Any, str]] = [(root, "")]
    for _ in range(MAX_DEPTH):
        below = []
        for value, base in level:
            if isinstance(value, dict):
                if identifier := _identifier(value, root):
                    base = _join(base, identifier).partition("#")[0]
                yield value, base
            inside = value.values() if isinstance(value, dict) else value
            below += [(each, base) for each in inside if isinstance(each, dict | list)]
        level = below
    if level:
        raise SchemaRefused(f"must have a schema that nests at most {MAX_DEPTH} levels deep")


def _identifier(schema: Json, root: Json) -> str:
    """Draft 4 calls it `id`. Up to draft 7, one beside a `$ref` does not change what that means."""
    draft = uri if isinstance(uri := root.get("$schema"), str) else ""
    if "draft-0" in draft and "$ref" in schema and schema is not root:
        return ""
    identifier = schema.get("id" if "draft-04" in draft else "$id")
    return identifier if isinstance(identifier, str) else ""


def _join(base: str, reference: str) -> str:
    if reference.startswith("#"):  # `urljoin` would drop a base such as `urn:a`
        return (base + reference).removesuffix("#")
    try:
        return urljoin(base, reference).removesuffix("#")
    except ValueError:
        return reference
