"""A trained model chooses to call a tool, and answers from the result, on each chat route."""

import json

import anthropic
import pytest

from tests.server.process import serving

pytestmark = pytest.mark.real_model

NAME, DESCRIPTION = "get_weather", "Gets the current weather in a city."
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "The city's name."}},
    "required": ["city"],
}
QUESTION = {"role": "user", "content": "What is the weather in Oslo right now?"}
RESULT = '{"temperature_celsius": 17, "sky": "foggy"}'
GREEDY = {"model": "model", "temperature": 0}


@pytest.fixture(scope="module")
def server():
    with serving("ibm-granite/granite-4.0-350m", "--max-model-len=2048") as server:
        yield server


def test_a_loop_over_chat(server):
    function = {"name": NAME, "description": DESCRIPTION, "parameters": SCHEMA}
    ask = GREEDY | {"tools": [{"type": "function", "function": function}]}
    first = server.openai.chat.completions.create(**ask, messages=[QUESTION])
    message = first.choices[0].message
    (call,) = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == (NAME, {"city": "Oslo"})

    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = server.openai.chat.completions.create(**ask, messages=[QUESTION, message, result])
    assert "17" in second.choices[0].message.content
    assert "think>" not in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_a_streamed_loop_over_responses(server):
    def respond(*items):
        tool = {"type": "function", "name": NAME, "description": DESCRIPTION, "parameters": SCHEMA}
        with server.openai.responses.stream(**GREEDY, tools=[tool], input=list(items)) as stream:
            return stream.get_final_response()

    output = respond(QUESTION).output
    assert json.loads(output[-1].arguments) == {"city": "Oslo"}
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": RESULT}
    assert "17" in respond(QUESTION, *output, result).output_text


def test_a_streamed_loop_over_messages(server):
    def respond(*messages):
        tool = {"name": NAME, "description": DESCRIPTION, "input_schema": SCHEMA}
        ask = {"model": "model", "max_tokens": 1000, "extra_body": GREEDY, "tools": [tool]}
        with (
            anthropic.Anthropic(base_url=server.url, api_key="none") as client,
            client.messages.stream(**ask, messages=list(messages)) as stream,
        ):
            return stream.get_final_message().content

    content = respond(QUESTION)
    assert content[-1].input == {"city": "Oslo"}
    result = {"type": "tool_result", "tool_use_id": content[-1].id, "content": RESULT}
    turns = {"role": "assistant", "content": content}, {"role": "user", "content": [result]}
    assert "17" in respond(QUESTION, *turns)[-1].text
