"""Grammars for a call's arguments, in the syntax of the model's format.

Each function returns a list of llguidance's grammars. The first has the name that was given, and
may refer to the others.
"""

import json
import re
from contextlib import suppress
from itertools import count
from typing import Any

from headway.engine.chat.argument_readers import (
    BARE_WORD,
    PYTHON_CONSTANTS,
    PYTHON_QUOTES,
    TAGGED_KEY,
)
from headway.engine.chat.tools import Tool
from headway.engine.grammars.quoting import followed_by, json_escaped
from headway.engine.schemas.references import follow_pointer
from headway.engine.schemas.rewriting import SET_MARK
from headway.engine.schemas.strings import string_terminal
from headway.engine.structured_outputs import (
    FindGrammarError,
    invalid,
    literal,
    schema_grammar,
    without_patterns,
)
from headway.exceptions import InvalidRequest
from headway.models.reply_formats import (
    MARKER,
    SPACE,
    LiteralArguments,
    TaggedArguments,
    ToolFormat,
    pattern,
)
from headway.validation.values import Json

ANY = "/(?s:.*)/"
MAX_KEYS = 64
"""The most keys of an object that is not written in JSON. A rule has a bit for each."""

_KEYWORDS = {
    "any": {"$ref", "anyOf", "oneOf", "allOf", "not", "if", "enum", "const"},
    "object": {
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
    },
    "array": {"items", "minItems", "maxItems", "prefixItems", SET_MARK, "contains"},
}
"""What constrains a value of each type. Other keywords are annotations, or stay with llguidance."""


def any_arguments(format: ToolFormat, name: str) -> list[Json]:
    """Any keys and values, with any spacing."""
    match format.arguments:
        case TaggedArguments() as syntax:
            return [{"name": name, "lark_grammar": _any_tagged(syntax)}]
        case LiteralArguments() as syntax:
            members = _members("KEY", syntax.opener, syntax.closer)
            return [{"name": name, "lark_grammar": f"start: {members}{_any_literal(syntax)}"}]
    loose = schema_grammar({"type": "object"}, item_separator=f",{SPACE}", key_separator=": ?")
    start = {"name": name, "lark_grammar": f'start: " "? @{name}_object'}
    return [start, {"name": f"{name}_object", **loose}]


def tool_arguments(
    tool: Tool, format: ToolFormat, name: str, find_error: FindGrammarError
) -> list[Json]:
    """As much of the tool's schema as can be enforced. A strict or custom tool needs it all."""
    try:
        if tool.grammar is not None:
            return _checked(_custom_input(tool.grammar, format, name), find_error)
        exact = schema_grammar(_parameters(tool), lenient=not tool.strict)
        if tool.strict:
            return _schema_arguments(exact, format, name, find_error)
    except InvalidRequest as error:
        problem = str(error).removeprefix("structured_outputs")
        what = "parameters" if tool.grammar is None else "grammar"
        raise InvalidRequest(f"tools: the {what} of {tool.name}{problem}", "tools") from None
    with suppress(InvalidRequest):
        return _schema_arguments(exact, format, name, find_error)
    with suppress(InvalidRequest):
        return _schema_arguments(without_patterns(exact), format, name, find_error)
    return any_arguments(format, name)


def _parameters(tool: Tool) -> Json:
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise invalid('must have the type "object"')
    takes_none = schema.get("properties") == {} and not schema.get("required")
    return {"additionalProperties": False, **schema} if takes_none else schema


def _schema_arguments(
    grammar: Json, format: ToolFormat, name: str, find_error: FindGrammarError
) -> list[Json]:
    """llguidance sees the schema first in any case, since it refuses a malformed one."""
    as_json = _checked([{"name": name, **grammar}], find_error)
    if not format.arguments:
        return as_json
    compiler = _SchemaCompiler(format.arguments, grammar["json_schema"], name)
    return _checked(compiler.compile(), find_error)


def _checked(grammars: list[Json], find_error: FindGrammarError) -> list[Json]:
    if problem := find_error(grammars):
        raise invalid(f"cannot be followed: {problem}")
    return grammars


def _inexpressible(what: str) -> InvalidRequest:
    return invalid(f"cannot be followed: the format of this model's calls cannot express {what}")


def _custom_input(grammar: str, format: ToolFormat, name: str) -> list[Json]:
    arguments = {"input": "$value"}
    written = format.arguments.write(arguments) if format.arguments else json.dumps(arguments)
    before, _, after = written.partition("$value")
    if closing := MARKER.search(after):  # the string is written raw
        grammar, after = followed_by(grammar, after[: closing.end()]), after[closing.end() :]
    else:
        grammar = json_escaped(grammar)
    start = f"start: {literal(before)} @{name}_input {literal(after)}"
    return [
        {"name": name, "lark_grammar": start},
        {"name": f"{name}_input", "lark_grammar": grammar},
    ]


