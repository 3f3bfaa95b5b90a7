"""One choice of a chat's reply, whole or in chunks."""

from collections.abc import Sequence

from headway.checkpoints.tokenizer import Tokenizer
from headway.engine.chat.prompt import ReplyParser, ThinkingDelta
from headway.engine.chat.tool_parser import ArgumentsDelta, ToolCallStart
from headway.engine.messages import Delta, Request
from headway.protocols.engine import ReplyIdentity
from headway.protocols.openai.logprobs import chat_logprobs
from headway.protocols.parsing import Json


class ChatChoice:
    def __init__(
        self, index: int, request: Request, tokenizer: Tokenizer, reader: ReplyParser
    ) -> None:
        self.request = request
        self._index = index
        self._tokenizer = tokenizer
        self._reader = reader
        self._last_call = -1

    @property
    def reasoning_tokens(self) -> int:
        return self._reader.thinking_tokens

    def opening(self) -> Json:
        # The official client's stream helper needs the choices to first appear in order.
        return {
            "index": self._index,
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }

    def chunk(self, delta: Delta, stamp: ReplyIdentity) -> Json:
        return self._entry("delta", self._read((delta,), stamp) or {"content": ""}, (delta,))

    def whole(self, deltas: Sequence[Delta], stamp: ReplyIdentity) -> Json:
        fields = self._read(deltas, stamp)
        for call in fields.get("tool_calls", ()):
            del call["index"]
        content = None if "tool_calls" in fields else ""
        message = {"role": "assistant", "content": content, "refusal": None, **fields}
        return self._entry("message", message, deltas)

    def _read(self, deltas: Sequence[Delta], stamp: ReplyIdentity) -> Json:
        thought, text, calls = "", "", dict[int, Json]()
        for delta in deltas:
            for part in self._reader.read(delta.text, is_last=delta.is_last):
                match part:
                    case str():
                        text += part
                    case ThinkingDelta():
                        thought += part.text
                    case ToolCallStart():
                        self._last_call += 1
                        calls[self._last_call] = {
                            "id": f"call_{stamp.token}_{self._index}_{self._last_call}",
                            "type": "function",
                            "function": {"name": part.name, "arguments": ""},
                        }
                    case ArgumentsDelta():
                        call = calls.setdefault(self._last_call, {"function": {"arguments": ""}})
                        call["function"]["arguments"] += part.text
        fields = {
            "content": text,
            "reasoning_content": thought,  # clients know it by either name
            "reasoning": thought,
            "tool_calls": [{"index": index, **call} for index, call in calls.items()],
        }
        return {name: value for name, value in fields.items() if value}

    def _entry(self, name: str, fields: Json, deltas: Sequence[Delta]) -> Json:
        last, logprobs = deltas[-1], None
        if self.request.logprobs is not None:
            entries = [delta.logprobs for delta in deltas if delta.logprobs]
            logprobs = chat_logprobs(self._tokenizer, entries)
        calls = last.finish_reason == "stop" and self._reader.has_whole_calls
        entry = {"index": self._index, name: fields, "logprobs": logprobs}
        entry["finish_reason"] = "tool_calls" if calls else last.finish_reason
        return entry | {"stop_reason": last.stop_string} if last.stop_string else entry
