"""An HTTP connection, which parses one request at a time and bounds what a client can hold.

It extends uvicorn's protocol class through attributes that are not public, so pyproject.toml pins
uvicorn's minor version.
"""

import asyncio
from collections.abc import Callable
from math import inf
from types import SimpleNamespace
from typing import Any
from urllib.parse import unquote, urlsplit

import httptools
from pydantic_core import to_json
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from headway.protocols.dialects import dialect_at
from headway.protocols.openai.errors import ErrorReply
from headway.server.middleware.tracking import REQUEST_ID, new_request_id
from headway.server.transport.websocket import TAKES_WEBSOCKET

MAX_HEAD_BYTES = 64 * 2**10
MAX_HEADERS = 256
TIMEOUT_SECONDS = 30.0
"""How long a client may take over its first byte, a request's head, or any read of a response."""
MIN_BYTES_PER_SECOND = 512
"""The slowest upload. A body may get `TIMEOUT_SECONDS` ahead of this rate, or behind it."""
KEEP_ALIVE_SECONDS = 620.0
"""Longer than pools keep an idle connection, so that they close it first: Go's for 90 s, OkHttp's
for 300, and Google Cloud's load balancer for 600."""

_TOO_LARGE = ErrorReply(
    431, f"a request's URL and headers may have {MAX_HEAD_BYTES >> 10} KiB and {MAX_HEADERS} lines"
)
_TOO_SLOW = ErrorReply(408, "the rest of the request did not arrive in time")


class _FlowControl(FlowControl):
    is_held = False
    """Set while too many pipelined bytes wait. uvicorn would resume reading with each request."""

    def resume_reading(self) -> None:
        if not self.is_held:
            super().resume_reading()


