"""Writes a grammar's tree as Lark again, with its characters and lexemes spelled another way."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, reduce
from itertools import product

from llguidance import LLMatcher, LLTokenizer

from headway.engine.grammars.lark_reader import (
    Alternation,
    Character,
    Concatenation,
    LarkGrammar,
    Lexeme,
    Name,
    Node,
    Repetition,
)
from headway.engine.structured_outputs import invalid, literal

BACKSLASH = literal("\\")
_TERMINAL = re.compile(r"\bT\d+\b")
_NOTHING = r"/[^\s\S]/"

Spellings = Callable[[Character], tuple[str | None, str | None]]
"""Gives two regexes: for the characters that need no escape, and for what follows the others'
backslash. Each is None if there are no such characters."""
Variant = tuple[Node, bool, bool]
"""A symbol, with the states before it and after it. What a state means is up to the caller."""
Option = list[Variant | str]
"""One alternative of a rule. A string is a terminal's name or a literal."""


class Terminals:
    """Writes regular expressions as terminals. None stands for no text at all."""

    def __init__(self, grammar: LarkGrammar, spellings: Spellings) -> None:
        self._definitions = grammar.definitions
        self._spellings = spellings
        self._names: dict[str, str] = {}  # by the terminal's definition
        self._lines: dict[str, str] = {}  # by the terminal's name
        self.can_be_empty = cache(self._can_be_empty)
        self.whole = cache(self._whole)
        self.nonempty = cache(self._nonempty)

    def with_definitions(self, rules: str) -> str:
        """The rules, and then the terminals that they need."""
        lines, unread = dict[str, str](), [rules]
        while unread:
            for name in _TERMINAL.findall(unread.pop()):
                if name not in lines:
                    lines[name] = self._lines.get(name, "")
                    unread.append(lines[name])
        return rules + "".join(lines.values())

    def define(self, text: str) -> str:
        """The name of a terminal with this definition."""
        name = self._names.setdefault(text, f"T{len(self._names)}")
        is_import = text.startswith("common.")
        self._lines[name] = f"%import {text} -> {name}\n" if is_import else f"{name}: {text}\n"
        return name

    def is_satisfiable(self, text: str) -> bool:
        """Whether this definition matches some text that is not empty."""
        return bool(first_bytes(self.with_definitions(f"start: {self.define(text)}\n")))

    def _can_be_empty(self, node: Node) -> bool:
        match node:
            case Name(name) if name in self._definitions:
                return self.can_be_empty(self._definitions[name])
            case Lexeme(item):
                return self.can_be_empty(item)
            case Concatenation(items):
                return all(map(self.can_be_empty, items))
            case Alternation(items):
                return any(map(self.can_be_empty, items))
            case Repetition(item, least):
                return not least or self.can_be_empty(item)
        return False

    def _whole(self, node: Node) -> str:
        """All of the node's texts, with every escape in full."""
        match node:
            case Character():
                plain, escape = self._spellings(node)
                return self._either([plain, escape and f"{BACKSLASH} {escape}"]) or _NOTHING
            case Name(name):
                known = self._definitions.get(name)
                return self.whole(known) if known else self.define(name)
            case Lexeme(item):
                return self.whole(item)
            case Concatenation(items):
                return self.define(" ".join(map(self.whole, items)) or '""')
            case Alternation(items):
                return self.define(" | ".join(map(self.whole, items)))
            case Repetition(item, least, most):
                bounds = f"{{{least},{most or ''}}}"
                return self.define('""' if most == 0 else self.whole(item) + bounds)
        raise AssertionError(node)

    def _nonempty(self, node: Node, is_escaped: bool) -> str | None:
        """If `is_escaped`, the node's texts that begin with an escape, less its backslash.
        Otherwise those that begin with a plain character."""
        match node:
            case Character():
                return self._spellings(node)[is_escaped]
            case Name(name) if name in self._definitions:
                return self.nonempty(self._definitions[name], is_escaped)
            case Name():
                return None if is_escaped else self.whole(node)
            case Lexeme(item):
                return self.nonempty(item, is_escaped)
            case Concatenation(items):
                return self._either(self._from_each_start(items, is_escaped))
            case Alternation(items):
                return self._either(self.nonempty(each, is_escaped) for each in items)
            case Repetition(item, least, most):
                if most == 0 or not (first := self.nonempty(item, is_escaped)):
                    return None
                rest = Repetition(item, max(least - 1, 0), most and most - 1)
                return self.define(f"{first} {self.whole(rest)}")
        raise AssertionError(node)

    def _from_each_start(self, items: list[Node], is_escaped: bool) -> Iterator[str]:
        """A definition for each item in which a text's first character can lie."""
        for i, item in enumerate(items):
            if first := self.nonempty(item, is_escaped):
                yield " ".join([first, *map(self.whole, items[i + 1 :])])
            if not self.can_be_empty(item):
                return

    def _either(self, texts: Iterable[str | None]) -> str | None:
        options = " | ".join(filter(None, texts))
        return self.define(options) if options else None


