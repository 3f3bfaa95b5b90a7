"""Random replies under a schema's masks, checked by pydantic and by jsonschema."""

import json
import re
from datetime import date, datetime, time, timedelta
from enum import IntEnum, StrEnum
from fractions import Fraction
from functools import reduce
from ipaddress import IPv4Network, IPv6Address
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

import numpy as np
import pydantic
import pytest
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for
from pydantic import BaseModel, Field, TypeAdapter, condecimal, conint, conset, constr

from headway.engine.chat.conversation import ChatPrompt
from headway.engine.chat.reply_parser import ArgumentsDelta, ReplyParser
from headway.engine.chat.thinking import Thinking, ThinkingState
from headway.engine.chat.tools import Tool, ToolOptions
from headway.engine.grammars.messages import definition_of, source_of
from headway.engine.grammars.worker import GrammarCompiler, mask_of
from headway.engine.schemas.strings import string_terminal
from headway.engine.structured_outputs import reply_grammar, schema_grammar
from headway.exceptions import InvalidRequest
from headway.models.reply_formats import THINK_TAGS, TOOL_FORMATS

WORDS = '",|"]|"}|"],|", "| "|["|["", ""|[1, 1]|1, 1|],|},|a",|": [|true|red|00|.0'
TOKENS = [bytes([byte]) for byte in range(256)] + WORDS.encode().split(b"|") + [b"<end>"]
END = len(TOKENS) - 1
LIKING = np.array(
    [6 if re.search(rb'["\]},01]', t) else 1 if t.isascii() else 0.02 for t in TOKENS]
)


class Vocabulary:
    """Bytes, and tokens that span the ends of items as no small trained vocabulary's do."""

    num_tokens = len(TOKENS)
    special_tokens = frozenset({END})
    all_token_bytes = TOKENS.copy
    token_bytes = TOKENS.__getitem__

    def encode(self, text, add_special_tokens):
        return list(text.encode())


COMPILER = GrammarCompiler(Vocabulary(), [END])


def allowed(mask):
    assert not mask.problem
    return np.unpackbits(np.frombuffer(mask.allowed, np.uint8), bitorder="little")[: len(TOKENS)]


def texts(definition, count):
    """Each has a few favourite tokens, so it tends to repeat itself."""
    start = COMPILER.compile(definition)
    for seed in range(count):
        random = np.random.default_rng(seed)
        weights = LIKING * random.gamma(0.3, size=len(TOKENS)) + 1e-9
        matcher, tokens = start.deep_copy(), []
        while not (mask := mask_of(matcher)).is_complete and not allowed(mask)[END]:
            odds = allowed(mask) * (weights if len(tokens) < 40 else LIKING**3)
            tokens.append(int(random.choice(len(TOKENS), p=odds / odds.sum())))
            matcher.consume_token(tokens[-1])
            assert len(tokens) < 5000
        yield b"".join(TOKENS[token] for token in tokens).decode()


def walks(schema, count=12):
    """JSON allows 1e999, which no float can hold, so a reply with such a number is left out."""
    replies = texts([reply_grammar(schema)], count)
    return [reply for reply in replies if "Infinity" not in json.dumps(json.loads(reply))]


def takes(definition, text):
    matcher = COMPILER.compile(definition)
    for byte in text.encode():
        if (mask := mask_of(matcher)).is_complete or not allowed(mask)[byte]:
            return False
        matcher.consume_token(byte)
    return (mask := mask_of(matcher)).is_complete or bool(allowed(mask)[END])


def fits(schema, value):
    return takes([reply_grammar(schema)], json.dumps(value, ensure_ascii=False))


def validate(schema, text):
    validator = validator_for(schema, Draft202012Validator)
    validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(text))


Colour = StrEnum("Colour", ["red", "reddish", "green"])


class Leaf(BaseModel, frozen=True):
    kind: Literal["leaf"] = "leaf"
    is_green: bool = False


