"""Structured outputs in vLLM's spelling, checked and translated to llguidance's grammars."""

import json
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headway.engine.schemas.references import SchemaRefused
from headway.engine.schemas.rewriting import rewrite
from headway.exceptions import InvalidRequest
from headway.validation.values import Json, well_formed

GrammarDefinition = Sequence[Mapping[str, Any]]
"""llguidance's grammars. The first is the reply's, and may name the others."""
FindGrammarError = Callable[[GrammarDefinition], str | None]
"""Compiles a grammar, and returns the compiler's error or None."""

MAX_GRAMMAR_CHARACTERS = 2**18

_ONE_SPACE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""Fixed whitespace, since some models would write it until they run out of tokens."""
_ONE_INDENT = {"whitespace_pattern": r" |\n[ \t]{0,20}"}


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Give exactly one. A reply that ends by itself then has that shape."""

    json: Mapping[str, Any] | str | None = None
    """A JSON Schema."""
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In Lark's syntax, or GBNF."""

    def __post_init__(self) -> None:
        given = [name for name, value in vars(self).items() if value not in (None, False)]
        if len(given) != 1:
            kinds = ", ".join(vars(self))
            raise invalid(f"must have exactly one of {kinds}; got {' and '.join(given) or 'none'}")
        (name,), value = given, getattr(self, given[0])
        is_fit, rule = {
            "json": (isinstance(value, Mapping | str), "a JSON Schema"),
            "json_object": (value is True, "true or false"),
            "choice": (_are_choices(value), "a list of at least one string"),
        }.get(name, (isinstance(value, str), "a string"))
        if not is_fit:
            raise invalid(f"must have {rule} as its {name}; got {reprlib.repr(value)}")

    def _definition(self) -> Json:
        if self.json_object or self.json is not None:
            return reply_grammar({"type": "object"} if self.json is None else self.json)
        check_size(self.regex or self.grammar or " ".join(self.choice or ()))
        return {"lark_grammar": self._lark()}

    def _lark(self) -> str:
        from llguidance import grammar_from
        from llguidance.gbnf_to_lark import any_to_lark

        if self.choice:
            return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, self.choice))}"
        try:
            if self.grammar is not None:
                return any_to_lark(self.grammar)
            (only,) = json.loads(grammar_from("regex", self.regex or ""))["grammars"]
        except Exception as error:  # its GBNF reader raises nothing narrower
            raise invalid(f"cannot be read: {str(error).strip():.300}") from None
        return str(only["lark_grammar"])


def literal(text: str) -> str:
    """The text as a string literal of Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _are_choices(value: object) -> bool:
    return isinstance(value, list | tuple) and {isinstance(each, str) for each in value} == {True}


def reply_grammar(schema: Mapping[str, Any] | str) -> Json:
    """The grammar for a whole reply. A model that is denied a newline after `{` tends to write an
    empty key, so the reply is kept to one line only if the schema restricts its keys."""
    parsed = schema_grammar(schema)["json_schema"]
    names_keys = parsed.get("required") or parsed.get("additionalProperties") is False
    return {"json_schema": parsed if names_keys else parsed | {"x-guidance": _ONE_INDENT}}


def schema_grammar(schema: Mapping[str, Any] | str, **options: object) -> Json:
    """Checks a schema and rewrites it as a grammar, with llguidance's `options`. The schema's own
    `x-guidance` options, which could loosen it, are dropped."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema)
        check_size(text)
        parsed = json.loads(text, parse_constant=_refuse_constant)
        parsed = json.loads(well_formed(json.dumps(parsed, ensure_ascii=False)))
    except InvalidRequest:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(f"must have JSON as its schema: {error}") from None
    if not isinstance(parsed, dict):
        raise invalid(f"must have an object as its schema; got {reprlib.repr(parsed)}")
    try:
        rewritten = rewrite(parsed, is_lenient=bool(options.get("lenient")))
    except SchemaRefused as refusal:
        raise invalid(str(refusal)) from None
    return {"json_schema": rewritten | {"x-guidance": _ONE_SPACE | options}}


def without_patterns(grammar: Json) -> Json:
    """A copy without `pattern`s, since even in lenient mode the compiler refuses some."""

    def without(schema: Json) -> Json:
        return {k: v for k, v in schema.items() if k != "pattern" or not isinstance(v, str)}

    copy: Json = json.loads(json.dumps(grammar), object_hook=without)
    return copy


def check_size(text: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise invalid(f"must be at most {MAX_GRAMMAR_CHARACTERS:,} characters; got {len(text):,}")


def invalid(problem: str) -> InvalidRequest:
    return InvalidRequest(f"structured_outputs {problem}", "structured_outputs")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"it has {name}")