def first_bytes(lark: str) -> set[int]:
    """The bytes with which a text of this grammar can begin."""
    mask = LLMatcher(_byte_tokenizer(), lark, log_level=0).compute_logit_bias()
    return {byte for byte in range(255) if mask[byte]}


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")


class _BareLexeme(Lexeme):
    """A lexeme that is not empty, without the ignored text after it."""


class Rules:
    """Writes a rule for each variant of each symbol, if some text matches that variant.

    The others are left out, since llguidance would let a reply begin one and then find no token.
    """

    def __init__(
        self,
        grammar: LarkGrammar,
        terminals: Terminals,
        lexeme: Callable[[Node, bool, bool], str | None],
    ) -> None:
        """`lexeme` gives the terminal for a variant of a lexeme, less its empty text."""
        self._definitions = grammar.definitions
        self._terminals = terminals
        self._lexeme = lexeme
        self._ignored = Lexeme(Alternation(grammar.ignored))
        self._gap = [_repeated(self._ignored, 0, None)] if grammar.ignored else []  # after a lexeme
        self._options: dict[Variant, list[Option]] = {}
        self._expanded = cache(self._expand)

    def write(self, starts: list[Option]) -> str:
        """The whole grammar, whose start rule has these options."""
        root = (Node(), False, False)
        self._options[root] = starts
        unseen = [each for option in starts for each in option if isinstance(each, tuple)]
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
        return self._terminals.with_definitions("".join(lines))

    def _name_productive(self) -> dict[Variant, str]:
        """A rule's name for each variant that some text matches."""
        names: dict[Variant, str] = {}
        while True:
            known = len(names)
            for variant, options in reversed(self._options.items()):
                if variant not in names and any(_written(each, names) for each in options):
                    names[variant] = f"r{len(names)}"
            if len(names) == known:
                return names

    def _options_of(self, node: Node, before: bool, after: bool) -> Iterator[Option]:
        if isinstance(node, _BareLexeme):
            if terminal := self._lexeme(node.item, before, after):
                yield [terminal]
            return
        for symbols in self._expanded(node):
            if symbols:
                for between in product((False, True), repeat=len(symbols) - 1):
                    yield list(zip(symbols, (before, *between), (*between, after), strict=True))
            elif before == after:
                yield []

    def _expand(self, node: Node) -> list[list[Node]]:
        """What a symbol may stand for: lists of at most two others, which keeps variants few."""
        match node:
            case Name(name):
                return [[self._definitions[name]]]
            case Lexeme(item):
                symbols = [_BareLexeme(item), *(() if node is self._ignored else self._gap)]
                return [symbols, []] if self._terminals.can_be_empty(item) else [symbols]
            case Concatenation([*first, last]) if len(first) > 1:
                return [[reduce(lambda *pair: Concatenation(list(pair)), first), last]]
            case Concatenation(items):
                return [items]
            case Alternation(items):
                return [[each] for each in items]
            case Repetition(item, least, most):
                return [[_repeated(item, least, most)]]
        raise AssertionError(node)


def _written(option: Option, names: dict[Variant, str]) -> str | None:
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
