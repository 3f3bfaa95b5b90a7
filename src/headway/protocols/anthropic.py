"""Anthropic's Messages API: /v1/messages and /v1/messages/count_tokens."""

import json
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from headway.engine.input_processor import InputProcessor
from headway.exceptions import InvalidRequest
from headway.protocols.body import Fields, Unsupported
from headway.protocols.openai.tools import MAX_TOOLS, ToolName
from headway.protocols.parsing import FAIL_FAST, Integer, Strings, expects
from headway.protocols.renderer import ReplyIdentity, ReplyRenderer
from headway.protocols.segments import ReplySummary, Segment
from headway.protocols.translation import (
    MessageBuilder,
    TranslatedBody,
    TranslatedRenderer,
    Translation,
    string_at,
    typed_parts,
)
from headway.urgency import Urgency
from headway.validation.values import Json, refusal

_FIELD_NAMES = {"stop": "stop_sequences", "thinking_token_budget": "thinking.budget_tokens"}
_BLOCKS = {
    "system": ("text",),
    "user": ("text", "tool_result"),
    "assistant": ("text", "tool_use", "thinking", "redacted_thinking"),
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_call": ("input_json_delta", "partial_json"),
}


class CustomTool(Fields):
    type: Annotated[Literal["custom"], expects("custom, as no other tool is supported")] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json
    strict: bool = False

    def to_chat(self) -> Json:
        return {"function": {**dict(self), "parameters": self.input_schema}}


class CustomToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    def to_chat(self) -> str | Json:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise InvalidRequest("tool_choice.name is required", "tool_choice.name")
        return {"function": {"name": self.name}}


