"""/v1/responses: OpenAI's Responses API, without stored state."""

from functools import partial
from itertools import count
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from headway.engine.input_processor import InputProcessor
from headway.exceptions import InvalidRequest
from headway.protocols.body import Fields, Unsupported
from headway.protocols.openai.chat import MAX_TOOLS, ToolName
from headway.protocols.parsing import FAIL_FAST, Integer, StringOrStrings, Strings, expects
from headway.protocols.renderer import ReplyIdentity
from headway.protocols.translation import (
    MessageBuilder,
    ReplySummary,
    Segment,
    TranslatedBody,
    TranslatedRenderer,
    string_at,
    typed_parts,
    unsupported_type,
)
from headway.urgency import Urgency
from headway.validation.values import Json, refusal, renamed_fields

_LOGPROBS = "message.output_text.logprobs"
_FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
}
_ITEM_TYPES = ("message", "function_call", "function_call_output", "reasoning")
_TEXT_TYPES = ("input_text", "output_text", "text", "refusal")
_REASONING_TYPES = ("reasoning_text", "summary_text")
_ROLES = ("system", "developer", "user", "assistant")
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "tool_call": "fc"}
_EVENT_PREFIXES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "tool_call": "function_call_arguments",
}


class NamedFunction(Fields):
    type: Annotated[Literal["function"], expects("function, as no other tool is supported")]
    name: ToolName

    def to_chat(self) -> Json:
        return {"function": dict(self)}


class OfferedFunction(NamedFunction):
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class AllowedFunctions(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[NamedFunction], Field(min_length=1), FAIL_FAST]

    def to_chat(self) -> Json:
        allowed = {"mode": self.mode, "tools": [tool.to_chat() for tool in self.tools]}
        return {"type": self.type, "allowed_tools": allowed}


FunctionChoice = Annotated[
    Literal["none", "auto", "required"] | NamedFunction | AllowedFunctions,
    expects('none, auto, required, {"type": "function", "name": ...} or allowed_tools'),
]


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "response"
    description: str | None = None
    schema_: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None
    """The schema is always enforced."""

    def to_chat(self) -> Json:
        if self.type == "json_schema" and self.schema_ is None:
            raise InvalidRequest("text.format.schema is required", "text.format.schema")
        return {"type": self.type, "json_schema": {"schema": self.schema_}}

    def echo(self) -> Json:
        if self.type != "json_schema":
            return {"type": self.type}
        return self.model_dump(by_alias=True, exclude={"schema_"}) | {"schema": self.schema_}


class TextSettings(Fields):
    format: TextFormat = TextFormat()
    verbosity: Annotated[Literal["medium"], expects("medium, as no other is supported")] = "medium"


class ReasoningSettings(Fields):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


class ResponsesBody(TranslatedBody):
    """Generates the next turn of a chat, in the format of OpenAI's Responses API."""

    unsupported: ClassVar[Unsupported] = {
        "previous_response_id": (),
        "conversation": (),
        "background": (False,),
        "cache_salt": (),
        "context_management": (),
        "logit_bias": ({},),
        "moderation": (),
        "prompt": (),
        "response_format": (),
        "structured_outputs": (),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    input: Annotated[str | Annotated[list[Json], FAIL_FAST], expects("a string or a list of items")]
    instructions: str | None = None
    max_output_tokens: Integer | None = None
    stop: StringOrStrings | None = None
    tools: Annotated[list[OfferedFunction], Field(max_length=MAX_TOOLS), FAIL_FAST] = Field(
        default_factory=list
    )
    tool_choice: FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    include: Strings = Field(default_factory=list)
    metadata: Json = Field(default_factory=dict)

    @property
    def has_grammar(self) -> bool:
        return bool(self.tools) or self.text.format.type != "text"

    def prepare(self, input_processor: InputProcessor, urgency: Urgency) -> TranslatedRenderer:
        if _LOGPROBS in self.include:
            raise InvalidRequest(f"include asks for {_LOGPROBS}, which is not supported", "include")
        builder, choice = read_input(self.instructions, self.input), self.tool_choice
        with renamed_fields(_FIELD_NAMES), builder.locating_errors():
            chat = self.chat_body(
                messages=builder.messages,
                max_tokens=self.max_output_tokens,
                stop=self.stop,
                tools=[tool.to_chat() for tool in self.tools],
                tool_choice=choice if isinstance(choice, str) else choice.to_chat(),
                parallel_tool_calls=self.parallel_tool_calls,
                response_format=self.text.format.to_chat(),
                reasoning_effort=self.reasoning.effort,
            )
            renderer = chat.prepare(input_processor, urgency)
        return TranslatedRenderer(renderer, partial(ResponseWriter, self._echo()))

    def _echo(self) -> Json:
        """What a response repeats of its request."""
        choice = self.tool_choice
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "tools": [dict(tool) for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": self.text.format.echo()},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "metadata": self.metadata,
            "store": False,
            "background": False,
            "previous_response_id": None,
            "truncation": "disabled",
        }


def read_input(instructions: str | None, items: str | list[Json]) -> MessageBuilder:
    builder = MessageBuilder()
    if instructions:
        builder.add_text("instructions", "system", [instructions])
    if isinstance(items, str):
        builder.add_text("input", "user", [items])
    else:
        for i, item in enumerate(items):
            _add_item(builder, item, f"input[{i}]")
    if not builder.messages:
        raise refusal("input", "have at least one item", items)
    return builder


def _add_item(builder: MessageBuilder, item: Json, where: str) -> None:
    untyped = "item_reference" if item.keys() - {"type"} == {"id"} else "message"
    match item.get("type") or untyped:
        case "message":
            if (role := item.get("role")) not in _ROLES:
                raise refusal(f"{where}.role", f"be one of {', '.join(_ROLES)}", role)
            role = "system" if role == "developer" else role
            builder.add_text(where, role, _texts(item, "content", where, _TEXT_TYPES))
        case "function_call":
            fields = (string_at(item, key, where) for key in ("call_id", "name", "arguments"))
            builder.add_tool_call(where, *fields)
        case "function_call_output":
            id = string_at(item, "call_id", where)
            builder.add_tool_result(where, id, _texts(item, "output", where, _TEXT_TYPES))
        case "reasoning":
            texts = _texts(item, "content", where, _REASONING_TYPES)
            if reasoning := "\n".join(texts or _texts(item, "summary", where, _REASONING_TYPES)):
                builder.add_reasoning(where, reasoning)
        case kind:
            raise unsupported_type(where, kind, _ITEM_TYPES)


def _texts(item: Json, key: str, where: str, kinds: tuple[str, ...]) -> list[str]:
    return [
        string_at(part, "refusal" if part["type"] == "refusal" else "text", path)
        for part, path in typed_parts(item.get(key), f"{where}.{key}", kinds)
    ]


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

    def started(self) -> list[Json]:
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
