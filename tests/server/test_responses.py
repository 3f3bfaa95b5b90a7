"""/v1/responses, through the official client."""

import itertools
import re

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from headway.protocols.openai.responses.body import ResponsesBody
from tests.server.test_tools import Stay, Trip
from tests.server.wire import error_of, named_events_of, reply_of, strictly

ASK = {"model": "model", "input": "Hello", "extra_body": {"seed": 0}}
TOOLS = [openai.pydantic_function_tool(Trip), openai.pydantic_function_tool(Stay)]
FUNCTION = {"type": "function", "name": "Stay", "parameters": Stay.model_json_schema()}
GRAMMAR = r'''start: "port " /["a-z]{1,5}/ "\\é\n"'''
PORT_REGEX = r'port ["a-z]{1,5}\\é\n'
PORT = {
    "type": "custom",
    "name": "port",
    "format": {"type": "grammar", "syntax": "lark", "definition": GRAMMAR},
}
HOTEL = {"type": "namespace", "name": "mcp__hotel", "description": "Rooms", "tools": [FUNCTION]}
WEB = {"type": "web_search"}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": Stay.model_json_schema()}
FOUND = {"type": "tool_search_output", "call_id": "s", "execution": "client", "tools": [HOTEL]}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def post(server, **fields):
    body = {"input": "Hello", "max_output_tokens": 6, "seed": 0, **fields}
    return server.http.post("/v1/responses", json=body)


def check_custom_status(item):
    """The client's type lacks a custom call's `status`, which OpenAI sends too."""
    if item.get("type") == "custom_tool_call":
        assert item.pop("status") in ("in_progress", "completed")


def checked(response):
    """The client's type lacks `store`, which OpenAI sends too."""
    assert response.pop("store") is False
    for item in response["output"]:
        check_custom_status(item)
    return strictly(Response, response)


def whole(server, **fields):
    return checked(reply_of(post(server, **fields)))


def streamed(server, **fields):
    """The events' types without repeats, and the last one's response."""
    events = named_events_of(post(server, stream=True, **fields))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    responses = [checked(event["response"]) for event in events if "response" in event]
    for event in events:
        check_custom_status(event.get("item", {}))
        EVENT.validate_python(event, strict=True, extra="forbid")
    for item in events[-1]["response"]["output"]:
        deltas = [each.get("delta", "") for each in events if each.get("item_id") == item["id"]]
        text = item["content"][0]["text"] if "content" in item else item.get("input")
        assert "".join(deltas) == (
            item["arguments"] if item["type"] == "function_call" else text or ""
        )
    types = [event["type"].removeprefix("response.") for event in events]
    return [name for name, _ in itertools.groupby(types)], responses[-1]


def test_a_response_is_the_chat_that_it_stands_for(server):
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hello"}]
    chat = reply_of(server.chat(messages=messages, max_tokens=6, seed=0, verbosity="low"))
    parts = [{"type": "input_text", "text": "Hello"}]
    for fields in (
        {"instructions": "Be brief", "store": False, "include": ["reasoning.encrypted_content"]},
        {"instructions": "Be brief", "truncation": "auto"},
        {"input": [messages[0] | {"role": "developer"}, {"role": "user", "content": parts}]},
    ):
        response = whole(server, **fields)
        assert response.output_text == chat["choices"][0]["message"]["content"]
        assert response.usage.input_tokens == chat["usage"]["prompt_tokens"]
        assert response.usage.total_tokens == chat["usage"]["total_tokens"]


def test_a_stream_has_every_event_and_ends_incomplete_at_the_limit(server):
    types, response = streamed(server)
    assert types == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "incomplete"),
    ]
    assert response.status == response.output[0].status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"
    assert response.output_text == whole(server).output_text != ""


def test_an_empty_reply_is_still_a_message(server):
    assert [item.type for item in streamed(server, max_output_tokens=0)[1].output] == ["message"]


def test_the_client_parses_a_reply_into_its_type(server):
    parsed = server.openai.responses.parse(**ASK, text_format=Trip)
    with server.openai.responses.stream(**ASK, text_format=Trip) as stream:
        assert stream.get_final_response().output_parsed == parsed.output_parsed
    assert (type(parsed.output_parsed), parsed.status) == (Trip, "completed")
    shape = {"type": "json_schema", "name": "yes", "schema": {"const": True}}
    assert whole(server, text={"format": shape}).output_text == "true"
    assert whole(server, text={"format": {"type": "json_object"}}).output_text.startswith("{")


