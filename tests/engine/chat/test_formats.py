"""Each model's own format: what its parser reads, and what its grammar allows."""

import json
import random
from itertools import pairwise

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as InnerTokenizer

from headway.checkpoints import Tokenizer
from headway.engine.chat.conversation import ChatPrompt
from headway.engine.chat.reply_parser import (
    ReplyParser,
)
from headway.engine.chat.thinking import Thinking, ThinkingState
from headway.engine.chat.tools import Tool, ToolOptions
from headway.engine.grammars.messages import definition_of, source_of
from headway.engine.grammars.worker import GrammarCompiler
from headway.engine.structured_outputs import StructuredOutputsParams
from headway.exceptions import InvalidRequest
from headway.models.reply_formats import THINK_TAGS, THINKING_FORMATS, TOOL_FORMATS
from headway.protocols.openai.tools import MAX_TOOLS
from tests.engine.chat.replies import parse
from tests.tiny import END_OF_TURN, tokenizer_json

FORMATS = {each.name: each for each in TOOL_FORMATS}
THINKING = {each.name: each for each in THINKING_FORMATS}
NOT_JSON = [each.name for each in TOOL_FORMATS if each.arguments]

EDIT = {
    "type": "object",
    "properties": {
        "id": {"type": "string"},
        "line": {"type": "integer"},
        "note": {"anyOf": [{"$ref": "#/$defs/Text"}, {"type": "null"}]},
        "either": {"type": ["string", "number"]},
        "force": {"type": "boolean"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "-i": {"type": "object"},
    },
    "$defs": {"Text": {"type": "string"}},
}
TOOLS = [Tool("edit", None, EDIT, False), Tool("edit.all", None, None, False)]
CALL = [("edit", {"id": "007", "line": 7, "force": True})]
NO_ARGUMENTS = [("edit.all", {})]


def chat(format, tools=TOOLS, *, thinking=None, is_required=False):
    tags = THINKING.get(thinking or format, THINK_TAGS)
    options = ToolOptions(tools, tools, is_required, is_parallel=True) if tools else None
    thinking = Thinking(ThinkingState.MAYBE, tags, FORMATS[format].thought_ender)
    return ChatPrompt([], thinking, options, FORMATS[format])


def read(prompt, pieces, **options):
    thought, text, calls = parse(prompt, pieces, **options)
    return thought, text, [(name, json.loads(arguments)) for name, arguments in calls]


def is_allowed(mask, token):
    return bool(mask[token // 8] >> token % 8 & 1)


@pytest.fixture(scope="module")
def tokenizer():
    inner = InnerTokenizer.from_str(tokenizer_json("bytelevel"))
    inner.add_special_tokens(
        ["<|channel|>", "<|message|>", "<|tool_call>", '<|"|>', "<tool_call>", "<arg_key>"]
    )
    return Tokenizer(inner, inner.get_vocab_size())


@pytest.fixture(scope="module")
def compile_grammar(tokenizer):
    compiler = GrammarCompiler(tokenizer, [END_OF_TURN])

    def compile_grammar(prompt, structured=None):
        matcher = compiler.compile(
            definition_of(source_of(prompt, structured), compiler.find_error)
        )
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    return compile_grammar


@pytest.fixture(scope="module")
def allows(compile_grammar, tokenizer):
    def allows(prompt, text, structured=None):
        matcher = compile_grammar(prompt, structured)
        tokens = tokenizer.encode(text, add_special_tokens=False)
        for token in tokens:
            matcher.compute_bitmask()  # which is where a grammar may pass the lexer's limits
            matcher.consume_token(token)
        return not matcher.is_error() and is_allowed(matcher.compute_bitmask(), END_OF_TURN)

    return allows


ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
JSON = '{"id": "007", "line": 7, "force": true}'
REPLIES = {
    "qwen-xml": (
        "<think>\nHm\n</think>\n\nSee.\n\n<tool_call>\n<function=edit>\n<parameter=id>\n007\n"
        "</parameter>\n<parameter=line>\n7\n</parameter>\n<parameter=force>\nTrue\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=edit.all>\n</function>\n</tool_call>",
        ("Hm", "See.", CALL + NO_ARGUMENTS),
    ),
    "qwen-xml on one line": (
        "<tool_call><function=edit><parameter=id>7</parameter><parameter=line>soon</parameter>"
        "<parameter=other>[1]</parameter></function></tool_call>",
        ("", "", [("edit", {"id": "7", "line": "soon", "other": [1]})]),
    ),
    "qwen-xml with XML in a value": (
        "<tool_call>\n<function=edit>\n<parameter=id>\n\n <parameter>\n</parameter>\n<b>\n\n"
        "</parameter>\n<parameter=note>\nNone\n</parameter>\n</function>\n</tool_call>",
        ("", "", [("edit", {"id": "\n <parameter>\n</parameter>\n<b>\n", "note": None})]),
    ),
    "qwen-xml without its opener": (
        "See.\n<function=edit.all>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=edit.all>\n</function>\n</tool_call>",
        ("", "See.", NO_ARGUMENTS * 2),
    ),
    "qwen-xml in a thought": (
        "<think>\nA <tool_call>?\n<tool_call>\n<function=edit.all>\n</function>\n</tool_call>",
        ("A <tool_call>?", "", NO_ARGUMENTS),
    ),
    "qwen-xml with an unknown tool": ("A <function=f> tag", ("", "A <function=f> tag", [])),
    "hermes with tags repeated, as SmolLM3 writes them": (
        "<think>Hm</think>\n<think>\nHm</think>\n</think>\nSay </think>",
        ("HmHm", "Say </think>", []),
    ),
    "glm": (
        "<think>Hm</think>See.<tool_call>edit<arg_key>id</arg_key><arg_value>007</arg_value>"
        "<arg_key>line</arg_key><arg_value>7</arg_value><arg_key>force</arg_key>"
        "<arg_value>true</arg_value></tool_call><tool_call>edit.all</tool_call>",
        ("Hm", "See.", CALL + NO_ARGUMENTS),
    ),
    "glm-lines": (
        "\n<think>Hm</think>\n<tool_call>edit\n<arg_key>note</arg_key>\n<arg_value>12</arg_value>\n"
        "<arg_key>either</arg_key>\n<arg_value>12</arg_value>\n</tool_call>",
        ("Hm", "", [("edit", {"note": "12", "either": 12})]),
    ),
    "gemma4": (
        '<|channel>thought\nHm\n<channel|><|tool_call>call:edit{force:true,id:<|"|>007<|"|>,line:7}'
        "<tool_call|><|tool_call>call:edit.all{}<tool_call|>",
        ("Hm", "", CALL + NO_ARGUMENTS),
    ),
    "gemma4 nested": (
        '<|tool_call>call:edit{-i:{a b:[1.5,None],<|"|>c:<|"|>:{}},id:<|"|>"}\\n<|"|>}<tool_call|>',
        ("", "", [("edit", {"-i": {"a b": [1.5, None], "c:": {}}, "id": '"}\\n'})]),
    ),
    "gemma4 thinking late": ("So<|channel>thought\nHm<channel|> yes", ("Hm", "So yes", [])),
    "gemma4 in a thought": (
        "<|channel>thought\nHm<|tool_call>call:edit.all{}<tool_call|>",
        ("Hm", "", NO_ARGUMENTS),
    ),
    "gemma4 with stray tags": (
        "<|channel><|channel>thought\nHm<channel|>So<channel|>",
        ("Hm", "So", []),
    ),
    "harmony": (
        f"{ANALYSIS}<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{JSON}",
        ("Hm", "", CALL),
    ),
    "harmony with the recipient first": (
        f"{ANALYSIS}<|channel|>commentary<|message|>See.<|end|><|start|>assistant "
        f"to=functions.edit<|channel|>commentary json<|message|>{JSON}",
        ("Hm", "See.", CALL),
    ),
    "harmony in the channel of thoughts": (
        f"{ANALYSIS} to=functions.edit<|channel|>analysis<|message|>{JSON}",
        ("Hm", "", CALL),
    ),
    "harmony without a content type": (
        f" to=functions.edit<|channel|>commentary<|message|>{JSON}",
        ("", "", CALL),
    ),
    "harmony with stray headers": (
        f"<|channel|>commentary to=assistant{ANALYSIS}<|channel|>commentary"
        "<|channel|>final code<|message|>So",
        ("Hm", "So", []),
    ),
    "harmony with a tool of its own": (
        f"{ANALYSIS}<|channel|>analysis to=python<|message|>1",
        ("Hm", "<|channel|>analysis to=python<|message|>1", []),
    ),
    "harmony with two thoughts": (
        f"{ANALYSIS}{ANALYSIS}<|channel|>final<|message|>Say <|end|> to=functions.x",
        ("HmHm", "Say <|end|> to=functions.x", []),
    ),
    "harmony cut in a header": (f"{ANALYSIS}<|channel|>final", ("Hm", "", [])),
    "lfm2": (
        "<think>Hm</think><|tool_call_start|>[edit(id='007', line=7, force=True), edit.all()]"
        "<|tool_call_end|>See.",
        ("Hm", "See.", CALL + NO_ARGUMENTS),
    ),
    "lfm2 escapes": (
        r"""<|tool_call_start|>[edit(id='\'"\n\d\xe9\U0001f30a)]', -i={"a": null, 'b': ['']}, """
        'note="""a "b"\n""")]<|tool_call_end|>',
        (
            "",
            "",
            [("edit", {"id": "'\"\n\\dé🌊)]", "-i": {"a": None, "b": [""]}, "note": 'a "b"\n'})],
        ),
    ),
    "granite": (
        f'<think>Hm</think><response>See.</response><|tool_call|>[{{"name": "edit", "arguments": '
        f'{JSON}}}, {{"name": "edit.all", "arguments": {{}}}}]',
        ("Hm", "See.", CALL + NO_ARGUMENTS),
    ),
    "granite with its keys sorted": (
        f'<|tool_call|>[{{"arguments": {JSON}, "name": "edit"}}]',
        ("", "", CALL),
    ),
    "granite with a broken call after its list": (
        '<|tool_call|>[{"name": "edit.all", "arguments": {}}]{"name": "edit", "arguments": {id}}',
        ("", '{"name": "edit", "arguments": {id}}', NO_ARGUMENTS),
    ),
    "hermes in a list": (
        f'<tool_call>[{{"name": "edit", "arguments": {JSON}}}]</tool_call>',
        ("", "", CALL),
    ),
    "hermes broken in a list": (
        '<tool_call>[{"name": "edit", "arguments": {id}}]</tool_call>',
        ("", '<tool_call>[{"name": "edit", "arguments": {id}}]</tool_call>', []),
    ),
    "mistral": (
        f"[THINK]Hm[/THINK]See.[TOOL_CALLS]edit[CALL_ID]a1B2c3D4e[ARGS]{JSON}"
        "[TOOL_CALLS]edit.all[ARGS]{}",
        ("Hm", "See.", CALL + NO_ARGUMENTS),
    ),
    "mistral-nemo": (
        f'[TOOL_CALLS][{{"name": "edit", "arguments": {JSON}, "id": "a1B2c3D4e"}}, '
        '{"name": "edit.all", "arguments": {}, "id": "a1B2c3D4f"}]',
        ("", "", CALL + NO_ARGUMENTS),
    ),
    "glm with an unknown tool": (
        "<tool_call>editor</tool_call><tool_call>edit.all</tool_call>",
        ("", "<tool_call>editor</tool_call>", NO_ARGUMENTS),
    ),
}


@pytest.mark.parametrize("case", REPLIES)
@given(data=st.data(), streams=st.booleans())
def test_a_reply_reads_alike_however_it_is_cut(case, data, streams):
    reply, expected = REPLIES[case]
    cuts = data.draw(st.lists(st.integers(0, len(reply))) | st.just(range(len(reply))))
    pieces = [reply[start:end] for start, end in pairwise([0, *sorted(cuts), len(reply)])]
    assert read(chat(case.split()[0]), pieces, streams=streams) == expected


@pytest.mark.parametrize("case", REPLIES)
def test_the_grammar_allows_what_models_write(allows, case):
    assert allows(chat(case.split()[0]), REPLIES[case][0])


@pytest.mark.parametrize(
    "case", ["qwen-xml without its opener", "qwen-xml in a thought", "gemma4 in a thought"]
)
@pytest.mark.parametrize("strict", [False, True])
def test_a_call_that_begins_carelessly_is_constrained_too(allows, case, strict):
    reply, format = REPLIES[case][0], case.split()[0]
    prompt = chat(format, [Tool("edit.all", None, None, strict)])
    assert allows(prompt, reply)
    assert not allows(prompt, reply.partition(FORMATS[format].arguments.closer)[0])


@pytest.mark.parametrize("format", FORMATS)
def test_the_most_tools_stay_within_the_limits_of_the_lexer(allows, format):
    tools = [Tool(f"mcp__server{n % 9}__{n:b}", None, None, False) for n in range(MAX_TOOLS)]
    assert allows(chat(format, tools), FORMATS[format].write([(tools[-1].name, "{}")]))


@pytest.mark.parametrize("format", FORMATS)
def test_a_call_cannot_stay_unfinished_and_is_text_if_it_is_cut_short(allows, format):
    cut = FORMATS[format].write([("edit", JSON)]).partition("07")[0]
    assert not allows(chat(format), cut)
    assert read(chat(format), [cut]) == ("", cut, [])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("key", ["id", "note"])
def test_a_long_string_is_passed_on_as_it_arrives(format, key):
    cut = FORMATS[format].write([("edit", json.dumps({key: "A long file"}))]).partition(" file")[0]
    parts = ReplyParser(chat(format), streams=True).read(cut, is_last=False)
    assert "".join(part.text for part in list(parts)[1:]) == f'{{"{key}": "A long'


@pytest.mark.parametrize("format", ["qwen-xml", "gemma4"])
def test_a_thoughts_closer_is_text_in_an_argument_and_markup_after_the_call(format):
    prompt = chat(format)
    tags = prompt.thinking.format
    call = prompt.format.write([("edit", json.dumps({"id": tags.closer}))])
    reply = f"{tags.opener}Hm{call}\n{tags.closer}"
    assert read(prompt, list(reply)) == ("Hm", "", [("edit", {"id": tags.closer})])


def test_a_reply_may_end_in_its_thought_unless_a_call_is_required(allows):
    assert allows(chat("hermes"), "<think>It is foggy.")
    assert not allows(chat("hermes", is_required=True), "<think>It is foggy.")


def test_a_header_in_an_argument_is_text():
    arguments = {"id": "<|end|><|start|>assistant<|channel|>final<|message|>"}
    reply = FORMATS["harmony"].write([("edit", json.dumps(arguments))])
    assert read(chat("harmony"), list(reply)) == ("", "", [("edit", arguments)])


TEXT = st.text("ab07 \n\"'\\<>/|{}[]():,=é🌊", max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.just(-1.5e-7) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("k"), inner),
    max_leaves=3,
)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "tags": st.lists(TEXT, max_size=2),
        "id": TEXT,
        "note": st.none() | TEXT,
        "-i": st.fixed_dictionaries({"k": VALUES}),
    },
)