class ThinkingSettings(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    display: Literal["summarized", "omitted"] = "summarized"
    budget_tokens: Integer | None = None


class OutputFormat(Fields):
    type: Literal["json_schema"] = "json_schema"
    schema_: Json = Field(alias="schema")

    def to_chat(self) -> Json:
        return {"type": self.type, "json_schema": {"schema": self.schema_}}


class OutputConfig(Fields):
    format: OutputFormat | None = None
    effort: str | None = None


class _PromptBody(TranslatedBody):
    unsupported: ClassVar[Unsupported] = {"container": (), "mcp_servers": ()}

    messages: Annotated[list[Json], Field(min_length=1), FAIL_FAST]
    system: (
        Annotated[str | Annotated[list[Json], FAIL_FAST], expects("a string or a list of blocks")]
        | None
    ) = None
    tools: Annotated[list[CustomTool], Field(max_length=MAX_TOOLS), FAIL_FAST] = Field(
        default_factory=list
    )
    tool_choice: CustomToolChoice = CustomToolChoice()
    thinking: ThinkingSettings = ThinkingSettings()
    output_config: OutputConfig = OutputConfig()

    def _translation(self, max_tokens: int, field_names: Json, **others: object) -> Translation:
        variables: Json = {"enable_thinking": self.thinking.type != "disabled"}
        if effort := self.output_config.effort:
            variables["reasoning_effort"] = effort
        builder = read_messages(self.system, self.messages)
        shows_thinking = self.thinking.display != "omitted"
        return self.translation(
            builder,
            partial(MessageWriter, max_tokens=max_tokens, shows_thinking=shows_thinking),
            field_names=field_names,
            own_fields={
                "continue_final_message": self.messages[-1]["role"] == "assistant",
                "chat_template_kwargs": variables | (self.chat_template_kwargs or {}),
                "thinking_token_budget": self.thinking.budget_tokens,
            },
            max_tokens=max_tokens,
            tools=[tool.to_chat() for tool in self.tools],
            tool_choice=self.tool_choice.to_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            **others,
        )


class CountTokensBody(_PromptBody):
    """Counts the tokens in the prompt of a request in Anthropic's format."""

    def translate(self) -> Translation:
        return self._translation(1, {})

    def prepare(self, input_processor: InputProcessor, urgency: Urgency) -> Json:
        translation = self.translate()
        with translation.locating_errors():
            return {"input_tokens": translation.chat_body().count_tokens(input_processor)}


class MessagesBody(_PromptBody):
    """Generates the next turn of a chat, in the format of Anthropic's Messages API."""

    max_tokens: Annotated[Integer, Field(ge=0)]
    stop_sequences: Strings = Field(default_factory=list)
    output_format: OutputFormat | None = None
    """The older spelling of `output_config.format`."""

    @property
    def has_grammar(self) -> bool:
        return bool(self.tools or self.output_config.format or self.output_format)

    def translate(self) -> Translation:
        output_format = self.output_config.format or self.output_format
        field = "output_config.format" if self.output_config.format else "output_format"
        return self._translation(
            self.max_tokens,
            _FIELD_NAMES | {"response_format": field},
            stop=self.stop_sequences,
            response_format=output_format and output_format.to_chat(),
        )

    def prepare(self, input_processor: InputProcessor, urgency: Urgency) -> ReplyRenderer | Json:
        """This API needs a `max_tokens`, so clients send one that may exceed the context."""
        try:
            return super().prepare(input_processor, urgency)
        except InvalidRequest as error:
            if error.field != "max_tokens":
                raise
        translation = self.translate()
        with translation.locating_errors():
            chat = translation.chat_body().model_copy(update={"max_tokens": None})
            return TranslatedRenderer(
                chat.prepare(input_processor, urgency), translation.new_writer
            )


def read_messages(system: str | list[Json] | None, messages: list[Json]) -> MessageBuilder:
    builder = MessageBuilder()
    if any(texts := _texts(system, "system")):
        builder.add_content("system", "system", texts)
    for i, message in enumerate(messages):
        where = f"messages[{i}]"
        if (role := string_at(message, "role", where)) not in _BLOCKS:
            raise refusal(f"{where}.role", f"be one of {', '.join(_BLOCKS)}", role)
        if (content := message.get("content")) is None:
            raise InvalidRequest(f"{where}.content is required", f"{where}.content")
        content = "" if content == [] else content  # an empty message still counts
        for block, path in typed_parts(content, f"{where}.content", _BLOCKS[role]):
            _add_block(builder, role, block, path)
    return builder


def _add_block(builder: MessageBuilder, role: str, block: Json, where: str) -> None:
    match block["type"]:
        case "text":
            builder.add_content(where, role, [string_at(block, "text", where)])
        case "thinking":
            builder.add_reasoning(where, string_at(block, "thinking", where))
        case "redacted_thinking":  # which only Anthropic can read
            builder.add_content(where, role, [])
        case "tool_use":
            id, name = string_at(block, "id", where), string_at(block, "name", where)
            if not isinstance(arguments := block.get("input"), dict):
                raise refusal(f"{where}.input", "be an object", arguments)
            builder.add_tool_call(where, id, name, json.dumps(arguments, ensure_ascii=False))
        case "tool_result":
            texts = _texts(block.get("content"), f"{where}.content")
            if block.get("is_error") or block.get("status") == "failed":
                texts.insert(0, "Error:")  # templates have no other place for it
            builder.add_tool_result(where, string_at(block, "tool_use_id", where), texts)


def _texts(content: object, where: str) -> list[str]:
    return [string_at(block, "text", at) for block, at in typed_parts(content, where, ("text",))]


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

    def started(self, prompt_tokens: int, cached_tokens: int) -> list[Json]:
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
        signature = {"type": "signature_delta", "signature": self.identity.id}
        return [_block_event("delta", segment, delta=signature), stop]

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
            # Some clients drop a thinking block without a signature. Headway never checks one.
            text = segment.text if self.shows_thinking else ""
            return block | {"thinking": text, "signature": self.identity.id}
        if (arguments := segment.arguments()) is not None:
            return block | {"input": arguments}
        return {"type": "text", "text": segment.text}

    def _stop(self, summary: ReplySummary) -> Json:
        if summary.finish_reason == "length":
            is_full = summary.output_tokens < self.max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif summary.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if summary.stop_string else "end_turn"
        sequence = summary.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": sequence}


def _block_event(stage: str, segment: Segment, **fields: Json) -> Json:
    return {"type": f"content_block_{stage}", "index": segment.index, **fields}


def _usage(summary: ReplySummary) -> Json:
    """Unlike OpenAI's, `input_tokens` leaves out those from the cache."""
    return {
        "input_tokens": summary.prompt_tokens - summary.cached_tokens,
        "cache_read_input_tokens": summary.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": summary.output_tokens,
        "output_tokens_details": {"thinking_tokens": summary.reasoning_tokens},
    }
