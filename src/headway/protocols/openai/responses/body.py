"""/v1/responses."""

from functools import partial
from typing import Annotated, ClassVar

from pydantic import Field

from headway.engine.input_processor import InputProcessor
from headway.exceptions import InvalidRequest, renamed_fields
from headway.protocols.body import Unsupported
from headway.protocols.openai.responses.items import read_input
from headway.protocols.openai.responses.settings import (
    FunctionChoice,
    OfferedFunction,
    ReasoningSettings,
    TextSettings,
)
from headway.protocols.openai.responses.writer import ResponseWriter
from headway.protocols.openai.tools import MAX_TOOLS
from headway.protocols.parsing import FAIL_FAST, Json, StringOrStrings, Strings, Whole, expects
from headway.protocols.translation.body import TranslatedBody
from headway.protocols.translation.reply import TranslatedReply
from headway.urgency import Urgency

_LOGPROBS = "message.output_text.logprobs"
_SPELLINGS = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
}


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
    max_output_tokens: Whole | None = None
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

    def prepare(self, input_processor: InputProcessor, urgency: Urgency) -> TranslatedReply:
        if _LOGPROBS in self.include:
            raise InvalidRequest(f"include asks for {_LOGPROBS}, which is not supported", "include")
        turns, choice = read_input(self.instructions, self.input), self.tool_choice
        with renamed_fields(_SPELLINGS), turns.located():
            chat = self.chat_body(
                messages=turns.messages,
                max_tokens=self.max_output_tokens,
                stop=self.stop,
                tools=[tool.in_chat() for tool in self.tools],
                tool_choice=choice if isinstance(choice, str) else choice.in_chat(),
                parallel_tool_calls=self.parallel_tool_calls,
                response_format=self.text.format.in_chat(),
                reasoning_effort=self.reasoning.effort,
            )
            generation = chat.prepare(input_processor, urgency)
        return TranslatedReply(generation, partial(ResponseWriter, self._echo()))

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
