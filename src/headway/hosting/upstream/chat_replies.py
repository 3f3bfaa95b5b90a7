"""Puts any engine's chat reply into the form of Headway's own, which `ReplyTranslator` reads."""

import json
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from pydantic_core import from_json

from headway.exceptions import UpstreamError
from headway.hosting.upstream.replies import (
    NOT_OPENAI,
    output_tokens,
    prompt_tokens,
    reasoning_tokens,
)
from headway.validation.values import Json


@dataclass
class _Call:
    id: str
    name: str = ""
    arguments: str = ""
    num_passed: int = 0
    """How many characters of its arguments have been passed on."""

    def is_whole(self) -> bool:
        try:
            return self.arguments.rstrip().endswith("}") and from_json(self.arguments) is not None
        except ValueError:
            return False

    def take(self) -> Json:
        """The delta with what has not been passed on."""
        function = {} if self.num_passed else {"name": self.name}
        function["arguments"] = self.arguments[self.num_passed :]
        self.num_passed = len(self.arguments)
        return {"tool_calls": [{"function": function}]}


class ChatReplyReader:
    """Reads one reply. Engines may interleave calls with each other and with text, so a call is
    passed on as it comes, and all that follows it waits until its arguments are whole."""

    def __init__(self) -> None:
        self._queue = deque[_Call | Json]()  # calls, and deltas of text
        self._latest_calls: dict[str, _Call] = {}  # by the engine's index
        self._ending: Json | None = None  # the choice that had a finish reason, or else the first
        self._counted: Json = {}  # the latest chunk that had a usage

    def whole(self, reply: object, prefill: str = "") -> Json:
        """`prefill` is the text that the reply continues."""
        match reply:
            case {"choices": [{"message": dict(message)} as choice, *_]} if isinstance(reply, dict):
                self._ending, self._counted = choice, reply
            case _:
                raise UpstreamError(NOT_OPENAI)
        calls = [call | {"index": i} for i, call in enumerate(_objects(message.get("tool_calls")))]
        content = _text(message.get("content"))
        if "timings" in reply:  # llama.cpp, which repeats it. From another engine it is new text.
            content = content.removeprefix(prefill)
        self._read(message | {"content": content, "tool_calls": calls})
        fields: Json = {"tool_calls": []}
        for delta in self._deltas(is_last=True):
            fields |= delta | {"tool_calls": fields["tool_calls"] + delta.get("tool_calls", [])}
        return {"choices": [{"message": fields, **self._finish()}], "usage": self._usage()}

    def chunks(self, chunks: Iterable[Json]) -> list[Json]:
        for chunk in chunks:
            if chunk.get("usage"):
                self._counted = chunk
            for choice in _objects(chunk.get("choices"))[:1]:
                if choice.get("finish_reason") or self._ending is None:
                    self._ending = choice
                if isinstance(delta := choice.get("delta"), dict):
                    self._read(delta)
        return [_chunk(delta) for delta in self._deltas(is_last=False)]

    def last_chunks(self) -> list[Json]:
        """Once the stream has ended, since its usage may come after its finish reason."""
        if self._ending is None:
            raise UpstreamError(NOT_OPENAI)
        chunks = [_chunk(delta) for delta in self._deltas(is_last=True)]
        return [*chunks, {"choices": [{"delta": {}, **self._finish()}], "usage": self._usage()}]

    def _read(self, delta: Json) -> None:
        reasoning = _text(delta.get("reasoning")) or _text(delta.get("reasoning_content"))
        content = _text(delta.get("content")) or _text(delta.get("refusal"))
        if reasoning or content:
            self._queue.append({"reasoning": reasoning, "content": content})
        for piece in _objects(delta.get("tool_calls")):
            if isinstance(function := piece.get("function"), dict):
                self._read_call(str(piece.get("index")), _text(piece.get("id")), function)

    def _read_call(self, index: str, id: str, function: Json) -> None:
        name, arguments = _text(function.get("name")), function.get("arguments")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else json.dumps(arguments, ensure_ascii=False)
        call = self._latest_calls.get(index)
        # Some engines give every call the same index, and others repeat a call's name.
        if call is None or (name and (id != call.id if id else arguments and call.is_whole())):
            call = self._latest_calls[index] = _Call(id)
            self._queue.append(call)
        call.name = call.name or name
        call.arguments += arguments

    def _deltas(self, *, is_last: bool) -> list[Json]:
        deltas = []
        while self._queue:
            if isinstance(head := self._queue[0], _Call):
                if is_last and not head.name:
                    raise UpstreamError("the upstream's reply has a call without a name")
                if is_last and not head.arguments and self._finish()["finish_reason"] != "length":
                    head.arguments = "{}"
                if head.name and (is_last or len(head.arguments) > head.num_passed):
                    deltas.append(head.take())
                if not (is_last or (len(self._queue) > 1 and head.name and head.is_whole())):
                    break
            else:
                deltas.append(head)
            self._queue.popleft()
        return deltas

    def _finish(self) -> Json:
        choice = self._ending or {}
        if (reason := choice.get("finish_reason")) not in ("length", "content_filter"):
            reason = "tool_calls" if self._latest_calls else "stop"
        return {"finish_reason": reason, "stop_reason": _text(choice.get("stop_reason")) or None}

    def _usage(self) -> Json:
        """A count that the engine does not give is 0."""
        prompt, cached = prompt_tokens(self._counted)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output_tokens(self._counted),
            "prompt_tokens_details": {"cached_tokens": min(cached, prompt)},
            "completion_tokens_details": {"reasoning_tokens": reasoning_tokens(self._counted)},
        }


def _chunk(delta: Json) -> Json:
    return {"choices": [{"delta": delta, "finish_reason": None}], "usage": None}


def _objects(value: object) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _text(value: object) -> str:
    """A string, or the text of a list of parts. Empty for anything else."""
    if isinstance(value, str):
        return value
    return "".join(part["text"] for part in _objects(value) if isinstance(part.get("text"), str))
