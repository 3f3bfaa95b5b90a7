"""Parses an upstream engine's replies, streams and errors. Engines differ, so this is lenient."""

import re
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import suppress

import httpx
from pydantic_core import from_json

from headway.exceptions import UpstreamError
from headway.protocols.openai.errors import CONTEXT_LENGTH_EXCEEDED, UPSTREAM_KEY
from headway.protocols.sse import DONE, EventParser, ServerSentEvent
from headway.validation.values import Json

_MAX_MESSAGE_LENGTH = 1000
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")
"""Messages and Responses end with one of these, and not with `[DONE]`."""
NOT_OPENAI = "the upstream's reply is not in OpenAI's format"
_TOO_LONG = re.compile(
    r"maximum (context|model) length|prompt is too long"
    r"|(exceeds|larger than|longer than) the (available |max |model's )?context"
)
"""How engines say that a prompt does not fit, since few give OpenAI's code for it."""


def _parse_json(raw: bytes) -> Json | list[object]:
    """Some engines let a model's stray bytes into their JSON."""
    with suppress(ValueError):
        if isinstance(value := from_json(raw.decode(errors="replace")), dict | list):
            return value
    raise UpstreamError(NOT_OPENAI)


def read_reply(raw: bytes) -> Json | list[object]:
    """A reply, or a chunk of one. Raises if it reports a failure, whatever its status was."""
    match reply := _parse_json(raw):
        case {"type": "response.failed", "response": failed}:
            raise _to_error(failed, None)
        case {"type": "error"} | {"object": "error"} | {"object": "response", "status": "failed"}:
            raise _to_error(reply, None)
        case {"error": error} if error:
            raise _to_error(reply, None)
        case {"choices": list(choices)} if any(map(_was_aborted, choices)):
            raise UpstreamError("the upstream gave up the request before its reply was whole")
    return reply


def _was_aborted(choice: object) -> bool:
    return isinstance(choice, dict) and choice.get("finish_reason") in ("abort", "error")


async def read_events(
    pieces: AsyncIterable[bytes], num_choices: int = 1
) -> AsyncGenerator[list[Json], None]:
    """Yields the chunks, as many at once as have arrived. Raises unless they make a whole reply."""
    parser, stream = EventParser(), _StreamState()
    try:
        async for piece in pieces:
            chunks: list[Json] = []
            try:
                chunks.extend(filter(None, map(stream.read, parser.feed(piece))))
            except UpstreamError:
                if chunks:  # those before the error still reach the client
                    yield chunks
                raise
            if chunks:
                yield chunks
    except httpx.HTTPError:
        if not stream.has_ended:
            raise
    if chunks := list(filter(None, map(stream.read, parser.finish()))):
        yield chunks
    if not (stream.has_ended or stream.has_finished(num_choices)):  # some engines send no [DONE]
        raise UpstreamError("the upstream's stream ended before its reply was whole")


class _StreamState:
    """Follows a stream's chunks, to tell a complete reply from one that was cut off."""

    def __init__(self) -> None:
        self.has_ended = False
        self._finished: dict[str, bool] = {}  # by the index of each choice that has begun
        self._awaits_last_event = False

    def has_finished(self, num_choices: int) -> bool:
        return len(self._finished) >= num_choices and all(self._finished.values())

    def read(self, event: ServerSentEvent) -> Json | None:
        """Returns the event's chunk if it has one, or raises the error that it reports."""
        if event.name == b"error":
            raise _parse_error(event.data)
        if event.data == DONE:
            self.has_ended |= not self._awaits_last_event
        if event.data in (DONE, b""):
            return None
        match chunk := read_reply(event.data):
            case list():
                raise UpstreamError("the upstream's stream is not in OpenAI's format")
            case {"choices": list(choices)}:
                for choice in (each for each in choices if isinstance(each, dict)):
                    if not self._finished.get(index := str(choice.get("index"))):
                        self._finished[index] = bool(choice.get("finish_reason"))
            case {"stop": bool(is_last)}:  # llama.cpp's own format
                self._finished[str(chunk.get("index"))] = is_last
            case {"type": kind}:
                self._awaits_last_event |= kind in ("message_start", "response.created")
                self.has_ended |= kind in _LAST_EVENTS
        return chunk


def model_ids(raw: bytes) -> list[str]:
    match _parse_json(raw):
        case {"data": list(listed)} if all(isinstance(each, dict) for each in listed):
            return [each["id"] for each in listed if isinstance(each.get("id"), str)]
        case {"data": None}:
            return []
    raise UpstreamError(NOT_OPENAI)


def output_tokens(reply: object) -> int:
    match reply:
        case {"usage": {"completion_tokens": int(count)} | {"output_tokens": int(count)}}:
            return _plausible(count)
        case {"tokens_predicted": int(count), "stop": True}:
            return _plausible(count)
    return 0


def prompt_tokens(reply: object) -> tuple[int, int]:
    """The number of prompt tokens, and how many of them were cached."""
    match reply:
        case {"usage": {"prompt_tokens": int(count)} | {"input_tokens": int(count)} as usage}:
            match usage.get("prompt_tokens_details") or usage.get("input_tokens_details"):
                case {"cached_tokens": int(cached)}:
                    return _plausible(count), _plausible(cached)
            return _plausible(count), 0
    return 0, 0


def reasoning_tokens(reply: object) -> int:
    match reply:
        case {"usage": {"completion_tokens_details": {"reasoning_tokens": int(count)}}}:
            return _plausible(count)
    return 0


def _plausible(count: int) -> int:
    return count if 0 <= count < 2**32 else 0


def error_from_response(response: httpx.Response) -> UpstreamError:
    """For an unsuccessful response whose body has been read."""
    status = response.status_code
    if status == 401:  # the engine's message may quote the key
        return UpstreamError(
            "the upstream refused Headway's key, not the caller's; "
            "start `headway serve` with the right --upstream-api-key",
            status,
            code=UPSTREAM_KEY,
        )
    if status < 400:
        return UpstreamError(f"the upstream answered {status}; give its final URL to --upstream")
    error = _parse_error(response.content, status)
    if (seconds := response.headers.get("retry-after", "")).isdecimal():
        error.retry_after = float(seconds)
    return error


def _parse_error(raw: bytes, status: int | None = None) -> UpstreamError:
    try:
        return _to_error(_parse_json(raw), status)
    except UpstreamError:
        is_page = raw.lstrip().startswith(b"<")
        return _to_error("" if is_page else raw.decode(errors="replace"), status)


def _to_error(body: object, status: int | None) -> UpstreamError:
    """An error inside a stream has no status, but vLLM and llama.cpp give one as its code."""
    error = body.get("error", body) if isinstance(body, dict) else body
    fields = error if isinstance(error, dict) else {"message": error}
    param, code = fields.get("param"), fields.get("code")
    status = status or (code if isinstance(code, int) and 400 <= code < 600 else 500)
    message = fields.get("message") or fields.get("detail") or f"the upstream answered {status}"
    message = " ".join(str(message).split())[:_MAX_MESSAGE_LENGTH]
    is_too_long = code == CONTEXT_LENGTH_EXCEEDED or _TOO_LONG.search(message)
    if is_too_long and status in (400, 413, 422, 500):
        status, code = 400, CONTEXT_LENGTH_EXCEEDED
    return UpstreamError(
        message,
        status,
        param if isinstance(param, str) else None,
        code if isinstance(code, str) else None,
    )