def _any_tagged(syntax: TaggedArguments) -> str:
    """A value's tag ends it only before a key or the closer, which is how it is read."""
    tag = pattern(syntax.after_value.strip(), any_spacing=False)
    return f"""start: CLOSE | OPEN (KEY VALUE_TO_OPEN)* KEY VALUE_TO_CLOSE
OPEN: /{pattern(syntax.before_key)}/
CLOSE: /{pattern(syntax.closer)}/
KEY: /{TAGGED_KEY}{pattern(syntax.after_key)}/
VALUE: {_text_without(f"/{tag}/ (OPEN | CLOSE)")} /{tag}/
VALUE_TO_OPEN: VALUE OPEN
VALUE_TO_CLOSE: VALUE CLOSE
"""


def _any_literal(syntax: LiteralArguments) -> str:
    """The rule `value`, and the terminals `STRING` and `KEY`."""
    strings = [
        rf"/{quote}({quote[0]}{{0,{len(quote) - 1}}}([^{quote[0]}\\]|\\(?s:.)))*{quote}/"
        for quote in PYTHON_QUOTES
    ]
    if quote := syntax.raw_quote and literal(syntax.raw_quote):
        strings.append(f"{quote} {_text_without(quote)} {quote}")
    constants = "|".join([*PYTHON_CONSTANTS, *PYTHON_CONSTANTS.values()])
    items = f"/{pattern('[')}/ (value (COMMA value)*)? /{pattern(']')}/"
    return rf"""
value: SCALAR | {items} | {_members("NESTED_KEY", "{", "}")}
STRING: {" | ".join(strings)}
SCALAR: /{SPACE}/ (STRING | /{constants}|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/)
COMMA: /{pattern(",")}/
NAME: /{SPACE}/ (STRING | /{BARE_WORD}/)
KEY: NAME {literal(syntax.assign)}
NESTED_KEY: NAME ":"
"""


def _text_without(terminal: str) -> str:
    return f"({ANY} & ~({ANY} {terminal} {ANY}))"


def _members(key: str, opener: str, closer: str) -> str:
    return f"{literal(opener)} ({key} value (COMMA {key} value)*)? /{pattern(closer)}/"


