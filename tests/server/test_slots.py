"""Who holds the engine's only slot. Endless requests make the outcomes independent of timing."""

import json
import resource
import socket
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from headway.server.app import MAX_QUEUED
from tests.server.process import serving
from tests.server.wire import error_of, events_of, reply_of
from tests.tiny import write_checkpoint

CONTEXT = 2**16
ENDLESS = {"prompt": "Hello", "max_tokens": CONTEXT - 100, "n": 64, "ignore_eos": True}
"""Hours of work."""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=CONTEXT)
    with serving(model, "--max-num-seqs=1", "--starvation-seconds=1e6") as server:
        yield server


@contextmanager
def holding_the_slot(server, **fields):
    body = {**ENDLESS, "stream": True, **fields}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        assert response.status_code == 200
        yield


@contextmanager
def sent(server, body):
    """Sends a request and reads none of the reply."""
    url, content = httpx.URL(server.url), json.dumps(body)
    request = f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(content)}\r\n\r\n{content}"
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(request.encode())
        yield


def ask(server, headers, **fields):
    body = {"prompt": "Hello", "max_tokens": 2, **fields}
    return server.http.post("/v1/completions", json=body, headers=headers)


def slot_is_taken(server):
    return ask(server, {"X-Timeout": "0.2"}).status_code == 504


def test_a_streaming_client_that_leaves_frees_its_slot(server):
    with holding_the_slot(server):
        assert slot_is_taken(server)
    assert reply_of(server.complete())["choices"]


def test_a_client_that_leaves_before_its_whole_reply_frees_its_slot(server):
    with sent(server, ENDLESS):
        while not slot_is_taken(server):
            pass
    assert reply_of(server.complete())["choices"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_the_queue_never_takes_the_slot(server, stream):
    with holding_the_slot(server), sent(server, {**ENDLESS, "stream": stream}):
        assert slot_is_taken(server)
    assert reply_of(server.complete())["choices"]


@pytest.mark.parametrize(
    ("headers", "fields"),
    [
        ({"X-Priority": "interactive"}, {}),
        ({"X-Priority": "-0.5"}, {"priority": "bulk"}),
        ({}, {"priority": -1}),
        ({}, {"service_tier": "priority"}),
    ],
)
def test_an_urgent_request_does_not_wait_for_the_slot(server, headers, fields):
    with holding_the_slot(server):
        assert reply_of(ask(server, headers, **fields))["choices"]


def test_an_ordinary_request_does_not_wait_for_bulk_work(server):
    with holding_the_slot(server, service_tier="flex"):
        assert reply_of(server.complete())["choices"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_deadline_that_passes_in_the_queue_is_a_504(server, stream):
    with holding_the_slot(server):
        response = ask(server, {"X-Timeout": "0.05"}, stream=stream)
    assert error_of(response, 504)["code"] == "deadline_exceeded"


def test_a_deadline_stops_generation(server):
    assert error_of(ask(server, {"X-Timeout": "0.2"}, **ENDLESS), 504)["type"] == "server_error"
    assert events_of(server.complete(stream=True))


def test_a_full_queue_sheds_the_least_urgent_with_429_and_retry_after(server):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65_536), most))
    with holding_the_slot(server), ExitStack() as waiting:
        for _ in range(MAX_QUEUED + 2 * 16):
            waiting.enter_context(sent(server, ENDLESS))
        while (response := ask(server, {"X-Timeout": "0.2"})).status_code == 504:
            pass
        assert error_of(response, 429)["type"] == "rate_limit_error"
        assert int(response.headers["Retry-After"]) >= 1
        assert ask(server, {}, stream=True).status_code == 429
        assert reply_of(ask(server, {"X-Priority": "interactive"}))["choices"]


def test_a_request_larger_than_the_kv_cache_is_refused_at_once(tiny_model):
    with serving(tiny_model, "--kv-cache-memory=256KiB") as server:
        (card,) = reply_of(server.http.get("/v1/models"))["data"]
        limit = card["max_model_len"]
        assert limit < 2048
        assert str(limit) in error_of(server.complete(prompt=[5] * (limit + 1)), 400)["message"]
        assert reply_of(server.complete(prompt=[5] * (limit - 16), n=3))["choices"]
