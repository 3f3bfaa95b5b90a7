"""Words a reply as a message, or as its events."""

from dataclasses import dataclass, replace

from headway.protocols.engine import ReplyIdentity
from headway.protocols.parsing import Json
from headway.protocols.translation.reply import Outcome, Segment

_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


@dataclass(frozen=True)
class MessageWriter:
    stamp: ReplyIdentity
    prompt_tokens: int
    max_tokens: int
    shows_thinking: bool

    def whole(self, outcome: Outcome) -> Json:
        content = [self._whole_block(segment) for segment in outcome.segments]
        has_calls = any(block["type"] == "tool_use" for block in content)
        if outcome.finish_reason == "tool_calls" and not has_calls:
            outcome = replace(outcome, finish_reason="stop")
        return self._message(content, self._stop(outcome), _usage(outcome))

    def started(self) -> list[Json]:
        stop = {"stop_reason": None, "stop_sequence": None}
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": 0}
        return [{"type": "message_start", "message": self._message([], stop, usage)}]

    def opened(self, segment: Segment) -> list[Json]:
        return [_block_event("start", segment, content_block=self._empty_block(segment))]

    def grew(self, segment: Segment, text: str) -> list[Json]:
        if segment.kind == "thought" and not self.shows_thinking:
            return []
        kind, key = _DELTAS[segment.kind]
        return [_block_event("delta", segment, delta={"type": kind, key: text})]

    def closed(self, segment: Segment) -> list[Json]:
        stop = _block_event("stop", segment)
        if segment.kind != "thought":
            return [stop]
        signature = {"type": "signature_delta", "signature": self.stamp.token}
        return [_block_event("delta", segment, delta=signature), stop]

    def ended(self, outcome: Outcome) -> list[Json]:
        last = {"type": "message_delta", "delta": self._stop(outcome), "usage": _usage(outcome)}
        return [last, {"type": "message_stop"}]

    def _message(self, content: list[Json], stop: Json, usage: Json) -> Json:
        return {
            "id": f"msg_{self.stamp.token}",
            "type": "message",
            "role": "assistant",
            "model": self.stamp.model,
            "content": content,
            **stop,
            "usage": usage,  # last, where a batch job looks for it
        }

    def _empty_block(self, segment: Segment) -> Json:
        if segment.kind == "call":
            id = f"toolu_{self.stamp.token}_{segment.index}"
            return {"type": "tool_use", "id": id, "name": segment.name, "input": {}}
        if segment.kind == "thought":
            return {"type": "thinking", "thinking": "", "signature": ""}
        return {"type": "text", "text": ""}

    def _whole_block(self, segment: Segment) -> Json:
        block = self._empty_block(segment)
        if segment.kind == "thought":
            # Some clients drop a thought without a signature. Nothing checks it.
            thought = segment.text if self.shows_thinking else ""
            return block | {"thinking": thought, "signature": self.stamp.token}
        if (arguments := segment.arguments()) is not None:
            return block | {"input": arguments}
        return {"type": "text", "text": segment.text}

    def _stop(self, outcome: Outcome) -> Json:
        if outcome.finish_reason == "length":
            is_full = outcome.output_tokens < self.max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif outcome.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if outcome.stop_string else "end_turn"
        sequence = outcome.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}


def _block_event(stage: str, segment: Segment, **fields: Json) -> Json:
    return {"type": f"content_block_{stage}", "index": segment.index, **fields}


def _usage(outcome: Outcome) -> Json:
    """Unlike OpenAI's, `input_tokens` leaves out those from the cache."""
    return {
        "input_tokens": outcome.prompt_tokens - outcome.cached_tokens,
        "cache_read_input_tokens": outcome.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": outcome.output_tokens,
        "output_tokens_details": {"thinking_tokens": outcome.thought_tokens},
    }
