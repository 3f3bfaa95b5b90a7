"""The body of a Responses request, and the chat that it stands for."""

from functools import partial
from typing import ClassVar, Literal

from pydantic import Field

from headway.exceptions import InvalidRequest
from headway.protocols.body import Fields, Unsupported
from headway.protocols.openai.responses.items import read_input, updated_effort
from headway.protocols.openai.responses.state import Input, StateFields, refuse_references
from headway.protocols.openai.responses.tools import (
    OfferedTools,
    ResponsesToolChoice,
    ResponsesTools,
    is_hosted,
)
from headway.protocols.openai.responses.writer import ResponseWriter
from headway.protocols.parsing import Integer, StringOrStrings, Strings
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

    def to_chat(self) -> Json | None:
        if self.type != "json_schema":
            return None if self.type == "text" else {"type": self.type}
        if self.schema_ is None:
            raise InvalidRequest("text.format.schema is required", "text.format.schema")
        fields = {"name": self.name, "schema": self.schema_, "strict": self.strict}
        given = {name: value for name, value in fields.items() if value is not None}
        return {"type": self.type, "json_schema": given}

    def echo(self) -> Json:
        if self.type != "json_schema":
            return {"type": self.type}
        return self.model_dump(by_alias=True, exclude={"schema_"}) | {"schema": self.schema_}


class TextSettings(Fields):
    format: TextFormat = TextFormat()
    verbosity: Literal["low", "medium", "high"] = "medium"
    """A hint for OpenAI's models, which no chat template reads."""


class ReasoningSettings(Fields):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    summary: Literal["none", "auto", "concise", "detailed"] = "none"
    """The summary is the whole thinking, since nothing shortens it."""

    def echo(self) -> Json:
        return {"effort": self.effort, "summary": None if self.summary == "none" else self.summary}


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
    }

    input: Input
    instructions: str | None = None
    max_output_tokens: Integer | None = None
    stop: StringOrStrings | None = None
    tools: ResponsesTools = Field(default_factory=list)
    tool_choice: ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    thinking_token_budget: Integer | None = None
    include: Strings = Field(default_factory=list)
    metadata: Json = Field(default_factory=dict)
    truncation: Literal["auto", "disabled"] = "disabled"
    """Nothing is dropped either way: an input that is too long is refused."""

    @property
    def has_grammar(self) -> bool:
        items = self.input if isinstance(self.input, list) else ()
        has_tools = bool(self.tools) or any("tools" in item for item in items)
        return has_tools or self.text.format.type != "text"

    def translate(self) -> Translation:
        refuse_references(vars(self))
        if _LOGPROBS in self.include:
            raise InvalidRequest(f"include asks for {_LOGPROBS}, which is not supported", "include")
        tools = OfferedTools(self.tools)
        builder = read_input(self.instructions, self.input, tools)
        offered = tools.by_name.values()
        new_writer = partial(
            ResponseWriter,
            self._echo(),
            tools.by_name,
            has_summary=self.reasoning.summary != "none",
            has_encrypted_content="reasoning.encrypted_content" in self.include,
        )
        return self.translation(
            builder,
            new_writer,
            field_names=_FIELD_NAMES,
            own_fields={"tools": [tool.for_own_engine() for tool in offered]},
            max_tokens=self.max_output_tokens,
            stop=self.stop,
            tools=[{"type": "function", "function": tool.function} for tool in offered],
            tool_choice=self.asked("tool_choice") and tools.chat_choice(self.tool_choice),
            parallel_tool_calls=self.asked("parallel_tool_calls"),
            response_format=self.text.format.to_chat(),
            thinking_token_budget=self.thinking_token_budget,
            reasoning_effort=updated_effort(self.input) or self.reasoning.effort,
        )

    def _echo(self) -> Json:
        """What a response repeats of its request."""
        given = self.tool_choice
        choice = given if isinstance(given, str) else given.model_dump(exclude_none=True)
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "tools": [tool.model_dump() for tool in self.tools if not is_hosted(tool)],
            "tool_choice": choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": self.text.format.echo()},
            "reasoning": self.reasoning.echo(),
            "metadata": self.metadata,
            "store": False,
            "background": False,
            "previous_response_id": None,
            "truncation": "disabled",
        }
