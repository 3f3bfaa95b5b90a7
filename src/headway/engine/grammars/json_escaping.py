r"""Turns a grammar of some text into the grammar of that text inside a JSON string.

Escaping each character is not enough. llguidance's lexer is greedy and looks one byte ahead, so
in `/.*/ "\n"` the first lexeme would take the backslash of `\n` for the start of `\"`, and a line
could never end. Here the backslash that begins a lexeme is therefore the last byte of the lexeme
before it, and the lexer decides at the letter after it, as it did in the plain text.

So each symbol has four variants, by whether such a backslash is *pending* before it and after it.
"""

import json
from collections.abc import Iterable, Iterator
from functools import cache, reduce
from itertools import product

from llguidance import LLMatcher, LLTokenizer

from headway.engine.grammars.lark import (
    Alternation,
    Character,
    Complement,
    Concatenation,
    Intersection,
    Lexeme,
    Name,
    Node,
    Repetition,
    read_lark,
    read_regex,
)
from headway.engine.structured_outputs import invalid, literal

_ESCAPES = {byte: json.dumps(chr(byte))[2:-1] for byte in (*range(0x20), *b'"\\')}
"""What follows the backslash, for each character that JSON escapes."""
_ESCAPED = r'"\\\x00-\x1f'
_BACKSLASH = literal("\\")
_NOTHING = r"/[^\s\S]/"
_ANY_TEXT = read_regex(".*", "s")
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
"""The imports that match a character which JSON escapes. The others are used as they are."""

_Variant = tuple[Node, bool, bool]
"""A symbol, and whether a backslash is pending before it and after it."""


def json_escaped(lark: str) -> str:
    """The grammar of what stands between a JSON string's quotes, if its value must match `lark`.

    A value has one spelling, that of `json.dumps` with `ensure_ascii=False`. As in Lark
    itself, ignored text may follow the last lexeme. Raises `InvalidRequest`. Only a worker calls
    this, since the user sets its cost.
    """
    is_error, problems = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(lark))
    if is_error:
        raise invalid(f"cannot be followed: {problems[0].strip():.300}")
    try:
        grammar = read_lark(lark)
        common = {name: read_regex(regex) for name, regex in _COMMON.items()}
        terminals = _Terminals(grammar.definitions | common)
        rules = _Rules(grammar.definitions, grammar.ignored, terminals).write()
    except RecursionError:
        raise invalid("nests too deeply") from None
    return rules + terminals.write()


class _Terminals:
    """Writes regular expressions as terminals over escaped text. None stands for no text at all."""

    def __init__(self, definitions: dict[str, Node]) -> None:
        self._definitions = definitions
        self._names: dict[str, str] = {}  # by the terminal's definition
        self.can_be_empty = cache(self._can_be_empty)
        self.whole = cache(self._whole)
        self.nonempty = cache(self._nonempty)

    def write(self) -> str:
        return "".join(
            f"%import {text} -> {name}\n" if text.startswith("common.") else f"{name}: {text}\n"
            for text, name in self._names.items()
        )

    def define(self, text: str) -> str:
        return self._names.setdefault(text, f"T{len(self._names)}")

    def _can_be_empty(self, node: Node) -> bool:
        match node:
            case Name(name) if name in self._definitions:
                return self.can_be_empty(self._definitions[name])
            case Lexeme(item):
                return self.can_be_empty(item)
            case Concatenation(items) | Intersection(items):
                return all(map(self.can_be_empty, items))
            case Alternation(items):
                return any(map(self.can_be_empty, items))
            case Complement(item):
                return not self.can_be_empty(item)
            case Repetition(item, least):
                return not least or self.can_be_empty(item)
        return False

    def _whole(self, node: Node) -> str:
        match node:
            case Character():
                plain, escape = _spellings(node.flags, node.pattern)
                return self._either([plain, escape and f"{_BACKSLASH} {escape}"]) or _NOTHING
            case Name(name):
                known = self._definitions.get(name)
                return self.whole(known) if known else self.define(name)
            case Lexeme(item):
                return self.whole(item)
            case Concatenation(items):
                return self.define(" ".join(map(self.whole, items)) or '""')
            case Alternation(items):
                return self.define(" | ".join(map(self.whole, items)))
            case Intersection(items):
                return self.define(" & ".join(map(self.whole, items)))
            case Complement(item):
                return self.define(f"{self.whole(_ANY_TEXT)} & ~{self.whole(item)}")
            case Repetition(item, least, most):
                bounds = f"{{{least},{most or ''}}}"
                return self.define('""' if most == 0 else self.whole(item) + bounds)
        raise AssertionError(node)

    def _nonempty(self, node: Node, is_pending: bool) -> str | None:
        """The texts that begin with an escape, less its backslash, or else with no escape."""
        match node:
            case Character():
                return _spellings(node.flags, node.pattern)[is_pending]
            case Name(name) if name in self._definitions:
                return self.nonempty(self._definitions[name], is_pending)
            case Name():
                return None if is_pending else self.whole(node)
            case Lexeme(item):
                return self.nonempty(item, is_pending)
            case Concatenation(items):
                return self._either(self._from_each_start(items, is_pending))
            case Alternation(items):
                return self._either(self.nonempty(each, is_pending) for each in items)
            case Intersection(items):
                return self._all(self.nonempty(each, is_pending) or _NOTHING for each in items)
            case Complement(item):
                excluded = self.nonempty(item, is_pending) or _NOTHING
                return self._all([f"{self.nonempty(_ANY_TEXT, is_pending)}", f"~{excluded}"])
            case Repetition(item, least, most):
                if most == 0 or not (first := self.nonempty(item, is_pending)):
                    return None
                rest = Repetition(item, max(least - 1, 0), most and most - 1)
                return self.define(f"{first} {self.whole(rest)}")
        raise AssertionError(node)

    def _from_each_start(self, items: list[Node], is_pending: bool) -> Iterator[str]:
        for i, item in enumerate(items):
            if first := self.nonempty(item, is_pending):
                yield " ".join([first, *map(self.whole, items[i + 1 :])])
            if not self.can_be_empty(item):
                return

    def _either(self, texts: Iterable[str | None]) -> str | None:
        options = " | ".join(filter(None, texts))
        return self.define(options) if options else None

    def _all(self, texts: Iterable[str]) -> str | None:
        name = self.define(" & ".join(texts))
        return name if _first_bytes(f"start: {name}\n{self.write()}") else None


