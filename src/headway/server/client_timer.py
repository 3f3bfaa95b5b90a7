"""How long a connection waits for its client to send a request, or to read a reply."""

import asyncio
from collections.abc import Callable
from math import inf

from uvicorn.protocols.http.flow_control import FlowControl

PATIENCE_SECONDS = 30.0
"""For a connection's first byte, for a request's head, and for any progress in reading a reply."""
MIN_BYTES_PER_SECOND = 512
"""A body earns time at this rate, and may get `PATIENCE_SECONDS` ahead or behind."""
KEEP_ALIVE_SECONDS = 620.0
"""Longer than pools keep an idle connection, so that they close it first: Go's for 90 s, OkHttp's
for 300, and Google Cloud's load balancer for 600."""


class ClientTimer:
    """One timer lasts for the whole connection, so a request only notes the time."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        transport: asyncio.Transport,
        flow: FlowControl,
        on_late: Callable[[], None],
    ) -> None:
        self._loop, self._transport, self._flow = loop, transport, flow
        self._on_late = on_late
        self._unsent = 0  # when the client was last seen to read
        self._read_at = 0.0
        self.expect_request()
        self._check_later(PATIENCE_SECONDS)

    def expect_request(self) -> None:
        self._since = self._earned_until = self._loop.time()
        self._patience = PATIENCE_SECONDS

    def expect_next_request(self) -> None:
        self._since = self._earned_until = self._loop.time()
        self._patience = KEEP_ALIVE_SECONDS

    def expect_nothing(self) -> None:
        """While a request is answered."""
        self._patience = inf

    def expect_reading(self) -> None:
        """The write buffer is full. A flowing stream never gets here, and so pays nothing."""
        self._unsent, self._read_at = self._transport.get_write_buffer_size(), self._loop.time()

    def credit(self, size: float) -> None:
        earned = self._earned_until + size / MIN_BYTES_PER_SECOND
        self._earned_until = min(earned, self._loop.time() + PATIENCE_SECONDS)

    def wait(self) -> tuple[float, float] | None:
        """Until when the client has earned its connection, and since when it is waited for."""
        if self._flow.write_paused:
            return self._read_at + PATIENCE_SECONDS, self._read_at
        return None if self._patience == inf else (self._earned_until, self._since)

    def cancel(self) -> None:
        self._handle.cancel()
        del self._on_late  # which refers to the connection

    def _check_later(self, seconds: float) -> None:
        # No deadline is set nearer than this, so none is missed.
        self._handle = self._loop.call_later(min(seconds, PATIENCE_SECONDS), self._check)

    def _check(self) -> None:
        now = self._loop.time()
        if self._flow.read_paused:  # so the delay is the server's
            self._earned_until = max(self._earned_until, now)
        if self._flow.write_paused and self._transport.get_write_buffer_size() < self._unsent:
            self.expect_reading()
        if self._flow.write_paused:
            left, give_up = self._read_at + PATIENCE_SECONDS - now, self._transport.abort
        else:
            left, give_up = self._earned_until + self._patience - now, self._on_late
        self._check_later(left if left > 0 else PATIENCE_SECONDS)
        if left <= 0:
            give_up()
