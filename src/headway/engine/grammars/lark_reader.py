"""Reads a grammar in llguidance's dialect of Lark as a tree, down to single characters.

llguidance does not expose its own tree, and the `lark` package and `re` read other dialects. Only
the structure is parsed here: a character class stays text, for llguidance to interpret.
"""

import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from headway.engine.structured_outputs import invalid
from headway.exceptions import InvalidRequest


class Node:
    """An expression. Nodes are compared by identity, so that a lookup never walks a tree."""


@dataclass(eq=False)
class Character(Node):
    pattern: str
    """A regex for one character: a literal, an escape, a class or a dot."""
    flags: str = ""
    """What applies to the pattern, such as `(?i)`."""


@dataclass(eq=False)
class Name(Node):
    name: str
    """Of a rule or a terminal, or `common.X` for an import."""


@dataclass(eq=False)
class Lexeme(Node):
    """A string, a regex or a terminal. In a rule, the lexer reads it as one piece."""

    item: Node


@dataclass(eq=False)
class Concatenation(Node):
    items: list[Node]


@dataclass(eq=False)
class Alternation(Node):
    items: list[Node]


@dataclass(eq=False)
class Repetition(Node):
    item: Node
    least: int
    most: int | None


@dataclass
class LarkGrammar:
    definitions: dict[str, Node] = field(default_factory=dict)
    ignored: list[Node] = field(default_factory=list)

    def join_lexemes(self) -> None:
        """Makes the whole grammar one lexeme, unless it is recursive or ignores some text."""
        uses = {name: set(_names(node)) for name, node in self.definitions.items()}
        with suppress(CycleError):
            TopologicalSorter(uses).prepare()
            if not self.ignored:
                self.definitions["start"] = Lexeme(self.definitions["start"])


def _names(node: Node) -> Iterator[str]:
    match node:
        case Name(name):
            yield name
        case Lexeme(item) | Repetition(item):
            yield from _names(item)
        case Concatenation(items) | Alternation(items):
            for each in items:
                yield from _names(each)


class _Quantifier(NamedTuple):
    least: int
    most: int | None


_Token = str | Node | _Quantifier

_COMMON = {
    "common.CR": r"\r",
    "common.LF": r"\n",
    "common.NEWLINE": r"(\r?\n)+",
    "common.WS": r"[ \t\f\r\n]+",
    "common.WS_INLINE": r"[ \t]+",
    "common.ESCAPED_STRING": r'"([^"\\]|\\.)*"',
    "common.SH_COMMENT": r"#.*",
    "common.SQL_COMMENT": r"--.*",
    "common.CPP_COMMENT": r"\/\/.*",
    "common.C_COMMENT": r"\/\*([^*]|\*+[^*\/])*\*+\/",
}
"""The imports that can hold a character which JSON escapes. The others stay names."""

_STRING = r'"(?:\\.|[^"\\])*"'
_QUANTIFIER = r"[*+?]|\{[\d\s,]+\}"
_LARK_TOKEN = re.compile(
    rf"""
    (?P<skipped> ^[ \t]*[!?]+ | [ \t\r]+ | (?:\#|//).* | ->\s*[\w-]+ | %llguidance\s*\{{\s*\}} )
    | (?P<imports> %import\s*common\s*\.?
        (?P<names> \s*\([^)]*\) | \w+ ) (?:[ \t]*->\s*(?P<alias>[\w-]+))? )
    | (?P<range> (?P<low>{_STRING}) \s*\.\.\s* (?P<high>{_STRING}) )
    | (?P<string> {_STRING}i? )
    | (?P<regex> /(?:\\.|[^/\\])+/[imsux]* )
    | (?P<quantifier> {_QUANTIFIER} | ~\s*\d+(?:\s*\.\.\s*\d+)? )
    | (?P<name> _?[a-z][_a-z0-9-]* )
    | (?P<terminal> _?[A-Z][_A-Z0-9-]* )
    | (?P<symbol> %ignore | [\n|()\[\]] | :(?!:) )
    | (?P<other> \S+ )
    """,
    re.VERBOSE | re.MULTILINE,
)
_REGEX_TOKEN = re.compile(
    rf"""
    (?P<skipped> [$^] | \\[Az] )
    | (?P<flags> \(\?[a-zA-Z-]+\) )
    | (?P<group> \( (?:\?P?<[^>]*> | \?(?P<own>[a-zA-Z-]*):)? )
    | (?P<symbol> [|)] )
    | (?P<quantifier> {_QUANTIFIER} ) \??
    | (?P<character> \\(?:[pPxuU]\{{[^}}]*\}} | [pP]. | x.{{2}} | u.{{4}} | U.{{8}} | .) | . )
    """,
    re.VERBOSE | re.DOTALL,
)
_REGEX_COMMENTS = re.compile(r"(?:\s|#.*)*")
_CLASS_TOKEN = re.compile(r"\\.|(?P<opener>\[\^?\]?)|(?P<closer>\])", re.DOTALL)


