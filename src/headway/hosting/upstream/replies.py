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


async def read_events(pieces: AsyncIterable[bytes]) -> AsyncGenerator[list[Json], None]:
    """Yields the chunks of a stream of server-sent events, as many at once as have arrived."""
    unfinished = b""
    async for piece in pieces:
        *events, unfinished = (unfinished + piece).replace(b"\r\n", b"\n").split(b"\n\n")
        chunks: list[Json] = []
        try:
            chunks.extend(chunk for event in events if (chunk := _chunk(event)))
        except UpstreamError:
            if chunks:
                yield chunks
            raise
        if chunks:
            yield chunks
    if chunk := _chunk(unfinished):
        yield [chunk]


def _chunk(event: bytes) -> Json | None:
    fields = [line.partition(b":") for line in event.split(b"\n")]
    data = b"\n".join(value for name, _, value in fields if name == b"data").strip()
    if data in (b"", b"[DONE]"):
        return None
    if not isinstance(chunk := read_json(data), dict):
        raise UpstreamError("the upstream's stream is not in OpenAI's format")
    if chunk.get("error"):
        raise _described(chunk, None)
    return chunk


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
    try:
        error = _described(read_json(response.content), status)
    except UpstreamError:
        is_page = response.text.lstrip().startswith("<")
        error = _described("" if is_page else response.text, status)
    if (seconds := response.headers.get("retry-after", "")).isdecimal():
        error.retry_after = float(seconds)
    return error


def _described(body: object, status: int | None) -> UpstreamError:
    """An error inside a stream has no status, but vLLM and llama.cpp give one as its code."""
    error = body.get("error", body) if isinstance(body, dict) else body
    fields = error if isinstance(error, dict) else {"message": error}
    param, code = fields.get("param"), fields.get("code")
    status = status or (code if isinstance(code, int) and 400 <= code < 600 else 502)
    message = fields.get("message") or fields.get("detail") or f"the upstream answered {status}"
    return UpstreamError(
        " ".join(str(message).split())[:_LONGEST_MESSAGE],
        status,
        param if isinstance(param, str) else None,
        code if isinstance(code, str) else None,
    )
