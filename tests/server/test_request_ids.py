import re
import socket

import pytest

MADE = re.compile(r"req_[0-9a-f]{24}")


def test_every_reply_has_an_id_of_its_own(server):
    replies = [
        server.chat(),
        server.chat(stream=True),
        server.chat(max_tokens=-1),
        server.http.get("/nowhere"),
        server.http.get("/v1/completions"),
        server.http.get("/health"),
    ]
    assert [reply.status_code for reply in replies] == [200, 200, 400, 404, 405, 200]
    ids = {reply.headers["x-request-id"] for reply in replies}
    assert len(set(filter(MADE.fullmatch, ids))) == len(replies)


def test_even_what_is_not_http_gets_one(server):
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as raw:
        raw.sendall(b"nonsense\r\n\r\n")
        assert MADE.search(raw.makefile().read())


@pytest.mark.parametrize("id", ["7", "9f1c2d3e-0000-4000-8000-5b6a7c8d9e0f", "a.b:c_d", "x" * 128])
def test_a_callers_plain_id_is_kept(server, id):
    assert server.http.get("/health", headers={"X-Request-Id": id}).headers["x-request-id"] == id


@pytest.mark.parametrize("id", [b"", b"a b", b'a"', b"<b>", b"\xe9", b"x" * 129])
def test_any_other_is_replaced(server, id):
    reply = server.http.get("/health", headers={"X-Request-Id": id})
    assert MADE.fullmatch(reply.headers["x-request-id"])
