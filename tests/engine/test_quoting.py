import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from headway.engine.grammars.quoting import followed_by, json_escaped
from headway.exceptions import InvalidRequest

BYTES = LLTokenizer("byte")
ALPHABET = 'abnA1é "\\\n\t\r(),#-/*'
LINES = """
start: head line+ "end" LF?   // a comment
head: "file " /(.+)/ LF
?line: ("+" | "-") /(.*)/ LF -> change

     | "@" LF
%import common.LF
"""
NESTED = """
start: value+
value: STRING | INT | "(" [value ("," value)*] ")"
%import common.ESCAPED_STRING -> STRING
%import common (INT, WS)
%ignore WS
"""
COMMON = "CR LF NEWLINE WS WS_INLINE ESCAPED_STRING SH_COMMENT SQL_COMMENT CPP_COMMENT C_COMMENT"
GRAMMARS = [
    LINES,
    NESTED,
    'start: block\nblock: /[^\\n()]+/ "\\n" ("(" block+ ")")?',
    r'start: "a\n"i "\x22".."\\" "\u001b"?',
    r'start: "\n"{2,5} "a"~2 ("\"" | "n")~1..4 "\t"{3,}',
    r"start: /^(?i:a\W)(?s)(?P<x>.){2}[]a[:space:]]+?\p{L}?$/",
    "start: /a \\n # why\n [\\\\ b]/x /(?-u:\\s)|\\x22{0}[\\s&&[^\\n]]/",
    *(f'start: X "\\""?\n%import common.{name} -> X' for name in [*COMMON.split(), "NUMBER"]),
]


def escape(text):
    return json.dumps(text, ensure_ascii=False)[1:-1]


def allowed(matcher, spell):
    """The characters of the alphabet that may come next."""
    spellings = {each: list(spell(each).encode()) for each in ALPHABET}
    return [c for c, tokens in spellings.items() if matcher.validate_tokens(tokens) == len(tokens)]


def compare(lark, rng):
    """Walks through a text that the plain grammar allows, and checks each step in both."""
    plain, escaped = (LLMatcher(BYTES, each, log_level=0) for each in (lark, json_escaped(lark)))
    text = ""
    for _ in range(30):
        assert not escaped.is_error(), escaped.get_error()
        assert escaped.is_accepting() == plain.is_accepting(), text
        choices = allowed(plain, str)
        assert allowed(escaped, escape) == choices, text
        mask = plain.deep_copy().compute_logit_bias()
        others = [chr(byte) for byte in range(0x20, 0x7F) if mask[byte]]
        raw = escaped.deep_copy().compute_logit_bias()
        assert not any(raw[byte] for byte in (*range(0x20), ord('"')))
        assert bool(raw[ord("\\")]) == any(mask[byte] for byte in (*range(0x20), *b'"\\')), text
        if not (choices or others):
            return
        text += rng.choice(choices or others)
        plain.consume_tokens(list(text[-1].encode()))
        escaped.consume_tokens(list(escape(text[-1]).encode()))


@pytest.mark.parametrize("lark", GRAMMARS)
@settings(max_examples=5)
@given(rng=st.randoms(use_true_random=True))
def test_escaped_text_is_allowed_exactly_where_the_plain_text_is(lark, rng):
    compare(lark, rng)


def expressions(atoms):
    forms = st.sampled_from(["{} {}", "({} | {})", "({})* {}", "({})+", "[{}]", "({}){{1,3}}"])
    return st.recursive(
        st.sampled_from(atoms), lambda each: st.builds(str.format, forms, each, each), max_leaves=5
    )


LEXEMES = ['"a"', '"n"', r'"\n"', r'"\""', r'"\\n"', "/.+/", r"/\s*/", '/[^"a]/']


@settings(max_examples=60)
@given(expressions([*LEXEMES, "T", '"(" start ")"']), expressions(LEXEMES), st.randoms())
def test_so_it_is_for_any_grammar(rule, terminal, rng):
    compare(f'start: "b" | {rule}\nT: {terminal}', rng)


def is_closed(lark, text):
    matcher = LLMatcher(BYTES, lark, log_level=0)
    is_taken = matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()
    return is_taken and not any(matcher.compute_logit_bias()[:255])


@pytest.mark.parametrize("closer", ["\n</parameter>", "</value>"])
@pytest.mark.parametrize(
    ("lark", "good", "bad"),
    [
        (LINES, "file <a\n+</val\nend\n", "file a\n+b\n"),
        (LINES, "file a\n@\nend", "file a\nend"),
        (NESTED, '(1, ("<")) \n', "(1"),
        ("start: /(?s:.*)/", "", None),
        ("start: /[a-z\\n]+/", "a\nb", "A"),
        ('start: "start" | "stop"', "start", "own_start"),
        ('start: (/<[a-z]>/ "\\n"?)+', "<a>\n<b>", "<a>\n<"),
        ('start: "(" start ")" start | "=" /[^()]*/', "(=a)=b\n<", "(=a"),
    ],
)
def test_raw_text_ends_at_its_closer_and_only_when_it_is_whole(lark, good, bad, closer):
    closed = followed_by(lark, closer)
    assert is_closed(closed, good + closer)
    assert not is_closed(closed, good + closer * 2)
    assert bad is None or not is_closed(closed, bad + closer)


@pytest.mark.parametrize(
    ("lark", "cause"),
    [
        ("start: missing", "unknown name"),
        ("start: /(?=a)/", "look-around"),
        ('start: %json {"type": "object"}', "cannot use %json"),
        ('start: A\nA: /[ab]+/ & ~"a"', "cannot use &"),
        ("start: <|end|>", r"cannot use <\|end\|>"),
        ("start: a\na[lazy]: /.*x/", "the options of a"),
        ('start: "a" start', "no text matches"),
    ],
)
def test_a_grammar_that_cannot_be_escaped_is_refused_with_the_cause(lark, cause):
    with pytest.raises(InvalidRequest, match=cause):
        json_escaped(lark)
