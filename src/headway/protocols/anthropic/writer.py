"""Renders a reply as a message, or as the events of its stream."""

from dataclasses import dataclass, replace

from headway.protocols.encoded_thinking import encode_thinking
from headway.protocols.renderer import ReplyIdentity
from headway.protocols.segments import ReplySummary, Segment
from headway.validation.values import Json

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_call": ("input_json_delta", "partial_json"),
}


@dataclass(frozen=True)
class MessageWriter:
    identity: ReplyIdentity
    max_tokens: int
    shows_thinking: bool

    def whole(self, summary: ReplySummary) -> Json:
        content = [self._whole_block(segment) for segment in summary.segments]
        has_calls = any(block["type"] == "tool_use" for block in content)
        if summary.finish_reason == "tool_calls" and not has_calls:
            summary = replace(summary, finish_reason="stop")
        return self._message(content, self._stop(summary), _usage(summary))

    def started(self, prompt_tokens: int) -> list[Json]:
        stop = {"stop_reason": None, "stop_sequence": None}
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        return [{"type": "message_start", "message": self._message([], stop, usage)}]

    def opened(self, segment: Segment) -> list[Json]:
        return [_block_event("start", segment, content_block=self._empty_block(segment))]

    def appended(self, segment: Segment, text: str) -> list[Json]:
        if segment.kind == "reasoning" and not self.shows_thinking:
            return []
        kind, key = _DELTAS[segment.kind]
        return [_block_event("delta", segment, delta={"type": kind, key: text})]

    def closed(self, segment: Segment) -> list[Json]:
        stop = _block_event("stop", segment)
        if segment.kind != "reasoning":
            return [stop]
        signed = {"type": "signature_delta", "signature": self._signature(segment)}
        return [_block_event("delta", segment, delta=signed), stop]

    def ended(self, summary: ReplySummary) -> list[Json]:
        last = {"type": "message_delta", "delta": self._stop(summary), "usage": _usage(summary)}
        return [last, {"type": "message_stop"}]

    def _message(self, content: list[Json], stop: Json, usage: Json) -> Json:
        return {
            "id": f"msg_{self.identity.id}",
            "type": "message",
            "role": "assistant",
            "model": self.identity.model,
            "content": content,
            **stop,
            "usage": usage,  # last, where a batch job looks for it
        }

    def _empty_block(self, segment: Segment) -> Json:
        if segment.kind == "tool_call":
            id = f"toolu_{self.identity.id}_{segment.index}"
            return {"type": "tool_use", "id": id, "name": segment.tool_name, "input": {}}
        if segment.kind == "reasoning":
            return {"type": "thinking", "thinking": "", "signature": ""}
        return {"type": "text", "text": ""}

    def _whole_block(self, segment: Segment) -> Json:
        block = self._empty_block(segment)
        if segment.kind == "reasoning":
            text = segment.text if self.shows_thinking else ""
            return block | {"thinking": text, "signature": self._signature(segment)}
        if isinstance(arguments := segment.arguments(), dict):
            return block | {"input": arguments}
        return {"type": "text", "text": segment.text}

    def _signature(self, segment: Segment) -> str:
        return encode_thinking("" if self.shows_thinking else segment.text)

    def _stop(self, summary: ReplySummary) -> Json:
        if summary.finish_reason == "length":
            is_full = 0 < summary.output_tokens < self.max_tokens  # an upstream may give no count
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif summary.finish_reason == "tool_calls":
            reason = "tool_use"
        elif summary.finish_reason == "content_filter":
            reason = "refusal"
        else:
            reason = "stop_sequence" if summary.stop_string else "end_turn"
        sequence = summary.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}


def _block_event(stage: str, segment: Segment, **fields: Json) -> Json:
    return {"type": f"content_block_{stage}", "index": segment.index, **fields}


def _usage(summary: ReplySummary) -> Json:
    """Unlike OpenAI's, `input_tokens` leaves out those from the cache. Clients add the three up."""
    return {
        "input_tokens": summary.prompt_tokens - summary.cached_tokens,
        "cache_read_input_tokens": summary.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": summary.output_tokens,
        "output_tokens_details": {"thinking_tokens": summary.reasoning_tokens},
    }