class _SchemaCompiler:
    """Compiles a schema for a syntax other than JSON.

    It makes rules for what that syntax spells in its own way: keys, strings, constants and, where
    they are not written in JSON, lists and objects. Any other part of the schema is left to
    llguidance, and must then be written in JSON, which every reader takes.
    """

    def __init__(self, syntax: TaggedArguments | LiteralArguments, root: Json, name: str) -> None:
        self._syntax = syntax
        self._root = root
        self._name = name
        self._rules: list[str] = []
        self._grammars: list[Json] = []
        self._references: dict[str, str] = {}
        self._numbers = count()
        self._after_value = syntax.after_value if isinstance(syntax, TaggedArguments) else ""
        self._raw_quote = syntax.raw_quote if isinstance(syntax, LiteralArguments) else ""

    def compile(self) -> list[Json]:
        objects = [self._arguments(each) for each in self._root.get("anyOf", [self._root])]
        start = f"start: {_either(objects)}\n" + "\n".join(self._rules)
        if isinstance(self._syntax, LiteralArguments):
            start += _any_literal(self._syntax)
        return [{"name": self._name, "lark_grammar": start}, *self._grammars]

    def _arguments(self, schema: Json) -> str:
        if rule := self._object(schema):
            return rule
        raise _inexpressible(f"arguments other than up to {MAX_KEYS} listed keys")

    def _object(self, schema: Json) -> str | None:
        """Each listed key at most once, in any order, since some templates sort them."""
        properties, required = schema.get("properties", {}), schema.get("required", [])
        keys = [
            key for key in {**dict.fromkeys(required), **properties} if properties[key] is not False
        ]
        is_plain = _constraints(schema, "object") <= {
            "properties",
            "required",
            "additionalProperties",
        }
        is_closed = schema.get("additionalProperties") is False
        if not (is_plain and (keys or is_closed) and len(keys) <= MAX_KEYS):
            return None

        syntax, opener, separator = self._syntax, "", ""
        if isinstance(syntax, LiteralArguments):
            opener, separator = syntax.opener, syntax.separator
        pairs = [
            self._rule(f"{literal(self._key(key))} {self._value(properties[key])}") for key in keys
        ]
        # `rest` is a parametric rule. Its bits are the keys written so far, required ones lowest.
        rest, closer, num_required = self._new_name(), literal(syntax.closer), len({*required})
        options = [f"{closer} %if is_ones([0:{num_required}])" if required else closer]
        options += [
            f"{separator and literal(separator)} {pair} {rest}::set_bit({n}) %if bit_clear({n})"
            for n, pair in enumerate(pairs)
        ]
        if pairs:
            self._rules.append(f"{rest}::_: {' | '.join(options)}")
        firsts = [f"{pair} {rest}::{1 << n:#x}" for n, pair in enumerate(pairs)]
        first = self._rule(" | ".join(firsts if required else [*firsts, closer]))
        return f"{opener and literal(opener)} {first}"

    def _key(self, key: str) -> str:
        if isinstance(syntax := self._syntax, LiteralArguments):
            is_bare = re.fullmatch(BARE_WORD, key) and key == key.strip()
            return (key if is_bare else json.dumps(key)) + syntax.assign
        if not re.fullmatch(TAGGED_KEY, key) or key != key.strip():
            raise _inexpressible(f"the key {key!r:.60}")
        return syntax.before_key + key + syntax.after_key

    def _value(self, schema: Any) -> str:
        """A value, and the tag that ends it."""
        if not isinstance(schema, dict):
            return self._value({}) if schema else self._json({"not": {}})
        kind = schema.get("type")
        if isinstance(kind, list):
            return _either([self._value(schema | {"type": each}) for each in kind])
        constraints = _constraints(schema, kind)
        if constraints == {"$ref"}:
            return self._reference(schema["$ref"])
        if constraints == {"anyOf"}:
            return _either([self._value(each) for each in schema["anyOf"]])
        if constraints in ({"enum"}, {"const"}, {"enum", "const"}):
            return self._constants([schema["const"]] if "const" in schema else schema["enum"])
        if constraints & _KEYWORDS["any"] and (kind, constraints) != ("string", {"allOf"}):
            if self._after_value and kind in ("string", None):
                raise _inexpressible(f"{min(constraints)} where a value may be a string")
            return self._json(schema)
        return self._typed_value(schema, kind, constraints) or self._json(schema)

    def _typed_value(self, schema: Json, kind: object, constraints: set[str]) -> str | None:
        match kind:
            case None if not self._after_value:
                return "value"
            case None | "string":
                return self._string(string_terminal(schema))
            case "boolean":
                return self._constants([True, False])
            case "null":
                return self._constants([None])
            case "object" if self._raw_quote:
                is_free = not constraints or schema.get("additionalProperties") in (True, {})
                if is_free and constraints <= {"additionalProperties"}:
                    return self._rule(_members("KEY", "{", "}"))
                return self._object(schema)
            case "array" if constraints <= {"items", "minItems", "maxItems"}:
                return self._array(schema)
        return None

    def _array(self, schema: Json) -> str | None:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if isinstance(self._syntax, TaggedArguments) or most == 0 or schema.get("items") is False:
            return None
        item = self._rule(self._value(schema.get("items", True)))
        repeats = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f"({literal(self._syntax.separator)} {item}){repeats}"
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _string(self, terminal: str) -> str | None:
        if not (end := self._after_value or self._raw_quote):
            return "STRING" if terminal == ANY else None
        name, start = self._new_name().upper(), self._raw_quote and literal(self._raw_quote)
        text = f"({terminal}) & {_text_without(literal(end.strip()))}"
        self._rules.append(f"{name}: {start} ({text}) {literal(end)}")
        return name

    def _constants(self, values: list[Any]) -> str:
        written = []
        for value in values:
            written.append(self._syntax.value(value))
            if isinstance(value, bool | None):
                written += [repr(value), json.dumps(value)]
            elif isinstance(value, str) and not (self._after_value or self._raw_quote):
                written.append(repr(value))
        return _either([literal(each + self._after_value) for each in dict.fromkeys(written)])

    def _reference(self, reference: str) -> str:
        if reference not in self._references:
            name = self._references[reference] = self._new_name()
            self._rules.append(f"{name}: {self._value(follow_pointer(self._root, reference))}")
        return self._references[reference]

    def _json(self, schema: Json) -> str:
        name = f"{self._name}_{self._new_name()}"
        options = {key: self._root[key] for key in ("$defs", "x-guidance") if key in self._root}
        self._grammars.append({"name": name, "json_schema": schema | options})
        return f"@{name} {self._after_value and literal(self._after_value)}"

    def _rule(self, body: str) -> str:
        self._rules.append(f"{(name := self._new_name())}: {body}")
        return name

    def _new_name(self) -> str:
        return f"part{next(self._numbers)}"


def _constraints(schema: Json, kind: object) -> set[str]:
    return schema.keys() & (_KEYWORDS["any"] | _KEYWORDS.get(str(kind), set()))


def _either(options: list[str]) -> str:
    return f"({' | '.join(options)})"
