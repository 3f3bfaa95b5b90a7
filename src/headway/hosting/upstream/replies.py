"""Reads what an upstream engine sends. Engines differ in the details, so this is lenient."""

from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import suppress

import httpx
from pydantic_core import from_json

from headway.exceptions import UpstreamError
from headway.protocols.openai.errors import UPSTREAM_KEY
from headway.protocols.parsing import Json

_LONGEST_MESSAGE = 1000


def read_json(raw: bytes) -> Json | list[object]:
    """Some engines let a model's stray bytes into their JSON."""
    with suppress(ValueError):
        if isinstance(value := from_json(raw.decode(errors="replace")), dict | list):
            return value
    raise UpstreamError("the upstream's reply is not in OpenAI's format")


def read_reply(raw: bytes) -> Json | list[object]:
    """A reply, or a chunk of one. Raises if it reports a failure, whatever its status was."""
    match reply := read_json(raw):
        case {"type": "response.failed", "response": failed}:
            raise _described(failed, None)
        case {"type": "error"} | {"object": "error"} | {"object": "response", "status": "failed"}:
            raise _described(reply, None)
        case {"error": error} if error:
            raise _described(reply, None)
        case {"choices": list(choices)} if any(map(_was_cut, choices)):
            raise UpstreamError("the upstream gave up the request before its reply was whole")
    return reply


def _was_cut(choice: object) -> bool:
    return isinstance(choice, dict) and choice.get("finish_reason") in ("abort", "error")


def model_ids(raw: bytes) -> list[str]:
    match read_json(raw):
        case {"data": list(listed)} if all(isinstance(each, dict) for each in listed):
            return [each["id"] for each in listed if isinstance(each.get("id"), str)]
        case {"data": None}:
            return []
    raise UpstreamError("the upstream's reply is not in OpenAI's format")


def output_tokens(reply: object) -> int:
    match reply:
        case {"usage": {"completion_tokens": int(count)} | {"output_tokens": int(count)}}:
            return _plausible(count)
    return 0


def prompt_tokens(reply: object) -> tuple[int, int]:
    """All of them, and those that were cached."""
    match reply:
        case {"usage": {"prompt_tokens": int(count)} | {"input_tokens": int(count)} as usage}:
            match usage.get("prompt_tokens_details") or usage.get("input_tokens_details"):
                case {"cached_tokens": int(cached)}:
                    return _plausible(count), _plausible(cached)
            return _plausible(count), 0
    return 0, 0


def _plausible(count: int) -> int:
    return count if 0 <= count < 2**32 else 0


def refusal(response: httpx.Response) -> UpstreamError:
    """For a reply that has been read, and is not a success."""
    status = response.status_code
    if status == 401:  # its own message may quote the key
        return UpstreamError(
            "the upstream refused Headway's key, not the caller's; "
            "start `headway serve` with the right --upstream-api-key",
            status,
            code=UPSTREAM_KEY,
        )
    if status < 400:
        return UpstreamError(f"the upstream answered {status}; give its final URL to --upstream")
    error = read_error(response.content, status)
    if (seconds := response.headers.get("retry-after", "")).isdecimal():
        error.retry_after = float(seconds)
    return error


def read_error(raw: bytes, status: int | None = None) -> UpstreamError:
    try:
        return _described(read_json(raw), status)
    except UpstreamError:
        is_page = raw.lstrip().startswith(b"<")
        return _described("" if is_page else raw.decode(errors="replace"), status)


def _described(body: object, status: int | None) -> UpstreamError:
    """An error inside a stream has no status, but vLLM and llama.cpp give one as its code."""
    error = body.get("error", body) if isinstance(body, dict) else body
    fields = error if isinstance(error, dict) else {"message": error}
    param, code = fields.get("param"), fields.get("code")
    status = status or (code if isinstance(code, int) and 400 <= code < 600 else 500)
    message = fields.get("message") or fields.get("detail") or f"the upstream answered {status}"
    return UpstreamError(
        " ".join(str(message).split())[:_LONGEST_MESSAGE],
        status,
        param if isinstance(param, str) else None,
        code if isinstance(code, str) else None,
    )


_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")
"""Messages and Responses end with one of these, and not with `[DONE]`."""


async def read_events(
    pieces: AsyncIterable[bytes], num_choices: int = 1
) -> AsyncGenerator[list[Json], None]:
    """Yields the chunks, as many at once as have arrived. Raises unless they make a whole reply."""
    stream, unfinished = _Stream(), b""
    try:
        async for piece in pieces:
            *events, unfinished = (unfinished + piece).replace(b"\r\n", b"\n").split(b"\n\n")
            chunks: list[Json] = []
            try:
                chunks.extend(chunk for event in events if (chunk := stream.read(event)))
            except UpstreamError:
                if chunks:
                    yield chunks
                raise
            if chunks:
                yield chunks
    except httpx.HTTPError:
        if not stream.has_ended:
            raise
    if chunk := stream.read(unfinished):
        yield [chunk]
    if not (stream.has_ended or stream.has_finished(num_choices)):  # some engines send no [DONE]
        raise UpstreamError("the upstream's stream ended before its reply was whole")


class _Stream:
    def __init__(self) -> None:
        self.has_ended = False
        self._finished: dict[str, bool] = {}  # by the index of each choice that has begun
        self._awaits_last_event = False

    def has_finished(self, num_choices: int) -> bool:
        return len(self._finished) >= num_choices and all(self._finished.values())

    def read(self, event: bytes) -> Json | None:
        """Raises the error that the event reports."""
        fields = [line.partition(b":") for line in event.split(b"\n")]
        data = b"\n".join(value for name, _, value in fields if name == b"data").strip()
        for name, _, value in fields:
            if name == b"error":  # as older builds of llama.cpp send one
                raise read_error(value)
            if name == b"event" and value.strip() == b"error":
                raise read_error(data)
        if data == b"[DONE]":
            self.has_ended |= not self._awaits_last_event
        elif data:
            if not isinstance(chunk := read_reply(data), dict):
                raise UpstreamError("the upstream's stream is not in OpenAI's format")
            self._note(chunk)
            return chunk
        return None

    def _note(self, chunk: Json) -> None:
        match chunk:
            case {"choices": list(choices)}:
                for choice in (each for each in choices if isinstance(each, dict)):
                    if not self._finished.get(index := str(choice.get("index"))):
                        self._finished[index] = bool(choice.get("finish_reason"))
            case {"type": kind}:
                self._awaits_last_event |= kind in ("message_start", "response.created")
                self.has_ended |= kind in _LAST_EVENTS
