"""Gathers a format's items or blocks into the messages of a chat."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from headway.exceptions import InvalidRequest
from headway.protocols.parsing import Json
from headway.validation.values import refusal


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
