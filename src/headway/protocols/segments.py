"""Turns a chat's reply, whole or in chunks, into a reply of the Responses or Messages API."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from pydantic_core import from_json

from headway.validation.values import Json

SegmentKind = Literal["reasoning", "text", "tool_call"]


@dataclass
class Segment:
    """What Responses calls an output item, and Messages a content block."""

    index: int
    kind: SegmentKind
    tool_name: str = ""
    text: str = ""
    """The text so far. For a call, its arguments as JSON."""
    is_cut_short: bool = False

    def arguments(self) -> object:
        """A call's parsed arguments. None if they are cut short, or hold a number like 1e999."""
        try:
            value = from_json(self.text) if self.kind == "tool_call" else None
            json.dumps(value, allow_nan=False)
        except ValueError:
            return None
        return value


@dataclass(frozen=True)
class ReplySummary:
    segments: Sequence[Segment]
    """Never empty."""
    finish_reason: str
    stop_string: str | None
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int


class SegmentWriter(Protocol):
    """Renders one reply in an API's format: whole, or as the events of a stream."""

    def whole(self, summary: ReplySummary) -> Json: ...

    def started(self, prompt_tokens: int) -> list[Json]: ...

    def opened(self, segment: Segment) -> list[Json]: ...

    def appended(self, segment: Segment, text: str) -> list[Json]: ...

    def closed(self, segment: Segment) -> list[Json]: ...

    def ended(self, summary: ReplySummary) -> list[Json]: ...


class ReplyTranslator:
    """Splits one chat reply into segments, and has a `SegmentWriter` render them.

    The reply has one choice, in the form that Headway's own chat route gives: its calls come one
    after another, and its stream ends with a chunk that holds the usage.
    """

    def __init__(self, writer: SegmentWriter, prompt_tokens: int = 0) -> None:
        """An upstream counts `prompt_tokens` only at the end of its stream."""
        self._writer = writer
        self._segments: list[Segment] = []
        self._last_choice: Json = {}
        self._events = writer.started(prompt_tokens)  # those that `events` has not returned yet

    def whole(self, reply: Json) -> Json:
        (choice,) = reply["choices"]
        self._read(choice["message"], choice)
        return self._writer.whole(self._summary(reply["usage"]))

    def events(self, chunks: Iterable[Json]) -> list[Json]:
        for chunk in chunks:
            for choice in chunk["choices"]:
                self._read(choice["delta"], choice)
            if chunk["usage"]:
                self._events += self._writer.ended(self._summary(chunk["usage"]))
        events, self._events = self._events, []
        return events

    def _read(self, fields: Json, choice: Json) -> None:
        self._last_choice = choice
        functions = [call["function"] for call in fields.get("tool_calls", ())]
        if functions and "name" not in functions[0]:  # more arguments of the open call
            self._append("tool_call", functions.pop(0)["arguments"])
        self._append("reasoning", fields.get("reasoning"))
        self._append("text", fields.get("content"))
        for function in functions:
            self._open("tool_call", function["name"])
            self._append("tool_call", function["arguments"])
        if reason := choice["finish_reason"]:
            if not self._segments:
                self._open("text")
            last = self._segments[-1]
            last.is_cut_short = reason == "length" and last.arguments() is None
            self._events += self._writer.closed(last)

    def _append(self, kind: SegmentKind, text: str | None) -> None:
        if text:
            if not self._segments or self._segments[-1].kind != kind:
                self._open(kind)
            self._segments[-1].text += text
            self._events += self._writer.appended(self._segments[-1], text)

    def _open(self, kind: SegmentKind, name: str = "") -> None:
        if self._segments:
            self._events += self._writer.closed(self._segments[-1])
        self._segments.append(Segment(len(self._segments), kind, name))
        self._events += self._writer.opened(self._segments[-1])

    def _summary(self, usage: Json) -> ReplySummary:
        return ReplySummary(
            self._segments,
            self._last_choice["finish_reason"],
            self._last_choice.get("stop_reason"),
            prompt_tokens=usage["prompt_tokens"],
            cached_tokens=usage["prompt_tokens_details"]["cached_tokens"],
            output_tokens=usage["completion_tokens"],
            reasoning_tokens=usage["completion_tokens_details"]["reasoning_tokens"],
        )
