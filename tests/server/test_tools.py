"""Tools, shapes and thinking, through the official client."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.engine import templates
from tests.server.process import serving

ASK = {"model": "model", "messages": [{"role": "user", "content": "Hello"}], "seed": 0}


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Tromsø"]
    by_sea: bool


class Stay(pydantic.BaseModel):
    nights: int = pydantic.Field(ge=1, le=9)


TOOLS = [openai.pydantic_function_tool(Trip), openai.pydantic_function_tool(Stay)]


def test_the_client_parses_a_reply_into_its_type(server):
    reply = server.openai.chat.completions.parse(**ASK, response_format=Trip, n=3)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Trip] * 3


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_choice": ["true"]},
        {"guided_regex": "tru[e]"},
        {"guided_json": '{"const": true}'},
        {"guided_grammar": 'root ::= "true"'},
        {"structured_outputs": {"json": {"const": True}}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": True}}}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_each_spelling_shapes_chats_and_completions(server, fields):
    assert server.complete(**fields).json()["choices"][0]["text"] == "true"
    assert server.chat(**fields).json()["choices"][0]["message"]["content"] == "true"


def test_a_json_object_is_one(server):
    reply = server.chat(response_format={"type": "json_object"}, n=64, max_tokens=200, seed=0)
    ended = [each for each in reply.json()["choices"] if each["finish_reason"] == "stop"]
    assert {type(json.loads(each["message"]["content"])) for each in ended} == {dict}


def test_a_structured_output_may_quote_a_call(server):
    call = {"name": TOOLS[0]["function"]["name"], "arguments": {"unchecked": 1}}
    text = f"Write <tool_call>[{json.dumps(call)}]</tool_call>"
    (first,) = server.http.post("/tokenize", json={"prompt": "W"}).json()["tokens"]
    shape = {"structured_outputs": {"choice": [text]}, "logit_bias": {first: 100}}
    (choice,) = server.chat(tools=TOOLS, **shape, max_tokens=200).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (text, "stop")


def test_calls_stream_as_they_come_whole_and_can_be_sent_back(server):
    (end_of_calls,) = server.http.post("/tokenize", json={"prompt": "]"}).json()["tokens"]
    ask = ASK | {"tools": TOOLS, "tool_choice": "required", "n": 8, "logit_bias": {end_of_calls: 2}}
    whole = ChatCompletion.model_validate(server.chat(**ask, max_tokens=None).json(), strict=True)
    with server.openai.chat.completions.stream(**ask) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.get_final_completion()
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)

    def calls(reply):
        return [
            [(c.function.name, c.function.arguments) for c in each.message.tool_calls]
            for each in reply.choices
        ]

    assert calls(whole) == calls(streamed)
    assert {each.finish_reason for each in whole.choices + streamed.choices} == {"tool_calls"}
    ids = [call.id for each in streamed.choices for call in each.message.tool_calls]
    assert len(set(ids)) == len(ids) > 8
    assert sum(bool(chunk.choices[0].delta.tool_calls) for chunk in chunks) > 2 * len(ids)

    message = streamed.choices[0].message
    assert isinstance(message.tool_calls[0].function.parsed_arguments, Trip | Stay)
    results = [{"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in message.tool_calls]
    for own in (message, whole.choices[0].message):
        again = ASK | {"messages": [*ASK["messages"], own, *results], "tools": TOOLS}
        assert server.openai.chat.completions.create(**again, max_tokens=1).usage.completion_tokens


def test_a_custom_tool_gets_text_that_fits_its_grammar(server):
    grammar = {"syntax": "regex", "definition": '"[a-z]{3}"/\n'}
    custom = {"name": "quote", "format": {"type": "grammar", "grammar": grammar}}
    tool = {"type": "custom", "custom": custom}
    ask = ASK | {"tools": [*TOOLS, tool], "tool_choice": tool}
    reply = ChatCompletion.model_validate(server.chat(**ask, max_tokens=None).json(), strict=True)
    (call,) = (message := reply.choices[0].message).tool_calls
    assert (call.type, call.custom.name) == ("custom", "quote")
    assert re.fullmatch(grammar["definition"], call.custom.input)

    chunks = server.openai.chat.completions.create(**ask, stream=True)
    pieces = [each.custom for chunk in chunks for each in chunk.choices[0].delta.tool_calls or ()]
    assert "".join(piece["input"] for piece in pieces) == call.custom.input

    result = {"role": "tool", "tool_call_id": call.id, "content": "ok"}
    again = ask | {"messages": [*ASK["messages"], message, result], "max_tokens": 1}
    usage = server.openai.chat.completions.create(**again).usage
    assert usage.prompt_tokens > reply.usage.total_tokens


def test_a_named_tool_is_called_once_and_none_is_not_offered(server):
    named = {"type": "function", "function": {"name": "Stay"}}
    for choice in server.chat(tools=TOOLS, tool_choice=named, n=4, max_tokens=99).json()["choices"]:
        (call,) = choice["message"]["tool_calls"]
        Stay.model_validate_json(call["function"]["arguments"])
        assert choice["message"]["content"] is None
    without = server.chat(tools=TOOLS, tool_choice="none", seed=0).json()
    assert without["choices"] == server.chat(seed=0).json()["choices"]


def test_a_call_that_is_cut_short_is_text(server):
    (choice,) = server.chat(tools=TOOLS, tool_choice="required", max_tokens=20).json()["choices"]
    assert (choice["finish_reason"], "tool_calls" in choice["message"]) == ("length", False)
    assert choice["message"]["content"].startswith("<tool_call>")


def function(**fields):
    return [{"type": "function", "function": {"name": "f", **fields}}]


ONE = {"properties": {"a": {"type": "array", "contains": {"const": 1}}}}


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"tools": function(parameters=ONE, strict=True)}, "tools", "contains"),
        ({"tools": function(parameters={"type": "string"})}, "tools", "parameters of f"),
        ({"tools": function(name='a"b')}, "tools[0].function.name", "letters"),
        ({"tools": function() * 2}, "tools", "more than once"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "web_search"),
        ({"tool_choice": "required"}, "tool_choice", "tools lacks"),
        ({"tools": TOOLS, "tool_choice": function()[0]}, "tool_choice", "asks for f"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema", "req"),
        ({"guided_json": ONE}, "guided_json", "contains"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex", "only one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_names_its_field(server, fields, param, cause):
    error = server.chat(**fields).json()["error"]
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert cause in error["message"]


def test_a_tool_that_is_not_strict_may_have_any_schema(server):
    for parameters in (ONE, {"$ref": "#/nowhere"}):
        assert server.chat(tools=function(parameters=parameters), tool_choice="required").is_success


def test_thinking_is_apart_from_the_answer_and_can_be_turned_off(tmp_path):
    model = templates.write_with_template(tmp_path, templates.THINKING)
    with serving(model, "--stages=2") as server:
        reply = server.chat(seed=0, max_tokens=9, ignore_eos=True).json()
        message = reply["choices"][0]["message"]
        assert message["reasoning_content"] == message["reasoning"] != message["content"] == ""
        assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == 9
        ask = ASK | {"max_tokens": 9, "stream": True, "extra_body": {"ignore_eos": True}}
        deltas = [
            c.choices[0].delta.to_dict() for c in server.openai.chat.completions.create(**ask)
        ]
        assert "".join(each.get("reasoning", "") for each in deltas) == message["reasoning"]

        for off in (
            {"reasoning_effort": "none"},
            {"chat_template_kwargs": {"enable_thinking": False}},
        ):
            message = server.chat(guided_choice=["no"], **off).json()["choices"][0]["message"]
            assert message == {"role": "assistant", "content": "no", "refusal": None}
