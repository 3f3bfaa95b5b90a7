"""The lines of OpenAI's batch output."""

import json
import re
from dataclasses import dataclass

from pydantic_core import to_json

from headway.jobs.records import Tally
from headway.protocols.openai.errors import ErrorReply
from headway.protocols.parsing import Json

_BREAKS = {b"\n": b" ", b"\r": b" "} | {
    char.encode(): b"\\u%04x" % ord(char) for char in "\x85\u2028\u2029"
}
"""Replacements for the characters at which some readers end a line."""
_USAGE = b'"usage"'
_UNANSWERED = Tally(failed=1, unanswered=1)
_ERROR_LENGTH = 300


@dataclass(frozen=True)
class LineResult:
    number: int
    text: bytes
    """The line of the output or error file, with its newline."""
    tally: Tally


@dataclass(frozen=True)
class LinePosition:
    """Identifies a request in its batch, and makes its result."""

    batch_id: str
    number: int
    custom_id: str

    def answered(self, reply: bytes, truncated_inputs: int) -> LineResult:
        notice = {"truncated_inputs": truncated_inputs} if truncated_inputs else {}
        return self._result(self._response(200, reply, notice), None, _usage(reply))

    def refused(self, reply: ErrorReply) -> LineResult:
        body = reply.render()
        error = {"code": reply.code or body["error"]["type"], "message": reply.message}
        tally = Tally(failed=1, first_error=reply.message[:_ERROR_LENGTH])
        return self._result(self._response(reply.status, to_json(body), {}), error, tally)

    def skipped(self, code: str, message: str) -> LineResult:
        return self._result(b"null", {"code": code, "message": message}, _UNANSWERED)

    @property
    def _request_id(self) -> str:
        """A batch's ids sort in the input's order."""
        return f"req_{self.batch_id.removeprefix('batch_')}_{self.number:010}"

    def _response(self, status: int, body: bytes, others: Json) -> bytes:
        head = to_json({"status_code": status, "request_id": self._request_id, **others})
        return b'%b,"body":%b}' % (head[:-1], body)

    def _result(self, response: bytes, error: Json | None, tally: Tally) -> LineResult:
        head = to_json({"id": f"batch_{self._request_id}", "custom_id": self.custom_id})
        text = b'%b,"response":%b,"error":%b}' % (head[:-1], response, to_json(error))
        return LineResult(self.number, one_line(text), tally)


def one_line(text: bytes) -> bytes:
    """Makes JSON text one line of a JSON Lines file."""
    for character, spelling in _BREAKS.items():
        text = text.replace(character, spelling)
    return text + b"\n"


def _usage(reply: bytes) -> Tally:
    """Parses only the usage, since the rest may be megabytes of vectors."""
    rest = reply[reply.rfind(_USAGE) + len(_USAGE) :][:2048].decode(errors="replace")
    try:
        usage, _ = json.JSONDecoder().raw_decode(re.sub(r"^\s*:\s*", "", rest))
    except ValueError:
        usage = None
    cache_reads = _count(usage, "cache_read_input_tokens")  # not in Anthropic's input_tokens
    return Tally(
        completed=1,
        input_tokens=_count(usage, "prompt_tokens") or _count(usage, "input_tokens") + cache_reads,
        cached_tokens=_count(usage, "prompt_tokens_details", "cached_tokens")
        or _count(usage, "input_tokens_details", "cached_tokens")
        or cache_reads,
        output_tokens=_count(usage, "completion_tokens") or _count(usage, "output_tokens"),
        reasoning_tokens=_count(usage, "completion_tokens_details", "reasoning_tokens")
        or _count(usage, "output_tokens_details", "reasoning_tokens")
        or _count(usage, "output_tokens_details", "thinking_tokens"),
    )


def _count(value: object, *path: str) -> int:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, int) and 0 <= value < 2**32 else 0
