"""/v1/messages and /v1/messages/count_tokens."""

from functools import partial
from typing import Annotated, ClassVar

from pydantic import Field

from headway.engine.input_processor import InputProcessor
from headway.exceptions import InvalidRequest, renamed_fields
from headway.protocols.anthropic.blocks import read_messages
from headway.protocols.anthropic.settings import (
    CustomTool,
    CustomToolChoice,
    OutputConfig,
    OutputFormat,
    ThinkingSettings,
)
from headway.protocols.anthropic.writer import MessageWriter
from headway.protocols.body import Unsupported
from headway.protocols.openai.chat import ChatBody
from headway.protocols.openai.generation import Generation
from headway.protocols.openai.tools import MAX_TOOLS
from headway.protocols.parsing import FAIL_FAST, Json, Strings, Whole, expects
from headway.protocols.translation.body import TranslatedBody
from headway.protocols.translation.reply import TranslatedReply
from headway.protocols.translation.turns import Turns
from headway.urgency import Urgency

_SPELLINGS = {"stop": "stop_sequences", "thinking_token_budget": "thinking.budget_tokens"}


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
