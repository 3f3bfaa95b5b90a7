"""The body of a Responses request, and the chat that it stands for."""

from functools import partial
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from headway.exceptions import InvalidRequest
from headway.protocols.body import Fields, Unsupported
from headway.protocols.openai.chat import MAX_TOOLS
from headway.protocols.openai.responses.items import read_input
from headway.protocols.openai.responses.state import Input, StateFields, refuse_references
from headway.protocols.openai.responses.tools import FunctionChoice, OfferedFunction
from headway.protocols.openai.responses.writer import ResponseWriter
from headway.protocols.parsing import FAIL_FAST, Integer, StringOrStrings, Strings, expects
from headway.protocols.translation import TranslatedBody, Translation
from headway.validation.values import Json

_LOGPROBS = "message.output_text.logprobs"
_FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
}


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


class ResponsesBody(TranslatedBody, StateFields):
    """Generates the next turn of a chat, in the format of OpenAI's Responses API."""

    unsupported: ClassVar[Unsupported] = {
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

    input: Input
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

    def translate(self) -> Translation:
        refuse_references(vars(self))
        if _LOGPROBS in self.include:
            raise InvalidRequest(f"include asks for {_LOGPROBS}, which is not supported", "include")
        builder, choice = read_input(self.instructions, self.input), self.tool_choice
        return self.translation(
            builder,
            partial(ResponseWriter, self._echo()),
            field_names=_FIELD_NAMES,
            own_fields={},
            max_tokens=self.max_output_tokens,
            stop=self.stop,
            tools=[tool.to_chat() for tool in self.tools],
            tool_choice=self.asked("tool_choice") if isinstance(choice, str) else choice.to_chat(),
            parallel_tool_calls=self.asked("parallel_tool_calls"),
            response_format=self.text.format.to_chat(),
            reasoning_effort=self.reasoning.effort,
        )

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
