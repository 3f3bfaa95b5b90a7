"""The shape that a reply must have, in vLLM's spelling and as one of llguidance's grammars."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from headway.engine.schemas import Json, check_size, invalid, reply_grammar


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
    """In Lark."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _are_choices(value: object) -> bool:
    return isinstance(value, list | tuple) and {isinstance(each, str) for each in value} == {True}
