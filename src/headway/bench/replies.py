"""Reads what an OpenAI-compatible server answered, once the reply is over and off the clock."""

from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import BaseModel, ValidationError

from headway.bench.transport import Piece, Reply
from headway.exceptions import HeadwayError


@dataclass(frozen=True, slots=True)
class Timing:
    """The instants of one completion, on the clock of `time.perf_counter`."""

    sent: float
    first_token: float
    last_token: float


class _Error(BaseModel):
    message: str


class _Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int


class _Event(BaseModel):
    choices: list[object] | None = None
    usage: _Usage | None = None
    error: _Error | str | None = None


class _Model(BaseModel):
    id: str


class _ModelList(BaseModel):
    data: list[_Model]


def read_first_model(reply: Reply) -> str:
    try:
        return _ModelList.model_validate_json(reply.body).data[0].id
    except (ValidationError, IndexError):
        raise HeadwayError(
            f"the server lists no models, so name one with --model; got {_excerpt(reply.body)}"
        ) from None


def read_timing(reply: Reply, prompt_tokens: int, output_tokens: int) -> Timing:
    """Raises `HeadwayError` unless the stream's usage shows that all of the work was done."""
    arrivals: list[float] = []
    usage: _Usage | None = None
    for arrived, event in _events(reply.pieces):
        if event.error is not None:
            raise HeadwayError(f"the server failed in mid-stream: {_describe(event.error)}")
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
    # A server may put a start token before the prompt. That is more work, so it flatters nobody.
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
    return Timing(reply.sent, arrivals[0], arrivals[-1])


def read_error(reply: Reply) -> str:
    """The message in OpenAI's error shape, or else the start of the body."""
    try:
        error = _Event.model_validate_json(reply.body).error
    except ValidationError:
        error = None
    return _excerpt(reply.body) if error is None else _describe(error)


def _events(pieces: list[Piece]) -> Iterator[tuple[float, _Event]]:
    """Server-sent events, each with the instant at which its line was complete."""
    unfinished = b""
    for piece in pieces:
        *lines, unfinished = (unfinished + piece.data).split(b"\n")
        for line in lines:
            field, _, value = line.partition(b":")
            if field == b"data" and value.strip() != b"[DONE]":
                yield piece.arrived, _parse_event(value)


def _parse_event(data: bytes) -> _Event:
    try:
        # Random prompts draw out stray bytes, and not every server keeps them out of its JSON.
        return _Event.model_validate_json(data.decode(errors="replace"))
    except ValidationError:
        raise HeadwayError(f"expected a completion chunk; got {_excerpt(data)}") from None


def _describe(error: _Error | str) -> str:
    return _one_line(error if isinstance(error, str) else error.message)


def _excerpt(body: bytes) -> str:
    return _one_line(body.decode(errors="replace")) or "an empty body"


def _one_line(text: str) -> str:
    return " ".join(text.split())[:200]
