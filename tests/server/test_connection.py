"""HTTP as it is on the wire, and what a client may hold. The server is real, and its app small."""

import asyncio
import json
import socket
import threading
from contextlib import ExitStack, closing, suppress
from http.client import HTTPResponse
from queue import Queue

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from headway.server.replies import ERROR_HANDLERS
from headway.server.request import UrgencyHeaders, read_body
from headway.server.transport import capacity, server
from headway.server.transport.capacity import CapacityUsage, PortFull, Reservation, reservation_of
from headway.server.transport.connection import MAX_HEAD_BYTES
from headway.server.transport.listener import Listener
from headway.server.transport.server import HttpServer
from headway.urgency import Urgency
from tests.runtime.conftest import eventually
from tests.server.process import PATIENCE

MIB = 2**20
GET = b"GET /echo HTTP/1.1\r\n\r\n"


class Port:
    def __init__(self):
        self.listener, self.usage, self.sockets = (
            Listener("127.0.0.1", 0),
            CapacityUsage(),
            ExitStack(),
        )
        self.held, self.left = Queue(), Queue()
        routes = [
            Route(f"/{each.__name__}", each, methods=["GET", "POST"])
            for each in (self.echo, self.hold, self.stream, self.flood)
        ]
        app = Starlette(routes=routes, exception_handlers=ERROR_HANDLERS)
        self.ready = threading.Event()
        self.server = HttpServer(app, self.listener, self.ready.set, usage=self.usage)

    async def echo(self, request):
        body = await read_body(request, MIB)
        return JSONResponse({"body": body.decode(), "url": str(request.url), **request.headers})

    async def hold(self, request):
        await read_body(request, MIB)
        reservation_of(request.scope).admit(UrgencyHeaders.parse(request.scope).urgency(None))
        self.held.put(None)
        self.left.put((await request.receive())["type"])
        return Response()

    async def stream(self, request):
        return StreamingResponse(iter([b"one", b"two"]))

    async def flood(self, request):
        async def endless():
            try:
                while True:
                    yield bytes(MIB)
                    await asyncio.sleep(0)
            finally:
                self.left.put("stopped")

        return StreamingResponse(endless())

    def send(self, data=b""):
        client = socket.create_connection(("127.0.0.1", self.listener.port), PATIENCE)
        self.sockets.enter_context(client).sendall(data)
        return client

    def take(self, request):
        client = self.send(request)
        self.held.get(timeout=PATIENCE)
        return client

    @property
    def connections(self):
        return list(self.server.server_state.connections)


@pytest.fixture
def port():
    port = Port()
    thread = threading.Thread(target=port.server.run)
    thread.start()
    port.ready.wait()
    with closing(port.listener), port.sockets:
        yield port
        port.server.stop_threadsafe()
        thread.join()
    assert (port.usage.requests, port.usage.body_bytes, port.usage.opening) == (0, 0, 0)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("headway.server.transport.connection.TIMEOUT_SECONDS", 0.6)


def post(path, body=b"", *headers, length=None):
    size = b"Content-Length: %d" % (len(body) if length is None else length)
    return b"\r\n".join([b"POST %b HTTP/1.1" % path, size, *headers, b"", body])


def reply(client):
    with HTTPResponse(client) as response:
        response.begin()
        return response.status, json.loads(response.read())


def rest(client):
    with client.makefile("rb") as file:
        return file.read()


H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA"
CHUNKED = b"POST /echo HTTP/1.1\r\nTransfer-Encoding: chunked\r\n"


@pytest.mark.parametrize("step", [1, 7, 1000])
@pytest.mark.parametrize(
    "sent",
    [
        post(b"/echo", b"tide", H2C),
        CHUNKED + H2C + b"\r\n\r\n4\r\ntide\r\n0\r\n\r\n",
        CHUNKED + b"\r\n1;name=value\r\nt\r\n3\r\nide\r\n0\r\nX-Priority: -1\r\n\r\n",
        post(b"/echo", b"tide") + b"\r\n",
    ],
    ids=["h2c", "h2c in chunks", "trailers", "an extra line"],
)
def test_a_body_arrives_however_it_is_framed_and_split(port, sent, step):
    client = port.send()
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for _ in range(2):
        for start in range(0, len(sent), step):
            client.sendall(sent[start : start + step])
        status, seen = reply(client)
        assert (status, seen["body"], "x-priority" in seen) == (200, "tide", False)


