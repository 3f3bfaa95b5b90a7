import gzip
import json

import pytest

from headway.exceptions import InvalidRequest
from headway.protocols.parsing import (
    MAX_DEPTH,
    MAX_STRUCTURES,
    MAX_VALUES,
    parse_json,
    without_images,
)
from headway.validation.values import renamed_fields


def nested(depth):
    return b"[" * depth + b"0" + b"]" * depth


def test_the_stated_depth_is_the_parsers_limit():
    assert parse_json(nested(MAX_DEPTH))
    with pytest.raises(InvalidRequest, match=f"more than {MAX_DEPTH} levels"):
        parse_json(nested(MAX_DEPTH + 1))


@pytest.mark.parametrize(
    ("item", "limit"), [(b"1,", MAX_VALUES), (b"[],", MAX_STRUCTURES), (b"{},", MAX_STRUCTURES)]
)
def test_a_body_that_would_hold_the_gil_for_long_is_refused_unparsed(item, limit):
    assert len(parse_json(b"[" + item * (limit - 1) + b"0]")) == limit
    with pytest.raises(InvalidRequest, match=f"more than {limit:,}"):
        parse_json(b"[" + item * (limit + 1) + b"not even JSON")


@pytest.mark.parametrize(
    ("message", "field", "expected"),
    [
        ("ours is 3", "ours", ("theirs is 3", "theirs")),
        ("too long", "ours", ("theirs: too long", "theirs")),
        ("other is 3", "other", ("other is 3", "other")),
    ],
)
def test_an_error_takes_the_callers_name_for_its_field(message, field, expected):
    with pytest.raises(InvalidRequest) as raised, renamed_fields({"ours": "theirs"}):
        raise InvalidRequest(message, field)
    assert (str(raised.value), raised.value.field) == expected


def test_a_body_may_start_with_a_byte_order_mark():
    assert parse_json('{"prompt": "é"}'.encode("utf-8-sig")) == {"prompt": "é"}


def test_a_compressed_body_is_named_as_such():
    with pytest.raises(InvalidRequest, match="compressed"):
        parse_json(gzip.compress(b"{}"))


@pytest.mark.parametrize(
    ("spelled", "text"),
    [
        (rb"\ud83d", "\ufffd"),
        (rb"\uDE00\ud83d\n", "\ufffd\ufffd\n"),
        (rb"\ud83d\ud83d\ude00 \\ud83d", "\ufffd😀 \\ud83d"),
        (rb"\\ud83d\ude00\\\uD83D", "\\ud83d\ufffd\\\ufffd"),
    ],
)
def test_a_lone_surrogate_is_replaced_and_nothing_else_changes(spelled, text):
    raw = b'{"%b": ["%b", 0.1, 18446744073709551616]}' % (spelled, spelled)
    assert parse_json(raw) == {text: [text, 0.1, 2**64]}


def test_images_are_read_whole_but_count_towards_no_limit():
    image = "Ab/+" * 2**18
    body = [{"data": image}, "cut \ud83d", f'"data:;base64,{image}"', f"data:;base64,{image}"] * 3
    raw = json.dumps(body).encode()
    assert parse_json(raw) == [each if each != "cut \ud83d" else "cut \ufffd" for each in body]
    assert without_images(raw).count(image.encode()) == 3  # those in a text, before an escape
    with pytest.raises(InvalidRequest, match="values"):
        parse_json(raw[:-1] + b",0" * MAX_VALUES + b"]")