def read_lark(lark: str) -> LarkGrammar:
    """`lark` must compile. Raises `InvalidRequest` for llguidance's extensions, such as `%json`."""
    grammar, tokens = LarkGrammar(), deque[_Token]()
    for token in _lark_tokens(lark):
        while token == "|" and tokens[-1] == "\n":  # a line that starts so continues the last
            tokens.pop()
        tokens.append(token)
    parser = _Parser(tokens)
    while tokens:
        match tokens.popleft():
            case "%ignore":
                grammar.ignored.append(parser.alternation())
            case Name(name) | Lexeme(Name(name)):
                if not parser.take(":"):
                    raise _unsupported(f"the options of {name}")
                grammar.definitions[name] = parser.alternation()
    return grammar


def _read_regex(regex: str, flags: str = "") -> Node:
    """`regex` must compile, in the syntax of Rust's `regex` crate."""
    return _Parser(deque(_regex_tokens(regex, flags))).alternation()


def _lark_tokens(lark: str) -> Iterator[_Token]:
    for found in _LARK_TOKEN.finditer(lark):
        text = found[0]
        match found.lastgroup:
            case "imports":
                for name in re.findall(r"\w+", found["names"]):
                    path = f"common.{name}"
                    node = _read_regex(_COMMON[path]) if path in _COMMON else Name(path)
                    yield from (Name(found["alias"] or name), ":", node, "\n")
            case "range":
                low, high = (_patterns(found[end])[0] for end in ("low", "high"))
                yield Lexeme(Character(f"[{low}-{high}]"))
            case "string":
                flags = "(?i)" if text.endswith("i") else ""
                patterns = _patterns(text.removesuffix("i"))
                yield Lexeme(Concatenation([Character(each, flags) for each in patterns]))
            case "regex":
                regex, _, flags = text[1:].rpartition("/")
                yield Lexeme(_read_regex(regex, flags))
            case "quantifier":
                yield _quantifier(text)
            case "name":
                yield Name(text)
            case "terminal":
                yield Lexeme(Name(text))
            case "symbol":
                yield text
            case "other":
                raise _unsupported(f"{text:.40}")


def _patterns(string: str) -> list[str]:
    """A regex for each character of a string literal, which is JSON's with `\\xNN` added."""
    text = json.loads(re.sub(r"\\.", lambda m: r"\u00" if m[0] == r"\x" else m[0], string))
    return [each if each.isalnum() else rf"\x{{{ord(each):x}}}" for each in text]


def _regex_tokens(regex: str, flags: str) -> Iterator[_Token]:
    scopes = [set(flags) | {"u"}]  # the flags of each open group
    position = 0
    while True:
        if "x" in scopes[-1] and (comments := _REGEX_COMMENTS.match(regex, position)):
            position = comments.end()
        if not (found := _REGEX_TOKEN.match(regex, position)):
            return
        position = _class_end(regex, position) if found[0] == "[" else found.end()
        match found.lastgroup:
            case "flags":
                scopes[-1] = _changed_flags(scopes[-1], found[0][2:-1])
            case "group":
                scopes.append(_changed_flags(scopes[-1], found["own"] or ""))
                yield "("
            case "symbol":
                if found[0] == ")":
                    scopes.pop()
                yield found[0]
            case "quantifier":
                yield _quantifier(found["quantifier"])
            case "character":
                letters = "".join(sorted(scopes[-1])) + ("" if "u" in scopes[-1] else "-u")
                yield Character(regex[found.start() : position], f"(?{letters})")


def _changed_flags(flags: set[str], change: str) -> set[str]:
    added, _, removed = change.partition("-")
    return (flags | set(added)) - set(removed)


def _class_end(regex: str, start: int) -> int:
    depth = 0
    for found in _CLASS_TOKEN.finditer(regex, start):
        depth += bool(found["opener"]) - bool(found["closer"])
        if not depth:
            return found.end()
    raise _unsupported(f"{regex[start:]:.40}")


def _quantifier(text: str) -> _Quantifier:
    spelling = {"*": "0,", "+": "1,", "?": "0,1"}.get(text, text)
    bounds = re.sub(r"[\s{}~]", "", spelling).replace("..", ",").split(",")
    return _Quantifier(int(bounds[0] or 0), int(bounds[-1]) if bounds[-1] else None)


def _unsupported(what: str) -> InvalidRequest:
    return invalid(f"cannot use {what}; write it with rules, strings and regexes")


class _Parser:
    """Parses the operators, which Lark and regexes share."""

    def __init__(self, tokens: deque[_Token]) -> None:
        self._tokens = tokens

    def take(self, symbol: str) -> bool:
        if is_next := bool(self._tokens) and self._tokens[0] == symbol:
            self._tokens.popleft()
        return is_next

    def alternation(self) -> Node:
        items = [self._concatenation()]
        while self.take("|"):
            items.append(self._concatenation())
        return items[0] if len(items) == 1 else Alternation(items)

    def _concatenation(self) -> Node:
        items = []
        while self._tokens and self._tokens[0] not in ("|", ")", "]", "\n"):
            node = self._atom()
            while self._tokens and isinstance(quantifier := self._tokens[0], _Quantifier):
                self._tokens.popleft()
                node = Repetition(node, *quantifier)
            items.append(node)
        return items[0] if len(items) == 1 else Concatenation(items)

    def _atom(self) -> Node:
        match token := self._tokens.popleft():
            case Node():
                return token
            case "(" | "[":
                node = self.alternation()
                self._tokens.popleft()  # the closing bracket
                return node if token == "(" else Repetition(node, 0, 1)
        raise _unsupported(str(token))