@cache
def _spellings(flags: str, pattern: str) -> tuple[str | None, str | None]:
    """Two regexes: for the characters that need no escape, and for what follows the others'
    backslash. llguidance says which characters match, so every class keeps its exact meaning."""
    regex = f"/{flags}{pattern}/"
    matching = _first_bytes(f"start: {regex}")
    if not (escapes := [text for byte, text in _ESCAPES.items() if byte in matching]):
        return regex if matching else None, None
    plain = f"/[^{_ESCAPED}]/" if pattern == "." else f"/{flags}[{pattern}--[{_ESCAPED}]]/"
    after_backslash = "|".join(escapes).replace("\\", r"\\")
    return plain if matching - _ESCAPES.keys() else None, f"/{after_backslash}/"


def _first_bytes(lark: str) -> set[int]:
    mask = LLMatcher(_byte_tokenizer(), lark, log_level=0).compute_logit_bias()
    return {byte for byte in range(255) if mask[byte]}


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


class _Rules:
    """Writes each variant of each rule that some text matches.

    The others are left out, since llguidance would let a reply begin one and then find no token.
    """

    def __init__(
        self, definitions: dict[str, Node], ignored: list[Node], terminals: _Terminals
    ) -> None:
        self._definitions = definitions
        self._terminals = terminals
        self._gap = Lexeme(Alternation(ignored))
        self._gaps = [_repeated(self._gap, 0, None)] if ignored else []
        self._options: dict[_Variant, list[list[_Variant | str]]] = {}
        self._expanded = cache(self._expand)

    def write(self) -> str:
        start = self._definitions["start"]
        plain, pending = (start, False, False), (start, True, False)
        root = (Node(), False, False)
        self._options[root] = [[plain], [_BACKSLASH, pending]]
        unseen = [plain, pending]
        while unseen:
            if (variant := unseen.pop()) not in self._options:
                self._options[variant] = options = list(self._options_of(*variant))
                unseen += (each for some in options for each in some if isinstance(each, tuple))
        names = self._name_productive()
        if root not in names:
            raise invalid("cannot be satisfied: no text matches it")
        names[root] = "start"
        lines = []
        for variant, name in names.items():
            written = (_written(option, names) for option in self._options[variant])
            lines.append(f"{name}: {' | '.join(filter(None, written))}\n")
        return "".join(lines)

    def _name_productive(self) -> dict[_Variant, str]:
        names: dict[_Variant, str] = {}
        while True:
            known = len(names)
            for variant, options in reversed(self._options.items()):
                if variant not in names and any(_written(each, names) for each in options):
                    names[variant] = f"r{len(names)}"
            if len(names) == known:
                return names

    def _options_of(self, node: Node, before: bool, after: bool) -> Iterator[list[_Variant | str]]:
        if isinstance(node, _Read):
            if terminal := self._terminals.nonempty(node.item, before):
                yield [self._terminals.define(f"{terminal} {_BACKSLASH}") if after else terminal]
            return
        for symbols in self._expanded(node):
            if not symbols and before == after:
                yield []
            for between in product((False, True), repeat=len(symbols) - 1) if symbols else ():
                yield list(zip(symbols, (before, *between), (*between, after), strict=True))

    def _expand(self, node: Node) -> list[list[Node]]:
        """What a symbol may stand for: lists of at most two others, which keeps variants few."""
        match node:
            case Name(name):
                return [[self._definitions[name]]]
            case Lexeme(item):
                read: list[Node] = [_Read(item), *(self._gaps if node is not self._gap else ())]
                return [read, []] if self._terminals.can_be_empty(item) else [read]
            case Concatenation([*first, last]) if len(first) > 1:
                return [[reduce(lambda *pair: Concatenation(list(pair)), first), last]]
            case Concatenation(items):
                return [items]
            case Alternation(items):
                return [[each] for each in items]
            case Repetition(item, least, most):
                return [[_repeated(item, least, most)]]
        raise AssertionError(node)


class _Read(Lexeme):
    """A lexeme that is not empty, without the ignored text after it."""


def _written(option: list[_Variant | str], names: dict[_Variant, str]) -> str | None:
    """None if one of its variants has no name."""
    words = [each if isinstance(each, str) else names.get(each, "") for each in option]
    return (" ".join(words) or '""') if all(words) else None


def _repeated(item: Node, least: int, most: int | None) -> Node:
    """A repetition without its operator. Pairs keep its size logarithmic in the bounds."""
    nothing, pair = Concatenation([]), Concatenation([item, item])
    if least:
        odd = [item] * (least % 2)
        rest = _repeated(item, 0, None if most is None else most - least)
        return Concatenation([*odd, _repeated(pair, least // 2, least // 2), rest])
    if most is None:
        star = Alternation([nothing])
        star.items.append(Concatenation([star, item]))  # Earley's parser is fastest on the left
        return star
    if most % 2:
        return Concatenation([_repeated(pair, 0, most // 2), Alternation([nothing, item])])
    if most:
        return Alternation([nothing, Concatenation([item, _repeated(item, 0, most - 1)])])
    return nothing
