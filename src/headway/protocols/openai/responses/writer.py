"""Renders a reply as a response: whole, or as the events of a stream."""

from collections.abc import Mapping
from itertools import count
from typing import NamedTuple

from headway.protocols.encoded_thinking import encode_thinking
from headway.protocols.openai.custom_tools import InputDecoder
from headway.protocols.openai.responses.tools import OfferedTool
from headway.protocols.renderer import ReplyIdentity
from headway.protocols.segments import ReplySummary, Segment
from headway.validation.values import Json

_INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}


class _ItemKind(NamedTuple):
    type: str
    id_prefix: str
    event_prefix: str | None
    """Of the events that carry its text, if it is streamed."""
    text_key: str
    """Under which the last of those has the whole text."""


_REASONING = _ItemKind("reasoning", "rs", "reasoning_text", "text")
_SUMMARY = _ItemKind("reasoning", "rs", "reasoning_summary_text", "text")
"""Thinking, for a client that asks for a summary and may show nothing else, as Codex does. These
events replace the others, since some clients show both."""
_MESSAGE = _ItemKind("message", "msg", "output_text", "text")
_FUNCTION_CALL = _ItemKind("function_call", "fc", "function_call_arguments", "arguments")
_CUSTOM_CALL = _ItemKind("custom_tool_call", "ctc", "custom_tool_call_input", "input")
_SEARCH_CALL = _ItemKind("tool_search_call", "tsc", None, "arguments")
_CALLS = {"function": _FUNCTION_CALL, "custom": _CUSTOM_CALL, "tool_search": _SEARCH_CALL}


class ResponseWriter:
    def __init__(
        self,
        echo: Json,
        tools: Mapping[str, OfferedTool],
        identity: ReplyIdentity,
        *,
        has_summary: bool = False,
        has_encrypted_content: bool = False,
    ) -> None:
        """`tools` are by the names that the model calls them. The flags say which fields of a
        reasoning item repeat its `content`."""
        self._echo = echo
        self._tools = tools
        self._identity = identity
        self._has_summary = has_summary
        self._has_encrypted_content = has_encrypted_content
        self._numbers = count()
        self._decoder = InputDecoder()  # of the open segment, if that calls a custom tool

    def whole(self, summary: ReplySummary) -> Json:
        cause = _INCOMPLETE_REASONS.get(summary.finish_reason)
        return self._response("incomplete" if cause else "completed") | {
            "incomplete_details": {"reason": cause} if cause else None,
            "output": [self._item(segment, is_done=True) for segment in summary.segments],
            "usage": {
                "input_tokens": summary.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": summary.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": summary.output_tokens,
                "output_tokens_details": {"reasoning_tokens": summary.reasoning_tokens},
                "total_tokens": summary.prompt_tokens + summary.output_tokens,
            },
        }

    def started(self, prompt_tokens: int) -> list[Json]:
        return [
            self._event(name, response=self._response("in_progress"))
            for name in ("created", "in_progress")
        ]

    def opened(self, segment: Segment) -> list[Json]:
        self._decoder = InputDecoder()
        item = self._item(segment, is_done=False)
        events = [self._event("output_item.added", output_index=segment.index, item=item)]
        if segment.kind != "tool_call":
            events.append(self._part_event("added", segment))
        return events

    def appended(self, segment: Segment, text: str) -> list[Json]:
        if self._kind(segment) is _CUSTOM_CALL:
            text = self._decoder.read(text)
        return self._text_events("delta", segment, delta=text) if text else []

    def closed(self, segment: Segment) -> list[Json]:
        kind, events = self._kind(segment), []
        if kind is _CUSTOM_CALL and (rest := self._decoder.read("", is_last=True)):
            events += self._text_events("delta", segment, delta=rest)
        events += self._text_events("done", segment, **{kind.text_key: self._text(segment)})
        if segment.kind != "tool_call":
            events.append(self._part_event("done", segment))
        item = self._item(segment, is_done=True)
        return [*events, self._event("output_item.done", output_index=segment.index, item=item)]

    def ended(self, summary: ReplySummary) -> list[Json]:
        response = self.whole(summary)
        return [self._event(response["status"], response=response)]

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._identity.id}",
            "object": "response",
            "created_at": self._identity.created,
            "model": self._identity.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            **self._echo,
            "output": [],
            "usage": None,  # last, where a batch job looks for it
        }

    def _kind(self, segment: Segment) -> _ItemKind:
        if segment.kind == "text":
            return _MESSAGE
        if segment.kind == "reasoning":
            return _SUMMARY if self._has_summary else _REASONING
        tool = self._tools.get(segment.tool_name)  # an upstream may call any name
        return _CALLS[tool.given.type] if tool else _FUNCTION_CALL

    def _text(self, segment: Segment) -> str:
        if self._kind(segment) is _CUSTOM_CALL:
            return InputDecoder().read(segment.text, is_last=True)
        return segment.text

    def _item(self, segment: Segment, *, is_done: bool) -> Json:
        status = "incomplete" if segment.is_cut_short else "completed"
        item = {
            "type": self._kind(segment).type,
            "id": self._id(segment),
            "status": status if is_done else "in_progress",
        }
        if segment.kind == "tool_call":
            return item | self._call(segment)
        if segment.kind == "reasoning":
            return item | (self._thinking(segment) if is_done else {"summary": [], "content": []})
        return item | {"role": "assistant", "content": [_content_part(segment)] if is_done else []}

    def _thinking(self, segment: Segment) -> Json:
        summary = [_summary_part(segment)] if self._has_summary else []
        fields: Json = {"summary": summary, "content": [_content_part(segment)]}
        if self._has_encrypted_content:
            fields["encrypted_content"] = encode_thinking(segment.text)
        return fields

    def _call(self, segment: Segment) -> Json:
        kind, tool = self._kind(segment), self._tools.get(segment.tool_name)
        call: Json = {"call_id": f"call_{self._identity.id}_{segment.index}"}
        if kind is _SEARCH_CALL:
            return call | {"execution": "client", "arguments": segment.arguments() or {}}
        call["name"] = tool.given.name if tool else segment.tool_name
        if tool and tool.namespace:
            call["namespace"] = tool.namespace
        return call | {kind.text_key: self._text(segment)}

    def _id(self, segment: Segment) -> str:
        return f"{self._kind(segment).id_prefix}_{self._identity.id}_{segment.index}"

    def _part_event(self, stage: str, segment: Segment) -> Json:
        if self._kind(segment) is _SUMMARY:
            prefix, part = "reasoning_summary_part", _summary_part(segment)
        else:
            prefix, part = "content_part", _content_part(segment)
        return self._event(f"{prefix}.{stage}", **self._position(segment), part=part)

    def _text_events(self, stage: str, segment: Segment, **fields: object) -> list[Json]:
        if not (prefix := self._kind(segment).event_prefix):
            return []
        if segment.kind == "text":
            fields["logprobs"] = []
        return [self._event(f"{prefix}.{stage}", **self._position(segment), **fields)]

    def _position(self, segment: Segment) -> Json:
        position = {"item_id": self._id(segment), "output_index": segment.index}
        if segment.kind != "tool_call":
            position["summary_index" if self._kind(segment) is _SUMMARY else "content_index"] = 0
        return position

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _summary_part(segment: Segment) -> Json:
    return {"type": "summary_text", "text": segment.text}


def _content_part(segment: Segment) -> Json:
    if segment.kind == "reasoning":
        return {"type": "reasoning_text", "text": segment.text}
    return {"type": "output_text", "text": segment.text, "annotations": [], "logprobs": []}
