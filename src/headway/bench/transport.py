"""One HTTP exchange, with the instant at which each piece of the reply arrived.

A benchmark's client often shares its cores with the server, and a streamed reply wakes it once a
token. A general client spends enough on each wake-up to slow the server that it is measuring, so
this one only reads the clock and keeps the bytes. httptools does the parsing.
"""

import asyncio
import os
import ssl
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import httptools
import httpx

from headway.exceptions import HeadwayError


class Piece(NamedTuple):
    arrived: float
    data: bytes


@dataclass(frozen=True, slots=True)
class TimedReply:
    """Instants are on the clock of `time.perf_counter`."""

    sent: float
    status: int
    pieces: list[Piece]

    @property
    def body(self) -> bytes:
        return b"".join(piece.data for piece in self.pieces)


async def exchange(
    method: str, url: httpx.URL, headers: Mapping[str, str], body: bytes = b""
) -> TimedReply:
    """Sends a request on a connection of its own. The clock starts once that is open."""
    secure = url.scheme == "https"
    try:
        transport, receiver = await asyncio.get_running_loop().create_connection(
            _Receiver,
            url.host,
            url.port or (443 if secure else 80),
            ssl=_tls_context() if secure else None,
        )
    except OSError as error:
        raise HeadwayError(f"cannot connect to {url}: {_reason(error)}") from error
    try:
        request = _head(method, url, {**headers, "Content-Length": str(len(body))}) + body
        sent = time.perf_counter()
        transport.write(request)
        status = await receiver.status
    except httptools.HttpParserError as error:
        raise HeadwayError(f"{url} did not answer in HTTP: {error}") from error
    except EOFError as error:
        raise HeadwayError(f"{url} closed the connection without an answer") from error
    finally:
        transport.close()
    return TimedReply(sent, status, receiver.pieces)


class _Receiver(asyncio.Protocol):
    """Takes bytes from the event loop, and the `on_` calls that they cause from the parser."""

    def __init__(self) -> None:
        self.pieces: list[Piece] = []
        self.status: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._parser = httptools.HttpResponseParser(self)
        self._arrived = 0.0

    def data_received(self, data: bytes) -> None:
        self._arrived = time.perf_counter()
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            self._fail(error)

    def connection_lost(self, exc: Exception | None) -> None:
        # HTTP lets a body end with its connection. Whether all of it came is the caller's to judge.
        if self.pieces:
            self.on_message_complete()
        else:
            self._fail(EOFError())

    def on_body(self, body: bytes) -> None:
        self.pieces.append(Piece(self._arrived, body))

    def on_message_complete(self) -> None:
        if not self.status.done():
            self.status.set_result(self._parser.get_status_code())

    def _fail(self, error: Exception) -> None:
        if not self.status.done():
            self.status.set_exception(error)


def _head(method: str, url: httpx.URL, headers: Mapping[str, str]) -> bytes:
    lines = [
        f"{method} {url.raw_path.decode()} HTTP/1.1",
        f"Host: {url.netloc.decode()}",
        "Connection: close",
        *(f"{name}: {value}" for name, value in headers.items()),
    ]
    return "\r\n".join([*lines, "", ""]).encode()


def _reason(error: OSError) -> str:
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno)
    return str(error) or type(error).__name__


@cache
def _tls_context() -> ssl.SSLContext:
    """Shared, because loading the certificates takes longer than a token."""
    return httpx.create_ssl_context()
