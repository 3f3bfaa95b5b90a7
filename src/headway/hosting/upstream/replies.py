"""Reads what an upstream engine sends. Engines differ in the details, so this is lenient."""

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
