"""A connection that has become a WebSocket.

Like `HttpConnection`, it extends a class of uvicorn's through attributes that are not public.
"""

import asyncio
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

TAKES_WEBSOCKET = "headway.takes_websocket"
"""The key, in an application's lifespan state, of a function that says whether a path may have a
WebSocket. A request for any other path is answered without the upgrade."""
MAX_MESSAGE_BYTES = 16 * 2**20
CLOSE_SECONDS = 5.0
"""How long a handler may go on after its socket has closed, before it is cancelled."""


class WebSocketConnection(WebSocketsSansIOProtocol):
    """uvicorn's protocol, which also cancels the handler of a closed socket, and bounds what a
    client can hold."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._lifetime: asyncio.Timeout | None = None
        self._inner, self.app = self.app, self._run_while_open

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._lifetime:
            self._lifetime.reschedule(self.loop.time() + CLOSE_SECONDS)

    def data_received(self, data: bytes) -> None:
        if self.handshake_initiated and not self.handshake_complete:
            self.transport.abort()  # RFC 6455 forbids it, and a request in a queue may hold no data
        elif not self.disconnected:
            super().data_received(data)

    def handle_parser_exception(self) -> None:
        """Only half-closes, since the client still sends: a reset would lose it the close code."""
        close = self.conn.close_sent
        assert close
        self.queue.put_nowait({"type": "websocket.disconnect", "code": close.code})
        self.transport.write(b"".join(self.conn.data_to_send()))
        self.transport.write_eof()
        self.transport.resume_reading()
        self.close_sent, self.disconnected, self.read_paused = True, True, False
        self.close_timer = self.loop.call_later(self.close_timeout, self.transport.abort)

    def send_keepalive_ping(self) -> None:
        """Closing waits for the write buffer, which never drains if the client reads nothing."""
        if self.close_sent or self.transport.is_closing():
            self.loop.call_later(self.close_timeout, self.transport.abort)
        super().send_keepalive_ping()

    def handle_ping(self) -> None:
        """A client that sends pings and reads nothing would otherwise fill the write buffer."""
        if self.writable.is_set():
            super().handle_ping()
        else:
            self.conn.data_to_send()  # drops the pong

    def keepalive_timeout(self) -> None:
        """A pong cannot be read while the client's messages wait for the handler."""
        if self.read_paused and self.writable.is_set():
            self.pong_timer = None
            self.send_keepalive_ping()  # writing it fails if the client has gone
        else:
            super().keepalive_timeout()
            self.disconnected = True
            self.transport.abort()

    async def _run_while_open(self, scope: Any, receive: Any, send: Any) -> None:
        if self.disconnected:
            return
        try:
            async with asyncio.timeout(None) as self._lifetime:
                await self._inner(scope, receive, send)
        except TimeoutError:
            if not self.disconnected:
                raise
        finally:
            self._lifetime = None
