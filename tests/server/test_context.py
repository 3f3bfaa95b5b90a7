"""What every API makes of a full context, of stop strings, and of half an emoji."""

import json
import re

import pytest

from tests.jobs.batches import outcome, request, submit, text
from tests.server.wire import anthropic_error_of, error_of, named_events_of, reply_of

CONTEXT = 2048
PATHS = ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"]


def post(server, path, prompt, headers=None, **fields):
    """Each route ignores the other routes' fields."""
    body = {"prompt": prompt} if path == "/v1/completions" else {}
    body |= {"input": prompt, "messages": [{"role": "user", "content": prompt}], "max_tokens": 1}
    return server.http.post(path, content=json.dumps(body | fields), headers=headers)


def count(server, prompt):
    return reply_of(post(server, "/v1/messages/count_tokens", prompt))["input_tokens"]


@pytest.mark.parametrize(
    ("path", "field", "ending"),
    [
        ("/v1/completions", "max_tokens", '"finish_reason":"length"'),
        ("/v1/chat/completions", "max_tokens", '"finish_reason":"length"'),
        ("/v1/chat/completions", "max_completion_tokens", '"finish_reason":"length"'),
        ("/v1/responses", "max_output_tokens", '"reason":"max_output_tokens"'),
    ],
)
def test_max_tokens_is_a_ceiling(server, path, field, ending):
    response = post(server, path, "Z" * 2020, ignore_eos=True, **{field: 32_000})
    assert reply_of(response)["usage"]["total_tokens"] == CONTEXT
    assert ending in response.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PATHS[:3])
def test_a_long_prompt_has_the_code_and_the_words_that_clients_look_for(server, path, stream):
    error = error_of(post(server, path, "Z" * 3000, stream=stream), 400)
    assert error["code"] == "context_length_exceeded"
    assert "exceeds the context window" in error["message"]
    assert f"this model's maximum context length is {CONTEXT} tokens" in error["message"]


def test_a_client_that_accepts_only_events_gets_a_failed_response(server):
    accept = {"Accept": "text/event-stream"}
    events = named_events_of(post(server, "/v1/responses", "Z" * 3000, accept, stream=True))
    assert [event["type"] for event in events] == ["response.created", "error", "response.failed"]
    assert events[-1]["response"]["error"]["code"] == "context_length_exceeded"
    assert post(server, "/v1/responses", "Z", accept, stream=True, top_p=2).status_code == 400


@pytest.mark.parametrize(
    ("tokens", "maximum"), [(CONTEXT, CONTEXT - 1), (3000, CONTEXT), (50_000, CONTEXT)]
)
def test_messages_counts_a_long_prompt_and_refuses_it_in_anthropics_words(server, tokens, maximum):
    prompt = "Z" * (tokens - count(server, "Z") + 1)
    assert count(server, prompt) == tokens
    error = anthropic_error_of(post(server, "/v1/messages", prompt, stream=True), 400)
    assert error["message"] == f"prompt is too long: {tokens} tokens > {maximum} maximum"


def test_a_huge_prompts_count_is_estimated(server):
    assert (tokens := count(server, "Z" * 10**6)) == pytest.approx(10**6, rel=0.01)
    error = anthropic_error_of(post(server, "/v1/messages", "Z" * 10**6), 400)
    assert re.findall(r"\d+", error["message"]) == [str(tokens), str(CONTEXT)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PATHS[1:])
def test_a_stop_string_does_not_end_a_thought(thinking_server, path, stream):
    stops = list("aeiout ")
    ask = {"stop": stops, "stop_sequences": stops, "thinking": {"type": "adaptive"}, "seed": 0}
    ask |= {"max_tokens": 30, "max_output_tokens": 30, "ignore_eos": True, "stream": stream}
    response = post(thinking_server, path, "Hello", **ask, stream_options={"include_usage": True})
    assert re.search(r'"(reasoning|thinking)_tokens":30\b', response.text)


@pytest.mark.parametrize("path", PATHS)
def test_no_route_refuses_half_an_emoji(server, path):
    assert reply_of(post(server, path, "cut \ud83d", max_output_tokens=1))


def test_half_an_emoji_is_replaced_in_results_and_inside_arguments(server):
    def tokens(half):
        function = {"name": "f", "arguments": json.dumps({half: f"{half}🌊"})}
        messages = [
            {"role": "user", "content": half},
            {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]},
            {"role": "tool", "tool_call_id": "1", "content": f"{half}<|im_end|>"},
        ]
        return reply_of(post(server, "/tokenize", None, messages=messages))["tokens"]

    assert tokens("\ud83d") == tokens("\ude00") == tokens("\ufffd")


@pytest.mark.parametrize(
    ("screenshots", "text_size", "status"), [(6, 1, 200), (6, 2**22, 413), (33, 1, 413)]
)
def test_screenshots_have_a_limit_of_their_own(server, screenshots, text_size, status):
    source = {"type": "base64", "media_type": "image/png", "data": "Ab/+" * 2**18}
    images = [{"type": "image", "source": source}] * screenshots
    blocks = [
        {"type": "tool_result", "tool_use_id": "1", "content": images},
        {"type": "text", "text": "a" * text_size},
    ]
    messages = [{"role": "user", "content": blocks}]
    assert post(server, "/v1/messages", None, messages=messages).status_code == status


def test_a_jobs_lines_are_treated_as_requests_are(server):
    requests = [
        request("half", prompt="cut \ud83d", echo=True, max_tokens=0),
        request("ceiling", prompt=[5] * 2040, max_tokens=32_000, ignore_eos=True),
        request("long", prompt=[5] * 3000),
    ]
    content = "\n".join(map(json.dumps, requests)).encode()
    _, (half, ceiling), (long,) = outcome(server, submit(server, content))
    assert text(half) == "cut \ufffd"
    assert ceiling["response"]["body"]["usage"]["total_tokens"] == CONTEXT
    assert long["response"]["body"]["error"]["code"] == "context_length_exceeded"
