import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headway.protocols.openai.custom_tools import InputDecoder


def decoded(arguments, size):
    decoder = InputDecoder()
    pieces = [decoder.read(arguments[i : i + size]) for i in range(0, len(arguments), size)]
    return "".join(pieces), decoder.read("", is_last=True)


@given(st.text('a"\\\n/u\x00é😀d8'), st.booleans(), st.sampled_from([None, 2]), st.integers(1, 9))
def test_the_input_streams_however_the_arguments_are_cut(text, is_ascii, indent, size):
    arguments = json.dumps({"input": text, "more": "b"}, ensure_ascii=is_ascii, indent=indent)
    assert decoded(arguments, size) == (text, "")


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a\\nb"}', "a\nb"),
        ('{"why": "x", "input": "a"}', "a"),
        ('"a"', "a"),
        ("*** Begin", "*** Begin"),
        ('{"input": [1]}', '{"input": [1]}'),
        ('{"input": "\\d\\user"}', "\\d\\user"),
        ('{"input": "\\ud83d a \\ude00 \\ud83d"}', "\ufffd a \ufffd \ufffd"),
        ('{"input": "cut \\u00', "cut "),
        ('{"inp', ""),
    ],
)
def test_unexpected_arguments_still_give_an_input(arguments, text, size):
    assert "".join(decoded(arguments, size)) == text
