"""A server with a limit of 256 descriptors, and more clients than that."""

import os
import signal
import socket
from contextlib import ExitStack

import httpx
import psutil
import pytest

from tests.runtime.conftest import eventually
from tests.server.process import PATIENCE, serving_all
from tests.server.wire import error_of, reply_of

LIMITED = "sh", "-c", 'ulimit -n 256 && exec "$@"', "sh"
UPLOAD = (
    b"POST /v1/files HTTP/1.1\r\nContent-Type: multipart/form-data; boundary=b\r\n"
    b"Content-Length: 1000\r\n\r\n--b\r\n"
)


@pytest.fixture(scope="module")
def limited(tiny_model):
    with serving_all(tiny_model, "--served-model-name=model", prefix=LIMITED) as server:
        server.http.headers["Connection"] = "close"  # so that each request needs a new descriptor
        yield server


def test_files_in_transfer_are_counted(limited):
    def upload():
        return limited.http.post("/v1/files", files={"file": b"{}"}, data={"purpose": "batch"})

    url = httpx.URL(limited.url)
    with ExitStack() as held:
        for _ in range(20):
            client = held.enter_context(socket.create_connection((url.host, url.port), PATIENCE))
            client.sendall(UPLOAD)
        assert "9 files" in error_of(upload(), 429)["message"]
        assert limited.http.get("/v1/files/any/content").status_code == 429
    eventually(lambda: upload().status_code == 200)


@pytest.mark.parametrize("sent", [b"", UPLOAD], ids=["silent", "uploads"])
def test_300_held_connections_leave_room_for_clients_and_for_a_new_replica(limited, sent):
    url = httpx.URL(limited.url)
    with ExitStack() as held:
        for _ in range(300):
            client = held.enter_context(socket.create_connection((url.host, url.port), PATIENCE))
            client.sendall(sent)
        assert limited.http.get("/health").status_code == 200
        assert reply_of(limited.chat())["choices"]
        assert psutil.Process(limited.process.pid).num_fds() < 220
        (killed,) = limited.replicas("model")
        os.kill(killed, signal.SIGKILL)
        eventually(lambda: limited.replicas("model") not in ([], [killed]))
        assert reply_of(limited.chat())["choices"]


GATHERING = """
import asyncio
from headway import serve

@serve.deployment(max_ongoing_requests=300)
class Gathering:
    async def __init__(self):
        self.barrier = asyncio.Barrier(300)

    async def __call__(self, body):
        return await self.barrier.wait()

app = Gathering.bind()
"""


def test_a_low_soft_limit_does_not_cap_the_requests(tmp_path):
    (tmp_path / "mine.py").write_text(GATHERING)
    prefix = "sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh"
    with serving_all("mine:app", cwd=tmp_path, prefix=prefix) as server, ExitStack() as held:
        url = httpx.URL(server.url)
        clients = [socket.create_connection((url.host, url.port), PATIENCE) for _ in range(300)]
        for client in clients:
            held.enter_context(client).sendall(b"POST / HTTP/1.1\r\nContent-Length: 1\r\n\r\n0")
        for client in reversed(clients):  # the last would be refused, and the first never answered
            assert client.recv(12) == b"HTTP/1.1 200"