class Fork(BaseModel, frozen=True):
    kind: Literal["fork"] = "fork"
    left: "Tree | None"


Tree = Annotated[Leaf | Fork, Field(discriminator="kind")]
Fork.model_rebuild()
ID = "123e4567-e89b-42d3-a456-426614174000"
TYPES = [
    (pydantic.UUID4, ID),
    (Path, "/tmp/a b"),
    (pydantic.conbytes(max_length=4), "abcd"),
    (pydantic.Base64Bytes, "/+8="),
    (pydantic.Base64UrlBytes, "_-8="),
    (pydantic.SecretStr, "any text"),
    (Fraction, "-1/3"),
    (pydantic.HttpUrl, "https://user@example.com:8080/a%20b?c=d#e"),
    (pydantic.AnyUrl, "mailto:a@example.com"),
    (pydantic.AnyUrl, "s3://2024-logs#a.b"),
    (pydantic.AnyUrl, "file:///.bashrc"),
    (IPv6Address, "2001:db8::1"),
    (IPv4Network, "172.16.0.0/12"),
    (pydantic.IPvAnyNetwork, "2001:db8::/32"),
    (pydantic.IPvAnyInterface, "10.1.2.3/8"),
    (date, "2024-02-29"),
    (datetime, "1999-12-31T23:59:59.5+02:00"),
    (time, "09:30:00Z"),
    (timedelta, "P1DT90M"),
    (re.Pattern, r"^(?:a|[0-9]{2,})+\.$"),
    (tuple[int, str], [1, "a"]),
    (conint(ge=-(2**63), lt=2**63), -(2**60)),
    (set[str], ["", "a", "ab", "b", "\n"]),
    (set[int], [0, 1, 10, -1]),
    (set[pydantic.confloat(ge=0, le=1)], [0.0, 1.0, 0.001, 0.5]),
    (conset(conint(ge=-1, le=2), min_length=4), [2, 0, -1, 1]),
    (conset(constr(pattern="^[ab]{1,2}$"), min_length=5), ["aa", "ab", "a", "ba", "bb", "b"]),
    (frozenset[Colour | None], ["reddish", None, "red", "green"]),
    (set[frozenset[bool]], [[], [True], [True, False], [False]]),
    (set[tuple[frozenset[Literal[1]]]], [[[]], [[1]]]),
    (set[Tree], [{"kind": "leaf"}, {"kind": "fork", "left": {"kind": "leaf"}}]),
    (tuple[list[bool], set[bool], list[bool]], [[True, True], [True], [True, True]]),
    (dict[Colour, bool], {"red": True, "green": False}),
    (dict[UUID, bool], {ID: True}),
    (dict[date, bool], {"2020-01-31": True}),
    (dict[constr(pattern=r"^k\d+$"), bool], {"k1": True, "k22": False}),
    (dict[constr(pattern=r"^k\d+$", max_length=3), bool], {"k22": False}),
    (dict[constr(min_length=2, max_length=3), bool], {"ab": True}),
    (dict[str, Any], {"a": {"b": [1, 1]}}),
    (Tree, {"kind": "fork", "left": {"kind": "leaf", "is_green": True}}),
]


@pytest.mark.parametrize(("kind", "example"), TYPES, ids=[str(each)[:30] for _, each in TYPES])
def test_a_reply_validates_with_the_type_that_pydantic_described(kind, example):
    model = pydantic.create_model("Reply", value=(kind, ...))
    schema = model.model_json_schema()
    assert fits(schema, {"value": example})
    for text in walks(schema):
        model.model_validate_json(text)
        validate(schema, text)


class Arguments(BaseModel):
    id: pydantic.UUID4
    day: date | None
    colours: conset(Colour, min_length=3)
    names: conset(constr(pattern="^[ab]{1,2}$"), min_length=3)
    marks: dict[Colour, bool]
    flags: dict[constr(pattern=r"^k[01]$"), bool]
    tree: Tree


