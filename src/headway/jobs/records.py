"""Files, batches and result lines, as they are stored and as OpenAI's API shows them."""

import json
import re
import secrets
import time
from dataclasses import asdict, dataclass, field, fields
from operator import add
from typing import Literal, Self

from pydantic_core import to_json

from headway.protocols.openai.errors import ErrorReply
from headway.validation.values import Json

BatchStatus = Literal[
    "validating",
    "failed",
    "in_progress",
    "finalizing",
    "completed",
    "expired",
    "cancelling",
    "cancelled",
]
ENDED = ("failed", "completed", "expired", "cancelled")
ID_PATTERN = r"(file-|batch_)[0-9a-f]{24}"


def now() -> int:
    return int(time.time())


def new_file_id() -> str:
    return f"file-{secrets.token_hex(12)}"


@dataclass(frozen=True)
class SpooledFile:
    """The lines of an ended batch that make up one of its two files."""

    batch_id: str
    kind: Literal["output", "error"]
    ending: BatchStatus


@dataclass(frozen=True, kw_only=True)
class File:
    id: str
    tenant: str
    filename: str
    """For display only. The content is stored under the id."""
    purpose: str
    bytes: int
    created_at: int = field(default_factory=now)
    lifetime: int | None = None
    in_spool: SpooledFile | None = None
    """Set if the disk had no room for the content, which is then read from the batch's spool."""

    @property
    def expires_at(self) -> int | None:
        return self.lifetime and self.created_at + self.lifetime

    def render(self) -> Json:
        names = "id", "bytes", "created_at", "expires_at", "filename", "purpose"
        shown = {name: getattr(self, name) for name in names}
        return shown | {"object": "file", "status": "processed"}


@dataclass(frozen=True)
class Tally:
    """Counts of lines and tokens, for one line or a whole batch."""

    total: int = 0
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    unanswered: int = 0
    """How many of `failed` were still waiting when the batch was cancelled or expired."""
    first_error: str = ""
    """The error message of the first line that failed."""

    @property
    def mean_cost(self) -> float:
        """The mean number of tokens computed for a line."""
        computed = self.input_tokens - self.cached_tokens + self.output_tokens
        return max(1, computed / max(1, self.completed))

    def __add__(self, other: Self) -> "Tally":
        *counts, _ = map(add, vars(self).values(), vars(other).values())
        return Tally(*counts, self.first_error or other.first_error)  # type: ignore[call-arg]

    def render(self) -> Json:
        return {
            "request_counts": {n: getattr(self, n) for n in ("total", "completed", "failed")},
            "usage": {
                "input_tokens": self.input_tokens,
                "input_tokens_details": {"cached_tokens": self.cached_tokens},
                "output_tokens": self.output_tokens,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
                "total_tokens": self.input_tokens + self.output_tokens,
            },
        }


@dataclass(frozen=True)
class Problem:
    """An entry of a batch's `errors`: a bad input line, or the cause of a pause."""

    code: str
    message: str
    line: int | None = None
    param: str | None = None


@dataclass(frozen=True, kw_only=True)
class Batch:
    id: str = field(default_factory=lambda: f"batch_{secrets.token_hex(12)}")
    tenant: str
    priority: float
    """Applies to every line, whatever the line's body asks for."""
    endpoint: str
    input_file_id: str
    input_filename: str | None = None
    completion_window: str
    metadata: dict[str, str] | None
    output_lifetime: int | None
    status: BatchStatus = "validating"
    model: str | None = None
    """Before validation, the model that overrides the lines'. After it, the one that all use."""
    output_file_id: str | None = None
    error_file_id: str | None = None
    tally: Tally = Tally()
    """Out of date until the batch ends: the spool has the current counts."""
    problems: tuple[Problem, ...] = ()
    created_at: int
    expires_at: int
    in_progress_at: int | None = None
    """Set once the spool is complete, even if the batch has been cancelled by then."""
    finalizing_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelling_at: int | None = None
    cancelled_at: int | None = None

    @property
    def has_ended(self) -> bool:
        return self.status in ENDED

    @property
    def ended_at(self) -> int | None:
        return self.completed_at or self.failed_at or self.expired_at or self.cancelled_at

    def render(self) -> Json:
        names = (each.name for each in fields(self) if each.name not in _NOT_SHOWN)
        errors = {"object": "list", "data": [asdict(problem) for problem in self.problems]}
        return {
            "object": "batch",
            **{name: getattr(self, name) for name in names},
            **self.tally.render(),
            "errors": errors if self.problems else None,
        }


_NOT_SHOWN = {"tenant", "priority", "input_filename", "output_lifetime", "tally", "problems"}
_BREAKS = {b"\n": b" ", b"\r": b" "} | {
    char.encode(): b"\\u%04x" % ord(char) for char in "\x85\u2028\u2029"
}
"""Replacements for the characters at which some readers end a line."""
_USAGE = b'"usage"'
_INFILL_COUNTS = re.compile(rb'"(tokens_evaluated|tokens_predicted|cache_n)": ?(\d{1,9})\b')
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
        return LineResult(self.number, as_json_line(text), tally)


def as_json_line(text: bytes) -> bytes:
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
    if not isinstance(usage, dict):
        return _infill_usage(reply)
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


def _infill_usage(reply: bytes) -> Tally:
    """llama.cpp's format has no usage. Each of its completions counts the prompt and itself."""
    counts = _INFILL_COUNTS.findall(reply)
    first = dict(reversed(counts))
    return Tally(
        completed=1,
        input_tokens=int(first.get(b"tokens_evaluated", 0)),
        cached_tokens=int(first.get(b"cache_n", 0)),
        output_tokens=sum(int(count) for name, count in counts if name == b"tokens_predicted"),
    )


def _count(value: object, *path: str) -> int:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, int) and 0 <= value < 2**32 else 0
