import json
import socket

import httpx
import openai
import pytest

from headway.protocols.openai.completions import MAX_CHOICES
from headway.protocols.parsing import MAX_BODY_BYTES, MAX_DEPTH
from tests.server.wire import error_of, legacy_completions, reply_of

JSON = {"content-type": "application/json"}


def short(value):
    return str(value)[:50]


@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        ({"messages": None}, "messages", "required"),
        ({"messages": []}, "messages", "messages"),
        ({"messages": "Hello"}, "messages", "list"),
        ({"messages": [{"content": "Hello"}]}, "messages[0].role", "required"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content", "a string"),
        ({"messages": [{"role": "user", "content": "Z" * 3000}]}, "messages", "2048"),
        ({"max_tokens": -1}, "max_tokens", "-1"),
        ({"max_completion_tokens": -1}, "max_completion_tokens", "-1"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "20"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs to be true"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage", "boolean"),
        ({"tools": [{"type": "function"}]}, "tools[0].function", "required"),
        ({"response_format": {"type": "xml"}}, "response_format.type", "json_schema"),
    ],
    ids=short,
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_chat_is_refused_by_the_name_that_the_client_used(
    server, fields, param, says, stream
):
    error = error_of(server.chat(**fields, stream=stream), 400)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert param in error["message"]
    assert says in error["message"]


@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        ({"prompt": ""}, "prompt", "at least 1 token"),
        ({"prompt": []}, "prompt", "at least 1 token"),
        ({"prompt": ["Hello", ""]}, "prompt[1]", "at least 1 token"),
        ({"prompt": ["Hello", 1]}, "prompt", "a list of token ids"),
        ({"prompt": [True]}, "prompt", "a list of token ids"),
        ({"prompt": [-1]}, "prompt", "-1"),
        ({"prompt": [2**70]}, "prompt", "415"),
        ({"prompt": [5] * 2049}, "prompt", "2048"),
        ({"prompt": ["a"] * MAX_CHOICES, "n": 2}, "prompt", str(MAX_CHOICES)),
        ({"prompt": ["a"] * 1000, "stop_token_ids": [1] * 501}, "stop_token_ids", "500,000"),
        ({"n": 0}, "n", "0"),
        ({"n": 10**9}, "n", "1000000000"),
        ({"max_tokens": "8"}, "max_tokens", "integer"),
        ({"max_tokens": 1.5}, "max_tokens", "integer"),
        ({"temperature": -1}, "temperature", "-1"),
        ({"temperature": 10**400}, "temperature", "number"),
        ({"top_p": 2}, "top_p", "1"),
        ({"logprobs": 21, "echo": True}, "logprobs", "20"),
        ({"logit_bias": {"tide": 1}}, "logit_bias", "token ids"),
        ({"logit_bias": {"9999": 1}}, "logit_bias", "9999"),
        ({"logit_bias": {"5": "up"}}, "logit_bias", "100"),
        ({"stop": [1]}, "stop", "a list of strings"),
        ({"priority": "asap"}, "priority", "interactive"),
        ({"priority": True}, "priority", "a number"),
        ({"suffix": "."}, "suffix", "not supported"),
    ],
    ids=short,
)
def test_a_bad_completion_is_refused_with_its_field_and_limit(server, fields, param, says):
    error = error_of(server.complete(**fields), 400)
    assert error["param"] == param
    assert param in error["message"]
    assert says in error["message"]


def test_an_image_is_refused_by_name(server):
    content = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]
    error = error_of(server.chat(messages=[{"role": "user", "content": content}]), 400)
    assert "image_url" in error["message"]


@pytest.mark.parametrize(
    ("body", "says"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "Hello"', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud800" "n": 1}', "not valid JSON"),
        (b'["\\ud800", ' + b"[" * 50_000, str(MAX_DEPTH)),
        (b'{"prompt": "Hello", "seed": ' + b"9" * 9000 + b"}", "not valid JSON"),
        (b'{"prompt": "Hello", "temperature": NaN}', "temperature"),
        (b'{"prompt": "Hello", "priority": 1e999}', "priority"),
        (b'["Hello"]', "must be a JSON object"),
        (b"[" * 50_000, str(MAX_DEPTH)),
    ],
    ids=short,
)
def test_a_malformed_body_is_a_400(server, body, says):
    response = server.http.post("/v1/completions", content=body, headers=JSON)
    assert says in error_of(response, 400)["message"]


@pytest.mark.parametrize(
    ("header", "value"),
    [("X-Priority", "asap"), ("X-Priority", "nan"), ("X-Timeout", "-1"), ("X-Timeout", "soon")],
)
def test_a_bad_header_is_refused_by_name(server, header, value):
    response = server.http.post("/v1/completions", json={"prompt": "a"}, headers={header: value})
    error = error_of(response, 400)
    assert error["param"] == header
    assert error["message"].startswith(f"{header} must be")


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    url = httpx.URL(server.url)
    head = f"POST /v1/completions HTTP/1.1\r\nContent-Length: {MAX_BODY_BYTES + 1}\r\n\r\n"
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(head.encode())
        assert connection.makefile("rb").readline().startswith(b"HTTP/1.1 413")


def test_an_oversized_body_of_unstated_length_is_refused(server):
    pieces = (b" " * 2**20 for _ in range(MAX_BODY_BYTES // 2**20 + 1))
    response = server.http.post("/v1/completions", content=pieces)
    assert "4 MiB" in error_of(response, 413)["message"]


def test_a_client_that_leaves_in_mid_body_logs_nothing(server):
    url = httpx.URL(server.url)
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
    assert reply_of(server.complete())["choices"]
    assert "Traceback" not in server.log()


def test_a_body_needs_no_content_type(server):
    response = server.http.post("/v1/completions", content=json.dumps({"prompt": "Hello"}))
    assert reply_of(response)["choices"]


@legacy_completions
def test_an_unknown_model_is_a_404_that_names_the_right_one(server):
    with pytest.raises(openai.NotFoundError, match="use 'model'") as raised:
        server.openai.completions.create(model="gpt-4", prompt="Hello")
    assert (raised.value.code, raised.value.param) == ("model_not_found", "model")


def test_the_routers_errors_have_openais_shape(server):
    assert "POST /v1/nothing" in error_of(server.http.post("/v1/nothing"), 404)["message"]
    wrong_method = server.http.get("/v1/completions")
    assert "GET /v1/completions" in error_of(wrong_method, 405)["message"]
    assert wrong_method.headers["allow"] == "POST"