def test_calls_stream_as_they_come_whole_and_can_be_sent_back(server):
    ask = ASK | {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    calls = server.openai.responses.parse(**ask).output
    with server.openai.responses.stream(**ask) as stream:
        (again,) = stream.get_final_response().output
    assert [call.parsed_arguments for call in calls] == [again.parsed_arguments]
    assert isinstance(again.parsed_arguments, Trip | Stay)

    results = [
        {"type": "function_call_output", "call_id": each.call_id, "output": "ok"} for each in calls
    ]
    items = [{"role": "user", "content": "Hello"}, *calls, *results]
    assert server.openai.responses.create(**ASK | {"input": items}, max_output_tokens=1).output


def test_parallel_calls_are_items_of_their_own(server):
    ask = {"tools": [FUNCTION], "tool_choice": "required", "max_output_tokens": 150}
    outputs = [streamed(server, **ask, seed=seed)[1].output for seed in range(4)]
    calls = [item for item in max(outputs, key=len) if item.type == "function_call"]
    assert len({call.call_id for call in calls}) == len(calls) > 1


@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": {"type": "function", "name": "Stay"}},
        {
            "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [FUNCTION]},
            "parallel_tool_calls": False,
        },
    ],
    ids=["named", "allowed"],
)
def test_a_chosen_function_is_called(server, fields):
    tools = [FUNCTION | {"name": "Other"}, FUNCTION | {"strict": True}]
    types, response = streamed(server, tools=tools, max_output_tokens=None, **fields)
    assert types[2:] == [
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        *("output_item.done", "completed"),
    ]
    (call,) = response.output
    assert (call.name, call.status) == ("Stay", "completed")
    assert Stay.model_validate_json(call.arguments)


def test_a_call_comes_back_with_its_namespace_and_hosted_tools_are_not_offered(server):
    tools = [FUNCTION, WEB, HOTEL, {"type": "tool_search"}]
    choice = {"type": "function", "name": "mcp__hotel.Stay"}
    ask = {"tool_choice": choice, "max_output_tokens": None, "text": {"verbosity": "low"}}
    _, response = streamed(server, tools=tools, **ask)
    (call,) = response.output
    assert (call.type, call.namespace, call.name) == ("function_call", "mcp__hotel", "Stay")
    assert Stay.model_validate_json(call.arguments)
    assert [tool.type for tool in response.tools] == ["function", "namespace"]
    assert response.usage == whole(server, tools=[FUNCTION, HOTEL], **ask).usage.model_copy(
        update={"input_tokens_details": response.usage.input_tokens_details}
    )


@pytest.mark.parametrize(
    "format",
    [PORT["format"], {"type": "grammar", "syntax": "regex", "definition": PORT_REGEX}],
    ids=["lark", "regex"],
)
def test_a_custom_tool_is_held_to_its_grammar_and_its_call_can_be_sent_back(server, format):
    tools = [HOTEL | {"tools": [FUNCTION, PORT | {"format": format}]}]
    ask = {"tools": tools, "tool_choice": {"type": "custom", "name": "port"}}
    types, response = streamed(server, **ask, max_output_tokens=None)
    assert types[2:] == [
        *("output_item.added", "custom_tool_call_input.delta", "custom_tool_call_input.done"),
        *("output_item.done", "completed"),
    ]
    (call,) = response.output
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "mcp__hotel", "port")
    assert re.fullmatch(PORT_REGEX, call.input)
    assert whole(server, **ask, max_output_tokens=None).output[0].input == call.input

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "ok"}
    items = [{"role": "user", "content": "Hello"}, call.to_dict(), result]
    assert whole(server, tools=tools, input=items).usage.input_tokens > response.usage.total_tokens


def test_a_tool_that_a_search_found_is_called_and_the_prompt_stays_cached(server):
    ask = {"tools": [SEARCH], "tool_choice": "required", "parallel_tool_calls": False}
    types, first = streamed(server, **ask, max_output_tokens=None)
    (search,) = first.output
    assert types[2:] == ["output_item.added", "output_item.done", "completed"]
    assert (search.type, search.execution) == ("tool_search_call", "client")
    assert Stay.model_validate(search.arguments)

    found = FOUND | {"call_id": search.call_id}
    items = [{"role": "user", "content": "Hello"}, search.to_dict(), found]
    ask["tool_choice"] = {"type": "function", "name": "Stay"}
    second = whole(server, **ask, input=items, max_output_tokens=None)
    assert [(call.namespace, call.name) for call in second.output] == [("mcp__hotel", "Stay")]
    assert second.usage.input_tokens_details.cached_tokens > 0.9 * first.usage.input_tokens


def test_an_image_that_was_refused_does_not_end_the_conversation(server):
    assert whole(server, input=[*part("input_image"), {"role": "user", "content": "Hi"}]).output


