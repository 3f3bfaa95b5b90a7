import json
import socket
import threading

import pytest
import uvloop

from headway.bench.client import (
    BenchClient,
    RequestShape,
    TimedBytes,
    TimedReply,
    Timing,
    read_timing,
)
from headway.exceptions import HeadwayError, InvalidRequest

REQUEST = RequestShape(prompt_tokens=8, output_tokens=4, priority=10)


def complete(url, **options):
    return uvloop.run(BenchClient(url, **options).complete(REQUEST))


def failure(url, **options):
    with pytest.raises(HeadwayError) as raised:
        complete(url, **options)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def test_a_request_is_streamed_greedy_and_for_the_first_listed_model(fake_server):
    complete(fake_server.url)
    [body] = fake_server.bodies
    assert len(body.pop("prompt")) == 8
    assert body == {
        "model": "first-model",
        "max_tokens": 4,
        "priority": 10,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


@pytest.mark.parametrize(
    ("suffix", "root"),
    [("", "/v1"), ("/", "/v1"), ("/v1", "/v1"), ("/v1/", "/v1"), ("/proxy/v1", "/proxy/v1")],
)
def test_the_url_works_with_or_without_v1(fake_server, suffix, root):
    complete(fake_server.url + suffix)
    assert fake_server.paths == [f"{root}/models", f"{root}/completions"]


def test_a_named_model_is_not_looked_up_and_the_key_is_sent(fake_server):
    complete(fake_server.url, model="mine", api_key="secret")
    assert fake_server.paths == ["/v1/completions"]
    assert fake_server.keys == ["Bearer secret"]
    assert fake_server.bodies[0]["model"] == "mine"


def test_a_second_run_sends_other_prompts(fake_server):
    complete(fake_server.url)
    complete(fake_server.url)
    first, second = fake_server.bodies
    assert first["prompt"] != second["prompt"]


def test_tokens_are_timed_when_their_lines_are_whole():
    pieces = [
        TimedBytes(1.0, b': keep-alive\r\n\r\ndata: {"choices": [{"te'),
        TimedBytes(2.0, b'xt": "\xe2"}]}\r\n\r\n'),
        TimedBytes(3.0, b'data:{"choices": [{"text": ""}]}\n\n'),
        TimedBytes(4.0, b'data: {"usage": {"prompt_tokens": 8, "completion_tokens": 2}}\n\n'),
        TimedBytes(5.0, b"data: [DONE]\n\n"),
    ]
    timing = read_timing(TimedReply(0.5, 200, pieces), prompt_tokens=8, output_tokens=2)
    assert timing == Timing(sent=0.5, first_token=2.0, last_token=3.0)


def test_the_last_event_needs_no_blank_line_but_must_be_a_whole_line():
    def read(last):
        pieces = [TimedBytes(1.0, b'data: {"choices": [{}]}\n\n'), TimedBytes(2.0, last)]
        return read_timing(TimedReply(0.5, 200, pieces), prompt_tokens=8, output_tokens=2)

    last = b'data: {"choices": [{}], "usage": {"prompt_tokens": 8, "completion_tokens": 2}}\n'
    assert read(last) == Timing(sent=0.5, first_token=1.0, last_token=2.0)
    with pytest.raises(HeadwayError, match="cut short"):
        read(last[:30])


@pytest.mark.parametrize(
    ("usage", "message"),
    [
        ({"completion_tokens": 3}, "asked for 4 tokens and got 3"),
        ({"completion_tokens": 5}, "asked for 4 tokens and got 5"),
        ({"prompt_tokens": 7}, "sent 8 prompt tokens, but the server counted 7"),
    ],
)
def test_other_work_than_was_asked_for_is_an_error(fake_server, usage, message):
    fake_server.answer = lambda body: fake_server.stream(fake_server.events(body, **usage))
    assert message in failure(fake_server.url)


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ([{"choices": [{}]}], "ended without usage"),
        ([{"choices": [{}]}, {"error": {"message": "no\nroom"}}], "mid-stream: no room"),
        (["words"], "expected a completion chunk"),
        ([], "expected a stream of tokens"),
    ],
)
def test_a_broken_stream_is_an_error(fake_server, events, message):
    fake_server.answer = lambda body: fake_server.stream(events)
    assert message in failure(fake_server.url)


@pytest.mark.parametrize(
    ("status", "text", "message"),
    [
        (400, json.dumps({"error": {"message": "too long"}}), "answered 400: too long"),
        (401, json.dumps({"error": "Unauthorized"}), "401 (check --api-key): Unauthorized"),
        (502, "<html>\nBad gateway\n</html>", "answered 502: <html> Bad gateway </html>"),
        (500, "", "answered 500: an empty body"),
        (200, json.dumps({"choices": [{"text": "all"}]}), "expected a stream of tokens"),
    ],
)
def test_a_refusal_is_quoted(fake_server, status, text, message):
    fake_server.answer = lambda body: fake_server.whole(status, text)
    assert message in failure(fake_server.url)


@pytest.mark.parametrize(
    ("answer", "message"),
    [(b"", "closed the connection"), (b"220 mail ready\r\n", "did not answer in HTTP")],
)
def test_an_answer_that_is_not_http_is_an_error(fake_server, answer, message):
    fake_server.answer = lambda body: answer
    assert message in failure(fake_server.url)


def test_a_connection_lost_in_mid_stream_is_an_error(fake_server):
    fake_server.answer = lambda body: fake_server.stream(fake_server.events(body))[:150]
    assert "cut short" in failure(fake_server.url)


def test_a_server_that_never_answers_is_given_up_on(fake_server):
    given_up = threading.Event()

    def answer_too_late(body):
        given_up.wait()
        return b""

    fake_server.answer = answer_too_late
    try:
        assert "did not finish a reply in 0.01 s" in failure(fake_server.url, timeout=0.01)
    finally:
        given_up.set()


def test_a_server_without_models_asks_for_a_name(fake_server):
    fake_server.models = []
    assert "name one with --model" in failure(fake_server.url)


def test_a_closed_port_is_named():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        assert failure(url) == f"cannot connect to {url}/v1/models: Connection refused"


@pytest.mark.parametrize(
    "url", ["", "localhost:8000", "ftp://localhost", "http://localhost:x", "http://localhost:99999"]
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(InvalidRequest, match="expected a URL such as"):
        BenchClient(url)


def test_a_key_that_would_break_its_header_is_refused(fake_server):
    with pytest.raises(InvalidRequest, match="one line"):
        BenchClient(fake_server.url, api_key="secret\n")
