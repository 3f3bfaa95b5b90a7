"""/v1/chat/completions: its body and its choices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Literal

from pydantic import Field

from headway.engine.chat.conversation import ChatPrompt
from headway.engine.chat.reply_parser import (
    ArgumentsDelta,
    ReplyParser,
    ThinkingDelta,
    ToolCallStart,
)
from headway.engine.input_processor import InputProcessor
from headway.engine.messages import Delta
from headway.exceptions import ContextLengthExceeded, InvalidRequest
from headway.protocols.body import Unsupported
from headway.protocols.openai.bodies import UNSUPPORTED_IN_CHAT, GenerationBody, Messages
from headway.protocols.openai.choices import Choice, ChoicesRenderer, ReplyLabels, chat_logprobs
from headway.protocols.openai.custom_tools import InputDecoder
from headway.protocols.openai.tools import (
    CustomTool,
    ToolChoice,
    Tools,
    tool_options,
    with_function_calls,
)
from headway.protocols.parsing import Integer
from headway.urgency import Urgency
from headway.validation.values import Json, renamed_fields

_LABELS = ReplyLabels("chatcmpl-", whole="chat.completion", chunk="chat.completion.chunk")


class ChatBody(GenerationBody):
    """Generates the next turn of a chat."""

    unsupported: ClassVar[Unsupported] = UNSUPPORTED_IN_CHAT

    messages: Messages
    max_completion_tokens: Integer | None = None
    max_tokens: Integer | None = None
    logprobs: bool = False
    top_logprobs: Integer = 0
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None
    tools: Tools = Field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    thinking_token_budget: Integer | None = None
    verbosity: Literal["low", "medium", "high"] = "medium"
    """A hint for OpenAI's models, which no chat template reads."""

    @property
    def has_grammar(self) -> bool:
        return bool(self.tools) or super().has_grammar

    def count_tokens(self, input_processor: InputProcessor) -> int:
        """Counts a prompt that is too long as well, since agents ask in order to find that out."""
        try:
            return len(self._prompt(input_processor).tokens)
        except ContextLengthExceeded as error:
            return error.prompt_tokens

    def prepare(self, input_processor: InputProcessor, urgency: Urgency) -> ChoicesRenderer:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
        limit = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        names = {"max_tokens": limit, "logprobs": "top_logprobs"}
        with renamed_fields(names | {"structured_outputs": self.structured_field}):
            params = self.sampling_params(
                max_tokens=getattr(self, limit),
                logprobs=self.top_logprobs if self.logprobs else None,
                thinking_token_budget=self.thinking_token_budget,
            )
            prompt = self._prompt(input_processor, urgency.tenant)
            requests = input_processor.requests(prompt, params, urgency)
        tokenizer = input_processor.tokenizer
        custom = {each.custom.name for each in self.tools if isinstance(each, CustomTool)}
        has_shape = params.structured_outputs is not None
        new_parser = partial(ReplyParser, prompt, streams=self.stream, has_shape=has_shape)
        choices = [
            _ChatChoice(index, request, tokenizer, new_parser(), custom)
            for index, request in enumerate(requests)
        ]
        return self.renderer(_LABELS, choices)

    def _prompt(self, input_processor: InputProcessor, tenant: str | None = None) -> ChatPrompt:
        variables: Json = {}
        if effort := self.reasoning_effort:
            variables = {"enable_thinking": effort != "none", "reasoning_effort": effort}
        return input_processor.chat_prompt(
            with_function_calls(self.messages),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            tenant=tenant,
            template_kwargs=variables | (self.chat_template_kwargs or {}),
            tool_options=tool_options(
                self.tools, self.tool_choice, is_parallel=self.parallel_tool_calls
            ),
        )


@dataclass
class _ChatChoice(Choice):
    parser: ReplyParser
    custom_names: set[str]
    _last_call = -1
    _decoder: InputDecoder | None = None  # while the last call is to a custom tool

    def reasoning_tokens(self) -> int:
        return self.parser.thinking_tokens

    def opening(self) -> Json:
        # The official client's stream helper needs the choices to first appear in order.
        delta = {"role": "assistant", "content": ""}
        return {"index": self.index, "delta": delta, "logprobs": None, "finish_reason": None}

    def chunk(self, delta: Delta, reply_id: str) -> Json:
        return self._entry("delta", self._parse((delta,), reply_id) or {"content": ""}, (delta,))

    def whole(self, deltas: Sequence[Delta], reply_id: str) -> Json:
        fields = self._parse(deltas, reply_id)
        for call in fields.get("tool_calls", ()):
            del call["index"]
        content = None if "tool_calls" in fields else ""
        message = {"role": "assistant", "content": content, "refusal": None, **fields}
        return self._entry("message", message, deltas)

    def _parse(self, deltas: Sequence[Delta], reply_id: str) -> Json:
        reasoning, text, calls = "", "", dict[int, Json]()
        for delta in deltas:
            for part in self.parser.read(delta.text, is_last=delta.is_last):
                match part:
                    case str():
                        text += part
                    case ThinkingDelta():
                        reasoning += part.text
                    case ToolCallStart():
                        self._end_input(calls)
                        self._start_call(calls, part.name, reply_id)
                    case ArgumentsDelta():
                        self._extend_call(calls, part.text)
            if delta.is_last:
                self._end_input(calls)
        fields = {
            "content": text,
            "reasoning_content": reasoning,  # clients know it by either name
            "reasoning": reasoning,
            "tool_calls": [{"index": index, **call} for index, call in calls.items()],
        }
        return {name: value for name, value in fields.items() if value}

    def _start_call(self, calls: dict[int, Json], name: str, reply_id: str) -> None:
        self._last_call += 1
        self._decoder = InputDecoder() if name in self.custom_names else None
        kind, key = ("custom", "input") if self._decoder else ("function", "arguments")
        id = f"call_{reply_id}_{self.index}_{self._last_call}"
        calls[self._last_call] = {"id": id, "type": kind, kind: {"name": name, key: ""}}

    def _extend_call(self, calls: dict[int, Json], text: str, *, is_last: bool = False) -> None:
        kind, key = "function", "arguments"
        if self._decoder:
            kind, key, text = "custom", "input", self._decoder.read(text, is_last=is_last)
        if text:
            calls.setdefault(self._last_call, {kind: {key: ""}})[kind][key] += text

    def _end_input(self, calls: dict[int, Json]) -> None:
        self._extend_call(calls, "", is_last=True)

    def _entry(self, name: str, fields: Json, deltas: Sequence[Delta]) -> Json:
        last, logprobs = deltas[-1], None
        if self.request.logprobs is not None:
            entries = [delta.logprobs for delta in deltas if delta.logprobs]
            logprobs = chat_logprobs(self.tokenizer, entries)
        made_calls = last.finish_reason == "stop" and self.parser.has_whole_calls
        entry = {"index": self.index, name: fields, "logprobs": logprobs}
        entry["finish_reason"] = "tool_calls" if made_calls else last.finish_reason
        return entry | {"stop_reason": last.stop_string} if last.stop_string else entry
