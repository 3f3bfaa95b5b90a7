"""Sends the benchmark's one kind of request: a streamed, greedy completion of token ids.

The client often shares its cores with the server, and a streamed reply wakes it once a token. A
general HTTP client would slow the server that it measures, so this one only reads the clock and
keeps the bytes, and parses a reply once it has ended.
"""

import asyncio
import json
import os
import random
import ssl
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from http import HTTPStatus
from typing import NamedTuple

import httptools
import httpx
from pydantic import AliasChoices, AliasPath, BaseModel, Field, ValidationError

from headway.exceptions import HeadwayError, InvalidRequest
from headway.protocols.sse import DONE, EventParser

# Past the special and byte tokens that open most vocabularies, and within the smallest of them.
PROMPT_TOKEN_IDS = range(1_000, 30_000)
_ERROR_MESSAGE = AliasChoices(AliasPath("error", "message"), "error")


@dataclass(frozen=True, slots=True)
class RequestShape:
    prompt_tokens: int
    output_tokens: int
    priority: int = 0


@dataclass(frozen=True, slots=True)
class Timing:
    """The instants of one completion, on the clock of `time.perf_counter`."""

    sent: float
    first_token: float
    last_token: float


class TimedBytes(NamedTuple):
    arrived: float
    data: bytes


@dataclass(frozen=True, slots=True)
class TimedReply:
    """Instants are on the clock of `time.perf_counter`."""

    sent: float
    status: int
    pieces: list[TimedBytes]

    @property
    def body(self) -> bytes:
        return b"".join(piece.data for piece in self.pieces)