def test_a_whole_url_overrides_host(port):
    client = port.send(b"GET http://named.example:81/echo?a=1 HTTP/1.1\r\nHost: other\r\n\r\n")
    assert reply(client)[1]["url"] == "http://named.example:81/echo?a=1"


def test_a_proxy_on_this_machine_says_which_scheme_a_redirect_has(port):
    sent = b"GET /echo/ HTTP/1.0\r\nHost: box\r\nX-Forwarded-Proto: https\r\n\r\n"
    assert b"location: https://box/echo\r\n" in rest(port.send(sent))


def test_http_1_0_gets_neither_chunks_nor_a_100(port):
    head, _, body = rest(port.send(b"GET /stream HTTP/1.0\r\n\r\n")).partition(b"\r\n\r\n")
    assert (b"chunked" in head, body) == (False, b"onetwo")
    sent = post(b"/echo", b"tide", b"Expect: 100-continue").replace(b"1.1", b"1.0")
    assert rest(port.send(sent)).startswith(b"HTTP/1.1 200")


def test_expect_gets_a_100_or_else_a_refusal_that_closes(port):
    client = port.send(post(b"/echo", b"", b"Expect: 100-continue", length=4))
    assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    client.sendall(b"tide")
    assert reply(client)[1]["body"] == "tide"
    client.sendall(post(b"/echo", b"", b"Expect: 100-continue", length=2 * MIB))
    answer = rest(client)
    assert (answer[:12], b"connection: close" in answer) == (b"HTTP/1.1 413", True)


@pytest.mark.parametrize("connection", [b"close", b"keep-alive"])
def test_a_client_that_sends_all_before_it_reads_gets_its_refusal(port, connection):
    assert reply(port.send(post(b"/echo", bytes(32 * MIB), b"Connection: " + connection)))[0] == 413


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"GET /echo HTTP/1.1\r\nA: " + b"a" * MIB, 431),
        (b"GET /" + b"a" * MIB, 431),
        (b"GET /echo HTTP/1.1\r\n" + b"A: a\r\n" * 300 + b"\r\n", 431),
        (b"\r\n" * MIB, 431),
        (CHUNKED + b"\r\n0\r\nA: " + b"a" * MIB, 431),
        (CHUNKED + b"\r\n1;" + b"a" * MIB, 431),
        (CHUNKED + b"\r\nnot a size\r\n", 400),
        (post(b"/echo", b"0\r\n\r\n", b"Transfer-Encoding: chunked"), 400),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
    ],
    ids=lambda value: str(value)[:50],
)
def test_what_is_endless_or_malformed_is_refused(port, sent, status):
    client = port.send(GET)
    assert reply(client)[0] == 200
    client.sendall(sent)
    got, body = reply(client)
    assert (got, body["error"]["type"], rest(client)) == (status, "invalid_request_error", b"")


def test_a_head_may_have_exactly_the_limit(port):
    head = b"GET /echo HTTP/1.1\r\nA: ".ljust(MAX_HEAD_BYTES - 4, b"a")
    assert [reply(port.send(head + end + b"\r\n\r\n"))[0] for end in (b"", b"a")] == [200, 431]


def test_pipelined_requests_are_all_answered_in_order(port):
    requests = [post(b"/echo", b"<%d>" % number + b" " * 900) for number in range(400)]
    client = port.send()
    sent = b"".join(requests) + b"HEAD /stream HTTP/1.1\r\nConnection: close\r\n\r\n"
    threading.Thread(target=client.sendall, args=[sent]).start()
    *answers, last = rest(client).split(b"HTTP/1.1 200")[1:]
    assert [int(each.split(b"<")[1].split(b">")[0]) for each in answers] == list(range(400))
    assert last.endswith(b"\r\n\r\n")


@pytest.mark.parametrize("unsent", [1, 2, 3, 4])
def test_pipelined_requests_are_answered_wherever_a_read_splits_the_end_of_a_head(port, unsent):
    client = port.send(GET[:-unsent])
    eventually(lambda: any(each._in_head for each in port.connections))
    client.sendall(GET[-unsent:] + post(b"/echo", b"tide", b"Connection: close"))
    assert rest(client).count(b"HTTP/1.1 200") == 2


