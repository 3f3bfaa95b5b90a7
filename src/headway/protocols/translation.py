"""Answers Responses and Messages as chats, on Headway's own engine or on an upstream."""

import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from headway.engine.input_processor import InputProcessor
from headway.engine.messages import Delta
from headway.exceptions import InvalidRequest
from headway.protocols.openai.bodies import SamplingFields
from headway.protocols.openai.chat import ChatBody
from headway.protocols.openai.choices import ChoicesRenderer
from headway.protocols.parsing import parse_body
from headway.protocols.renderer import ReplyIdentity, ReplyRenderer
from headway.protocols.segments import ReplyTranslator, SegmentWriter
from headway.urgency import Urgency
from headway.validation.values import Json, refusal, renamed_fields

Part = str | Json
"""A text, or another part of a chat message's content, such as an `image_url`."""
NewWriter = Callable[[ReplyIdentity], SegmentWriter]
_MESSAGE_PATH = re.compile(r"messages\[(\d{1,9})\](\.content\[\d+\])?")


class MessageBuilder:
    """Gathers an API's items or content blocks into the messages of a chat.

    Consecutive items with one role become one message, as chat templates expect. Each `where` is
    a path in the client's body, such as `input[2]`.
    """

    def __init__(self) -> None:
        self.paths: list[str] = []
        """Where each message began."""
        self._messages: list[Json] = []
        self._open_role: str | None = None  # of the last message, while items may join it

    @property
    def messages(self) -> list[Json]:
        return [each | {"content": _content(each["content"])} for each in self._messages]

    def add_content(self, where: str, role: str, parts: Iterable[Part]) -> None:
        self._message_for(where, role)["content"] += filter(None, parts)

    def add_reasoning(self, where: str, reasoning: str) -> None:
        message = self._message_for(where, "assistant")
        message["reasoning_content"] = message.get("reasoning_content", "") + reasoning

    def add_tool_call(self, where: str, id: str, name: str, arguments: str) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._message_for(where, "assistant").setdefault("tool_calls", []).append(call)

    def add_tool_result(self, where: str, id: str, parts: Iterable[Part]) -> None:
        self.add_content(where, "tool", parts)
        self._messages[-1]["tool_call_id"] = id

    def end_message(self) -> None:
        self._open_role = None

    def _message_for(self, where: str, role: str) -> Json:
        if role == "tool" or role != self._open_role:
            self._open_role = role
            self._messages.append({"role": role, "content": []})
            self.paths.append(where)
        return self._messages[-1]


def _content(parts: list[Any]) -> str | list[Json]:
    """Text alone is one string, since some engines take no list."""
    if all(isinstance(part, str) for part in parts):
        return "\n".join(parts)
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


@dataclass(frozen=True)
class Translation:
    """A request as a chat, and the way back from the chat's reply."""

    chat: Json
    """Only what the client asked for, in the spellings that ordinary engines take."""
    own_fields: Json
    """What Headway's own engine is given besides, or instead."""
    new_writer: NewWriter
    field_names: Mapping[str, str]
    """The client's names for the chat's fields."""
    message_paths: Sequence[str]

    def chat_body(self) -> ChatBody:
        usage = {"stream_options": {"include_usage": True}}
        return parse_body(ChatBody, self.chat | self.own_fields | usage)

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Rewords an error about the chat, so that it names the client's item or field instead."""
        with renamed_fields(self.field_names):
            try:
                yield
            except InvalidRequest as error:
                found, paths = _MESSAGE_PATH.search(str(error)), self.message_paths
                if error.field != "messages" or not found or int(found[1]) >= len(paths):
                    raise
                path = paths[int(found[1])]
                if part := found[2]:  # which replaces the block with which the message began
                    path = path.partition(".content[")[0] + part
                raise InvalidRequest(str(error).replace(found[0], path), path) from None


class TranslatedBody(SamplingFields):
    """A body that is answered as a chat. These fields pass to the chat unchanged."""

    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    chat_template_kwargs: Json | None = None

    @abstractmethod
    def translate(self) -> Translation:
        """Needs no model. Raises `InvalidRequest`."""

    def prepare(self, input_processor: InputProcessor, urgency: Urgency) -> ReplyRenderer | Json:
        translation = self.translate()
        with translation.locating_errors():
            chat = translation.chat_body().prepare(input_processor, urgency)
        return _TranslatedRenderer(chat, translation.new_writer)

    def asked(self, name: str) -> Any:
        """A field's value, or None if the client left it out."""
        return getattr(self, name) if name in self.model_fields_set else None

    def translation(
        self,
        builder: MessageBuilder,
        new_writer: NewWriter,
        *,
        field_names: Mapping[str, str],
        own_fields: Json,
        **translated: object,
    ) -> Translation:
        """`translated` are the chat's other fields. Those that are None or empty are left out."""
        shared = {name: self.asked(name) for name in TranslatedBody.model_fields}
        fields = shared | {"messages": builder.messages} | translated
        chat = {name: value for name, value in fields.items() if value not in (None, [])}
        if "tools" not in chat:  # engines refuse these settings without tools
            chat.pop("parallel_tool_calls", None)
            if chat.get("tool_choice") in ("auto", "none"):
                del chat["tool_choice"]
        return Translation(chat, own_fields, new_writer, field_names, builder.paths)


class _TranslatedRenderer(ReplyRenderer):
    def __init__(self, chat: ChoicesRenderer, new_writer: NewWriter) -> None:
        self.requests = chat.requests
        self._chat = chat
        self._new_writer = new_writer

    def start(self, identity: ReplyIdentity) -> None:
        self._chat.start(identity)
        self._translator = ReplyTranslator(self._new_writer(identity), self._chat.prompt_tokens)

    def chunks(self, deltas: Sequence[Delta]) -> list[Json]:
        return self._translator.events(self._chat.chunks(deltas))

    def collect(self, deltas: Sequence[Delta]) -> None:
        self._chat.collect(deltas)

    def whole(self) -> Json:
        return self._translator.whole(self._chat.whole())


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
