"""Turns a call's arguments into JSON text as they arrive, whatever syntax the model writes.

The reply's grammar keeps that syntax valid, so a reader does not check it.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

from headway.engine.overlap import start_of_overlap
from headway.engine.schemas.references import follow_pointer
from headway.models.reply_formats import LiteralArguments, TaggedArguments, ToolFormat, pattern
from headway.validation.values import Json

TAGGED_KEY = r"[^<>\n]+"
BARE_WORD = r"""[^\s\x00-\x1f"'<=:,()\[\]{}][^\n"'<=:,()\[\]{}]*"""
PYTHON_QUOTES = ('"""', "'''", '"', "'")
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
"""Templates write these even where the format is otherwise JSON's, so models do too."""

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_FIRST_CHARACTERS = {
    "null": "nN",
    "boolean": "tTfF",
    "number": "-0123456789",
    "array": "[",
    "object": "{",
}


class ArgumentReader(Protocol):
    def read(self, text: str) -> tuple[str, str | None]:
        """Returns more JSON text and, once the arguments have ended, the text after them."""


def argument_reader(format: ToolFormat, schema: Mapping[str, Any] | None) -> ArgumentReader:
    match format.arguments:
        case TaggedArguments() as syntax:
            return _TaggedReader(syntax, dict(schema or {}))
        case LiteralArguments() as syntax:
            return _LiteralReader(syntax)
    return _JsonReader()


class _JsonReader:
    _SIGNIFICANT = re.compile(r'["\\{}]')

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._skip = 0  # characters of the next text that are escaped

    def read(self, text: str) -> tuple[str, str | None]:
        at = self._skip
        while found := self._SIGNIFICANT.search(text, at):
            at = found.end()
            if found[0] == "\\":
                at += 1
            elif found[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if found[0] == "{" else -1
                if not self._depth:
                    return text[:at], text[at:]
        self._skip = max(0, at - len(text))
        return text, None


class _TaggedReader:
    """A value that can only be a string is passed on as it arrives. Others wait for their end."""

    def __init__(self, syntax: TaggedArguments, schema: Json) -> None:
        self._syntax = syntax
        self._schema = schema
        line_break = r"(?:\n|(?=[^\n]))" if syntax.after_key.endswith("\n") else ""
        key = f"{pattern(syntax.before_key)}({TAGGED_KEY}){pattern(syntax.after_key)}{line_break}"
        self._key, self._closer = re.compile(key), re.compile(pattern(syntax.closer))
        self._unread = ""
        self._before_key = "{"
        self._types: set[str] | None = None  # that the schema allows the open value, if one is open
        self._value = ""  # as much of it as has not been passed on
        self._is_string = False

    def read(self, text: str) -> tuple[str, str | None]:
        self._unread += text
        output = ""
        while True:
            if self._types is not None:
                output += self._read_value(self._types)
            if self._types is not None:
                return output, None
            if found := self._closer.match(self._unread):
                return output + ("{}" if self._before_key == "{" else "}"), self._after(found)
            if not (found := self._key.match(self._unread)):
                return output, None
            key, self._unread = found[1].strip(), self._after(found)
            output += f'{self._before_key}"{_escaped(key)}": '
            self._before_key, self._types = ", ", _parameter_types(self._schema, key)

    def _after(self, found: re.Match[str]) -> str:
        return self._unread[found.end() :]

    def _read_value(self, types: set[str]) -> str:
        end, rest = self._find_end()
        self._value += self._unread[:end]
        self._unread = self._unread[end:] if rest is None else rest
        output = ""
        if not self._is_string and _must_be_string(self._value, types):
            output, self._is_string = '"', True
        if self._is_string:
            output, self._value = output + _escaped(self._value), ""
        if rest is not None:
            output += '"' if self._is_string else _typed(self._value, types)
            self._types, self._value, self._is_string = None, "", False
        return output

    def _find_end(self) -> tuple[int, str | None]:
        """Where the value ends or may end and, if it does, the text after its tag.

        The tag counts only before a key or the closer, since a value may be an XML file.
        """
        text, syntax = self._unread, self._syntax
        tag, successors = syntax.after_value.strip(), (syntax.before_key, syntax.closer)
        end, rest = start_of_overlap(text, tag), None
        for found in re.finditer(re.escape(tag), text):
            following = text[found.end() :].lstrip(" \n")
            is_end = following.startswith(successors)
            if is_end or any(each.startswith(following) for each in successors):
                end, rest = found.start(), following if is_end else None
                break
        return end - (syntax.after_value.startswith("\n") and text[:end].endswith("\n")), rest


def _parameter_types(root: Json, key: str) -> set[str]:
    """The JSON types that a parameter may have. Empty if the schema does not say."""
    objects = list(_branches([root], root))
    listed = [x[key] for each in objects if key in (x := _object_at(each, "properties"))]
    types: set[object] = set()
    for each in _branches(listed or [each.get("additionalProperties") for each in objects], root):
        values = [each["const"]] if "const" in each else _list_at(each, "enum")
        named = _list_at(each, "type") or [each.get("type")]
        types.update(_TYPE_NAMES.get(type(value)) for value in values)
        types.update("number" if name == "integer" else str(name) for name in named)
    return {name for name in _TYPE_NAMES.values() if name in types}


def _branches(schemas: Iterable[object], root: Json) -> Iterator[Json]:
    """These schemas, and all that they refer to or combine."""
    waiting, seen = list(schemas), set()
    while waiting:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            waiting += [x for key in ("anyOf", "oneOf", "allOf") for x in _list_at(schema, key)]
            if str(schema.get("$ref")).startswith("#"):
                waiting.append(follow_pointer(root, schema["$ref"]))


def _list_at(schema: Json, key: str) -> list[Any]:
    return value if isinstance(value := schema.get(key), list) else []


def _object_at(schema: Json, key: str) -> Json:
    return value if isinstance(value := schema.get(key), dict) else {}


def _must_be_string(start: str, types: set[str]) -> bool:
    first = start.lstrip()[:1]
    others = types - {"string"}
    return "string" in types and not any(first in _FIRST_CHARACTERS[name] for name in others)


def _typed(text: str, types: set[str]) -> str:
    """A whole value in JSON. Text of no other type is a string, for the tool to judge."""
    try:
        value = json.loads(PYTHON_CONSTANTS.get(text.strip(), text))
        name = _TYPE_NAMES[type(value)]
        if name != "string" and ("string" not in types or name in types):
            return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        pass
    return f'"{_escaped(text)}"'


class _LiteralReader:
    _TOKEN = re.compile(rf"\s*(?:([=:,()\[\]{{}}])|({BARE_WORD})\s*(?=([=:,)\]}}])))")
    _PUNCTUATION = str.maketrans({"(": "{", ")": "}", "=": ": ", ":": ": ", ",": ", "})
    _ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", re.DOTALL)
    _UNFINISHED_ESCAPE = re.compile(r"\\([xuU][0-9a-fA-F]{0,7})?")

    def __init__(self, syntax: LiteralArguments) -> None:
        self._raw_quote = syntax.raw_quote
        self._quotes = tuple(filter(None, (syntax.raw_quote, *PYTHON_QUOTES)))
        self._unread = ""
        self._depth = 0
        self._quote = ""  # that opened the string being read

    def read(self, text: str) -> tuple[str, str | None]:
        self._unread += text
        output, length = "", None
        while length != len(self._unread):
            length = len(self._unread)
            output += self._read_string() if self._quote else self._read_token()
            if output and not self._depth:
                return output, self._unread
        return output, None

    def _read_token(self) -> str:
        text = self._unread.lstrip()
        for quote in self._quotes:
            if text.startswith(quote):
                self._quote, self._unread = quote, text[len(quote) :]
                return '"'
            if quote.startswith(text):
                return ""
        if not (found := self._TOKEN.match(text)):
            return ""
        self._unread = text[found.end() :]
        if mark := found[1]:
            self._depth += (mark in "([{") - (mark in ")]}")
            return mark.translate(self._PUNCTUATION)
        word = found[2].strip()
        return f'"{_escaped(word)}"' if found[3] in "=:" else PYTHON_CONSTANTS.get(word, word)

    def _read_string(self) -> str:
        """Reads up to the closing quote or the next escape, or else that escape."""
        text, quote = self._unread, self._quote
        has_escapes = quote != self._raw_quote
        if text.startswith(quote):
            self._quote, self._unread = "", text[len(quote) :]
            return '"'
        if has_escapes and text.startswith("\\"):
            found = self._ESCAPE.match(text)
            if not found or self._UNFINISHED_ESCAPE.fullmatch(text):
                return ""
            self._unread = text[found.end() :]
            return _json_escape(found[1])
        stops = [text.find(quote), text.find("\\") if has_escapes else -1]
        end = min((at for at in stops if at >= 0), default=start_of_overlap(text, quote))
        self._unread = text[end:]
        return _escaped(text[:end])


def _json_escape(escape: str) -> str:
    """Takes what follows a backslash in Python, which keeps the backslash of an unknown escape."""
    if len(escape) > 1 and (code := int(escape[1:], 16)) <= 0x10FFFF:
        return json.dumps(chr(code))[1:-1]
    if escape in '"\\bfnrt':
        return f"\\{escape}"
    return {"'": "'", "\n": ""}.get(escape, _escaped(f"\\{escape}"))


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
