"""Renders a reply as a response: whole, or as the events of a stream."""

from itertools import count

from headway.protocols.renderer import ReplyIdentity
from headway.protocols.segments import ReplySummary, Segment
from headway.validation.values import Json

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "tool_call": "fc"}
_EVENT_PREFIXES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "tool_call": "function_call_arguments",
}


class ResponseWriter:
    def __init__(self, echo: Json, identity: ReplyIdentity) -> None:
        self._echo = echo
        self._identity = identity
        self._numbers = count()

    def whole(self, summary: ReplySummary) -> Json:
        is_cut_short = summary.finish_reason == "length"
        return self._response("incomplete" if is_cut_short else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_short else None,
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

    def started(self, prompt_tokens: int, cached_tokens: int) -> list[Json]:
        return [
            self._event(name, response=self._response("in_progress"))
            for name in ("created", "in_progress")
        ]

    def opened(self, segment: Segment) -> list[Json]:
        item = self._item(segment, is_done=False)
        events = [self._event("output_item.added", output_index=segment.index, item=item)]
        if segment.kind != "tool_call":
            events.append(self._part_event("added", segment))
        return events

    def appended(self, segment: Segment, text: str) -> list[Json]:
        return [self._text_event("delta", segment, delta=text)]

    def closed(self, segment: Segment) -> list[Json]:
        if segment.kind == "tool_call":
            events = [self._text_event("done", segment, arguments=segment.text)]
        else:
            events = [self._text_event("done", segment, text=segment.text)]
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

    def _item(self, segment: Segment, *, is_done: bool) -> Json:
        status = "incomplete" if segment.is_cut_short else "completed"
        item = {"id": self._id(segment), "status": status if is_done else "in_progress"}
        if segment.kind == "tool_call":
            call_id = f"call_{self._identity.id}_{segment.index}"
            call = {"call_id": call_id, "name": segment.tool_name, "arguments": segment.text}
            return {"type": "function_call", **item, **call}
        content = [_part(segment)] if is_done else []
        if segment.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _id(self, segment: Segment) -> str:
        return f"{_ID_PREFIXES[segment.kind]}_{self._identity.id}_{segment.index}"

    def _part_event(self, stage: str, segment: Segment) -> Json:
        return self._event(f"content_part.{stage}", **self._position(segment), part=_part(segment))

    def _text_event(self, stage: str, segment: Segment, **fields: object) -> Json:
        if segment.kind == "text":
            fields["logprobs"] = []
        return self._event(
            f"{_EVENT_PREFIXES[segment.kind]}.{stage}", **self._position(segment), **fields
        )

    def _position(self, segment: Segment) -> Json:
        position = {"item_id": self._id(segment), "output_index": segment.index}
        return position if segment.kind == "tool_call" else position | {"content_index": 0}

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _part(segment: Segment) -> Json:
    if segment.kind == "reasoning":
        return {"type": "reasoning_text", "text": segment.text}
    return {"type": "output_text", "text": segment.text, "annotations": [], "logprobs": []}
