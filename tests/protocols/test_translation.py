"""Replies and faults that a random model does not produce."""

from functools import partial

import pytest

from headway.exceptions import InvalidRequest
from headway.hosting.handle import prompt_parts
from headway.protocols.anthropic.writer import MessageWriter
from headway.protocols.openai.responses.body import ResponsesBody
from headway.protocols.openai.responses.writer import ResponseWriter
from headway.protocols.renderer import ReplyIdentity
from headway.protocols.segments import ReplyTranslator

USAGE = {
    "prompt_tokens": 5,
    "completion_tokens": 9,
    "prompt_tokens_details": {"cached_tokens": 0},
    "completion_tokens_details": {"reasoning_tokens": 1},
}
RESPONSES = partial(ResponseWriter, {}, {})
MESSAGES = partial(MessageWriter, max_tokens=9, shows_thinking=True)
IDENTITY = ReplyIdentity("model", "token", 0)


def whole(writer, finish_reason, message):
    reply = {"choices": [{"message": message, "finish_reason": finish_reason}], "usage": USAGE}
    return ReplyTranslator(writer(IDENTITY)).whole(reply)


def events(writer, finish_reason, *deltas):
    choices = [{"delta": delta, "finish_reason": None} for delta in deltas]
    choices[-1]["finish_reason"] = finish_reason
    chunks = [{"choices": [choice], "usage": None} for choice in choices]
    return ReplyTranslator(writer(IDENTITY)).events([*chunks, {"choices": [], "usage": USAGE}])


def calls(*functions):
    return {"tool_calls": [{"function": function} for function in functions]}


def test_thought_text_and_calls_become_items_in_their_order():
    streamed = events(
        RESPONSES,
        "length",
        {"reasoning": "Hm", "content": "Let me "},
        {"content": "see", **calls({"name": "f", "arguments": "{"})},
        {"content": "and", **calls({"arguments": "}"}, {"name": "g", "arguments": '{"a'})},
    )
    output = streamed[-1]["response"]["output"]
    texts = [item.get("arguments") or item["content"][0]["text"] for item in output]
    assert texts == ["Hm", "Let me see", "{}", "and", '{"a']
    assert [item["status"] for item in output] == ["completed"] * 4 + ["incomplete"]


def test_a_whole_call_is_complete_though_the_reply_is_not():
    response = whole(RESPONSES, "length", calls({"name": "f", "arguments": "{}"}))
    assert (response["status"], response["output"][0]["status"]) == ("incomplete", "completed")


def test_arguments_that_a_message_cannot_hold_are_text():
    message = whole(MESSAGES, "tool_calls", calls({"name": "f", "arguments": '{"a": 1e999}'}))
    assert message["content"] == [{"type": "text", "text": '{"a": 1e999}'}]
    assert message["stop_reason"] == "end_turn"


def test_a_fault_in_a_message_names_the_item_that_it_came_from():
    items = [{"role": role, "content": "a"} for role in ("developer", "user", "user", "system")]
    chat = ResponsesBody(instructions="Be brief", input=items).translate()
    with pytest.raises(InvalidRequest, match=r"would drop input\[3\]$"), chat.locating_errors():
        raise InvalidRequest("the template would drop messages[2]", "messages")


def test_each_format_leads_a_prompt_to_the_same_replica():
    turns = [{"role": "user", "content": "Hello"}]
    for body in ({"instructions": "Hi", "input": turns}, {"system": "Hi", "messages": turns}):
        assert list(prompt_parts(body)) == ["Hi", "Hello"]
    assert not list(prompt_parts({"input": ["texts", "to embed"]}))
