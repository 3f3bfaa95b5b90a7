"""Custom tools, whose input is text. A model calls one as a function with one string parameter."""

import json
import re
from typing import Annotated, Literal

from pydantic import Field
from pydantic_core import from_json

from headway.engine.structured_outputs import MAX_GRAMMAR_CHARACTERS
from headway.protocols.body import Fields
from headway.validation.values import Json

_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}
_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_STRING_PIECE = re.compile(
    r"""
    [^"\\]+
    | (?P<escape>
        \\["\\/bfnrt] | \\u(?i: (?!d[89a-f])[0-9a-f]{4} )
        | \\u(?i: d[89ab][0-9a-f]{2} ) \\u(?i: d[c-f][0-9a-f]{2} ) )
    | (?P<half_a_pair>
        \\u(?i: d[c-f][0-9a-f]{2} | d[89ab][0-9a-f]{2} (?=[^\\] | \\[^u] | \\u....) ))
    | \\(?=[^u] | u[0-9a-fA-F]{0,3}[^0-9a-fA-F])  # an upstream's invalid escape stays as it is
    """,
    re.VERBOSE | re.DOTALL,
)


class InputGrammar(Fields):
    syntax: Literal["lark", "regex"]
    definition: Annotated[str, Field(min_length=1, max_length=MAX_GRAMMAR_CHARACTERS)]

    def lark(self) -> str:
        from llguidance import regex_to_lark

        if self.syntax == "lark":
            return self.definition
        return f"start: /{regex_to_lark(self.definition, '')}/"


def custom_function(name: str, description: str | None, grammar: InputGrammar | None) -> Json:
    """The function that stands for a custom tool."""
    usage = "Call it with the whole text as the string `input`."
    if grammar:
        kind = "Lark grammar" if grammar.syntax == "lark" else "regular expression"
        usage += f" The text must match this {kind}:\n{grammar.definition}"
    description = f"{description}\n\n{usage}" if description else usage
    return {"name": name, "description": description, "parameters": _PARAMETERS}


def custom_arguments(text: str) -> str:
    """That function's arguments, for a call with this input."""
    return json.dumps({"input": text}, ensure_ascii=False)


class InputDecoder:
    """Finds a call's input in that function's arguments, as they arrive."""

    def __init__(self) -> None:
        self._unread = ""
        self._is_in_string = False

    def read(self, arguments: str, *, is_last: bool = False) -> str:
        """The input's next text. An escape that is not yet whole is held back."""
        self._unread += arguments
        position, texts = 0, []
        if not self._is_in_string:
            if not (opening := _OPENING.match(self._unread)):
                return _unexpected_input(self._unread) if is_last else ""
            position, self._is_in_string = opening.end(), True
        while piece := _STRING_PIECE.match(self._unread, position):
            text = json.loads(f'"{piece[0]}"') if piece["escape"] else piece[0]
            texts.append("\ufffd" if piece["half_a_pair"] else text)
            position = piece.end()
        self._unread = self._unread[position:]
        return "".join(texts)


def _unexpected_input(arguments: str) -> str:
    """Where nothing enforces the parameters, a model may put other keys first, or misname the one.
    Failing that, the tool gets all that the model wrote, and can tell it what is wrong."""
    try:
        parsed = from_json(arguments)
    except ValueError:
        return "" if '{"input":'.startswith("".join(arguments.split())) else arguments
    if isinstance(parsed, dict):
        parsed = next(iter(parsed.values())) if len(parsed) == 1 else parsed.get("input")
    return parsed if isinstance(parsed, str) else arguments
