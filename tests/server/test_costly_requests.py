"""Requests whose grammars or replies would take the replica from the others."""

import json
import socket
from urllib.parse import urlsplit

import pytest

from headway.engine.grammars.pool import COMPILE_SECONDS
from tests.engine.hard_grammars import (
    ENDLESS,
    busy_worker,
    chain_of_references,
    cpu_seconds_at_end,
    is_gone,
    until,
)
from tests.server.wire import reply_of


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_that_overflows_the_stack_leaves_the_replica_alive(server, stream):
    before = server.replicas("model")
    response = server.chat(guided_json=chain_of_references(), stream=stream)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, "guided_json")
    assert "nests too deeply" in error["message"]
    assert server.replicas("model") == before


def test_a_slow_compile_delays_no_other_and_stops_when_its_client_leaves(server):
    (replica,), address = server.replicas("model"), urlsplit(server.url)
    body = json.dumps({"prompt": "Hello", "guided_grammar": ENDLESS})
    with socket.create_connection((address.hostname, address.port)) as client:
        head = f"Host: {address.netloc}\r\nContent-Length: {len(body)}"
        client.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        worker = until(lambda: busy_worker(replica))
        for padding in ("", " " * len(body)):  # which puts it among the large bodies
            reply = server.complete(guided_choice=[f"{len(padding)}"], user=padding)
            assert reply_of(reply)["choices"][0]["text"] == f"{len(padding)}"
        assert not is_gone(worker)
    assert cpu_seconds_at_end(worker) < COMPILE_SECONDS / 2


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [5] * 1000, "n": 128, "logprobs": 20},
        {"prompt": [[5] * 1000] * 128, "logprobs": 20},
        {"prompt": [[5]] * 1024, "logprobs": 1, "max_tokens": 2000},
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_too_many_logprobs_are_refused_before_any_work(server, fields, stream):
    response = server.complete(**{"echo": True, "max_tokens": 0, "stream": stream} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, "logprobs")
    assert error["message"].startswith("logprobs must come to at most 2,097,152 values")
