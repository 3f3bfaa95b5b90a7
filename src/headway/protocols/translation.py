"""Answers Responses and Messages as chat completions: translates requests in and replies out."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, Protocol

from pydantic_core import from_json

from headway.engine.messages import Delta
from headway.exceptions import InvalidRequest
from headway.protocols.openai.bodies import SamplingFields
from headway.protocols.openai.chat import ChatBody
from headway.protocols.parsing import parse_body
from headway.protocols.renderer import ReplyIdentity, ReplyRenderer
from headway.validation.values import Json, refusal

SegmentKind = Literal["reasoning", "text", "tool_call"]


class TranslatedBody(SamplingFields):
    """A body that is answered as a chat. These fields pass to the chat unchanged."""

    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    chat_template_kwargs: Json | None = None

    def chat_body(self, **translated: object) -> ChatBody:
        shared = {name: getattr(self, name) for name in TranslatedBody.model_fields}
        shared["stream_options"] = {"include_usage": True}
        return parse_body(ChatBody, shared | translated)


class MessageBuilder:
    """Gathers an API's items or content blocks into the messages of a chat.

    Consecutive items with one role become one message, as chat templates expect. Each `where` is
    a path in the client's body, such as `input[2]`.
    """

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self._paths: list[str] = []  # where each message began

    def add_text(self, where: str, role: str, texts: list[str]) -> None:
        self._message_for(where, role)["content"] += _parts(texts)

    def add_reasoning(self, where: str, reasoning: str) -> None:
        message = self._message_for(where, "assistant")
        message["reasoning_content"] = message.get("reasoning_content", "") + reasoning

    def add_tool_call(self, where: str, id: str, name: str, arguments: str | Json) -> None:
        call = {"id": id, "function": {"name": name, "arguments": arguments}}
        self._message_for(where, "assistant").setdefault("tool_calls", []).append(call)

    def add_tool_result(self, where: str, id: str, texts: list[str]) -> None:
        self._message_for(where, "tool").update(tool_call_id=id, content=_parts(texts))

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Rewords an error about a message, so that it names the client's item instead."""
        try:
            yield
        except InvalidRequest as error:
            found = re.search(r"messages\[(\d{1,9})\]", str(error))
            if error.field != "messages" or not found or int(found[1]) >= len(self._paths):
                raise
            path = self._paths[int(found[1])]
            raise InvalidRequest(str(error).replace(found[0], path), path) from None

    def _message_for(self, where: str, role: str) -> Json:
        if role == "tool" or not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": []})
            self._paths.append(where)
        return self.messages[-1]


def _parts(texts: list[str]) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts if text]


def string_at(item: Json, key: str, where: str) -> str:
    if not isinstance(value := item.get(key), str):
        raise refusal(f"{where}.{key}", "be a string", value)
    return value


def typed_parts(content: object, where: str, kinds: Collection[str]) -> Iterator[tuple[Json, str]]:
    """Each part of a content, with its path. A string is one part, of the type `text`."""
    if isinstance(content, str):
        yield {"type": "text", "text": content}, where
    elif isinstance(content, list):
        for i, part in enumerate(content):
            if not isinstance(part, dict):
                raise refusal(f"{where}[{i}]", "be an object with a type", part)
            if (kind := string_at(part, "type", f"{where}[{i}]")) not in kinds:
                raise unsupported_type(f"{where}[{i}]", kind, kinds)
            yield part, f"{where}[{i}]"
    elif content is not None:
        raise refusal(where, "be a string or a list", content)


def unsupported_type(where: str, kind: object, kinds: Collection[str]) -> InvalidRequest:
    advice = f"use {' or '.join(kinds)}"
    return InvalidRequest(
        f"{where} has the type {kind!r:.60}, which is not supported; {advice}", where
    )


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

    def started(self) -> list[Json]: ...

    def opened(self, segment: Segment) -> list[Json]: ...

    def appended(self, segment: Segment, text: str) -> list[Json]: ...

    def closed(self, segment: Segment) -> list[Json]: ...

    def ended(self, summary: ReplySummary) -> list[Json]: ...


class TranslatedRenderer(ReplyRenderer):
    """Splits a chat's reply into segments, and has a `SegmentWriter` render them."""

    def __init__(
        self, chat: ReplyRenderer, new_writer: Callable[[ReplyIdentity], SegmentWriter]
    ) -> None:
        """`chat` has one choice, and its stream ends with its usage."""
        self.requests = chat.requests
        self._chat = chat
        self._new_writer = new_writer
        self._segments: list[Segment] = []
        self._last_choice: Json = {}

    def start(self, identity: ReplyIdentity) -> None:
        self._chat.start(identity)
        self._writer = self._new_writer(identity)
        self._events = self._writer.started()  # those that `chunks` has not returned yet

    def chunks(self, deltas: Sequence[Delta]) -> list[Json]:
        for chunk in self._chat.chunks(deltas):
            for choice in chunk["choices"]:
                self._read(choice["delta"], choice)
            if chunk["usage"]:
                self._events += self._writer.ended(self._summary(chunk["usage"]))
        events, self._events = self._events, []
        return events

    def collect(self, deltas: Sequence[Delta]) -> None:
        self._chat.collect(deltas)

    def whole(self) -> Json:
        reply = self._chat.whole()
        (choice,) = reply["choices"]
        self._read(choice["message"], choice)
        return self._writer.whole(self._summary(reply["usage"]))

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