def test_items_make_the_prompt_that_a_chat_would(server):
    call = {"name": "Stay", "arguments": '{"nights": 2}'}
    items = [
        {"role": "user", "content": "Hello"},
        *whole(server).to_dict()["output"],
        {"type": "function_call", "call_id": "a", **call},
        {"type": "function_call_output", "call_id": "a", "output": "booked"},
    ]
    said = items[1]["content"][0]["text"]
    messages = [
        items[0],
        {"role": "assistant", "content": said, "tool_calls": [{"id": "a", "function": call}]},
        {"role": "tool", "tool_call_id": "a", "content": "booked"},
    ]
    chat = reply_of(server.chat(messages=messages, max_tokens=6, seed=0))
    response = whole(server, input=items)
    assert response.usage.input_tokens == chat["usage"]["prompt_tokens"]
    assert response.output_text == chat["choices"][0]["message"]["content"]


def test_thinking_is_a_reasoning_item_that_can_be_sent_back(thinking_server):
    types, response = streamed(thinking_server, ignore_eos=True)
    assert {"reasoning_text.delta", "reasoning_text.done"} < set(types)
    (item,) = response.output
    assert item.content == whole(thinking_server, ignore_eos=True).output[0].content
    assert (item.type, response.usage.output_tokens_details.reasoning_tokens) == ("reasoning", 6)
    assert (item.summary, item.encrypted_content) == ([], None)

    hello = {"role": "user", "content": "Hello"}
    off = whole(thinking_server, input=[hello, item.to_dict(), hello], reasoning={"effort": "none"})
    assert [each.type for each in off.output] == ["message"]


def test_thinking_comes_back_from_whichever_field_a_client_keeps(thinking_server):
    ask = {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    types, response = streamed(thinking_server, ignore_eos=True, **ask)
    assert types[3:-2] == [
        *("reasoning_summary_part.added", "reasoning_summary_text.delta"),
        *("reasoning_summary_text.done", "reasoning_summary_part.done"),
    ]
    (item,) = whole(thinking_server, ignore_eos=True, **ask).to_dict()["output"]
    assert response.output[0].to_dict() | {"id": item["id"]} == item
    for key in ("content", "summary", "encrypted_content"):
        later = ResponsesBody(input=[{"type": "reasoning", key: item[key]}])
        (message,) = later.translate().chat["messages"]
        assert message["reasoning_content"] == item["content"][0]["text"]


def part(kind):
    return [{"role": "user", "content": [{"type": "input_text", "text": "a"}, {"type": kind}]}]


ONE = {"type": "array", "contains": {"const": 1}}
BROKEN = PORT | {"format": PORT["format"] | {"definition": "start: missing"}}


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"conversation": {"id": "conv_1"}}, "conversation", "not supported"),
        ({"background": True}, "background", "not supported"),
        ({"truncation": "oldest"}, "truncation", "disabled"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"tools": [FUNCTION | {"type": "fn"}]}, "tools[0]", "function, custom or namespace"),
        ({"tools": [{"name": "f"}]}, "tools[0].type", "required"),
        ({"tools": [PORT | {"format": {"type": "grammar"}}]}, "tools[0].format.syntax", "required"),
        ({"tools": [HOTEL | {"tools": [HOTEL]}]}, "tools[0].tools[0].type", "function or custom"),
        (
            {"input": [FOUND | {"tools": [{"type": "custom"}]}]},
            "input[0].tools[0].name",
            "required",
        ),
        ({"input": [{"type": "function_output"}]}, "input[0]", "function_call_output"),
        ({"tools": [FUNCTION | {"name": "a b"}]}, "tools[0].name", "letters"),
        ({"tools": [BROKEN]}, "tools", "the grammar of port"),
        ({"tools": [FUNCTION] * 2}, "tools", "more than once"),
        ({"tools": [WEB], "tool_choice": WEB}, "tool_choice", "web_search, a hosted tool"),
        ({"tools": [PORT], "tool_choice": PORT | {"name": "g"}}, "tool_choice", "g, which tools"),
        ({"tool_choice": "required"}, "tool_choice", "tools lacks"),
        ({"input": part("input_image")}, "input[0].content[1]", "'image_url'"),
        ({"input": part("input_audio")}, "input[0].content[1]", "reads only text"),
        ({"input": part("input_file")}, "input[0].content[1]", "reads only text"),
        ({"input": part("input_text")}, "input[0].content[1].text", "a string"),
        ({"input": [{"role": ["tool"]}]}, "input[0].role", "assistant"),
        ({"input": [{"type": "function_call"}]}, "input[0].call_id", "a string"),
        ({"input": []}, "input", "at least one"),
        ({"input": "tide " * 9000}, "input", "context length"),
        ({"input": "tide " * 9000, "truncation": "auto"}, "input", "context length"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        ({"text": {"format": {"type": "json_schema", "schema": ONE}}}, "text.format", "contains"),
        ({"temperature": -1}, "temperature", "from 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_names_its_field(server, fields, param, cause):
    error = error_of(post(server, **fields), 400)
    assert (error["param"], error["message"][: len(param)]) == (param, param)
    assert cause in error["message"]
