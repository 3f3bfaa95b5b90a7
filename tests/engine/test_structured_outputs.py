import json
import re

import jsonschema
import pytest

from headway.checkpoints import Checkpoint
from headway.exceptions import InvalidRequest
from headway.llm import LLM, SamplingParams, StructuredOutputsParams
from tests.tiny import write_checkpoint

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "born": {"type": "string", "format": "date"},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"anyOf": [{"enum": ["cat", "日本"]}, {"type": "null"}]}},
    "x-guidance": {"whitespace_flexible": True},
}
OPEN = {"properties": {"a": {}}, "additionalProperties": True}


@pytest.fixture(scope="module", params=["bytelevel", "sentencepiece"])
def llm(request, tmp_path_factory):
    return LLM(write_checkpoint(tmp_path_factory.mktemp("model"), tokenizer=request.param))


def replies(llm, n=12, **shape):
    shape = StructuredOutputsParams(**shape)
    params = SamplingParams(n=n, seed=1, max_tokens=300, structured_outputs=shape, ignore_eos=True)
    outputs = llm.chat([{"role": "user", "content": "Hello"}], params)[0].outputs
    assert {output.finish_reason for output in outputs} == {"stop"}
    return [output.text for output in outputs]


def test_half_an_emoji_in_a_shape_is_a_replacement_character(llm):
    assert replies(llm, n=1, choice=["a\ud83d"]) == ["a\ufffd"]
    assert json.loads(*replies(llm, n=1, json=json.dumps({"const": "a\ud83d"}))) == "a\ufffd"


def test_a_reply_follows_its_schema_with_no_spare_whitespace(llm):
    texts = replies(llm, json=SCHEMA)
    assert len(set(texts)) == len(texts)
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)
        assert not re.search(r"\s\s|[^ \S]", re.sub(r'"(\\.|[^"\\])*"', "_", text))


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_that_repeats_itself_fills_a_set_with_different_items(llm, temperature):
    words = ["a", "ab", "abc", "é"]
    schema = {"type": "array", "items": {"enum": words}, "uniqueItems": True}
    shape = StructuredOutputsParams(json={"properties": {"tags": schema}, "required": ["tags"]})
    tokenizer = llm._input_processor.tokenizer
    bias = {token: -100 for token, text in enumerate(tokenizer.all_token_bytes()) if b"]" in text}
    params = SamplingParams(
        temperature=temperature, seed=0, max_tokens=99, logit_bias=bias, structured_outputs=shape
    )
    reply = json.loads(llm.generate("Hello", params)[0].outputs[0].text)
    assert list(reply) == ["tags"]
    assert sorted(reply["tags"]) == words


@pytest.mark.parametrize("shape", [{"json_object": True}, {"json": OPEN}])
@pytest.mark.parametrize(("first", "then"), [("\n", " "), (" ", "\n")])
def test_a_reply_that_picks_its_keys_may_be_indented_but_not_endlessly(
    tiny_model, shape, first, then
):
    llm = LLM(tiny_model)
    encode = Checkpoint.open(tiny_model).tokenizer.encode
    liked = {first: 100, then: 70, "{": 40}
    bias = {encode(text, add_special_tokens=False)[0]: value for text, value in liked.items()}
    shape = StructuredOutputsParams(**shape)
    params = SamplingParams(temperature=0, max_tokens=24, logit_bias=bias, structured_outputs=shape)
    text = llm.generate(["Hello"], params)[0].outputs[0].text
    assert re.match(r"\{\s*", text)[0] == ("{ " if first == " " else "{\n" + " " * 20)


@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        ({"choice": ["yes", "yes, 😀", 'a "/\\\n']}, r'yes|yes, 😀|a "/\\\n'),
        ({"choice": [" a", " b"]}, r" [ab]"),
        ({"choice": ["<|im_end|>"]}, r"<\|im_end\|>"),
        ({"regex": r"[0-9]{2}/(a|é)+;?"}, r"[0-9]{2}/(a|é)+;?"),
        ({"grammar": 'root ::= "(" root ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'start: N "+" N\nN: /[1-3]/'}, r"[1-3]\+[1-3]"),
    ],
)
def test_choices_patterns_and_grammars(llm, shape, pattern):
    assert [text for text in replies(llm, **shape) if not re.fullmatch(pattern, text)] == []


@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 50}, {"top_p": 0.1}])
def test_a_shape_changes_no_other_reply_and_wins_over_a_bias(llm, options):
    shape = StructuredOutputsParams(choice=["1"])
    plain = SamplingParams(seed=0, **options)
    shaped = SamplingParams(structured_outputs=shape, logit_bias={40: 100}, **options)
    together = llm.generate(["Hello"] * 2, [shaped, plain])
    assert together[0].outputs[0].text == "1"
    assert together[1].outputs[0].text == llm.generate("Hello", plain)[0].outputs[0].text


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def chained(length):
    links = {
        f"{n}": {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(length)
    }
    return {"$ref": "#/$defs/0", "$defs": links | {f"{length}": {}}}


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ({}, "exactly one of"),
        ({"regex": "a", "choice": ["a"]}, "got regex and choice"),
        ({"choice": "abc"}, "a list"),
        ({"json": "{"}, "JSON as its schema"),
        ({"json": {"type": "array", "contains": {"const": 1}}}, "contains"),
        ({"json": {"oneOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}}, "oneOf"),
        ({"json": {"propertyNames": {"format": "date", "maxLength": 9}}}, "propertyNames"),
        ({"json": {"type": "string", "pattern": "a(?!b)"}}, "look-ahead"),
        ({"json": {"type": "text"}}, 'type cannot be "text"'),
        ({"json": {"not": {}}}, "[Uu]nsatisfiable"),
        (
            {"json": {"type": "array", "items": {"const": 1}, "uniqueItems": True, "minItems": 2}},
            "uniqueItems",
        ),
        ({"json": {"type": "integer", "minimum": 5, "maximum": 3}}, r"minimum \(5\)"),
        ({"json": {"$ref": "https://example.invalid/schema"}}, "does not fetch"),
        (
            {"json": {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}},
            "no end",
        ),
        ({"json": nested(70)}, "64 levels"),
        ({"json": chained(600)}, r"500 different values of \$ref"),
        ({"json": {"enum": ["x" * 2**18]}}, "262,144 characters"),
        ({"regex": "(?=a)"}, "look-ahead"),
        ({"regex": "(" * 50_000 + ")" * 50_000}, "nested"),
        ({"regex": "[a&&b]"}, "no text satisfies"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000}, "nest"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_by_name(llm, shape, cause):
    with pytest.raises(InvalidRequest, match=cause) as raised:
        replies(llm, **shape)
    assert raised.value.field == "structured_outputs"
    assert len(str(raised.value)) < 500
