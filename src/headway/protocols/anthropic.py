"""Anthropic's Messages API: /v1/messages and /v1/messages/count_tokens."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from headway.engine.input_processor import InputProcessor
from headway.exceptions import InvalidRequest, renamed_fields
from headway.protocols.body import Fields, Unsupported
from headway.protocols.openai.chat import ChatBody
from headway.protocols.openai.choices import Generation
from headway.protocols.openai.tools import MAX_TOOLS, ToolName
from headway.protocols.parsing import FAIL_FAST, Json, Strings, Whole, expects
from headway.protocols.renderer import ReplyIdentity
from headway.protocols.translation import (
    Outcome,
    Segment,
    TranslatedBody,
    TranslatedReply,
    Turns,
    string_at,
    typed_parts,
)
from headway.urgency import Urgency
from headway.validation.values import refusal

_SPELLINGS = {"stop": "stop_sequences", "thinking_token_budget": "thinking.budget_tokens"}
_BLOCKS = {
    "system": ("text",),
    "user": ("text", "tool_result"),
    "assistant": ("text", "tool_use", "thinking", "redacted_thinking"),
}
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class CustomTool(Fields):
    type: Annotated[Literal["custom"], expects("custom, as no other tool is supported")] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json
    strict: bool = False

    def in_chat(self) -> Json:
        return {"function": {**dict(self), "parameters": self.input_schema}}


class CustomToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    def in_chat(self) -> str | Json:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise InvalidRequest("tool_choice.name is required", "tool_choice.name")
        return {"function": {"name": self.name}}


class ThinkingSettings(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    display: Literal["summarized", "omitted"] = "summarized"
    budget_tokens: Whole | None = None


class OutputFormat(Fields):
    type: Literal["json_schema"] = "json_schema"
    schema_: Json = Field(alias="schema")

    def in_chat(self) -> Json:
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

    def _chat(self, turns: Turns, **others: object) -> ChatBody:
        variables: Json = {"enable_thinking": self.thinking.type != "disabled"}
        if effort := self.output_config.effort:
            variables["reasoning_effort"] = effort
        return self.chat_body(
            messages=turns.messages,
            continue_final_message=self.messages[-1]["role"] == "assistant",
            tools=[tool.in_chat() for tool in self.tools],
            tool_choice=self.tool_choice.in_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            chat_template_kwargs=variables | (self.chat_template_kwargs or {}),
            **others,
        )


class CountTokensBody(_PromptBody):
    """Counts the tokens in the prompt of a request in Anthropic's format."""

    def prepare(self, input_processor: InputProcessor, urgency: Urgency) -> Json:
        turns = read_messages(self.system, self.messages)
        with turns.located():
            return {"input_tokens": self._chat(turns).count_tokens(input_processor)}


class MessagesBody(_PromptBody):
    """Generates the next turn of a chat, in the format of Anthropic's Messages API."""

    max_tokens: Annotated[Whole, Field(ge=0)]
    stop_sequences: Strings = Field(default_factory=list)
    output_format: OutputFormat | None = None
    """The older spelling of `output_config.format`."""

    @property
    def has_grammar(self) -> bool:
        return bool(self.tools or self.output_config.format or self.output_format)

    def prepare(self, input_processor: InputProcessor, urgency: Urgency) -> TranslatedReply:
        turns = read_messages(self.system, self.messages)
        shape = self.output_config.format or self.output_format
        field = "output_config.format" if self.output_config.format else "output_format"
        with renamed_fields(_SPELLINGS | {"response_format": field}), turns.located():
            chat = self._chat(
                turns,
                max_tokens=self.max_tokens,
                stop=self.stop_sequences,
                response_format=shape and shape.in_chat(),
                thinking_token_budget=self.thinking.budget_tokens,
            )
            generation = _within_context(chat, input_processor, urgency)
        writer = partial(
            MessageWriter,
            prompt_tokens=generation.prompt_tokens,
            max_tokens=self.max_tokens,
            shows_thinking=self.thinking.display != "omitted",
        )
        return TranslatedReply(generation, writer)


def _within_context(
    chat: ChatBody, input_processor: InputProcessor, urgency: Urgency
) -> Generation:
    """This API needs a `max_tokens`, so clients send a large one, and it may exceed the context."""
    try:
        return chat.prepare(input_processor, urgency)
    except InvalidRequest as error:
        if error.field != "max_tokens":
            raise
    return chat.model_copy(update={"max_tokens": None}).prepare(input_processor, urgency)


def read_messages(system: str | list[Json] | None, messages: list[Json]) -> Turns:
    turns = Turns()
    if any(texts := _texts(system, "system")):
        turns.say("system", "system", texts)
    for i, message in enumerate(messages):
        where = f"messages[{i}]"
        if (role := string_at(message, "role", where)) not in _BLOCKS:
            raise refusal(f"{where}.role", f"be one of {', '.join(_BLOCKS)}", role)
        if (content := message.get("content")) is None:
            raise InvalidRequest(f"{where}.content is required", f"{where}.content")
        content = "" if content == [] else content  # it is a turn all the same
        for block, place in typed_parts(content, f"{where}.content", _BLOCKS[role]):
            _add(turns, role, block, place)
    return turns


def _add(turns: Turns, role: str, block: Json, where: str) -> None:
    match block["type"]:
        case "text":
            turns.say(where, role, [string_at(block, "text", where)])
        case "thinking":
            turns.think(where, string_at(block, "thinking", where))
        case "redacted_thinking":  # which only Anthropic can read
            turns.say(where, role, [])
        case "tool_use":
            id, name = string_at(block, "id", where), string_at(block, "name", where)
            if not isinstance(arguments := block.get("input"), dict):
                raise refusal(f"{where}.input", "be an object", arguments)
            turns.call(where, id, name, arguments)
        case "tool_result":
            texts = _texts(block.get("content"), f"{where}.content")
            if block.get("is_error") or block.get("status") == "failed":
                texts.insert(0, "Error:")  # templates have no other place for it
            turns.answer_call(where, string_at(block, "tool_use_id", where), texts)


def _texts(content: object, where: str) -> list[str]:
    return [string_at(block, "text", at) for block, at in typed_parts(content, where, ("text",))]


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
