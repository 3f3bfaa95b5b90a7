"""/v1/messages, through the official client."""

import itertools

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, MessageTokensCount, RawMessageStreamEvent

from headway.protocols.anthropic.body import MessagesBody
from tests.server.test_tools import Stay, Trip
from tests.server.wire import anthropic_error_of, named_events_of, reply_of, strictly

HELLO = {"role": "user", "content": "Hello"}
ASK = {"model": "model", "messages": [HELLO], "max_tokens": 1000, "extra_body": {"seed": 0}}
TOOLS = [{"name": each.__name__, "input_schema": each.model_json_schema()} for each in (Trip, Stay)]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def connect(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)


@pytest.fixture
def client(server):
    with connect(server) as client:
        yield client


def post(server, path="/v1/messages", **fields):
    return server.http.post(path, json={"messages": [HELLO], "max_tokens": 6, "seed": 0, **fields})


def whole(server, **fields):
    return strictly(Message, reply_of(post(server, **fields)))


def event_types(server, **fields):
    """Without repeats. A block's deltas go by their own types."""
    events = named_events_of(post(server, stream=True, **fields))
    for event in events:
        EVENT.validate_python(event, strict=True, extra="forbid")
    types = [event.get("delta", {}).get("type", event["type"]) for event in events]
    return [name for name, _ in itertools.groupby(types)]


def around(*deltas):
    block = ["content_block_start", *deltas, "content_block_stop"]
    return ["message_start", *block, "message_delta", "message_stop"]


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_message_is_the_chat_that_it_stands_for(server):
    call = {"id": "a", "function": {"name": "Stay", "arguments": '{"nights": 2}'}}
    turns = [
        {"role": "system", "content": "Be brief"},
        HELLO,
        {"role": "assistant", "content": "Wait", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Error:\nfull"},
        {"role": "user", "content": "Well?"},
    ]
    use = {"type": "tool_use", "id": "a", "name": "Stay", "input": {"nights": 2}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "full", "is_error": True}
    fields = {
        "system": [{"type": "text", "text": "Be brief", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            HELLO,
            {"role": "assistant", "content": [{"type": "text", "text": "Wait"}, use]},
            {"role": "user", "content": [result, {"type": "text", "text": "Well?"}]},
        ],
    }
    chat = reply_of(server.chat(messages=turns, max_tokens=6, seed=0))
    message = whole(server, **fields)
    count = reply_of(post(server, "/v1/messages/count_tokens", **fields))

    assert message.content[0].text == chat["choices"][0]["message"]["content"]
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 6)
    assert message.usage.cache_read_input_tokens > 0
    assert prompt_tokens(message) == chat["usage"]["prompt_tokens"]
    assert strictly(MessageTokensCount, count).input_tokens == prompt_tokens(message)


def test_an_agents_prompt_is_cached_past_its_billing_header_and_its_screenshot(server):
    def fields(stamp):
        texts = f"x-anthropic-billing-header: cc_version=2; cch={stamp};", "Be an agent. " * 20
        result = {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}
        turns = [HELLO, CALLING, {"role": "user", "content": [result]}]
        return {"system": [{"type": "text", "text": text} for text in texts], "messages": turns}

    total = prompt_tokens(whole(server, **fields("a")))
    start, *_, end, _ = named_events_of(
        post(server, "/v1/messages?beta=true", **fields("b" * 20), stream=True)
    )
    assert end["usage"]["input_tokens"] + end["usage"]["cache_read_input_tokens"] == total
    assert end["usage"]["cache_read_input_tokens"] >= 0.9 * total
    assert start["message"]["usage"] == {"input_tokens": total, "output_tokens": 0}
    count = post(server, "/v1/messages/count_tokens", **fields("c" * 40))
    assert reply_of(count) == {"input_tokens": total}


def test_a_stream_has_every_event_and_ends_at_a_stop_sequence(server, client):
    assert event_types(server) == around("text_delta")
    assert event_types(server, max_tokens=0) == around()
    text = whole(server).content[0].text
    ask = ASK | {"stop_sequences": [stop := text[3:6]]}
    with client.messages.stream(**ask) as stream:
        for message in (stream.get_final_message(), client.messages.create(**ask)):
            assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", stop)
            assert message.content[0].text == text.partition(stop)[0]


def test_max_tokens_may_exceed_the_context(server):
    message = whole(server, system="a " * 1000, max_tokens=10**6, ignore_eos=True)
    assert message.stop_reason == "model_context_window_exceeded"
    assert prompt_tokens(message) + message.usage.output_tokens == 2048


def test_the_client_parses_a_reply_into_its_type(client):
    parsed = client.messages.parse(**ASK, output_format=Trip)
    with client.messages.stream(**ASK, output_format=Trip) as stream:
        assert stream.get_final_message().parsed_output == parsed.parsed_output
    assert (type(parsed.parsed_output), parsed.stop_reason) == (Trip, "end_turn")


def test_calls_stream_as_they_come_whole_and_can_be_sent_back(client):
    ask = ASK | {"tools": TOOLS, "tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    message = client.messages.create(**ask)
    with client.messages.stream(**ask) as stream:
        again = stream.get_final_message()
    assert [call.input for call in message.content] == [again.content[0].input]
    assert message.stop_reason == again.stop_reason == "tool_use"

    results = [{"type": "tool_result", "tool_use_id": each.id} for each in again.content]
    turns = [{"role": "assistant", "content": again.content}, {"role": "user", "content": results}]
    later = {"model": "model", "messages": [HELLO, *turns], "tools": TOOLS}
    count = client.messages.count_tokens(**later).input_tokens
    assert prompt_tokens(client.messages.create(**later, max_tokens=1)) == count
    assert count > prompt_tokens(message)


def test_parallel_calls_are_blocks_of_their_own(client):
    ask = ASK | {"tools": TOOLS, "tool_choice": {"type": "any"}, "max_tokens": 150}
    contents = []
    for seed in range(4):
        with client.messages.stream(**ask | {"extra_body": {"seed": seed}}) as stream:
            contents.append(stream.get_final_message().content)
    calls = [block for block in max(contents, key=len) if block.type == "tool_use"]
    assert len({call.id for call in calls}) == len(calls) > 1


def test_a_named_tool_is_called_once_and_none_is_not_offered(server):
    named = {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "Stay"}, "max_tokens": 200}
    (call,) = whole(server, **named).content
    assert (call.name, type(Stay(**call.input))) == ("Stay", Stay)
    assert event_types(server, **named) == around("input_json_delta")
    assert whole(server, tools=TOOLS, tool_choice={"type": "none"}).content == whole(server).content


def test_thinking_is_a_block_that_must_be_asked_for_and_can_be_sent_back(thinking_server):
    on = {"thinking": {"type": "enabled", "budget_tokens": 1024}, "ignore_eos": True}
    assert event_types(thinking_server, **on) == around("thinking_delta", "signature_delta")
    message = whole(thinking_server, **on)
    (block,) = message.content
    assert (bool(block.thinking), message.usage.output_tokens_details.thinking_tokens) == (True, 6)

    hidden = on | {"thinking": {"type": "adaptive", "display": "omitted"}}
    assert event_types(thinking_server, **hidden) == around("signature_delta")
    (unseen,) = whole(thinking_server, **hidden).content
    assert unseen.thinking == ""
    later = {"max_tokens": 1, "messages": [{"role": "assistant", "content": [unseen.to_dict()]}]}
    (message,) = MessagesBody(**later).translate().chat["messages"]
    assert message["reasoning_content"] == block.thinking

    turns = [HELLO, {"role": "assistant", "content": [block.to_dict()]}, HELLO]
    assert [each.type for each in whole(thinking_server, messages=turns).content] == ["text"]


def test_thinking_ends_at_its_budget(thinking_server):
    thinking = {"type": "enabled", "budget_tokens": 5}
    ask = {"thinking": thinking, "tools": TOOLS, "tool_choice": {"type": "tool", "name": "Stay"}}
    message = whole(thinking_server, **ask, max_tokens=99)
    assert [block.type for block in message.content] == ["thinking", "tool_use"]


def test_a_last_turn_of_the_assistants_is_continued(server):
    turns = [HELLO, {"role": "assistant", "content": "Well,"}]
    chat = {"messages": turns, "continue_final_message": True}
    prompt = reply_of(server.http.post("/tokenize", json=chat))["tokens"]
    text = reply_of(server.complete(prompt=prompt, max_tokens=6, seed=0))["choices"][0]["text"]
    count = reply_of(post(server, "/v1/messages/count_tokens", messages=turns))["input_tokens"]
    assert (whole(server, messages=turns).content[0].text, count) == (text, len(prompt))
    unreadable = {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "a"}]}
    assert whole(server, messages=[HELLO, unreadable]).content == whole(server).content