@pytest.mark.parametrize("format", TOOL_FORMATS, ids=lambda format: format.name)
def test_a_strict_tools_arguments_validate_in_every_format(format):
    tools = [Tool("f", None, Arguments.model_json_schema(), strict=True)]
    options = ToolOptions(tools, tools, is_required=True, is_parallel=False)
    prompt = ChatPrompt([], Thinking(ThinkingState.NEVER, THINK_TAGS), options, format)
    for reply in texts(definition_of(source_of(prompt, None), COMPILER.find_error), 2):
        parts = ReplyParser(prompt, streams=False).read(reply, is_last=True)
        arguments = "".join(part.text for part in parts if isinstance(part, ArgumentsDelta))
        Arguments.model_validate_json(arguments)
        validate(tools[0].parameters, arguments)


def test_keys_that_pydantic_lists_as_numbers_are_written_as_text():
    adapter = TypeAdapter(dict[IntEnum("Level", ["low", "high"]), bool])
    keys = {key for text in walks(adapter.json_schema()) for key in adapter.validate_json(text)}
    assert keys == {1, 2}


@pytest.mark.parametrize(
    ("limits", "pattern_end", "example"),
    [
        ({}, r"\d*\.?\d*$", "-12.50"),
        ({"decimal_places": 2}, r"\d*\.?\d{0,2}0*$", "1234.56"),
        ({"max_digits": 4}, r"(?:\d{0,4}|(?=[\d.]{1,5}0*$)\d*\.\d*0*$)", "1.234"),
        (
            {"max_digits": 5, "decimal_places": 2, "ge": 0},
            r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)",
            999.99,
        ),
    ],
)
def test_a_decimal_keeps_to_the_pattern_that_pydantic_2_12_writes(limits, pattern_end, example):
    model = pydantic.create_model("Reply", value=(condecimal(**limits) | None, ...))
    schema = model.model_json_schema()
    schema["properties"]["value"]["anyOf"][1]["pattern"] = r"^(?!^[-+.]*$)[+-]?0*" + pattern_end
    assert fits(schema, {"value": example})
    for text in walks(schema):
        model.model_validate_json(text)
        validate(schema, text)


def text(**keywords):
    return {"type": "string", **keywords}


def keys(*names, **keywords):
    return {"type": "object", "properties": dict.fromkeys(names, BOOL), **keywords}


def record(names, **keywords):
    return {"type": "object", "propertyNames": names, "additionalProperties": BOOL, **keywords}


