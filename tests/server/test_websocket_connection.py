"""What a client can hold of a WebSocket, with pings that come at once."""

import asyncio
import socket
import threading
from contextlib import contextmanager, suppress

from websockets.sync.client import connect

from headway.server.transport.listener import Listener
from headway.server.transport.server import HttpServer
from headway.server.transport.websocket import TAKES_WEBSOCKET, WebSocketConnection
from tests.runtime.conftest import eventually

HANDSHAKE = (
    b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


@contextmanager
def serving(handler):
    """Yields the port, and the server's open connections."""

    async def app(scope, receive, send):
        await receive()
        if scope["type"] == "websocket":
            return await handler(receive, send)
        scope["state"][TAKES_WEBSOCKET] = lambda path: True
        await send({"type": "lifespan.startup.complete"})
        await receive()
        return await send({"type": "lifespan.shutdown.complete"})

    listener, ready = Listener("127.0.0.1", 0), threading.Event()
    server = HttpServer(app, listener, ready.set)
    server.config.ws_ping_interval = server.config.ws_ping_timeout = 0.05
    (thread := threading.Thread(target=server.run)).start()
    ready.wait()
    try:
        yield listener.port, server.server_state.connections
    finally:
        server.stop_threadsafe()
        thread.join()


def test_a_client_that_reads_nothing_is_dropped():
    ended = threading.Event()

    async def flood(receive, send):
        await send({"type": "websocket.accept"})
        with suppress(OSError):
            while True:
                await send({"type": "websocket.send", "bytes": bytes(2**20)})
        ended.set()

    with (
        serving(flood) as (port, connections),
        socket.create_connection(("127.0.0.1", port)) as client,
    ):
        client.sendall(HANDSHAKE)
        eventually(lambda: ended.is_set() and not connections)


def test_a_client_whose_messages_wait_for_the_handler_is_kept(monkeypatch):
    missed, timed_out = [], WebSocketConnection.keepalive_timeout
    monkeypatch.setattr(
        WebSocketConnection,
        "keepalive_timeout",
        lambda self: self.read_paused and missed.append(timed_out(self)),
    )

    async def busy(receive, send):
        await send({"type": "websocket.accept"})
        await asyncio.to_thread(eventually, lambda: len(missed) >= 3)
        await send({"type": "websocket.send", "text": (await receive())["text"]})

    with serving(busy) as (port, _), connect(f"ws://127.0.0.1:{port}") as client:
        client.send("waiting")
        assert client.recv() == "waiting"


def test_a_client_that_sends_before_its_answer_is_dropped():
    began = threading.Event()

    async def queued(receive, send):
        began.set()
        await receive()

    with (
        serving(queued) as (port, connections),
        socket.create_connection(("127.0.0.1", port)) as client,
    ):
        client.sendall(HANDSHAKE)
        began.wait()
        client.sendall(b"\x82")
        eventually(lambda: not connections)