def saying(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


ONE = {"type": "json_schema", "schema": {"type": "array", "contains": {"const": 1}}}
CALLING = {
    "role": "assistant",
    "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}],
}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}


@pytest.mark.parametrize(
    ("fields", "field", "cause"),
    [
        ({"max_tokens": None}, "max_tokens", "required"),
        ({"max_tokens": -1}, "max_tokens", "0"),
        ({"messages": []}, "messages", "at least 1"),
        (saying({"type": "image"}), "messages[0].content[0].source", "an object"),
        (saying({"type": "text", "text": "See"}, IMAGE), "messages[0].content[1]", "only text"),
        (saying({"type": "hologram"}), "messages[0].content[0]", "'hologram'"),
        (saying({"type": "tool_result"}), "messages[0].content[0].tool_use_id", "a string"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role", "assistant"),
        ({"messages": [HELLO, CALLING]}, "messages[1].content[0]", "result"),
        ({"thinking": {"budget_tokens": -1}}, "thinking.budget_tokens", "from 0"),
        ({"system": [{"type": "text"}]}, "system[0].text", "a string"),
        ({"tools": [WEB_SEARCH], "tool_choice": {"name": "web_search"}}, "tool_choice", "lacks"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type", "input_schema"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].type", "input_schema"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema", "required"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice.name", "required"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences", "at most 64"),
        ({"output_config": {"format": ONE}}, "output_config.format", "contains"),
        ({"mcp_servers": [{}]}, "mcp_servers", "not supported"),
        ({"thread": {"type": "continue", "previous_message_id": "a"}}, "thread", "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_names_its_field(server, fields, field, cause):
    error = strictly(ErrorResponse, post(server, **fields).json()).error
    assert (error.type, error.message.split()[0].rstrip(":")) == ("invalid_request_error", field)
    assert cause in error.message


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
def test_every_error_has_anthropics_shape(server, path):
    http = server.http
    replies = [
        (http.post(path, content="{"), 400, "invalid_request_error"),
        (http.post(path, json={}, headers={"X-Priority": "soon"}), 400, "invalid_request_error"),
        (post(server, path, model="other"), 404, "not_found_error"),
        (http.post(f"{path}/batches"), 404, "not_found_error"),
        (http.get(path), 405, "invalid_request_error"),
        (post(server, path, system="a" * 2**22), 413, "request_too_large"),
        (http.post(path, json=ASK, headers={"X-Timeout": "0"}), 504, "timeout_error"),
    ]
    for response, status, kind in replies:
        assert anthropic_error_of(response, status)["type"] == kind
