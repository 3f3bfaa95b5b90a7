"""Turns the grammar of a custom tool's input into the grammar of that text as a call quotes it.

Quoting each character is not enough, since llguidance's lexer is greedy and looks one byte ahead.
Both functions raise `InvalidRequest`, and only a worker calls them, as the user sets their cost.
As in Lark itself, ignored text may follow the last lexeme.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from llguidance import LLMatcher

from headway.engine.grammars.lark_reader import Character, LarkGrammar, Node, read_lark
from headway.engine.grammars.lark_writer import BACKSLASH, Rules, Terminals, first_bytes
from headway.engine.structured_outputs import invalid, literal

_ESCAPES = {byte: json.dumps(chr(byte))[2:-1] for byte in (*range(0x20), *b'"\\')}
"""What follows the backslash, for each character that JSON escapes."""
_ESCAPED = r'"\\\x00-\x1f'
_ANY = "/(?s:.*)/"


def json_escaped(lark: str) -> str:
    r"""The grammar of what stands between a JSON string's quotes, if its value must match `lark`.
    A value has one spelling, that of `json.dumps` with `ensure_ascii=False`.

    In `/.*/ "\n"`, the first lexeme would take the backslash of `\n` for the start of `\"`, and a
    line could never end. So the backslash that begins a lexeme is written as the last byte of the
    lexeme before it, and the lexer decides at the letter, as it does in the plain text. The state
    between lexemes is whether such a backslash has been written.
    """
    with _reading(lark) as grammar:
        terminals = Terminals(grammar, lambda each: _json_spellings(each.flags, each.pattern))

        def lexeme(node: Node, before: bool, after: bool) -> str | None:
            text = terminals.nonempty(node, before)
            return terminals.define(f"{text} {BACKSLASH}") if text and after else text

        rules, start = Rules(grammar, terminals, lexeme), grammar.definitions["start"]
        return rules.write([[(start, False, False)], [BACKSLASH, (start, True, False)]])


def followed_by(lark: str, closer: str) -> str:
    """The grammar of a text that matches `lark`, and then `closer`, which no lexeme may hold.

    A lexeme such as `/.*/` would take the closer's first bytes for its own, so it is joined to the
    closer where it comes last. The state between lexemes is whether the closer has been written.
    """
    with _reading(lark) as grammar:
        terminals, end = Terminals(grammar, _raw_spellings), literal(closer)
        grammar.join_lexemes()  # within one lexeme, the closer cannot be mistaken at all

        def lexeme(node: Node, before: bool, after: bool) -> str | None:
            if before or not (text := terminals.nonempty(node, False)):
                return None
            text = terminals.define(f"{text} & ~({_ANY} {end} {_ANY})")
            if not after:
                return text
            can_run_on = terminals.is_satisfiable(f"{text} & {text} {literal(closer[0])} {_ANY}")
            return terminals.define(f"{text} {end}") if can_run_on else None

        rules, start = Rules(grammar, terminals, lexeme), grammar.definitions["start"]
        return rules.write([[(start, False, True)], [(start, False, False), end]])


@contextmanager
def _reading(lark: str) -> Iterator[LarkGrammar]:
    is_error, problems = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(lark))
    if is_error:
        raise invalid(f"cannot be followed: {problems[0].strip():.300}")
    try:
        yield read_lark(lark)
    except RecursionError:
        raise invalid("nests too deeply") from None


def _raw_spellings(character: Character) -> tuple[str, None]:
    return f"/{character.flags}{character.pattern}/", None


@cache
def _json_spellings(flags: str, pattern: str) -> tuple[str | None, str | None]:
    """llguidance says which characters match, so that every class keeps its exact meaning."""
    regex = f"/{flags}{pattern}/"
    matching = first_bytes(f"start: {regex}")
    if not (escapes := [text for byte, text in _ESCAPES.items() if byte in matching]):
        return regex if matching else None, None
    plain = f"/[^{_ESCAPED}]/" if pattern == "." else f"/{flags}[{pattern}--[{_ESCAPED}]]/"
    after_backslash = "|".join(escapes).replace("\\", r"\\")
    return plain if matching - _ESCAPES.keys() else None, f"/{after_backslash}/"