def test_a_request_pipelined_behind_chunks_is_left_for_another_connection(port):
    answer = rest(port.send(CHUNKED + b"\r\n0\r\n\r\n" + GET))
    assert (answer.count(b"HTTP/1.1 200"), b"connection: close" in answer) == (1, True)


def test_pipelined_requests_are_not_read_far_ahead(port):
    client = port.take(GET * 200 + post(b"/hold"))
    client.settimeout(0.2)
    with pytest.raises(TimeoutError):
        client.sendall(GET * 2_000_000)
    (connection,) = port.connections
    assert len(connection._unparsed) < MIB


def test_a_client_that_leaves_with_requests_pipelined_cancels_the_first(port):
    port.take(post(b"/hold") + GET).close()
    assert port.left.get(timeout=PATIENCE) == "http.disconnect"


def test_clients_that_stall_are_dropped_but_not_those_that_wait_or_idle(impatient, port):
    waiting, idle, later = port.take(post(b"/hold")), port.send(GET), port.send(GET)
    assert [reply(each)[0] for each in (idle, later)] == [200, 200]
    later.sendall(GET[:9])
    stalled = [later, port.send(GET[:9]), port.send(post(b"/echo", b"ti", length=4))]
    assert rest(port.send()) == b""
    assert [reply(each)[0] for each in stalled] == [408] * 3
    eventually(lambda: len(port.connections) == 2)  # though none of them has closed its end
    idle.sendall(GET)
    assert (reply(idle)[0], port.left.empty(), waiting.fileno() > 0) == (200, True, True)


@pytest.mark.parametrize("start", [b"GET /echo HTTP/1.1\r\nA: ", post(b"/echo", length=MIB)])
def test_a_trickle_does_not_keep_a_connection(impatient, port, start):
    client, answer = port.send(start), b""
    client.settimeout(0.02)
    while not answer:
        client.sendall(b"a")
        with suppress(TimeoutError):
            answer = client.recv(12)
    assert answer == b"HTTP/1.1 408"


def test_a_client_that_stops_reading_is_disconnected(impatient, port):
    port.send(b"GET /flood HTTP/1.1\r\n\r\n")
    assert port.left.get(timeout=PATIENCE) == "stopped"


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(capacity, "MAX_CONNECTIONS", 16)
    monkeypatch.setattr(server, "GRACE_SECONDS", 0.1)


@pytest.mark.parametrize("sent", [b"", GET[:9], GET, post(b"/echo", length=4)])
def test_silent_clients_make_way_but_not_a_request_or_an_upload(small, port, sent):
    port.take(post(b"/hold"))
    upload = port.send(post(b"/echo", length=MIB) + b"a" * (MIB - 1))
    eventually(lambda: port.usage.body_bytes == MIB - 1)
    for _ in range(40):
        port.send(sent)
    assert reply(port.send(GET))[0] == 200
    assert len(port.connections) <= 16
    upload.sendall(b"a")
    assert (len(reply(upload)[1]["body"]), port.left.empty()) == (MIB, True)


def test_requests_leave_connections_for_probes_and_bulk_ones_for_the_urgent(small, port):
    for request, room in ((post(b"/hold", b"", b"X-Priority: bulk"), 11), (post(b"/hold"), 3)):
        for _ in range(room):
            port.take(request)
        status, body = reply(client := port.send(request))
        assert (status, body["error"]["code"], rest(client)) == (429, "overloaded", b"")
    assert reply(port.send(GET))[0] == 200


def test_large_bodies_share_a_bounded_memory(port, monkeypatch):
    monkeypatch.setattr(capacity, "MAX_BODIES_BYTES", 4 * MIB)
    bulk, normal = post(b"/hold", bytes(MIB), b"X-Priority: bulk"), post(b"/hold", bytes(MIB))
    for request, room in ((bulk, 3), (normal, 1)):
        clients = [port.take(request) for _ in range(room)]
        assert reply(port.send(request))[0] == 429
    assert reply(port.send(post(b"/echo", b"small")))[0] == 200
    clients[0].close()
    eventually(lambda: port.usage.body_bytes == 3 * MIB)
    port.take(normal)


def test_a_bulk_request_that_loads_a_stored_conversation_keeps_to_its_share_of_memory():
    reservation = Reservation(CapacityUsage(body_bytes=capacity.MAX_BODIES_BYTES * 3 // 4))
    reservation.admit(Urgency(10))
    with pytest.raises(PortFull):
        reservation.hold(MIB)