BOOL = {"type": "boolean"}
A, B, AB, AZ = {"a": True}, {"b": True}, {"a": True, "b": True}, {"a": True, "z": True}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
BASE = {"$defs": {"base": keys("a")}}
TO_BASE = {"$ref": "#/$defs/base"}
SCHEMAS = {  # each with values that it must take, and values that it must not
    "listed keys": (keys("a", "b"), [{}, AB], [AZ]),
    "no type": ({"properties": {"a": BOOL}}, [A], [AZ, "a"]),
    "nested": (
        {"type": "array", "items": {"properties": {"b": keys("a")}}},
        [[{"b": A}]],
        [[{"b": AZ}]],
    ),
    "required but not listed": (keys("a", required=["z"]), [AZ], [AZ | B]),
    "no keys listed": (keys(), [AZ], []),
    "more keys asked for": (keys("a", required=["a"], minProperties=2), [AZ], [A]),
    "more keys allowed": (keys("a", additionalProperties=BOOL), [AZ], []),
    "anyOf": ({"anyOf": [keys("a"), keys("b")]}, [A, B], [AZ]),
    "anyOf beside keys": (keys("a", anyOf=[keys("b"), keys("z")]), [AB, AZ], [AB | AZ]),
    "allOf": ({"allOf": [TO_BASE, keys("b")], **BASE}, [AB], [AZ]),
    "inherited keys first": ({"allOf": [keys("a")], **keys("b")}, [AB], [B | A]),
    "inherited keys last": (keys("b") | TO_BASE | BASE, [B | A], [AB]),
    "patterns beside keys": (keys("a", patternProperties={"^z": BOOL}), [AZ], [AB]),
    "patterns beside other keys": (
        keys("a", patternProperties={"^z": {"const": 1}}, additionalProperties=BOOL),
        [AB, {"z": 1}],
        [AZ],
    ),
    "patterns beside typed keys": (
        keys("a", "bb", patternProperties={"^z+$": BOOL}, propertyNames={"maxLength": 1}),
        [AZ],
        [{"bb": True}, {"zz": True}],
    ),
    "a base used both ways": (
        {"type": "array", "prefixItems": [TO_BASE, TO_BASE | keys("b")], "items": False, **BASE},
        [[A, AB]],
        [[AB], [A, AZ]],
    ),
    "unevaluatedProperties": (
        {"allOf": [keys("a"), keys("b")], "unevaluatedProperties": False},
        [AB],
        [AZ],
    ),
    "recursion beside keys": (
        {"properties": {"b": {"$ref": "#", "required": ["a"]}, "a": BOOL}},
        [{"b": A}],
        [{"b": {}}, {"b": AZ}],
    ),
    "a pointer to a property": (
        {"properties": {"b": keys("a"), "c": {"$ref": "#/properties/b"}}},
        [{"c": A}],
        [{"c": AZ}],
    ),
    "anchors and ids": (
        {
            "$id": "https://example.invalid/root",
            "properties": {"a": {"$ref": "#flag"}, "b": {"$ref": "other"}},
            "$defs": {"x": BOOL | {"$anchor": "flag"}, "y": BOOL | {"$id": "other"}},
        },
        [AB],
        [{"a": 1}, {"b": 1}],
    ),
    "ids in draft 4": (
        {
            "$schema": "http://json-schema.org/draft-04/schema#",
            "id": "https://example.invalid/root",
            "properties": {"a": {"id": "a", "$ref": "#/definitions/x"}, "b": {"$ref": "root#flag"}},
            "definitions": {"x": BOOL | {"id": "#flag"}},
        },
        [AB],
        [{"a": 1}, {"b": 1}],
    ),
    "oneOf by constants": ({"oneOf": [{"const": 1}, {"const": True}]}, [1, True], [0]),
    "oneOf by 300 tags": (
        {"oneOf": [keys(properties={"a": {"const": n}}, required=["a"]) for n in range(300)]},
        [{"a": 299}],
        [{"a": 300}],
    ),
    "a discriminator that no branch lists": (
        {"anyOf": [keys("a", additionalProperties=False)], "discriminator": {"propertyName": "z"}},
        [A],
        [AZ],
    ),
    "oneOf by required keys": (
        {"oneOf": [keys("a", required=["a"]), keys("b", required=["b"])]},
        [A, B],
        [AB],
    ),
    "an impossible branch": (
        {"items": TO_BASE, "$defs": {"base": {"anyOf": [BOOL, text(enum=[None])]}}},
        [[True]],
        [[None]],
    ),
    "never": ({"properties": {"a": BOOL, "b": {"not": {}}}}, [A], [B]),
    "any key": (record(text()), [AZ], []),
    "every key of an enum": (record({"enum": ["a", "b"]}, required=["a", "b"]), [AB], [A, AZ]),
    "integer keys": (record(text(pattern=r"^-?\d+$")), [{"-1": True}], [A]),
    "typed keys beside listed ones": (
        record({"maxLength": 1}, properties={"a": {"const": 1}}),
        [{"a": 1} | B],
        [A, {"ab": True}],
    ),
    "a tuple in draft 7": (
        DRAFT_7 | {"type": "array", "items": [BOOL], "additionalItems": {"const": 1}},
        [[True, 1]],
        [[True, True]],
    ),
    "float64": ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, [-1.5], []),
    "zod's older email": (
        text(format="email", pattern=r"^(?!\.)(?!.*\.\.)([a-z.]*)[a-z]@([a-z]+\.)+[a-z]{2,}$"),
        ["a.b@example.com"],
        [".a@example.com", "a..b@example.com"],
    ),
    "look-aheads": (text(pattern=r"^(?=.*\d)(?=.*[a-z])\w{2,4}$"), ["a1", "1a"], ["11", "aa"]),
    "an unknown format": (text(format="nanoid", pattern="^[a-z]{3}$"), ["abc"], ["ab"]),
    "a set of anything": (
        {"type": "array", "uniqueItems": True},
        [[1, True, "1", [1], [1, 1], AB, A]],
        [[1, 1.0], [0, -0.0], [100, 1e2], [AB, B | A], [[A], [A]], ["\n", "\n"]],
    ),
}


