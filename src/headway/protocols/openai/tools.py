"""The fields of a chat that offer tools, and choose among them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, StringConstraints, model_validator
from pydantic_core import PydanticCustomError

from headway.engine.chat.history import Message
from headway.engine.chat.tools import Tool, ToolOptions
from headway.exceptions import InvalidRequest
from headway.protocols.body import Fields
from headway.protocols.openai.custom_tools import InputGrammar, custom_arguments, custom_function
from headway.protocols.parsing import FAIL_FAST, expects
from headway.validation.values import Json

MAX_TOOLS = 512

ToolName = Annotated[
    str,
    StringConstraints(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$"),
    expects("1 to 128 letters, digits and _.:-"),
]


def by_type(kinds: Mapping[str, type[Fields]], otherwise: type[Fields]) -> BeforeValidator:
    """Annotates a union so that `type` picks its branch, and an error's path has no tag in it."""

    def validate(value: object) -> Fields:
        kind = value.get("type") if isinstance(value, dict) else None
        return kinds.get(str(kind), otherwise).model_validate(value)

    return BeforeValidator(validate)


class Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class FunctionTool(Fields):
    type: Annotated[Literal["function"], expects("function or custom")] = "function"
    function: Function

    def to_tool(self) -> Tool:
        return Tool(**dict(self.function))


class TranslatedTool(FunctionTool):
    """A function, with what another API can say of it and a chat's JSON cannot."""

    grammar: str | None = None
    is_deferred: bool = False
    """Whether the conversation defines it, so that the prompt's list of tools leaves it out."""

    def to_tool(self) -> Tool:
        return Tool(**dict(self.function), grammar=self.grammar)


class InputFormat(Fields):
    type: Literal["text", "grammar"] = "text"
    grammar: InputGrammar | None = None

    @model_validator(mode="after")
    def _has_its_grammar(self) -> Self:
        if (self.type == "grammar") != bool(self.grammar):
            raise PydanticCustomError("expected", "must have a grammar exactly if that is its type")
        return self


class Custom(Fields):
    name: ToolName
    description: str | None = None
    format: InputFormat = InputFormat()


class CustomTool(Fields):
    type: Literal["custom"]
    custom: Custom

    def to_tool(self) -> Tool:
        custom, grammar = self.custom, self.custom.format.grammar
        function = custom_function(custom.name, custom.description, grammar)
        return Tool(**function, strict=False, grammar=grammar.lark() if grammar else None)


ChatTool = Annotated[FunctionTool | CustomTool, by_type({"custom": CustomTool}, FunctionTool)]


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Annotated[list[ChatTool], Field(min_length=1), FAIL_FAST]


class SomeTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


Tools = Annotated[list[ChatTool], Field(max_length=MAX_TOOLS), FAIL_FAST]
ToolChoice = Annotated[
    Literal["none", "auto", "required"] | FunctionTool | CustomTool | SomeTools,
    expects('none, auto, required or {"type": "function", "function": {"name": ...}}'),
]


def tool_options(
    given: Sequence[ChatTool], choice: ToolChoice = "auto", *, is_parallel: bool = True
) -> ToolOptions | None:
    listed = [each.to_tool() for each in given]
    tools = {tool.name: tool for tool in listed}
    if len(tools) < len(listed):
        ((name, _),) = Counter(each.name for each in listed).most_common(1)
        raise InvalidRequest(f"tools has the name {name} more than once", "tools")
    match choice:
        case FunctionTool() | CustomTool():
            names, mode, is_parallel = [choice.to_tool().name], "required", False
        case SomeTools(allowed_tools=some):
            names, mode = [each.to_tool().name for each in some.tools], some.mode
        case _:
            names, mode = list(tools), choice
    if mode == "none" or (mode == "auto" and not names):
        return None
    if not names or (unknown := set(names) - tools.keys()):
        lacking = min(unknown) if names else "a tool"
        raise InvalidRequest(f"tool_choice asks for {lacking}, which tools lacks", "tool_choice")
    deferred = {t.function.name for t in given if isinstance(t, TranslatedTool) and t.is_deferred}
    offered = [tool for tool in listed if tool.name not in deferred] or listed
    allowed = [tools[name] for name in dict.fromkeys(names)]
    return ToolOptions(offered, allowed, mode == "required", is_parallel)


def with_function_calls(messages: Sequence[Message]) -> list[Message]:
    """The messages, with each call to a custom tool as the model wrote it: to a function."""
    return [
        {**each, "tool_calls": [*map(_as_function_call, calls)]}
        if isinstance(calls := each.get("tool_calls"), list)
        else each
        for each in messages
    ]


def _as_function_call(call: object) -> object:
    match call:
        case {"custom": {"name": name, "input": str(text)}, **rest}:
            return rest | {"function": {"name": name, "arguments": custom_arguments(text)}}
    return call
