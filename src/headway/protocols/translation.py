"""Answers Responses and Messages as chat completions: translates requests in and replies out."""

import json
import re
from collections.abc import AsyncGenerator, Callable, Collection, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from typing import Literal, Protocol

from pydantic_core import from_json

from headway.exceptions import InvalidRequest
from headway.protocols.body import Body
from headway.protocols.openai.chat import ChatBody
from headway.protocols.parsing import Json, Whole, parse_body
from headway.protocols.renderer import LanguageModel, Reply, ReplyIdentity
from headway.validation.values import refusal

Kind = Literal["thought", "text", "call"]


class TranslatedBody(Body):
    """Its own fields are those that mean what they do in a chat, under the same names."""

    stream: bool = False
    temperature: float | None = None
    top_k: Whole | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: Whole | None = None
    ignore_eos: bool = False
    chat_template_kwargs: Json | None = None

    def chat_body(self, **translated: object) -> ChatBody:
        alike = {name: getattr(self, name) for name in TranslatedBody.model_fields}
        return parse_body(
            ChatBody, alike | {"stream_options": {"include_usage": True}} | translated
        )


class Turns:
    """Neighbours with one role become one message, as chat templates expect.

    Each `where` is a place in the client's body, such as `input[2]`.
    """

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self._places: list[str] = []  # where each message began

    def say(self, where: str, role: str, texts: list[str]) -> None:
        self._turn(where, role)["content"] += _parts(texts)

    def think(self, where: str, thought: str) -> None:
        turn = self._turn(where, "assistant")
        turn["reasoning_content"] = turn.get("reasoning_content", "") + thought

    def call(self, where: str, id: str, name: str, arguments: str | Json) -> None:
        call = {"id": id, "function": {"name": name, "arguments": arguments}}
        self._turn(where, "assistant").setdefault("tool_calls", []).append(call)

    def answer_call(self, where: str, id: str, texts: list[str]) -> None:
        self._turn(where, "tool").update(tool_call_id=id, content=_parts(texts))

    @contextmanager
    def located(self) -> Iterator[None]:
        """Rewords an error about one of the messages to name its place."""
        try:
            yield
        except InvalidRequest as error:
            found = re.search(r"messages\[(\d{1,9})\]", str(error))
            if error.field != "messages" or not found or int(found[1]) >= len(self._places):
                raise
            place = self._places[int(found[1])]
            raise InvalidRequest(str(error).replace(found[0], place), place) from None

    def _turn(self, where: str, role: str) -> Json:
        if role == "tool" or not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": []})
            self._places.append(where)
        return self.messages[-1]


def _parts(texts: list[str]) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts if text]


def string_at(item: Json, key: str, where: str) -> str:
    if not isinstance(value := item.get(key), str):
        raise refusal(f"{where}.{key}", "be a string", value)
    return value


def typed_parts(content: object, where: str, kinds: Collection[str]) -> Iterator[tuple[Json, str]]:
    """Each part of a content, with its place. A string is one part, of the type `text`."""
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
    kind: Kind
    name: str = ""
    """A call's tool."""
    text: str = ""
    """So far. A call's is its arguments."""
    is_cut_short: bool = False

    def arguments(self) -> object:
        """None unless it is a whole call, without a number such as 1e999 that has no float."""
        try:
            value = from_json(self.text) if self.kind == "call" else None
            json.dumps(value, allow_nan=False)
        except ValueError:
            return None
        return value


@dataclass(frozen=True)
class Outcome:
    segments: Sequence[Segment]
    """At least one."""
    finish_reason: str
    stop_string: str | None
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    thought_tokens: int


class Writer(Protocol):
    """Words one reply: whole, or as the events for each thing that happens, at least one for a
    segment's closing."""

    def whole(self, outcome: Outcome) -> Json: ...

    def started(self) -> list[Json]: ...

    def opened(self, segment: Segment) -> list[Json]: ...

    def grew(self, segment: Segment, text: str) -> list[Json]: ...

    def closed(self, segment: Segment) -> list[Json]: ...

    def ended(self, outcome: Outcome) -> list[Json]: ...


class TranslatedReply(Reply):
    def __init__(self, chat: Reply, writer: Callable[[ReplyIdentity], Writer]) -> None:
        """`chat` has one choice, and its stream ends with its usage."""
        self._chat = chat
        self._writer = writer

    async def whole(self, engine: LanguageModel, stamp: ReplyIdentity) -> Json:
        reply, writer = await self._chat.whole(engine, stamp), self._writer(stamp)
        reader, (choice,) = _Reader(writer), reply["choices"]
        reader.read(choice["message"], choice)
        return writer.whole(reader.outcome(reply["usage"]))

    async def chunks(
        self, engine: LanguageModel, stamp: ReplyIdentity
    ) -> AsyncGenerator[list[Json], None]:
        writer = self._writer(stamp)
        reader, events = _Reader(writer), writer.started()
        async with aclosing(self._chat.chunks(engine, stamp)) as steps:
            async for chunks in steps:
                for chunk in chunks:
                    for choice in chunk["choices"]:
                        events += reader.read(choice["delta"], choice)
                    if chunk["usage"]:
                        events += writer.ended(reader.outcome(chunk["usage"]))
                yield events
                events = []


class _Reader:
    """The last delta always gives an event. A stream that is resumed relies on that, to tell the
    step with that delta from the one with the usage."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._segments: list[Segment] = []
        self._last_choice: Json = {}

    def read(self, fields: Json, choice: Json) -> list[Json]:
        self._last_choice = choice
        events = list(self._add(fields))
        if reason := choice["finish_reason"]:
            if not self._segments:
                events += self._open("text")
            last = self._segments[-1]
            last.is_cut_short = reason == "length" and last.arguments() is None
            events += self._writer.closed(last)
        return events

    def outcome(self, usage: Json) -> Outcome:
        return Outcome(
            self._segments,
            self._last_choice["finish_reason"],
            self._last_choice.get("stop_reason"),
            prompt_tokens=usage["prompt_tokens"],
            cached_tokens=usage["prompt_tokens_details"]["cached_tokens"],
            output_tokens=usage["completion_tokens"],
            thought_tokens=usage["completion_tokens_details"]["reasoning_tokens"],
        )

    def _add(self, fields: Json) -> Iterator[Json]:
        functions = [call["function"] for call in fields.get("tool_calls", ())]
        if functions and "name" not in functions[0]:  # more of the open call
            yield from self._grow("call", functions.pop(0)["arguments"])
        yield from self._grow("thought", fields.get("reasoning"))
        yield from self._grow("text", fields.get("content"))
        for function in functions:
            yield from self._open("call", function["name"])
            yield from self._grow("call", function["arguments"])

    def _grow(self, kind: Kind, text: str | None) -> Iterator[Json]:
        if text:
            if not self._segments or self._segments[-1].kind != kind:
                yield from self._open(kind)
            self._segments[-1].text += text
            yield from self._writer.grew(self._segments[-1], text)

    def _open(self, kind: Kind, name: str = "") -> Iterator[Json]:
        if self._segments:
            yield from self._writer.closed(self._segments[-1])
        self._segments.append(Segment(len(self._segments), kind, name))
        yield from self._writer.opened(self._segments[-1])