@pytest.mark.parametrize(("schema", "good", "bad"), SCHEMAS.values(), ids=list(SCHEMAS))
def test_a_rewritten_schema_is_no_looser_and_leaves_the_answers_that_matter(schema, good, bad):
    assert [value for value in good + bad if fits(schema, value)] == good
    if "minProperties" not in schema:  # llguidance counts a key that is written twice as two
        for reply in walks(schema):
            validate(schema, reply)


@pytest.mark.parametrize(
    ("reply", "is_taken"),
    [
        ('Say ["a", "a"] or [1, 1]: <["a", "b"]> and <["a"]>', True),
        ('Say: <["a", "a"]>', False),
        (r'<["\n", "\u000A"]>', False),
        ('<["[1, 1]", "\\"", "\\\\"]>', True),
    ],
)
def test_a_set_is_told_from_the_text_around_it(reply, is_taken):
    strings = schema_grammar({"type": "array", "items": text(), "uniqueItems": True})
    lark = 'start: (TEXT @strings ">")+\nTEXT: /[^<]*</'
    assert takes([{"lark_grammar": lark}, {"name": "strings", **strings}], reply) == is_taken


EITHER = [{"required": ["a"]}, {"required": ["b"]}]
DOUBLING = {f"{n}": {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)} | {"40": {}}


@pytest.mark.parametrize(
    "unions",
    [
        {"allOf": [{"anyOf": EITHER}] * 40},
        {"$ref": "#/$defs/0", "$defs": DOUBLING},
        reduce(lambda inner, _: {"properties": {"a": inner}, "anyOf": EITHER}, range(30), {}),
    ],
    ids=["side by side", "by reference", "nested"],
)
def test_unions_that_multiply_exponentially_are_refused_unless_lenient(unions):
    schema = {"type": "object", **unions}
    with pytest.raises(InvalidRequest, match="at most 50,000 parts"):
        schema_grammar(schema)
    grammar = [schema_grammar(schema, lenient=True)]
    assert takes(grammar, json.dumps(A))
    assert not takes(grammar, "true")


def test_a_lenient_schema_loses_only_what_cannot_be_enforced():
    awkward = [
        {"type": "str"},
        "bool",
        {"$ref": "#/nowhere"},
        text(pattern="a(?!b)"),
        {"oneOf": [{}, {}]},
    ]
    properties = {f"key{n}": each for n, each in enumerate(awkward)} | {"a": text(pattern="^a$")}
    grammar = [schema_grammar({"properties": properties, "required": ["a"]}, lenient=True)]
    assert takes(grammar, json.dumps(dict.fromkeys(properties, "a")))
    assert not takes(grammar, '{"a": "b"}')


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (text(pattern=r"^a/\d$|b\$"), ["a/1", "\nb$c"], ["a/\u0661", "xa/1", "b"]),
        (text(format="date", pattern="^2", maxLength=10), ["2024-02-29"], ["1999-01-01", "2"]),
    ],
)
def test_a_string_written_raw_keeps_its_constraints(schema, good, bad):
    terminal = string_terminal(schema_grammar(schema)["json_schema"])
    grammar = [{"lark_grammar": f"start: TEXT\nTEXT: {terminal}"}]
    assert [each for each in good + bad if takes(grammar, each)] == good