class BenchClient:
    """`url` is a server's, with or without `/v1`. `timeout` is in seconds, for each request."""

    def __init__(
        self,
        url: str,
        *,
        api_key: str | None = None,
        model: str | None = None,
        timeout: float = 600.0,
    ) -> None:
        self._root = _api_root(url)
        self._headers = {"Content-Type": "application/json", **_authorization(api_key)}
        self._model = model
        self._timeout = timeout
        # Never seeded: a second run on the same server would find the first one's prompts cached.
        self._random = random.Random()

    async def model(self) -> str:
        """The model that was named, or else the first that the server lists."""
        if self._model is None:
            self._model = _read_first_model(await self._call("GET", "models"))
        return self._model

    async def complete(self, request: RequestShape) -> Timing:
        """Raises `HeadwayError` if the server fails, or does less than was asked."""
        prompt = self._random.choices(PROMPT_TOKEN_IDS, k=request.prompt_tokens)
        reply = await self._stream(prompt, request.output_tokens, request.priority, ignore_eos=True)
        return read_timing(reply, request.prompt_tokens, request.output_tokens)

    async def generate(
        self, prompt: list[int], max_tokens: int, priority: int = 0
    ) -> tuple[Timing, int]:
        """For a real prompt, whose reply may end early. Also returns the reply's tokens."""
        reply = await self._stream(prompt, max_tokens, priority, ignore_eos=False)
        timing, usage = _read_stream(reply)
        return timing, usage.completion_tokens

    async def _stream(
        self, prompt: list[int], max_tokens: int, priority: int, *, ignore_eos: bool
    ) -> TimedReply:
        body = {
            "model": await self.model(),
            "prompt": prompt,
            "max_tokens": max_tokens,
            "priority": priority,
            "temperature": 0,
            "ignore_eos": ignore_eos,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        return await self._call("POST", "completions", json.dumps(body).encode())

    async def _call(self, method: str, route: str, body: bytes = b"") -> TimedReply:
        url = self._root.join(route)
        try:
            async with asyncio.timeout(self._timeout):
                reply = await exchange(method, url, self._headers, body)
        except TimeoutError:
            raise HeadwayError(f"{url} did not finish a reply in {self._timeout:g} s") from None
        if reply.status != HTTPStatus.OK:
            hint = " (check --api-key)" if reply.status == HTTPStatus.UNAUTHORIZED else ""
            raise HeadwayError(f"{url} answered {reply.status}{hint}: {_read_error(reply)}")
        return reply


def _api_root(url: str) -> httpx.URL:
    refusal = InvalidRequest(f"expected a URL such as http://127.0.0.1:8000; got {url!r}", "url")
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        raise refusal from None
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise refusal
    if parsed.port is not None and not 0 < parsed.port < 2**16:
        raise refusal
    return parsed.copy_with(path=parsed.path.rstrip("/").removesuffix("/v1") + "/v1/")


def _authorization(api_key: str | None) -> dict[str, str]:
    if api_key is None:
        return {}
    if not (api_key.isascii() and api_key.isprintable()):
        raise InvalidRequest("the API key must be printable ASCII on one line", "api_key")
    return {"Authorization": f"Bearer {api_key}"}


async def exchange(
    method: str, url: httpx.URL, headers: Mapping[str, str], body: bytes = b""
) -> TimedReply:
    """Sends a request on a connection of its own. The clock starts once that is open."""
    secure = url.scheme == "https"
    try:
        transport, receiver = await asyncio.get_running_loop().create_connection(
            _ResponseReader,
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


class _ResponseReader(asyncio.Protocol):
    """Takes bytes from the event loop, and the `on_` calls that they cause from the parser."""

    def __init__(self) -> None:
        self.pieces: list[TimedBytes] = []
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
        self.pieces.append(TimedBytes(self._arrived, body))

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


class _TokenCounts(BaseModel):
    prompt_tokens: int
    completion_tokens: int


class _CompletionChunk(BaseModel):
    choices: list[object] | None = None
    usage: _TokenCounts | None = None
    error: str | None = Field(None, validation_alias=_ERROR_MESSAGE)


class _ModelList(BaseModel):
    first: str = Field(validation_alias=AliasPath("data", 0, "id"))


def _read_first_model(reply: TimedReply) -> str:
    try:
        return _ModelList.model_validate_json(reply.body).first
    except ValidationError:
        raise HeadwayError(
            f"the server lists no models, so name one with --model; got {_excerpt(reply.body)}"
        ) from None


def read_timing(reply: TimedReply, prompt_tokens: int, output_tokens: int) -> Timing:
    """Raises `HeadwayError` unless the stream's usage shows that all of the work was done."""
    timing, usage = _read_stream(reply)
    # A server may put a start token before the prompt. That is more work, so it is allowed.
    if usage.prompt_tokens < prompt_tokens:
        raise HeadwayError(
            f"sent {prompt_tokens} prompt tokens, but the server counted {usage.prompt_tokens}; "
            "is its context too short?"
        )
    if usage.completion_tokens != output_tokens:
        raise HeadwayError(
            f"asked for {output_tokens} tokens and got {usage.completion_tokens}; "
            "the server must honour max_tokens and ignore_eos"
        )
    return timing


def _read_stream(reply: TimedReply) -> tuple[Timing, _TokenCounts]:
    arrivals: list[float] = []
    usage: _TokenCounts | None = None
    for arrived, event in _events(reply.pieces):
        if event.error is not None:
            raise HeadwayError(f"the server failed in mid-stream: {_one_line(event.error)}")
        if event.choices:
            arrivals.append(arrived)
        usage = event.usage or usage
    if not arrivals:
        raise HeadwayError(f"expected a stream of tokens; got {_excerpt(reply.body)}")
    if usage is None:
        raise HeadwayError(
            "the stream ended without usage: it was cut short, or the server ignores "
            "stream_options.include_usage"
        )
    return Timing(reply.sent, arrivals[0], arrivals[-1]), usage


def _read_error(reply: TimedReply) -> str:
    """The message in OpenAI's error shape, or else the start of the body."""
    try:
        error = _CompletionChunk.model_validate_json(reply.body).error
    except ValidationError:
        error = None
    return _excerpt(reply.body) if error is None else _one_line(error)


def _events(pieces: list[TimedBytes]) -> Iterator[tuple[float, _CompletionChunk]]:
    """Server-sent events, each with the instant at which it was complete."""
    parser = EventParser()
    # Some servers send no blank line after their last event. Half a line is still left out.
    for piece in [*pieces, *(last._replace(data=b"\n") for last in pieces[-1:])]:
        for data, _ in parser.feed(piece.data):
            if data not in (b"", DONE):
                yield piece.arrived, _parse_event(data)


def _parse_event(data: bytes) -> _CompletionChunk:
    try:
        # Random prompts draw out stray bytes, and not every server keeps them out of its JSON.
        return _CompletionChunk.model_validate_json(data.decode(errors="replace"))
    except ValidationError:
        raise HeadwayError(f"expected a completion chunk; got {_excerpt(data)}") from None


def _excerpt(body: bytes) -> str:
    return _one_line(body.decode(errors="replace")) or "an empty body"


def _one_line(text: str) -> str:
    return " ".join(text.split())[:200]