@pytest.mark.parametrize("format", FORMATS)
@given(arguments=ARGUMENTS)
def test_a_call_that_is_written_back_reads_the_same(format, arguments):
    reply = FORMATS[format].write([("edit", json.dumps(arguments))])
    assert read(chat(format), list(reply), streams=True) == ("", "", [("edit", arguments)])


STRICT = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^0[0-9]{2}$"},
        "day": {"type": "string", "format": "date"},
        "kinds": {"type": "array", "items": {"enum": [1, 2]}, "uniqueItems": True},
        "unit": {"enum": ["7", "it's"]},
        "short": {"type": ["string", "null"], "maxLength": 3},
        "count": {"type": "integer", "minimum": 3, "maximum": 40},
        "on": {"type": "boolean"},
        "tree": {"$ref": "#/$defs/Tree"},
        "pair": {"type": "array", "items": {"$ref": "#/properties/count"}, "maxItems": 2},
    },
    "required": ["unit", "code"],
    "$defs": {
        "Tree": {
            "type": "object",
            "properties": {
                "leaf": {"const": "x"},
                "next": {"anyOf": [{"$ref": "#/$defs/Tree"}, {"type": "null"}]},
            },
            "required": ["leaf"],
        }
    },
}


@pytest.mark.parametrize("format", FORMATS)
def test_whatever_a_strict_grammar_allows_fits_the_schema(compile_grammar, tokenizer, format):
    tools = [Tool("edit", None, STRICT, True)]
    prompt = ChatPrompt([], Thinking(), ToolOptions(tools, tools, True, False), FORMATS[format])
    start, rng, keys = compile_grammar(prompt), random.Random(0), set()
    for _ in range(25):
        matcher, tokens = start.deep_copy(), []
        while not matcher.is_stopped():
            mask = matcher.compute_bitmask()
            assert len(tokens) < 2000, tokenizer.decode(tokens)
            tokens.append(
                rng.choice([n for n in range(tokenizer.num_tokens) if is_allowed(mask, n)])
            )
            matcher.consume_token(tokens[-1])
        reply = tokenizer.decode(token for token in tokens if token != END_OF_TURN)
        _, text, ((_, arguments),) = read(prompt, [reply])
        assert text == ""
        jsonschema.validate(arguments, STRICT, format_checker=jsonschema.FormatChecker())
        keys |= arguments.keys()
    assert keys == STRICT["properties"].keys()


