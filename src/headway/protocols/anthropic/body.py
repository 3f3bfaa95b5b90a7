"""The bodies of Messages requests, and the chats that they stand for."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from headway.engine.input_processor import InputProcessor
from headway.protocols.anthropic.blocks import read_messages
from headway.protocols.anthropic.tools import DeclaredTools, ToolChoiceSettings, ToolDefinition
from headway.protocols.anthropic.writer import MessageWriter
from headway.protocols.body import Fields, Unsupported
from headway.protocols.parsing import FAIL_FAST, Integer, Strings, expects
from headway.protocols.translation import TranslatedBody, Translation
from headway.urgency import Urgency
from headway.validation.values import Json

_FIELD_NAMES = {"stop": "stop_sequences", "thinking_token_budget": "thinking.budget_tokens"}


class ThinkingSettings(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"
    budget_tokens: Integer | None = None


class OutputFormat(Fields):
    type: Literal["json_schema"] = "json_schema"
    schema_: Json = Field(alias="schema")

    def to_chat(self) -> Json:
        return {"type": self.type, "json_schema": {"name": "response", "schema": self.schema_}}


class OutputConfig(Fields):
    format: OutputFormat | None = None
    effort: str | None = None


class _PromptBody(TranslatedBody):
    unsupported: ClassVar[Unsupported] = {
        "container": (),
        "mcp_servers": (),
        "thread": ({"type": "create"},),  # to continue one, a client sends only its new messages
    }

    messages: Annotated[list[Json], Field(min_length=1), FAIL_FAST]
    system: (
        Annotated[str | Annotated[list[Json], FAIL_FAST], expects("a string or a list of blocks")]
        | None
    ) = None
    tools: Annotated[list[ToolDefinition], FAIL_FAST] = Field(default_factory=list)
    tool_choice: ToolChoiceSettings = ToolChoiceSettings()
    thinking: ThinkingSettings = ThinkingSettings()
    output_config: OutputConfig = OutputConfig()

    def _translation(
        self, max_tokens: int, field_names: Mapping[str, str], **others: object
    ) -> Translation:
        tools = DeclaredTools(self.tools, self.tool_choice.name)
        builder = read_messages(self.system, self.messages, tools)
        if builder.messages[-1]["role"] == "assistant":
            others |= {"continue_final_message": True, "add_generation_prompt": False}
        thinks, effort = self.thinking.type != "disabled", self.output_config.effort
        variables = {"enable_thinking": thinks} | (self.chat_template_kwargs or {})
        if self.asked("thinking"):
            others["chat_template_kwargs"] = variables
        if thinks or not self.asked("thinking"):  # some engines think if they are given any effort
            others["reasoning_effort"] = effort
        shows_thinking = self.thinking.display != "omitted"
        return self.translation(
            builder,
            partial(MessageWriter, max_tokens=max_tokens, shows_thinking=shows_thinking),
            field_names=field_names,
            own_fields={
                "tools": tools.for_own_engine(),
                "chat_template_kwargs": variables,
                "reasoning_effort": effort,
            },
            max_tokens=max_tokens,
            tools=tools.to_chat(),
            tool_choice=self.asked("tool_choice") and self.tool_choice.to_chat(),
            parallel_tool_calls=False if self.tool_choice.disable_parallel_tool_use else None,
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

    unsupported: ClassVar[Unsupported] = {**_PromptBody.unsupported, "compaction": ()}

    max_tokens: Annotated[Integer, Field(ge=0)]
    stop_sequences: Strings = Field(default_factory=list)
    output_format: OutputFormat | None = None
    """The older spelling of `output_config.format`."""

    @property
    def has_grammar(self) -> bool:
        may_add_tools = any(message.get("role") == "system" for message in self.messages)
        return bool(self.tools or may_add_tools or self.output_config.format or self.output_format)

    def translate(self) -> Translation:
        output_format = self.output_config.format or self.output_format
        field = "output_config.format" if self.output_config.format else "output_format"
        return self._translation(
            self.max_tokens,
            _FIELD_NAMES | {"response_format": field},
            stop=self.stop_sequences,
            response_format=output_format and output_format.to_chat(),
            thinking_token_budget=self.thinking.budget_tokens,
        )
