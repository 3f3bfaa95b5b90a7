import asyncio
import os
import signal
import threading
from contextlib import suppress

import pytest
from fastapi import FastAPI, WebSocket
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import headway
from headway import serve
from headway.server.transport.websocket import MAX_MESSAGE_BYTES
from tests.deployments.conftest import replicas
from tests.runtime.conftest import embedded_only, eventually

pytestmark = pytest.mark.usefixtures("runtime")

MESSAGE = bytes(2**18)
MANY = 1000
"""This many of `MESSAGE` are far more than all the buffers between a client and a replica hold."""


def sockets(folder, **options):
    api = FastAPI()

    @serve.deployment(**options)
    @serve.ingress(api)
    class Sockets:
        def __init__(self):
            self.may_read, self.sent = asyncio.Event(), 0

        @api.websocket("/echo")
        async def echo(self, socket: WebSocket):
            await socket.accept()
            while (text := await socket.receive_text()) != "return":
                urgency = headway.current_urgency()
                await socket.send_text(f"{1 / len(text)} {urgency.priority:g} {urgency.tenant}")

        @api.websocket("/deaf")
        async def deaf(self, socket: WebSocket):
            await socket.accept()
            try:
                await asyncio.Event().wait()
            finally:
                (folder / "cancelled").touch()

        @api.websocket("/sink")
        async def sink(self, socket: WebSocket):
            await socket.accept()
            await self.may_read.wait()
            await socket.send_json(sum([len(await socket.receive_bytes()) for _ in range(MANY)]))

        @api.websocket("/source")
        async def source(self, socket: WebSocket):
            await socket.accept()
            for _ in range(MANY):
                await socket.send_bytes(MESSAGE)
                self.sent += 1

        async def start_reading(self):
            self.may_read.set()

        async def count_sent(self):
            return self.sent

    return Sockets.bind()


@pytest.fixture
def join(port):
    def join(path="/echo", headers=None, **options):
        url = f"ws://127.0.0.1:{port}{path}"
        return connect(url, additional_headers=headers, open_timeout=300, **options)

    return join


def status_of(join, *args, **options):
    try:
        with join(*args, **options) as socket:
            return socket.response.status_code
    except InvalidStatus as refused:
        return refused.response.status_code


def close_code(socket):
    with pytest.raises(ConnectionClosed):
        socket.recv()
    return socket.close_code


def settled(read):
    """The value of `read` once it has stopped changing."""
    seen = []
    eventually(lambda: seen.append(read()) or seen[-10:] == [seen[-1] or None] * 10)
    return seen[-1]


@embedded_only
def test_a_socket_takes_keys_origins_and_urgency(port, http, join, tmp_path):
    (keys := tmp_path / "keys.toml").write_text('keys = [{key = "k", tenant = "t", priority = 3}]')
    serve.run(sockets(tmp_path), port=port, keys=keys, allowed_origins=["https://listed.example"])
    key = {"Authorization": "Bearer k"}
    with join(headers=key) as plain, join(headers=key | {"X-Priority": "bulk"}) as bulk:
        for socket, answer in [(plain, "1.0 3 t"), (bulk, "1.0 10 t")]:
            socket.send("x")
            assert socket.recv() == answer
        assert plain.response.headers["x-request-id"].startswith("req_")
    headers = [{}, {"x-api-key": "wrong"}, key | {"X-Priority": "soon"}, key | {"X-Timeout": "0"}]
    assert [status_of(join, headers=each) for each in headers] == [401, 401, 400, 504]
    origins = ["https://other.example", "null", "https://listed.example", str(http.base_url)]
    assert [status_of(join, headers=key, origin=each) for each in origins] == [403, 403, 101, 101]
    # The server's own routes answer as if no upgrade had been offered.
    assert [status_of(join, path, key) for path in ("/health", "/nothing")] == [200, 403]


def test_a_socket_holds_a_slot_until_it_closes_and_says_why_it_closed(port, join, tmp_path, capfd):
    app = sockets(tmp_path, max_ongoing_requests=1, graceful_shutdown_timeout_s=0.1)
    serve.run(app, port=port)
    assert status_of(join, origin="https://other.example") == 403
    with join("/deaf"):
        assert status_of(join, headers={"X-Timeout": "0.1"}) == 504
    eventually((tmp_path / "cancelled").exists)
    with join():
        pass  # the handler does not catch the disconnect, which is no failure
    for text, code in [("return", 1000), ("", 1011), ("x" * (MAX_MESSAGE_BYTES + 1), 1009)]:
        with join() as socket:
            threading.Thread(target=send_until_closed, args=(socket, text)).start()
            assert close_code(socket) == code
    with join() as socket:
        os.kill(*replicas("Sockets"), signal.SIGKILL)
        assert close_code(socket) == 1012
    with join() as socket:
        serve.run(app)
        assert close_code(socket) == 1012
    with join() as socket:
        serve.shutdown()
        assert close_code(socket) == 1012
    logged = []
    eventually(lambda: logged.append(capfd.readouterr().err) or "ZeroDivision" in "".join(logged))
    assert "WebSocketDisconnect" not in "".join(logged)


def send_until_closed(socket, text):
    with suppress(ConnectionClosed):
        socket.send(text)


def test_each_end_of_a_socket_waits_for_the_other(port, join, tmp_path):
    handle, sent = serve.run(sockets(tmp_path), port=port), []
    with join("/sink") as socket:
        threading.Thread(target=sent.extend, args=[map(socket.send, [MESSAGE] * MANY)]).start()
        assert settled(sent.__len__) < MANY // 2
        handle.start_reading.remote()
        assert int(socket.recv()) == MANY * len(MESSAGE)
    with join("/source", max_queue=1) as socket:
        assert settled(lambda: handle.count_sent.remote().result()) < MANY // 2
        assert sum(map(len, socket)) == MANY * len(MESSAGE)