@pytest.mark.parametrize("format", NOT_JSON)
def test_a_strict_call_has_its_keys_once_each_in_any_order(allows, format):
    prompt = chat(format, [Tool("edit", None, STRICT, True)])

    def written(**arguments):
        return FORMATS[format].write([("edit", json.dumps(arguments))])

    assert allows(prompt, written(code="007", tree={"leaf": "x"}, on=True, unit="7"))
    assert allows(prompt, written(unit="it's", code="007"))
    assert not allows(prompt, written(code="007", on=True))
    assert not allows(prompt, written(code="007", unit="7", other=1))
    assert not allows(prompt, written(code="007", unit="7", other="7").replace("other", "unit"))


@pytest.mark.parametrize("format", NOT_JSON)
def test_a_schema_that_the_format_cannot_express_is_refused_only_if_it_is_strict(allows, format):
    schema = {"type": "object", "additionalProperties": {"type": "integer"}}
    call = FORMATS[format].write([("edit", '{"a": 1}')])
    assert allows(chat(format, [Tool("edit", None, schema, False)], is_required=True), call)
    with pytest.raises(InvalidRequest, match="parameters of edit cannot be followed: the format"):
        allows(chat(format, [Tool("edit", None, schema, True)]), call)


@pytest.mark.parametrize("format", FORMATS)
def test_a_custom_tool_is_held_to_its_grammar_and_leaves_the_others_free(allows, format):
    schema = {"type": "object", "properties": {"input": {"type": "string"}}}
    grammar = 'start: "Begin\\n" line+ "End" "\\n"?\nline: "+" /.*/ "\\n"'
    prompt = chat(format, [*TOOLS, Tool("patch", None, schema, False, grammar)])

    def written(name, **arguments):
        return FORMATS[format].write([(name, json.dumps(arguments))])

    patch = 'Begin\n+say("\\n")\nEnd\n'
    assert allows(prompt, written("patch", input=patch))
    assert read(prompt, [written("patch", input=patch)])[2] == [("patch", {"input": patch})]
    assert not allows(prompt, written("patch", input="Begin\nEnd"))
    assert allows(prompt, written("edit", unlisted=1)) == (not FORMATS[format].is_prompted)