class HttpConnection(HttpToolsProtocol):
    """uvicorn's HTTP/1.1 protocol, with limits on each request's head, on time and on pipelining.

    The parser cannot pause, so it is fed no further than the end of the current request.
    """

    flow: _FlowControl
    timer: "ClientTimer"
    _unparsed = b""  # pipelined requests, while an earlier one is answered
    _in_head = _in_body = False
    _body_left = 0  # of a body that has a Content-Length
    _framing = 0  # bytes since the last body byte: a head, or a chunk's size and trailers
    _is_discarding = False  # no further request will be parsed

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow, self.headers, self.url = _FlowControl(transport), [], b""
        self.timer = ClientTimer(self.loop, transport, self.flow, self._time_out)
        # Responses write through this, so that closing after one goes through `_close`.
        self._response_transport: Any = SimpleNamespace(
            write=transport.write, is_closing=transport.is_closing, close=self._close
        )

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.timer.cancel()
        self._response_transport.close = self.transport.close  # breaks a reference cycle

    def pause_writing(self) -> None:
        super().pause_writing()
        self.timer.expect_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.timer.credit(inf)  # time for the client to read what is left

    def shutdown(self) -> None:
        if self._is_discarding and not self._is_answering:
            self.transport.close()
        else:
            super().shutdown()

    def data_received(self, data: bytes) -> None:
        if self._in_body:
            self.timer.credit(len(data))
        if not self._is_discarding:
            self._parse(self._unparsed + data)

    def on_message_begin(self) -> None:
        if self._is_answering:
            raise httptools.HttpParserError("it is pipelined behind a chunked body")
        super().on_message_begin()
        self._in_head = True
        self.timer.expect_request()

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade() or len(self.headers) > MAX_HEADERS:
            return  # `_feed` handles both cases
        if not self.url.startswith((b"/", b"*")):
            self._take_host_from_url()
        self._body_left = 0
        for name, value in self.headers:
            if name == b"content-length":
                self._body_left = int(value)
        super().on_headers_complete()
        self._in_head, self._in_body, self._framing = False, True, 0
        self.headers = []  # or trailers would pass for headers

    def on_body(self, body: bytes) -> None:
        self._framing = 0
        self._body_left -= len(body)
        if self._in_body:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._in_body:
            return
        super().on_message_complete()
        self._in_body, self._framing = False, 0
        if self.cycle.response_complete:
            self.timer.expect_next_request()
        else:
            self.timer.expect_nothing()

    def on_response_complete(self) -> None:
        if self._is_discarding or self.transport.is_closing():
            return
        if not self._in_body:
            self.timer.expect_next_request()
        if self._unparsed:
            self._parse(self._unparsed)
        self.flow.resume_reading()

    @property
    def _is_answering(self) -> bool:
        return not (self._in_body or self.cycle is None or self.cycle.response_complete)

    def _parse(self, data: bytes) -> None:
        start = 0
        while start < len(data) and not (self._is_answering or self._is_discarding):
            end = self._end_of_part(data, start)
            self._framing += end - start
            self._feed(data[start:end])
            start = end
        self._unparsed = b"" if self._is_discarding else data[start:]
        # Below this limit reading goes on, which is how a disconnect is noticed.
        self.flow.is_held = len(self._unparsed) > MAX_HEAD_BYTES
        if self.flow.is_held:
            self.flow.pause_reading()

    def _end_of_part(self, data: bytes, start: int) -> int:
        """Where the head or the body ends, or else the data. Only the parser follows chunks."""
        if self._in_body:
            return min(start + self._body_left, len(data)) if self._body_left > 0 else len(data)
        # A read may begin anywhere in the two line ends that close a head.
        if start <= 2 and data.startswith((b"\n", b"\r\n"), start):
            return data.index(b"\n", start) + 1
        last = min(start + MAX_HEAD_BYTES - self._framing, len(data))
        found = data.find(b"\n\r\n", start, last)
        return last if found < 0 else found + 3

    def _feed(self, part: bytes) -> None:
        try:
            self.parser.feed_data(part)
        except httptools.HttpParserUpgrade as upgrade:
            if self._is_websocket():
                self._become_websocket()
            else:
                self._decline_upgrade(part[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            if self._is_answering:  # a client sends again what a closed connection left unanswered
                self._is_discarding, self.cycle.keep_alive = True, False
            else:
                cause = "its URL is malformed" if error.__context__ else error
                self.logger.warning("Invalid HTTP request received: %s", cause)
                self._refuse(ErrorReply(400, f"the request is not valid HTTP/1.1: {cause}"))
        else:
            if self._framing >= MAX_HEAD_BYTES or len(self.headers) > MAX_HEADERS:
                self._refuse(_TOO_LARGE)

    def _is_websocket(self) -> bool:
        takes = self.app_state.get(TAKES_WEBSOCKET)
        is_get = self.parser.get_method() == b"GET" and len(self.headers) <= MAX_HEADERS
        path = unquote(self.url.partition(b"?")[0])
        return bool(takes and is_get and self._get_upgrade() == b"websocket" and takes(path))

    def _become_websocket(self) -> None:
        """Hands the transport over. A client may send nothing more until it has its answer."""
        self._is_discarding, self.flow.is_held, self.scope["method"] = True, False, "GET"
        self.flow.resume_reading()
        self.timer.cancel()
        self._response_transport.close = self.transport.close
        self.handle_websocket_upgrade()

    def _decline_upgrade(self, rest: bytes) -> None:
        """A parser that saw `Upgrade` skips the body, so a new one gets the request without it."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            self._refuse(ErrorReply(400, "this server is not a proxy"))
            return
        lines = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self._feed(
            b"\r\n".join([b"%b %b HTTP/%b" % (method, self.url, version), *lines, b"", rest])
        )

    def _take_host_from_url(self) -> None:
        """An absolute URL, as a client sends to a proxy, overrides `Host`."""
        url = urlsplit(self.url)
        others = (header for header in self.headers if header[0] != b"host")
        self.headers[:] = [(b"host", url.netloc.rpartition(b"@")[2]), *others]
        self.url = (url.path or b"/") + (url.query and b"?" + url.query)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        cycle.transport = self._response_transport
        if cycle.scope["http_version"] == "1.0":
            app = _without_chunks(cycle, app)
        elif cycle.waiting_for_100_continue:
            app = _closing_if_body_is_unasked(cycle, app)
        super()._start_asgi_task(cycle, app)

    def _time_out(self) -> None:
        if (self._in_head or self._in_body) and not self._is_discarding:
            self._refuse(_TOO_SLOW)
        else:
            self.transport.abort()

    def _refuse(self, reply: ErrorReply) -> None:
        """Answers a request that cannot be read to its end, and closes the connection."""
        has_reply = self._in_body and self.cycle.response_started
        if self._in_body:
            self.cycle.disconnected, self.cycle.waiting_for_100_continue = True, False
            self.cycle.message_event.set()
        if not has_reply:
            body = to_json(dialect_at(self.url.partition(b"?")[0].decode("latin-1")).error(reply))
            self.transport.write(
                STATUS_LINE[reply.status]
                + b"content-type: application/json\r\ncontent-length: %d\r\n" % len(body)
                + b"%b: %b\r\nconnection: close\r\n\r\n%b" % (REQUEST_ID, new_request_id(), body)
            )
        self._is_discarding = True
        self._close()

    def _close(self) -> None:
        """Only half-closes while the client still sends: a reset would lose it the response."""
        self.timer.expect_request()
        is_sending = self._in_body or self._unparsed or self._is_discarding
        if self._is_answering or not is_sending or self.transport.is_closing():
            self.transport.close()
            return
        self._is_discarding, self._unparsed, self.flow.is_held = True, b"", False
        self.flow.resume_reading()
        self.transport.write_eof()


def _without_chunks(cycle: RequestResponseCycle, app: Any) -> Any:
    """HTTP/1.0 has neither chunks nor a 100. Closing the connection ends a body."""
    cycle.chunked_encoding = cycle.waiting_for_100_continue = False

    async def send(message: Any) -> None:
        cycle.expected_content_length = len(message.get("body", b""))
        await cycle.send(message)

    return lambda scope, receive, _: app(scope, receive, send)


def _closing_if_body_is_unasked(cycle: RequestResponseCycle, app: Any) -> Any:
    """A client that gets no 100 may or may not send its body, so what follows cannot be parsed."""

    async def send(message: Any) -> None:
        if cycle.waiting_for_100_continue and cycle.more_body:
            cycle.keep_alive = False
        await cycle.send(message)

    return lambda scope, receive, _: app(scope, receive, send)


class ClientTimer:
    """Times out a client that is too slow to send its request, or to read its response.

    One timer handle lasts for the whole connection, so a request only records the time.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        transport: asyncio.Transport,
        flow: FlowControl,
        on_late: Callable[[], None],
    ) -> None:
        self._loop, self._transport, self._flow = loop, transport, flow
        self._on_late = on_late
        self._unsent = 0  # the write buffer's size when the client was last seen to read
        self._read_at = 0.0
        self.expect_request()
        self._check_later(TIMEOUT_SECONDS)

    def expect_request(self) -> None:
        self._since = self._credit_until = self._loop.time()
        self._timeout = TIMEOUT_SECONDS

    def expect_next_request(self) -> None:
        self._since = self._credit_until = self._loop.time()
        self._timeout = KEEP_ALIVE_SECONDS

    def expect_nothing(self) -> None:
        """There is no time limit while the server is answering."""
        self._timeout = inf

    def expect_reading(self) -> None:
        """The write buffer is full. A flowing stream never gets here, and so pays nothing."""
        self._unsent, self._read_at = self._transport.get_write_buffer_size(), self._loop.time()

    def credit(self, size: float) -> None:
        credited = self._credit_until + size / MIN_BYTES_PER_SECOND
        self._credit_until = min(credited, self._loop.time() + TIMEOUT_SECONDS)

    def waiting(self) -> tuple[float, float] | None:
        """While the server waits for the client: when its credit ends, and when the wait began."""
        if self._flow.write_paused:
            return self._read_at + TIMEOUT_SECONDS, self._read_at
        return None if self._timeout == inf else (self._credit_until, self._since)

    def cancel(self) -> None:
        self._handle.cancel()
        del self._on_late  # breaks the reference cycle with the connection

    def _check_later(self, seconds: float) -> None:
        # A new deadline is never nearer than `TIMEOUT_SECONDS`, so none is missed.
        self._handle = self._loop.call_later(min(seconds, TIMEOUT_SECONDS), self._check)

    def _check(self) -> None:
        now = self._loop.time()
        if self._flow.read_paused:  # so the delay is the server's
            self._credit_until = max(self._credit_until, now)
        if self._flow.write_paused and self._transport.get_write_buffer_size() < self._unsent:
            self.expect_reading()
        if self._flow.write_paused:
            left, give_up = self._read_at + TIMEOUT_SECONDS - now, self._transport.abort
        else:
            left, give_up = self._credit_until + self._timeout - now, self._on_late
        self._check_later(left if left > 0 else TIMEOUT_SECONDS)
        if left <= 0:
            give_up()