@pytest.mark.parametrize("thinking", THINKING)
def test_a_shape_follows_the_thought_in_each_format(allows, thinking):
    tags, prompt = THINKING[thinking], chat("hermes", (), thinking=thinking)
    shape = StructuredOutputsParams(choice=["no"])
    reply = f"{tags.opener}Hm{tags.closer}{tags.answer_opener}"
    assert allows(prompt, f"{reply}no", shape)
    assert not allows(prompt, f"{reply}yes", shape)
    assert read(prompt, [f"{reply}no"]) == ("Hm", "no", [])


LINE = {"type": "object", "properties": {"line": {"type": "integer"}}, "required": ["line"]}
STRICT_EDIT = [Tool("edit", None, LINE, True)]


@pytest.mark.parametrize(
    ("spelling", "is_call"),
    [
        ('{"name":"edit","parameters":$}', True),
        ('\n{\n  "name": "edit",\n  "parameters": $}', True),
        ('{"type": "function", "name": "edit", "parameters": $}', True),
        ('{"parameters": $, "name": "edit"}', False),
        ('{"name":\t"edit", "parameters": $}', False),
    ],
)
def test_a_call_without_an_opener_is_checked_or_else_is_text(allows, spelling, is_call):
    prompt = chat("llama", STRICT_EDIT)
    right, wrong = (spelling.replace("$", each) for each in ('{"line": 7}', '{"line": "x"}'))
    assert allows(prompt, right)
    assert allows(prompt, wrong) != is_call
    expected = ("", "", [("edit", {"line": 7})]) if is_call else ("", right, [])
    assert read(prompt, list(right), streams=True) == expected


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("schema", [{"type": "object"}, {"properties": {"name": {}}}], ids=str)
def test_a_reply_is_either_a_shape_or_calls(allows, format, schema):
    prompt, shape = chat(format, STRICT_EDIT), StructuredOutputsParams(json=schema)
    right, wrong = (prompt.format.write([("edit", x)]) for x in ('{"line": 7}', '{"other": 7}'))
    assert allows(prompt, right, shape)
    assert not allows(prompt, wrong, shape)
    assert read(prompt, list(right), has_shape=True) == ("", "", [("edit", {"line": 7})])

    quoted = prompt.format.write([("edit", "{}")]).replace("\n", "")
    answer = json.dumps({"name": quoted if format != "harmony" else " to=functions.edit"})
    reply = prompt.thinking.format.answer_opener + answer
    assert allows(prompt, reply, shape)
    assert read(prompt, list(reply), has_shape=True) == ("", answer, [])
